"""The fixed-function convolution: algorithm searches, workspaces, the forward pass and its three gradients."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import reference
from support.fuzzing.operands import (
    DATA_TYPES,
    FLOATS,
    accumulator,
    activation,
    channels_last,
    filters,
    nans,
    scratch,
    tensor,
)
from support.tolerance import assert_close

from cudnn_cy import bindings as b

pytestmark = pytest.mark.gpu

CASES = {
    "plain": ((1, 3, 6, 6), (2, 3, 4, 5), np.asarray, {"padding": (0, 0), "stride": (1, 1), "dilation": (1, 1)}),
    "nhwc": ((2, 16, 9, 8), (8, 16, 3, 2), channels_last, {"padding": (1, 0), "stride": (2, 1), "dilation": (1, 1)}),
    "grouped": ((2, 6, 9, 8), (4, 3, 3, 2), np.asarray, {"padding": (2, 1), "stride": (1, 2), "dilation": (2, 1)}),
    "3d": (
        (2, 3, 5, 6, 7),
        (4, 3, 2, 3, 2),
        np.asarray,
        {"padding": (0, 1, 1), "stride": (1, 2, 1), "dilation": (1, 1, 1)},
    ),
}


def convolution(dtype, padding, stride, dilation, groups=1, mode=b.ConvolutionMode.CROSS_CORRELATION):
    desc = b.ConvolutionDescriptor()
    b.set_convolution_nd_descriptor(desc, padding, stride, dilation, mode, DATA_TYPES[accumulator(dtype)])
    b.set_convolution_group_count(desc, groups)
    # Left to itself, cuDNN rounds float32 inputs to TF32.
    b.set_convolution_math_type(desc, b.MathType.TENSOR_OP_MATH if dtype == "float16" else b.MathType.FMA_MATH)
    return desc


def fastest(results):
    """The first that ran, leaving out the transforms, which in half precision lose more than a rounding."""
    ran = [result for result in results if result.status == b.Status.SUCCESS]
    return next(result for result in ran if "WINOGRAD" not in result.algo.name and "FFT" not in result.algo.name)


# cuDNN has no gradient algorithm for channels-last doubles.
PROBLEMS = [(case, dtype) for case in CASES for dtype in FLOATS if (case, dtype) != ("nhwc", "float64")]


@pytest.fixture(params=PROBLEMS, ids="-".join)
def problem(request, normal):
    case, dtype = request.param
    x_shape, w_shape, layout, geometry = CASES[case]
    geometry = {**geometry, "groups": x_shape[1] // w_shape[1]}
    x, w = layout(normal(x_shape, dtype)), layout(normal(w_shape, dtype))
    y = reference.conv(x, w, **geometry)
    dy = layout(normal(y.shape, dtype))
    return SimpleNamespace(x=x, w=w, y=y, dy=dy, geometry=geometry, conv=convolution(dtype, **geometry))


def test_forward(handle, problem):
    x, w, y = tensor(problem.x), filters(problem.w), tensor(nans(problem.dy))
    descs = (x.desc, w.desc, problem.conv, y.desc)
    count = b.get_convolution_forward_algorithm_max_count(handle)
    algo = fastest(b.find_convolution_forward_algorithm(handle, *descs, count)).algo
    workspace = scratch(b.get_convolution_forward_workspace_size(handle, *descs, algo))

    b.convolution_forward(handle, 1.0, *x, *w, problem.conv, algo, *workspace, 0.0, *y)
    assert_close(y.numpy(), problem.y)

    y = tensor(problem.dy)
    b.convolution_forward(handle, 0.3, *x, *w, problem.conv, algo, *workspace, -1.7, *y)
    assert_close(y.numpy(), 0.3 * problem.y - 1.7 * reference.f64(problem.dy))


def test_backward_data(handle, problem):
    w, dy, dx = filters(problem.w), tensor(problem.dy), tensor(nans(problem.x))
    descs = (w.desc, dy.desc, problem.conv, dx.desc)
    count = b.get_convolution_backward_data_algorithm_max_count(handle)
    algo = fastest(b.find_convolution_backward_data_algorithm(handle, *descs, count)).algo
    workspace = scratch(b.get_convolution_backward_data_workspace_size(handle, *descs, algo))

    b.convolution_backward_data(handle, 0.3, *w, *dy, problem.conv, algo, *workspace, 0.0, *dx)
    expected = reference.conv_backward_data(problem.x.shape, problem.w, problem.dy, **problem.geometry)
    assert_close(dx.numpy(), 0.3 * expected)


def test_backward_filter(handle, problem):
    x, dy, dw = tensor(problem.x), tensor(problem.dy), filters(nans(problem.w))
    descs = (x.desc, dy.desc, problem.conv, dw.desc)
    count = b.get_convolution_backward_filter_algorithm_max_count(handle)
    algo = fastest(b.find_convolution_backward_filter_algorithm(handle, *descs, count)).algo
    workspace = scratch(b.get_convolution_backward_filter_workspace_size(handle, *descs, algo))

    b.convolution_backward_filter(handle, 0.3, *x, *dy, problem.conv, algo, *workspace, 0.0, *dw)
    expected = reference.conv_backward_filter(problem.x, problem.w.shape, problem.dy, **problem.geometry)
    assert_close(dw.numpy(), 0.3 * expected)


def test_backward_bias(handle, problem):
    expected = reference.f64(problem.dy).sum(axis=(0, *range(2, problem.dy.ndim)), keepdims=True)
    db = tensor(nans(problem.dy, expected.shape))
    b.convolution_backward_bias(handle, 0.3, *tensor(problem.dy), 0.0, *db)
    assert_close(db.numpy(), 0.3 * expected)


def test_searches_on_the_callers_memory_list_usable_algorithms_fastest_first(handle, normal):
    x, w, y = tensor(normal((2, 4, 8, 8))), filters(normal((6, 4, 3, 3))), tensor(normal((2, 6, 8, 8)))
    conv, workspace = convolution("float32", (1, 1), (1, 1), (1, 1)), scratch(1 << 20)
    searches = {
        b.ConvolutionFwdAlgo: b.find_convolution_forward_algorithm_ex(handle, *x, *w, conv, *y, 3, *workspace),
        b.ConvolutionBwdDataAlgo: b.find_convolution_backward_data_algorithm_ex(
            handle, *w, *y, conv, *x, 3, *workspace
        ),
        b.ConvolutionBwdFilterAlgo: b.find_convolution_backward_filter_algorithm_ex(
            handle, *x, *y, conv, *w, 3, *workspace
        ),
    }
    for kind, results in searches.items():
        assert len(results) == 3
        ran = [result for result in results if result.status is b.Status.SUCCESS]
        assert ran
        assert [result.time for result in ran] == sorted(result.time for result in ran)
        assert all(isinstance(result.algo, kind) and result.memory <= 1 << 20 for result in ran)


def test_true_convolution_with_the_heuristic_algorithm_flips_the_filter(handle, normal):
    x_host, w_host = normal((2, 3, 7, 6)), normal((4, 3, 3, 2))
    expected = reference.conv(x_host, w_host[..., ::-1, ::-1])
    x, w, y = tensor(x_host), filters(w_host), tensor(nans(x_host, expected.shape))
    conv = convolution("float32", (0, 0), (1, 1), (1, 1), mode=b.ConvolutionMode.CONVOLUTION)
    choice = fastest(b.get_convolution_forward_algorithm_v7(handle, x.desc, w.desc, conv, y.desc, 8))
    b.convolution_forward(handle, 1.0, *x, *w, conv, choice.algo, *scratch(choice.memory), 0.0, *y)
    assert_close(y.numpy(), expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_convolution_bias_activation(handle, normal, dtype):
    x_host, w_host = normal((2, 8, 6, 6), dtype), normal((16, 8, 3, 3), dtype)
    skip, bias = normal((2, 16, 6, 6), dtype), normal((1, 16, 1, 1), dtype)
    x, w, y = tensor(x_host), filters(w_host), tensor(nans(skip))
    conv, algo = convolution(dtype, (1, 1), (1, 1), (1, 1)), b.ConvolutionFwdAlgo.IMPLICIT_PRECOMP_GEMM
    workspace = scratch(b.get_convolution_forward_workspace_size(handle, x.desc, w.desc, conv, y.desc, algo))
    relu = activation(b.ActivationMode.RELU)

    b.convolution_bias_activation_forward(
        handle, 0.3, *x, *w, conv, algo, *workspace, -1.7, *tensor(skip), *tensor(bias), relu, *y
    )
    expected = 0.3 * reference.conv(x_host, w_host, padding=1) - 1.7 * reference.f64(skip) + bias
    assert_close(y.numpy(), reference.relu(expected))


def test_im2col_turns_a_convolution_into_a_product(handle, normal):
    x, w = normal((2, 3, 6, 5)), normal((4, 3, 3, 2))
    expected = reference.conv(x, w)
    columns = tensor(nans(x, (1, 1, w[0].size, expected[:, 0].size)))
    b.im2col(handle, *tensor(x), filters(w).desc, convolution("float32", (0, 0), (1, 1), (1, 1)), columns.data)
    assert_close(w.reshape(4, -1) @ columns.numpy()[0, 0], expected.swapaxes(0, 1).reshape(4, -1))
