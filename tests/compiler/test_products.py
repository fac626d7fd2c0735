"""The routes of convolutions and matmuls: each gives the right numbers, and is taken where it should be."""

import numpy as np
import pytest
from support import reference
from support.running import array, check, normal, plan

import cudnn_cy as dnn
from cudnn_cy._compiler.passes import costs


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(costs, "HOST_BOUND_PRODUCTS", 0)


def with_gradients(rank, **window):
    def function(x, w, dy):
        y, pullback = dnn.vjp(lambda x, w: getattr(dnn, f"conv{rank}d")(x, w, **window), x, w)
        return [y, *pullback(dy)]

    return function


CONVOLUTIONS = {
    "pixels": ((2, 16, 5, 6), (24, 16, 1, 1), {}),
    "single pixels": ((5, 16, 1, 1), (7, 16, 1, 1), {}),
    "stem": ((2, 3, 9, 10), (16, 3, 3, 3), {"stride": 2, "padding": 1}),
    "patches": ((2, 3, 9, 12), (8, 3, 4, 4), {"stride": 4}),
    "odd channels": ((2, 11, 6, 6), (3, 11, 3, 3), {"padding": 1}),
    "padded groups": ((2, 168, 4, 5), (168, 24, 3, 3), {"groups": 7, "padding": 1}),
    "packed groups": ((1, 132, 5, 5), (66, 12, 3, 3), {"groups": 11, "stride": 2}),
    "dense groups": ((2, 36, 9), (18, 6, 3), {"groups": 6}),
    "depthwise 1-D": ((2, 8, 21), (16, 1, 4), {"groups": 8, "stride": 3, "padding": 5, "dilation": 2}),
    "depthwise 2-D": ((2, 8, 7, 7), (8, 1, 3, 3), {"groups": 8, "stride": 2, "padding": 1}),
    "depthwise 3-D": ((2, 8, 4, 5, 6), (8, 1, 3, 2, 3), {"groups": 8, "padding": 1}),
}


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_and_its_gradients(run, rng, name, dtype, layout):
    image, filters, window = CONVOLUTIONS[name]
    x, w = normal(rng, image, dtype, layout), normal(rng, filters, dtype)
    y = reference.conv(x.values, w.values, **window)
    dy = normal(rng, y.shape, dtype, layout)
    dx = reference.conv_backward_data(image, w.values, dy.values, **window)
    dw = reference.conv_backward_filter(x.values, filters, dy.values, **window)
    check(run(with_gradients(len(image) - 2, **window), x, w, dy), [y, dx, dw], dtype)


@pytest.mark.planning
@pytest.mark.parametrize(
    ("name", "engine"),
    [*((name, "cublasLtMatmul") for name in ("pixels", "stem", "patches")), ("depthwise 3-D", None)],
)
def test_a_convolution_that_cudnn_is_slow_at_runs_elsewhere(rng, name, engine):
    image, filters, window = CONVOLUTIONS[name]
    x, w = normal(rng, image, "float16", "channels_last"), normal(rng, filters, "float16")
    assert plan(lambda x, w: getattr(dnn, f"conv{len(image) - 2}d")(x, w, **window), x, w).steps[-1].engine == engine


# Each with its reference, and the steps that it takes in float16.
EPILOGUES = {
    "bias and skip": (lambda y, b, s: s + (y + b), None, ["matmul + add + add"]),
    "scales": (lambda y, b, s: y * 0.5 + s * 2, None, ["matmul + mul + mul + add"]),
    "relu": (
        lambda y, b, s: dnn.relu(y + b + s),
        lambda y, b, s: np.maximum(y + b + s, 0),
        ["matmul + add + add + relu"],
    ),
    "gelu": (
        lambda y, b, s: dnn.gelu(y + b, approximate="tanh"),
        lambda y, b, s: (y + b) * reference.sigmoid(1.5957691216057308 * (y + b + 0.044715 * (y + b) ** 3)),
        ["matmul + add + gelu_tanh"],
    ),
    "another activation": (lambda y, b, s: dnn.tanh(y + b), lambda y, b, s: np.tanh(y + b), ["matmul + add", "tanh"]),
    "a computed skip": (lambda y, b, s: y + s * s, None, ["matmul", "mul + add"]),
}


