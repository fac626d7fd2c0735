"""Every form and argument of convolution, against float64."""

import numpy as np
import pytest
from support import reference
from support.interpreter import saturated
from support.running import FLOATS, array, check, fetch, normal

import cudnn_cy as dnn

# input, weight, arguments
FORMS = {
    "1-D": ((2, 3, 11), (4, 3, 3), {"stride": 2, "padding": 1}),
    "2-D": ((2, 8, 9, 7), (16, 8, 3, 2), {}),
    "3-D": ((2, 3, 5, 6, 4), (5, 3, 2, 3, 3), {"stride": (1, 2, 1), "padding": (0, 1, 1)}),
    "strided and dilated": ((1, 5, 12, 9), (3, 5, 3, 2), {"stride": (3, 2), "padding": (2, 1), "dilation": (2, 3)}),
    "grouped": ((2, 6, 5, 5), (9, 2, 3, 3), {"padding": 1, "groups": 3}),
    "depthwise": ((2, 8, 6, 5), (8, 1, 3, 3), {"padding": 1, "groups": 8}),
    "uneven": ((2, 3, 6, 7), (4, 3, 3, 3), {"stride": (2, 1), "padding": ((0, 1), (2, 0))}),
    "padding beyond the kernel": ((1, 2, 3, 3), (3, 2, 2, 1), {"padding": 3}),
    "one channel": ((2, 1, 5, 5), (1, 1, 5, 5), {}),
    "empty batch": ((0, 5, 6, 8), (3, 5, 5, 6), {}),
}


def forward(x, w, *rest, **arguments):
    return getattr(dnn, f"conv{w.ndim - 2}d")(x, w, *rest, **arguments)


def transposed(x, w, *rest, **arguments):
    return getattr(dnn, f"conv_transpose{w.ndim - 2}d")(x, w, *rest, **arguments)


def per_channel(vector, rank):
    return vector.values.reshape((-1,) + (1,) * (rank - 2))


def check_all_directions(run, rng, form, dtype, layout, mode="cross_correlation"):
    x_shape, w_shape, window = FORMS[form]
    x, w, bias = (
        normal(rng, x_shape, dtype, layout),
        normal(rng, w_shape, dtype, layout),
        normal(rng, w_shape[0], dtype),
    )
    mirrored = tuple(range(2, len(w_shape))) if mode == "convolution" else ()
    y = reference.conv(x.values, np.flip(w.values, mirrored), **window)
    dy = normal(rng, y.shape, dtype, layout)

    def function(x, w, bias, dy):
        return {
            "y": forward(x, w, bias, **window, mode=mode),
            "dx": dnn.conv_backward_data(x.shape, w, dy, **window, mode=mode),
            "dw": dnn.conv_backward_filter(x, w.shape, dy, **window, mode=mode),
            "dbias": dnn.conv_backward_bias(dy),
        }

    expected = {
        "y": y + per_channel(bias, y.ndim),
        "dx": reference.conv_backward_data(x_shape, np.flip(w.values, mirrored), dy.values, **window),
        "dw": np.flip(reference.conv_backward_filter(x.values, w_shape, dy.values, **window), mirrored),
        "dbias": dy.values.sum((0, *range(2, y.ndim))),
    }
    check(run(function, x, w, bias, dy), expected, dtype)


@pytest.mark.parametrize(
    ("dtype", "layout"), [("float32", "contiguous"), ("float16", "channels_last"), ("float64", "contiguous")]
)
@pytest.mark.parametrize("form", FORMS)
def test_forward_and_gradients(run, rng, form, dtype, layout):
    check_all_directions(run, rng, form, dtype, layout)


@pytest.mark.parametrize(
    ("dtype", "layout"), [("bfloat16", "contiguous"), ("bfloat16", "channels_last"), ("float64", "channels_last")]
)
@pytest.mark.parametrize("form", ["2-D", "3-D"])
def test_other_types_and_layouts(run, rng, form, dtype, layout):
    check_all_directions(run, rng, form, dtype, layout)


@pytest.mark.parametrize("form", ["1-D", "2-D", "uneven"])
def test_true_convolution(run, rng, form):
    check_all_directions(run, rng, form, "float32", "contiguous", mode="convolution")


@pytest.mark.parametrize(
    ("kernel", "dilation", "word", "padding"),
    [((2, 2), 3, "same", ((1, 2), (1, 2))), ((3, 4), 1, "same", (1, (1, 2))), ((3, 3), 2, "valid", 0)],
)
def test_padding_by_name(run, rng, kernel, dilation, word, padding):
    x, w = normal(rng, (1, 1, 6, 6), "float32"), normal(rng, (2, 1, *kernel), "float32")
    actual = run(lambda x, w: dnn.conv2d(x, w, padding=word, dilation=dilation), x, w)
    check(actual, reference.conv(x.values, w.values, 1, padding, dilation), "float32")


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_unbatched(run, rng, axes):
    x, w, bias = (normal(rng, shape, "float32") for shape in [(3, *[5] * axes), (3, 3, *[2] * axes), 3])
    batch, shift = x.values[None], per_channel(bias, axes + 2)
    expected = [reference.conv(batch, w.values), reference.conv_backward_data((1, 3, *[6] * axes), w.values, batch)]
    actual = run(lambda *xs: [forward(*xs), transposed(*xs)], x, w, bias)
    check(actual, [y[0] + shift for y in expected], "float32")


def scattered(x, w, stride, padding, extra, groups, dilation):
    """A transposed convolution by its definition: the whole of it, then extended and cropped."""
    whole = [(n - 1) * stride + dilation * (k - 1) + 1 for n, k in zip(x.shape[2:], w.shape[2:], strict=True)]
    y = reference.conv_backward_data((len(x), w.shape[1] * groups, *whole), w, x, stride, 0, dilation, groups)
    y = np.pad(y, [(0, 0), (0, 0), *[(0, extra)] * len(whole)])
    return y[..., *(slice(padding, size + extra - padding) for size in whole)]


