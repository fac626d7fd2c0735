"""Calls that cuDNN gets wrong by itself, and that the search in test_functions.py would seldom meet again."""

import numpy as np
import pytest
from support import reference
from support.project import apart
from support.running import array, calls_of, channels_last, check, execute, interpret, mismatch, normal, plan

import cudnn_cy as dnn
from cudnn_cy._compiler.context import Strategy

FUSING = Strategy(compiled_epilogues=True)  # which autotune tries


@pytest.mark.parametrize("padding", [((1, 1), (1, 0)), ((1, 1), (0, 1))])
def test_the_gradient_of_a_filter_with_uneven_padding(run, rng, padding):
    x, dy = (normal(rng, shape, layout="channels_last") for shape in ((1, 3, 3, 5), (1, 3, 1, 4)))
    dw = run(lambda x, dy: dnn.conv_backward_filter(x, (3, 3, 3, 3), dy, 1, padding, (2, 1)), x, dy)
    check(dw, reference.conv_backward_filter(x.values, (3, 3, 3, 3), dy.values, 1, padding, (2, 1)), "float64")


IRREGULAR = pytest.mark.parametrize(("filters", "channels", "step"), [(8, 1, 1), (3, 6, 1), (8, 8, 2)])


def irregular(rng, filters, channels, step):
    """An addend after the gradient of an input. `step` is both the stride and the dilation."""
    shapes = (filters, channels, 3, 3), (2, filters, 2 + 4 // step, 2 + 4 // step), (2, channels, 4, 4)

    def function(w, dy, skip):
        return dnn.conv_backward_data(skip.shape, w, dy, step, 2 * step, step) * 0.5 + skip

    return function, *(normal(rng, shape, "float16", "channels_last") for shape in shapes)


@IRREGULAR
def test_an_addend_after_an_irregular_transposed_convolution(run, rng, filters, channels, step):
    function, w, dy, skip = irregular(rng, filters, channels, step)
    dx = reference.conv_backward_data(skip.shape, w.values, dy.values, step, 2 * step, step)
    check(run(function, w, dy, skip), dx * 0.5 + skip.values, "float16")


@pytest.mark.planning
@IRREGULAR
def test_that_addend_is_a_step_of_its_own(rng, filters, channels, step):
    function, *arrays = irregular(rng, filters, channels, step)
    calls = calls_of(function, arrays, strategy=FUSING)
    repairs = [("repair",)] * (step > 1)
    assert [call.operations for call in calls] == [("conv_backward_data",), *repairs, ("mul", "add")]


@pytest.mark.parametrize("channels", [2, 6])
def test_pointwise_work_after_the_gradient_of_a_filter(run, rng, channels):
    shapes = (2, channels, 1, 4), (2, 8, 1, 4), (8, channels, 1, 1)
    x, dy, old = (normal(rng, shape, "float16", "channels_last") for shape in shapes)
    dw = run(lambda x, dy, old: dnn.abs(dnn.conv_backward_filter(x, old.shape, dy)) * 0.5 + old, x, dy, old)
    check(dw, abs(reference.conv_backward_filter(x.values, old.shape, dy.values)) * 0.5 + old.values, "float16")


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_convolution_keeps_minus_infinity(run, layout):
    order = channels_last(4) if layout == "channels_last" else None
    x, w = array(np.full((3, 16, 5, 5), -np.inf), "float16", order), array(np.ones((3, 16, 3, 3)), "float16", order)
    check(run(dnn.conv2d, x, w), np.full((3, 3, 3, 3), -np.inf), "float16")


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_convolution_with_a_bias_keeps_what_is_not_finite(run, rng, layout):
    x, w = (normal(rng, shape, "float16", layout) for shape in ((3, 16, 5, 5), (3, 16, 3, 3)))
    bias = array([-np.inf, np.nan, np.inf], "float16")
    check(run(dnn.conv2d, x, w, bias), np.broadcast_to(bias.values[:, None, None], (3, 3, 3, 3)), "float16")


@pytest.mark.parametrize("width", [4, 8, 12])
def test_so_does_a_linear_layer(run, rng, width):
    x, w = normal(rng, (75, 16), "float16"), normal(rng, (width, 16), "float16")
    bias = array(np.resize([-np.inf, np.nan, np.inf], width), "float16")
    check(run(dnn.linear, x, w, bias), np.broadcast_to(bias.values, (75, width)), "float16")


@pytest.mark.parametrize("outlier", [1e6, np.inf, np.nan])
def test_an_outlier_stays_within_the_window_of_a_response_norm(run, rng, outlier):
    values = rng.standard_normal((2, 64, 4))
    values[:, 5] = outlier
    x = array(values, "float32")
    squares = np.pad(x.values**2, ((0, 0), (1, 1), (0, 0)))
    with np.errstate(invalid="ignore"):
        expected = x.values * (2 + 0.5 / 3 * sum(squares[:, start : start + 64] for start in range(3))) ** -0.75
    check(run(lambda x: dnn.local_response_norm(x, 3, 0.5, 0.75, 2.0), x), expected, "float32")


def test_softplus_with_a_negative_beta(run):
    x = array([-np.inf, -100, -1, 0, 1, 100, np.inf], "float32")
    check(run(lambda x: dnn.softplus(x, -2.0, 500.0), x), np.logaddexp(0, -2 * x.values) / -2, "float32", floor=1)


def test_the_gradient_of_atan2_is_zero_at_the_origin(run):
    def gradients(a, b):
        return dnn.vjp(dnn.atan2, a, b)[1](a + 1)

    check(run(gradients, array([0, 1], "float32"), array([0, 1], "float32")), [[0, 1], [0, -1]], "float32")


def test_a_lone_integer_wraps_to_the_dtype_of_the_array(run):
    total = run(lambda x, y: dnn.add(x, y, alpha=2), array([9, 200], "uint8"), array(-4, "int8"))
    check(total, np.array([1, 192]), "uint8")


PRODUCTS = {
    "linear": dnn.linear,
    "convolution": lambda x, w, bias: dnn.conv1d(x[None].mT, w[:, :, None], bias),
}


@pytest.mark.parametrize("activation", [dnn.relu, dnn.gelu, lambda y: dnn.gelu(y, "tanh"), dnn.silu, lambda y: y * 2])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("product", PRODUCTS)
def test_an_activation_after_a_product_is_the_one_that_was_asked_for(run, product, activation, with_bias):
    """cuBLASLt has epilogues of its own. The last rows' products are -inf, inf and NaN."""
    x = np.zeros((67, 64))
    x[:, 0] = [*np.linspace(-4, 4, 64), -np.inf, np.inf, np.nan]
    x, w, bias = (array(values, "float16") for values in (x, np.ones((32, 64)), np.linspace(0, 0.1, 32)))

    def function(x, w, bias):
        return activation(PRODUCTS[product](x, w, bias if with_bias else None))

    check(run(function, x, w, bias), interpret(function, x, w, bias).values, "float16", tolerance=2e-3, floor=0.02)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("image", "window"),
    [((3,), (3,)), ((9, 9), (3, 3)), ((9, 9), (1, 1)), ((1, 1), (1, 1)), ((3, 4, 3), (3, 1, 3))],
    ids=str,
)
def test_float32_results_of_half_convolutions(run, rng, layout, dtype, image, window):
    x, w, dy = (normal(rng, shape, dtype, layout) for shape in ((3, 8, *image), (16, 8, *window), (3, 16, *image)))
    padding, forward = tuple(size // 2 for size in window), getattr(dnn, f"conv{len(image)}d")

    def each_direction(x, w, dy):
        return (
            forward(x, w, padding=padding, out_dtype="float32"),
            dnn.conv_backward_data(x.shape, w, dy, padding=padding, out_dtype="float32"),
            dnn.conv_backward_filter(x, w.shape, dy, padding=padding, out_dtype="float32"),
        )

    check(run(each_direction, x, w, dy), [y.values for y in interpret(each_direction, x, w, dy)], "float32")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("filters", "channels", "stride"), [(4, 2, 1), (2, 8, 2), (16, 32, 1)])
