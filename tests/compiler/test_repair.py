"""A NaN or an infinity reaches only the results of a convolution that depend on it."""

import itertools

import numpy as np
import pytest
from support import reference
from support.running import array, channels_last, check, execute, normal, plan

import cudnn_cy as dnn
from cudnn_cy._compiler.cudnn.calls import BackendCall
from cudnn_cy._compiler.kernels import repair
from cudnn_cy._ir.linear import Geometry

# The batch and the image, groups, the inputs and outputs of a group, the kernel, stride, padding and dilation.
CASES = [
    ((4, 14, 14), 16, 4, 4, (3, 3), 1, 1, 1),
    ((2, 9, 23), 8, 8, 8, (3, 5), (1, 2), (1, 0), 1),
    ((8, 20, 22), 32, 3, 3, (3, 3), 1, 1, 1),
    ((3, 19, 16), 17, 10, 6, (5, 4), 2, 1, 1),
    ((6, 17, 17), 3, 24, 24, (3, 3), 1, 2, 2),
    ((8, 16, 16), 2, 40, 40, (1, 1), 1, 0, 1),
    ((5, 700), 12, 12, 12, (7,), 1, 3, 1),
    ((2, 5, 9, 7), 4, 8, 2, (2, 3, 3), (1, 2, 1), 1, 1),
    ((1, 10, 10, 10), 2, 32, 32, (3, 3, 3), 1, 1, 1),
    ((1, 50), 2, 32, 32, (2,), 1, 1, 1),
    ((4, 28, 28), 1, 4, 8, (7, 7), 2, 3, 1),
    ((16, 14, 14), 1, 40, 40, (7, 7), 3, 0, 1),
    # Depthwise, and on tensor cores in one direction.
    ((4, 28, 14), 128, 1, 1, (1, 1), 1, 0, 2),
    ((4, 56), 32, 1, 1, (9,), 1, 10, 2),
    ((4, 40, 40), 32, 1, 1, (1, 9), (2, 1), (0, 8), (1, 2)),
    ((4, 56, 56), 32, 1, 1, (9, 9), 2, 0, 3),
    ((4, 40, 40), 32, 1, 1, (13, 13), 2, 6, 1),
]


def spoiled(rng, shape, dtype, layout):
    values = rng.standard_normal(shape)
    values.flat[[0, -1, *rng.integers(values.size, size=6)]] = [np.nan, np.nan, *[np.nan, np.inf, -np.inf] * 2]
    return array(values, dtype, channels_last(len(shape)) if layout == "channels_last" else None)


def check_where_finite(actual, expected, dtype):
    for values in (actual.values, expected):
        values[np.isinf(values)] = np.nan
    assert 0 < np.isnan(expected).mean() < 0.5
    check(actual, expected, dtype)


@pytest.mark.parametrize("is_forward", [True, False])
@pytest.mark.parametrize(("dtype", "layout"), [("float16", "channels_last"), ("bfloat16", "contiguous")])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_other_groups_and_windows_keep_their_numbers(run, rng, case, dtype, layout, is_forward):
    (batch, *image), groups, inputs, outputs, kernel, *how = case
    x = spoiled(rng, (batch, groups * inputs, *image), dtype, layout)
    w = normal(rng, (groups * outputs, inputs, *kernel), dtype, layout, 0.2)
    with np.errstate(invalid="ignore"):
        expected = reference.conv(x.values, w.values, *how, groups)
        if is_forward:
            actual = run(lambda x, w: getattr(dnn, f"conv{len(image)}d")(x, w, None, *how, groups), x, w)
        else:
            dy = spoiled(rng, expected.shape, dtype, layout)
            expected = reference.conv_backward_data(x.shape, w.values, dy.values, *how, groups)
            actual = run(lambda w, dy: dnn.conv_backward_data(x.shape, w, dy, *how, groups), w, dy)
    check_where_finite(actual, expected, dtype)


# In addition: depthwise on cuDNN and generated, taps that reach only a border or no pixel, and pixels with no tap.
TRANSPOSED = [
    ((2, 12, 13), 1, 16, 16, (3, 3), 1, 1, 1),
    ((3, 15, 15), 24, 1, 1, (5, 5), 2, 2, 1),
    ((2, 11), 16, 1, 2, (3,), 2, 0, 1),
    ((2, 5, 6, 7), 16, 1, 1, (3, 3, 3), 1, 1, 1),
    ((2, 33, 31), 1, 16, 8, (3, 3), 1, 24, 24),
    ((2, 9, 40), 1, 16, 8, (3, 3), 1, 12, 12),
    ((3, 1, 1), 1, 32, 8, (3, 3), 1, 1, 1),
    ((2, 40), 1, 16, 4, (37,), 1, 0, 1),
    ((2, 14, 14), 1, 16, 16, (1, 1), 2, 0, 1),
    ((1, 32, 24), 1, 16, 8, (8, 8), 8, 0, 1),
]