def linear_operands(rng, dtype):
    return [normal(rng, shape, dtype, scale=0.5) for shape in ((3, 16, 32), (24, 32), (24,), (3, 16, 24))]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue(run, rng, name, dtype):
    (epilogue, expected, _), operands = EPILOGUES[name], linear_operands(rng, dtype)
    x, w, *others = (each.values for each in operands)
    y = run(lambda x, w, *others: epilogue(dnn.linear(x, w), *others), *operands)
    check(y, (expected or epilogue)(x @ w.T, *others), dtype)


@pytest.mark.planning
@pytest.mark.parametrize("name", EPILOGUES)
def test_is_fused_where_that_saves_a_pass(rng, name):
    epilogue, _, titles = EPILOGUES[name]
    operands = (normal(rng, shape, "float16") for shape in ((4, 128, 32), (64, 32), (64,), (4, 128, 64)))
    planned = plan(lambda x, w, *others: epilogue(dnn.linear(x, w), *others), *operands)
    assert [step.title for step in planned.steps] == titles, planned.explain()


@pytest.mark.parametrize(("rows", "depth", "columns"), [(130, 131, 137), (136, 196, 129)])
def test_misaligned_and_transposed_matrices(run, rng, rows, depth, columns):
    shapes = (2, depth, rows), (columns, depth), (2, columns, rows)
    x, w, skip = (normal(rng, shape, "bfloat16") for shape in shapes)
    y = x.values.swapaxes(1, 2) @ w.values.T
    results = run(lambda x, w, skip: [dnn.linear(x.mT, w), skip + dnn.linear(x.mT * 2, w).mT], x, w, skip)
    check(results, [y, skip.values + 2 * y.swapaxes(1, 2)], "bfloat16")


def linear_and_gradients(x, w, bias, dy):
    y, pullback = dnn.vjp(lambda x, w: dnn.linear(x, w, bias), x, w)
    return [y, *pullback(dy)]


def layer_operands(rng, rows, depth, columns):
    shapes = (*rows, depth), (columns, depth), (columns,), (*rows, columns)
    return [normal(rng, shape, "bfloat16") for shape in shapes]


ODD_LAYERS = [
    ((136,), 128, 131),
    ((4, 136), 128, 131),
    ((2, 136), 128, 131),
    ((3, 1, 47), 128, 131),
    ((131,), 133, 131),
    ((136, 1), 130, 136),
]


@pytest.mark.parametrize(("rows", "depth", "columns"), ODD_LAYERS)
def test_a_linear_layer_of_odd_sizes(run, rng, rows, depth, columns):
    x, w, bias, dy = operands = layer_operands(rng, rows, depth, columns)
    dw = dy.values.reshape(-1, columns).T @ x.values.reshape(-1, depth)
    expected = [x.values @ w.values.T + bias.values, dy.values @ w.values, dw]
    check(run(linear_and_gradients, *operands), expected, "bfloat16")


@pytest.mark.planning
@pytest.mark.parametrize(("rows", "depth", "columns"), [((5, 136), 128, 131), ((701,), 133, 131), ((680,), 130, 136)])
def test_is_padded_once_for_all_its_products(rng, rows, depth, columns):
    planned = plan(linear_and_gradients, *layer_operands(rng, rows, depth, columns))
    arrays = [x for step in planned.steps if step.kind == "fixed" for x in (*step.inputs, *step.outputs)]
    odd = [str(size) for size in (depth, columns) if size % 8]
    assert not [x for x in arrays for size in odd if size in x], planned.explain()
    copies = [step for step in planned.steps if step.kind == "generic" and any("dy " in x for x in step.inputs)]
    assert len(copies) <= 1, planned.explain()


def test_padding_adds_no_nan_beside_an_infinity(run, rng):
    x, w = (np.abs(rng.standard_normal(shape)) + 0.5 for shape in ((136, 131), (133, 131)))
    x[3, 130] = w[132, 0] = np.inf
    x, w = array(x, "float16"), array(w, "float16")
    check(run(dnn.linear, x, w), (x.values[:, None] * w.values).sum(2), "float16")