@pytest.mark.parametrize(
    ("size", "dtype", "arguments"),
    [  # stride, padding, output_padding, groups, dilation
        ((7,), "float32", (3, 1, 2, 1, 1)),
        ((4, 5), "float16", (2, 1, 1, 1, 1)),
        ((4, 5), "bfloat16", (2, 0, 0, 2, 2)),
        ((3, 2, 4), "float64", (2, 1, 0, 1, 1)),
        ((4, 5), "float32", (1, 0, 2, 1, 3)),
        ((4, 5), "float32", (1, 1, 2, 2, 3)),
        ((6,), "float32", (2, 4, 3, 1, 4)),
    ],
)
def test_transposed(run, rng, size, dtype, arguments):
    x, w = normal(rng, (2, 4, *size), dtype), normal(rng, (4, 3, *[3] * len(size)), dtype)
    bias = normal(rng, 3 * arguments[3], dtype)
    expected = scattered(x.values, w.values, *arguments) + per_channel(bias, len(size) + 2)
    check(run(lambda *xs: transposed(*xs, *arguments), x, w, bias), expected, dtype)


def test_half_accumulates_in_float32(run, rng):
    x, w = array(rng.random((1, 64, 5, 5, 5)), "float16"), array(rng.random((2, 64, 3, 3, 3)), "float16")
    check(run(dnn.conv3d, x, w), reference.conv(x.values, w.values), "float16", tolerance=1e-3)
    x, dy = normal(rng, (1, 3, 3, 3), "float16"), normal(rng, (1, 64, 3, 3), "float16")
    actual = run(lambda x, dy: dnn.conv_backward_filter(x, (64, 3, 3, 3), dy, padding=1), x, dy)
    expected = reference.conv_backward_filter(x.values, (64, 3, 3, 3), dy.values, padding=1)
    check(actual, expected, "float16", tolerance=1e-3)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_float32_is_not_tf32(run, rng, layout):
    x, w = normal(rng, (8, 64, 16, 16), "float32", layout), normal(rng, (128, 64, 1, 1), "float32", layout)
    check(run(dnn.conv2d, x, w), reference.conv(x.values, w.values), "float32", tolerance=2e-6)


def test_out_dtype_keeps_the_accumulator(run, rng):
    x, w = (normal(rng, shape, "float16", "channels_last") for shape in [(2, 8, 5, 5), (8, 8, 3, 3)])
    actual = run(lambda x, w: dnn.conv2d(x, w, alpha=0.5, out_dtype="float32"), x, w)
    check(actual, reference.conv(x.values, w.values) / 2, "float32")


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups"),
    [((2, 16, 6, 6), (32, 16, 3, 3), 1), ((1, 3, 5, 5), (5, 3, 2, 2), 1), ((1, 4, 1, 1), (4, 2, 1, 1), 2)],
)
def test_int8_is_exact(run, rng, x_shape, w_shape, groups):
    x, w = (array(rng.integers(-128, 128, shape), "int8") for shape in (x_shape, w_shape))
    actual = run(lambda x, w: dnn.conv2d(x, w, groups=groups), x, w)
    check(actual, reference.conv(x.values, w.values, groups=groups), "int32")


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_gives_float32(run, rng, dtype):
    x, w = (normal(rng, shape, dtype, "channels_last") for shape in [(2, 16, 6, 6), (32, 16, 3, 3)])
    # The tensor cores keep fewer bits of a sum of fp8 products than float32 has.
    check(run(dnn.conv2d, x, w), reference.conv(x.values, w.values), "float32", tolerance=1e-3)


def test_int8_with_a_wide_bias_saturates(run, rng):
    x, w = (array(rng.integers(-9, 10, shape), "int8", (0, 2, 3, 1)) for shape in [(2, 16, 4, 4), (16, 16, 1, 1)])
    bias = array(rng.integers(-200, 200, 16), "int32")
    expected = saturated(reference.conv(x.values, w.values) + per_channel(bias, 4), "int8")
    check(run(lambda *xs: dnn.conv2d(*xs, out_dtype="int8"), x, w, bias), expected, "int8")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("beta", [0.0, -1.5])
def test_blending_into_out(rng, dtype, beta):
    x, w, bias, dy = (normal(rng, shape, dtype) for shape in [(1, 3, 6, 6), (2, 3, 4, 5), 2, (1, 2, 3, 2)])
    gx, gw, gbias, gdy = (each.on_gpu() for each in (x, w, bias, dy))
    calls = {
        dnn.conv2d: ((gx, gw, gbias), reference.conv(x.values, w.values) / 2 + per_channel(bias, 4)),
        dnn.conv_backward_data: ((x.shape, gw, gdy), reference.conv_backward_data(x.shape, w.values, dy.values) / 2),
        dnn.conv_backward_filter: (
            (gx, w.shape, gdy),
            reference.conv_backward_filter(x.values, w.shape, dy.values) / 2,
        ),
        dnn.conv_backward_bias: ((gdy,), dy.values.sum((0, 2, 3)) / 2),
    }
    actual, expected = {}, {}
    for function, (arguments, product) in calls.items():
        before = normal(rng, product.shape, dtype, scale=1 if beta else np.nan)
        out = before.on_gpu()
        assert function(*arguments, alpha=0.5, beta=beta, out=out) is out
        actual[function.__name__] = fetch(out)
        expected[function.__name__] = product + (beta * before.values if beta else 0)
    check(actual, expected, dtype)