@pytest.mark.parametrize(
    ("dtype", "layout"), [("float16", "channels_last"), ("float32", "contiguous"), ("float64", "channels_last")]
)
@pytest.mark.parametrize("case", [*CASES[:9:2], *TRANSPOSED], ids=str)
def test_a_weight_spoils_only_the_pixels_that_its_tap_reaches(run, rng, case, dtype, layout):
    """One weight is spoiled at a time, since the probe that finds one sets off the repair of all."""
    (batch, *image), groups, inputs, outputs, kernel, *how = case
    shape, filters = (batch, groups * inputs, *image), (groups * outputs, inputs, *kernel)
    dy = normal(rng, reference.conv(np.zeros(shape), np.zeros(filters), *how, groups).shape, dtype, layout)
    for position, value in ((0, np.nan), (-1, np.inf), (rng.integers(np.prod(filters)), -np.inf)):
        w = normal(rng, filters, dtype, layout, 0.2)
        w.values.flat[position] = value
        with np.errstate(invalid="ignore"):
            expected = reference.conv_backward_data(shape, w.values, dy.values, *how, groups)
        check(run(lambda w, dy: dnn.conv_backward_data(shape, w, dy, *how, groups), w, dy), expected, dtype)


def test_each_tap_reaches_a_probed_position():
    choices = itertools.product(range(1, 13), *[range(1, 5)] * 3, *[range(6)] * 2)
    for size, kernel, stride, dilation, before, after in choices:
        geometry = Geometry((stride,), (before,), (after,), (dilation,))
        if (count := geometry.output_shape((1, 1, size), (1, 1, kernel))[2]) < 1:
            continue
        (taps,) = geometry.reached((1, 1, size), (1, 1, kernel))
        met = [{at * stride + tap * dilation - before for at in range(count)} for tap in range(kernel)]
        assert list(map(set, taps)) == [each & {*range(size)} for each in met]
        first, last, gap = repair._covering(taps)
        probed = {*range(first, last, gap), last}
        assert probed <= {*range(size)} and all(probed & {*each} for each in taps if each)


@pytest.mark.parametrize("mode", ["cross_correlation", "convolution"])
def test_a_tap_that_reaches_no_pixel_spoils_none(run, rng, mode):
    w, dy = normal(rng, (8, 16, 3, 3), "float16"), normal(rng, (2, 8, 1, 9), "float16")
    mirrored = np.flip(w.values, (2, 3)) if mode == "convolution" else w.values
    expected = reference.conv_backward_data((2, 16, 2, 18), mirrored, dy.values, 2, 1)
    mirrored[:, :, 0] = np.nan
    check(run(lambda w, dy: dnn.conv_backward_data((2, 16, 2, 18), w, dy, 2, 1, mode=mode), w, dy), expected, "float16")


@pytest.mark.planning
def test_the_repair_precedes_a_change_of_layout(rng):
    """`verify=True` judges the product's own result. cuDNN 9.29 runs this one in channels last."""
    x, w = (normal(rng, shape, "float16") for shape in ((2, 16, 9, 9), (16, 8, 3, 3)))
    steps = plan(lambda x, w: dnn.conv_transpose2d(x, w, padding=1, out_dtype="float32"), x, w).steps
    assert [b.title for a, b in itertools.pairwise(steps) if a.kind == "backend"] == ["repair"]


def test_infinite_weights_of_a_transposed_convolution_keep_their_signs(run, rng):
    x, w = normal(rng, (1, 1, 4, 4), "float16"), array(np.full((1, 1, 3, 3), np.inf), "float16")
    with np.errstate(invalid="ignore"):
        expected = reference.conv_backward_data((1, 1, 6, 6), w.values, x.values)
    assert np.isinf(expected).any()
    check(run(dnn.conv_transpose2d, x, w), expected, "float16")


@pytest.mark.planning
@pytest.mark.parametrize(("size", "padding", "is_repaired"), [(1, 0, False), (3, 2, False), (3, 1, True)])
def test_a_transposed_convolution_whose_taps_never_miss_is_not_repaired(rng, size, padding, is_repaired):
    x, w = (normal(rng, shape, "float16", "channels_last") for shape in ((4, 16, 14, 14), (16, 16, size, size)))
    steps = plan(lambda x, w: dnn.conv_transpose2d(x, w, padding=padding), x, w).steps
    assert [step.title for step in steps] == ["conv_backward_data", *["repair"] * is_repaired]