@pytest.mark.parametrize("window", [(1, 1), (3, 3)], ids=str)
def test_an_addend_after_a_regular_transposed_convolution(run, rng, dtype, filters, channels, stride, window):
    size, padding = (1 + 2 * (window[0] > 1), 5), window[0] // 2
    shapes = (filters, channels, *window), (4, filters, *(-(-n // stride) for n in size)), (4, channels, *size)
    w, dy, skip = (normal(rng, shape, dtype, "channels_last") for shape in shapes)
    dx = run(lambda w, dy, skip: dnn.conv_backward_data(skip.shape, w, dy, stride, padding) + skip * 0.25, w, dy, skip)
    check(dx, reference.conv_backward_data(skip.shape, w.values, dy.values, stride, padding) + skip.values / 4, dtype)


ONE_PIXEL = pytest.mark.parametrize(("size", "padding"), [(1, 1), (3, 0)])


def one_pixel(rng, size, padding, activation):
    def function(x, w, bias):
        return activation(dnn.conv2d(x, w, bias, padding=padding))

    return function, *(normal(rng, shape, "float16", scale=0.3) for shape in ((2, 8, size, size), (16, 8, 3, 3), (16,)))


@ONE_PIXEL
@pytest.mark.parametrize("activation", [dnn.relu, dnn.sigmoid])
def test_a_convolution_to_one_pixel_with_the_channels_first(run, rng, size, padding, activation):
    call = one_pixel(rng, size, padding, activation)
    check(run(*call), interpret(*call).values, "float16")


@pytest.mark.planning
@ONE_PIXEL
def test_no_fusion_engine_gets_that_convolution(rng, size, padding):
    function, *arrays = one_pixel(rng, size, padding, dnn.sigmoid)
    (call,) = [call for call in calls_of(function, arrays, strategy=FUSING) if "conv" in call.operations]
    assert "precompiled" in call.engine_kind


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8", "float16"])
def test_a_flipped_filter(run, rng, dtype):
    shapes = (2, 16, 5, 5), (16, 16, 3, 3), (2, 16, 3, 3)
    x, w, dy = (array(rng.integers(-2, 3, shape), dtype, channels_last(4)) for shape in shapes)

    def each_direction(x, w, dy):
        return (
            dnn.conv2d(x, w, mode="convolution"),
            dnn.abs(dnn.conv2d(x, w, mode="convolution", out_dtype="float32")),
            dnn.conv_backward_data(x.shape, w, dy, mode="convolution"),
            dnn.conv_backward_filter(x, w.shape, dy, mode="convolution"),
        )

    expected = interpret(each_direction, x, w, dy)
    check(run(each_direction, x, w, dy), [y.values for y in expected], [y.dtype for y in expected])


def scaled_addend(rng):
    def function(x, w, skip):
        return dnn.conv2d(x, w, padding=1) * -0.5 + skip * 0.25

    shapes = (2, 16, 5, 4), (8, 16, 3, 3), (2, 8, 5, 4)
    return function, *(normal(rng, shape, "float32", "channels_last") for shape in shapes)


def test_a_scaled_addend_after_an_exact_convolution(run, rng):
    function, x, w, skip = scaled_addend(rng)
    check(run(function, x, w, skip), reference.conv(x.values, w.values, padding=1) * -0.5 + skip.values / 4, "float32")


@pytest.mark.planning
def test_the_exact_fusion_engine_gets_no_image_to_read(rng):
    def kinds(function, *arrays):
        return [call.engine_kind for call in calls_of(function, arrays, strategy=FUSING) if "conv" in call.operations]

    function, x, w, skip = scaled_addend(rng)
    assert "precompiled" in kinds(function, x, w, skip)[0]
    assert "precompiled" in kinds(lambda x, w, skip: dnn.conv2d(x, w, padding=1) * skip, x, w, skip)[0]


def uneven_depthwise(rng, channels):
    def function(x, w):
        return dnn.conv_transpose2d(x, w, padding=((1, 0), (1, 0)), groups=channels)

    shapes = (3, channels, 4, 4), (channels, 1, 3, 3)
    return function, *(normal(rng, shape, "float16", "channels_last") for shape in shapes)


@pytest.mark.parametrize("channels", [1, 8])
def test_a_depthwise_transposed_convolution_with_uneven_padding(run, rng, channels):
    function, x, w = uneven_depthwise(rng, channels)
    expected = reference.conv_backward_data((3, channels, 5, 5), w.values, x.values, 1, ((1, 0), (1, 0)), 1, channels)
    check(run(function, x, w), expected, "float16")


@pytest.mark.planning
@pytest.mark.parametrize("channels", [1, 8])
def test_that_one_has_a_precompiled_engine(rng, channels):
    steps = plan(*uneven_depthwise(rng, channels)).steps
    assert [step.engine_kind for step in steps if step.kind == "backend"] == ["precompiled single"]


def clamped_vector(rng, rows, columns):
    def function(x, w, bias):
        return dnn.clamp(dnn.linear(x, w, bias), -1, 1)

    return function, *(normal(rng, shape, "float16", scale=0.3) for shape in ((rows, 64), (columns, 64), (columns,)))


VECTORS = pytest.mark.parametrize(("rows", "columns"), [(1, 32), (130, 1)])


@VECTORS
def test_a_choice_after_a_product_with_a_vector(run, rng, rows, columns):
    function, x, w, bias = clamped_vector(rng, rows, columns)
    check(run(function, x, w, bias), np.clip(x.values @ w.values.T + bias.values, -1, 1), "float16")


@pytest.mark.planning
@VECTORS
@apart()
def test_writing_its_kernel_does_not_end_the_process(rows, columns):
    """Without a GPU, cuDNN gets as far as loading the kernel."""
    function, *arrays = clamped_vector(np.random.default_rng(0), rows, columns)
    call, *_ = calls_of(function, arrays, strategy=FUSING)
    assert call.operations[0] == "matmul"
    rivals = call.choice.rivals() if call.kind == "backend" else []
    for candidate in {candidate.index: candidate for candidate in rivals}.values():
        call.choice.attempt(candidate)


SUMS = {
    "of arrays": lambda p, u: p * u + p * u[0],
    "of numbers": lambda p, u: dnn.relu(p * 2 + p * 0.75),
    "of a square": lambda p, u: p * p + p * u + u,
    "in two steps": lambda p, u: p * u[0, 0] + p * p * 0.75,
    "through a sum": lambda p, u: p * u + (p * 2 + u) * u[0],
    "of a cast": lambda p, u: (p.to("float32") + p * u).to("float16"),
}


def sum_of_multiples(rng, name):
    return lambda a, b, u: SUMS[name](a @ b, u), *(normal(rng, (2, 16, 16), "float16") for _ in range(3))


@pytest.mark.planning
@pytest.mark.parametrize("name", SUMS)
@apart()
def test_a_sum_of_two_multiples_of_a_product_does_not_end_the_process(name):
    function, *arrays = sum_of_multiples(np.random.default_rng(0), name)
    first, *others = calls_of(function, arrays, strategy=FUSING)
    assert first.operations[0] == "matmul"
    assert any("add" in step.operations for step in others)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SUMS)
def test_that_sum_is_right(rng, name):
    call = sum_of_multiples(rng, name)
    check(execute(*call), interpret(*call).values, "float16")


def product(rng, kind):
    """A function of two arrays, those arrays, and two more like its result."""
    shapes = [(2, 16, 16)] * 4 if kind == "matmul" else [(2, 16, 4, 4), (16, 16, 1, 1), *[(2, 16, 4, 4)] * 2]
    return getattr(dnn, kind), *(normal(rng, shape, "float16", "channels_last", 0.5) for shape in shapes)


@pytest.mark.parametrize("kind", ["matmul", "conv2d"])
def test_a_result_that_does_not_come_from_the_product(run, rng, kind):
    multiply, a, b, u, v = product(rng, kind)
    negated, _ = run(lambda a, b, u, v: (-u, (u + v) * multiply(a, b)), a, b, u, v)
    check(negated, -u.values, "float16")


@pytest.mark.planning
@pytest.mark.parametrize("kind", ["matmul", "conv2d"])
def test_that_result_has_another_step(rng, kind):
    multiply, *arrays = product(rng, kind)
    steps = plan(lambda a, b, u, v: (-u, (u + v) * multiply(a, b)), *arrays).steps
    (operations,) = [step.operations for step in steps if "neg" in step.operations]
    assert not {"matmul", "conv"} & set(operations)


def mish_gradient(rng):
    def mish(x, w, bias):
        y = dnn.linear(x, w, bias)
        return y * dnn.tanh(dnn.softplus(y))

    arrays = (normal(rng, shape, "float16", scale=0.3) for shape in ((5, 32), (4, 32), (4,), (5, 4)))
    return lambda x, w, bias, dy: dnn.vjp(mish, x, w, bias)[1](dy), *arrays


@pytest.mark.planning
def test_no_step_has_a_cast_that_converts_nothing(rng):
    """The step holds its values in float32 already."""
    _, x, w, *_ = product(rng, "conv2d")
    calls = calls_of(lambda x, w: dnn.sigmoid(dnn.conv2d(x, w).float() * 2).half(), [x, w], strategy=FUSING)
    calls = [call for call in calls if call.kind == "backend"]
    pointwise = [operation for call in calls for operation in call.choice.graph if operation.get("pw_descriptor")]
    assert pointwise
    for operation in pointwise:
        if operation.get("pw_descriptor").get("mode").name == "IDENTITY":
            assert operation.get("xdesc").get("data_type") != operation.get("ydesc").get("data_type")


def test_the_gradient_of_mish_after_a_product(run, rng):
    function, x, w, bias, dy = mish_gradient(rng)
    y = x.values @ w.values.T + bias.values
    factor = np.tanh(np.logaddexp(0, y))
    slope = dy.values * (factor + y * (1 - factor**2) * reference.sigmoid(y))
    gradients = run(function, x, w, bias, dy)
    check(gradients, [slope @ w.values, slope.T @ x.values, slope.sum(0)], "float16", tolerance=5e-3)


def gate(rng, dtype, image, activation):
    """As in a squeeze-and-excitation block."""

    def function(x, w, bias):
        return activation(getattr(dnn, f"conv{len(image)}d")(x, w, bias))

    return function, *(normal(rng, shape, dtype, scale=0.3) for shape in ((8, 32, *image), (16, 32, *image), (16,)))


PIXELS = pytest.mark.parametrize("image", [(1,), (1, 1), (1, 1, 1)], ids=str)


@PIXELS
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("activation", [dnn.sigmoid, dnn.relu])
def test_a_batch_of_single_pixels(run, rng, dtype, image, activation):
    call = gate(rng, dtype, image, activation)
    check(run(*call), interpret(*call).values, dtype)


@pytest.mark.planning
@PIXELS
def test_they_stay_fused_and_have_their_channels_last(rng, image):
    function, *arrays = gate(rng, "float16", image, dnn.sigmoid)
    (call,) = calls_of(function, arrays, strategy=FUSING)
    assert [call.choice.graph[0].get(name).get("strides")[-1] for name in "xwy"] == [32, 32, 16]


def test_so_does_their_gradient(run, rng):
    w, dy = normal(rng, (8, 32, 1, 1), "float16"), normal(rng, (3, 8, 1, 1), "float16")
    dx = run(lambda w, dy: abs(dnn.conv_backward_data((3, 32, 1, 1), w, dy)), w, dy)
    check(dx, abs(reference.conv_backward_data((3, 32, 1, 1), w.values, dy.values)), "float16")


def test_the_gradient_of_a_depthwise_filter_is_summed_in_float32(run, rng):
    x, dy = (normal(rng, (64, 16, 32, 32), "float16", "channels_last") for _ in range(2))
    dw = run(lambda x, dy: dnn.conv_backward_filter(x, (16, 1, 3, 3), dy, padding=1, groups=16), x, dy)
    expected = reference.conv_backward_filter(x.values, (16, 1, 3, 3), dy.values, padding=1, groups=16)
    check(dw, expected, "float16", tolerance=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("dtype", "size", "groups", "tolerance"),
    [("float32", 5, 1, 2e-5), ("float16", 3, 16, 1e-3), ("bfloat16", 3, 16, 5e-3)],
)
def test_no_engine_loses_digits_in_the_gradient_of_a_filter(rng, layout, dtype, size, groups, tolerance):
    x, dy = (normal(rng, (64, 16, 32, 32), dtype, layout) for _ in range(2))
    shape, how = (16, 16 // groups, size, size), {"padding": size // 2, "groups": groups}
    expected = reference.conv_backward_filter(x.values, shape, dy.values, **how)

    def gradient(x, dy):
        return dnn.conv_backward_filter(x, shape, dy, **how)

    (call,) = [call for call in calls_of(gradient, [x, dy], target=None) if "conv_backward_filter" in call.operations]
    faults = {}
    for engine in sorted({rival.index for rival in call.choice.rivals()}):
        with dnn.options(engine=engine):
            faults[engine] = mismatch(execute(gradient, x, dy), expected, dtype, tolerance=tolerance)
    assert faults
    assert not any(faults.values()), faults


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (lambda y: dnn.leaky_relu(y, 0.25), lambda y: np.where(y > 0, y, y / 4)),
        (lambda y: dnn.elu(y, 0.5), lambda y: reference.elu(y, 0.5)),
        (lambda y: dnn.hardtanh(y, 0.0, 0.5), lambda y: np.clip(y, 0, 0.5)),
    ],
    ids=["leaky_relu", "elu", "hardtanh"],
)
def test_an_activation_after_a_product_keeps_its_parameters(run, rng, activation, expected, has_bias, dtype):
    x, w, bias = (normal(rng, shape, dtype, scale=0.5) for shape in ((8, 16), (16, 16), (16,)))
    y = run(lambda x, w, bias: activation(x @ w + bias if has_bias else x @ w), x, w, bias)
    check(y, expected(x.values @ w.values + bias.values * has_bias), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_convolution_with_two_results(rng, layout):
    x, w = (normal(rng, shape, "float32", layout, scale=0.2) for shape in ((4, 64, 28, 28), (128, 64, 3, 3)))
    bias = normal(rng, (128,), "float32")

    def function(x, w, bias):
        y = dnn.conv2d(x, w, bias, padding=1)
        return y, dnn.relu(y), dnn.elu(y)

    y = reference.conv(x.values, w.values, 1, 1) + bias.values[:, None, None]
    check(execute(function, x, w, bias), [y, np.maximum(y, 0), reference.elu(y, 1.0)], "float32")


def test_a_dot_product_scales_a_matrix(run, rng):
    u, v, w = (normal(rng, shape, "float32") for shape in ((8,), (8,), (3, 4)))
    check(run(lambda u, v, w: w * (u @ v), u, v, w), w.values * (u.values @ v.values), "float32")


def test_a_cat_of_the_same_arrays_many_times(run, rng):
    """Their addresses are more than one launch takes."""
    x, y = (normal(rng, (3,), "float32") for _ in range(2))
    check(run(lambda x, y: dnn.cat([x, y] * 600), x, y), np.tile([*x.values, *y.values], 600), "float32")