@pytest.mark.planning
@pytest.mark.parametrize("tokens", [136, 137])
def test_a_transposed_residual_stream_turns_once(rng, tokens):
    """As after the patches of an image with the channels first."""

    def blocks(x, w):
        x = x.mT
        for _ in range(4):
            x = x + dnn.linear(dnn.layer_norm(x, (64,)), w)
        return dnn.layer_norm(x, (64,)).sum(1)

    planned = plan(blocks, normal(rng, (2, 64, tokens), "float16"), normal(rng, (64, 64), "float16"))
    kinds = [step.engine_kind for step in planned.steps if "layer_norm" in step.operations]
    assert kinds.count("generated rows kernel") >= 4, planned.explain()


def siblings(rng):
    weights = [rng.standard_normal((n, 32)).astype(np.float32) for n in (16, 8, 24)]
    biases = [rng.standard_normal(len(w)).astype(np.float32) for w in weights]
    constants = [list(map(dnn.constant, pair)) for pair in zip(weights, biases, strict=True)]
    return lambda x: [dnn.tanh(dnn.linear(x, *pair)) for pair in constants], zip(weights, biases, strict=True)


def test_linear_layers_that_share_an_input(run, rng):
    (function, parameters), x = siblings(rng), normal(rng, (2, 5, 32), "float32")
    check(run(function, x), [np.tanh(x.values @ w.T + b) for w, b in parameters], "float32")


@pytest.mark.planning
def test_are_one_product(rng):
    steps = plan(siblings(rng)[0], normal(rng, (2, 5, 32), "float32")).steps
    assert [step.title for step in steps if step.kind != "generic"] == ["matmul + add"]


def scaled(rng, size):
    w, b = (rng.standard_normal(shape).astype(np.float16) / 64 for shape in ((16, 32), (16,)))
    scale = (rng.uniform(1, 2, 16) * size).astype(np.float16)
    constants = list(map(dnn.constant, (w, b, scale)))
    return lambda x: dnn.linear(x, *constants[:2]) * constants[2], lambda x: (x @ w.T + b) * scale


@pytest.mark.parametrize("size", [1, 1e-5])
def test_a_constant_scale(run, rng, size):
    (function, expected), x = scaled(rng, size), array(rng.standard_normal((8, 32)) * 4000, "float16")
    check(run(function, x), expected(x.values), "float16")


@pytest.mark.planning
@pytest.mark.parametrize(("size", "steps"), [(1, 1), (1e-5, 2)])
def test_is_folded_unless_the_weights_would_underflow(rng, size, steps):
    assert len(plan(scaled(rng, size)[0], normal(rng, (8, 32), "float16")).steps) == steps


def test_a_network_whose_channels_are_rounded(run, rng):
    shapes = (2, 3, 9, 9), (10, 3, 5, 5), (12, 10, 3, 3), (3, 12, 3, 3)
    x, *weights = (normal(rng, shape, "float16", scale=0.3) for shape in shapes)

    def function(x, a, b, c):
        y, pullback = dnn.vjp(lambda x, b: dnn.conv2d(dnn.conv2d(dnn.conv2d(x, a), b), c), x, b)
        return [y, *pullback(1.0)]

    a, b, c = (w.values for w in weights)
    hidden = reference.conv(x.values, a)
    y = reference.conv(reference.conv(hidden, b), c)
    dy = reference.conv_backward_data((2, 12, 3, 3), c, np.ones(y.shape))
    dx = reference.conv_backward_data(x.shape, a, reference.conv_backward_data(hidden.shape, b, dy))
    check(run(function, x, *weights), [y, dx, reference.conv_backward_filter(hidden, b.shape, dy)], "float16")


def test_a_densely_connected_block(run, rng):
    x, bias = (
        normal(rng, (2, 8, 3, 3), "float32", "channels_last"),
        rng.standard_normal((2, 8, 3, 3)).astype(np.float32),
    )

    def block(x, cat, tanh, given):
        features = [x, given]
        for _ in range(5):
            features.append(tanh(cat(features, 1).reshape(2, -1, 8, 3, 3).sum(1)))
        return [cat(features, 1), cat(features[:5], 1)]

    results = run(lambda x: block(x, dnn.cat, dnn.tanh, dnn.constant(bias)), x)
    check(results, block(x.values, np.concatenate, np.tanh, bias), "float32")