@pytest.mark.parametrize("mode", ["cross_correlation", "convolution"])
@pytest.mark.parametrize(
    "case",
    [
        ((2, 14, 14), 96, 1, 1, (7, 7), 1, 0, 1),
        ((4, 17, 15), 3, 6, 16, (7, 6), 2, 0, 1),
        ((1, 14, 14), 1, 256, 16, (5, 5), 1, 2, 1),
        *CASES[3:8:2],
    ],
    ids=str,
)
def test_other_taps_of_a_filter_s_gradient_keep_their_numbers(run, rng, case, mode):
    (batch, *image), groups, inputs, outputs, kernel, *how = case
    x, shape = (
        spoiled(rng, (batch, groups * inputs, *image), "float16", "channels_last"),
        (groups * outputs, inputs, *kernel),
    )
    with np.errstate(invalid="ignore"):
        dy = normal(rng, reference.conv(x.values, np.zeros(shape), *how, groups).shape, "float16", "channels_last")
        expected = reference.conv_backward_filter(x.values, shape, dy.values, *how, groups)
    actual = run(lambda x, dy: dnn.conv_backward_filter(x, shape, dy, *how, groups, mode=mode), x, dy)
    check_where_finite(
        actual, np.flip(expected, range(2, len(shape))) if mode == "convolution" else expected, "float16"
    )


def test_the_repair_comes_before_the_epilogue(run, rng):
    x, w = spoiled(rng, (8, 72, 16, 16), "float16", "channels_last"), normal(rng, (72, 24, 3, 3), "float16", scale=0.1)
    bias = normal(rng, (72,), "float16")
    x.values[np.isinf(x.values)] = np.nan
    expected = np.maximum(reference.conv(x.values, w.values, groups=3) + bias.values[:, None, None], 0)
    actual = run(lambda x, w, bias: dnn.relu(dnn.conv2d(x, w, bias, groups=3)), x, w, bias)
    check_where_finite(actual, expected, "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"allow_tf32": True}, {"allow_tf32": True, "verify": True}], ids=str)
def test_tf32_and_verification(rng, options):
    x, w = spoiled(rng, (4, 64, 14, 14), "float32", "channels_last"), normal(rng, (64, 4, 3, 3), "float32")
    with dnn.options(**options):
        actual = execute(lambda x, w: dnn.conv2d(x, w, groups=16).half(), x, w)
    with np.errstate(invalid="ignore"):
        check_where_finite(actual, reference.conv(x.values, w.values, groups=16), "float16")


@pytest.mark.planning
@pytest.mark.parametrize(
    ("dtype", "width", "is_repaired"),
    [("float16", 4, True), ("float16", 1, False), ("float16", 64, False), ("float32", 4, False)],
)
def test_only_a_convolution_that_may_spread_is_repaired(rng, dtype, width, is_repaired):
    x, w = (normal(rng, shape, dtype, "channels_last") for shape in ((4, 64, 14, 14), (64, width, 3, 3)))
    steps = plan(lambda x, w: dnn.conv2d(x, w, groups=64 // width), x, w).steps
    assert [step.title for step in steps] == ["conv", *["repair"] * is_repaired]


@pytest.mark.planning
@pytest.mark.parametrize("dilation", [1, 2])
def test_a_depthwise_convolution_is_repaired_if_its_engine_has_tensor_cores(rng, monkeypatch, dilation):
    made, original = [], BackendCall.__init__
    monkeypatch.setattr(BackendCall, "__init__", lambda call, **fields: made.append(call) or original(call, **fields))
    x, w = (normal(rng, shape, "float16", "channels_last") for shape in ((4, 128, 28, 14), (128, 1, 1, 1)))
    steps = plan(lambda x, w: dnn.conv_transpose2d(x, w, groups=128, dilation=dilation), x, w).steps
    assert [step.title for step in steps] == ["conv_backward_data", *["repair"] * made[-1].has_tensor_cores]


def test_mirrored_filters(run, rng):
    x, w = spoiled(rng, (8, 72, 16, 16), "float16", "channels_last"), normal(rng, (72, 24, 3, 2), "float16", scale=0.1)
    actual = run(lambda x, w: dnn.conv2d(x, w, groups=3, mode="convolution"), x, w)
    with np.errstate(invalid="ignore"):
        check_where_finite(actual, reference.conv(x.values, w.values[..., ::-1, ::-1], groups=3), "float16")


@pytest.mark.gpu
def test_packed_groups_pass_verification(rng):
    x, w = spoiled(rng, (8, 96, 20, 22), "float16", "channels_last"), normal(rng, (96, 3, 3, 3), "float16")
    with dnn.options(verify=True), np.errstate(invalid="ignore"):
        actual = execute(lambda x, w: dnn.conv2d(x, w, groups=32), x, w)
        check_where_finite(actual, reference.conv(x.values, w.values, groups=32), "float16")
