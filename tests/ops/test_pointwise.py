"""Every elementwise function in every float type, on ordinary numbers and on NaN, infinities and large ones."""

import itertools
import math

import numpy as np
import pytest
from support import reference
from support.interpreter import erf
from support.running import FLOATS, array, check, execute, interpret, normal

import cudnn_cy as dnn
from cudnn_cy import bindings

# Exact in every float type.
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 2.0, -3.0, 0.5, 30.0, -30.0, 96.0, -96.0, 8192.0, -8192.0]
GELU_SCALE = math.sqrt(2 / math.pi)


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(GELU_SCALE * (x + 0.044715 * x**3)))


UNARY = {
    "rounding": {
        "abs": (dnn.abs, np.abs),
        "neg": (dnn.neg, np.negative),
        "ceil": (dnn.ceil, np.ceil),
        "floor": (dnn.floor, np.floor),
        "trunc": (dnn.trunc, np.trunc),
        "sign": (dnn.sign, lambda x: np.sign(np.nan_to_num(x))),
        "clone": (dnn.clone, np.copy),
    },
    "powers": {
        "sqrt": (dnn.sqrt, np.sqrt),
        "rsqrt": (dnn.rsqrt, lambda x: 1 / np.sqrt(x)),
        "reciprocal": (dnn.reciprocal, np.reciprocal),
        "square": (dnn.square, np.square),
        "cube": (lambda x: x**3, lambda x: x**3),
        "power 5": (lambda x: x**5, lambda x: x**5),
        "power 1.5": (lambda x: x**1.5, lambda x: x**1.5),
    },
    "transcendental": {
        "exp": (dnn.exp, np.exp),
        "log": (dnn.log, np.log),
        "sin": (dnn.sin, np.sin),
        "cos": (dnn.cos, np.cos),
        # In a form without poles, near which float32 has few right digits.
        "tan": (lambda x: 1 / (dnn.tan(x) + 1 / dnn.tan(x)), lambda x: np.sin(x) * np.cos(x)),
        "erf": (dnn.erf, erf),
    },
    "rectifiers": {
        "relu": (dnn.relu, reference.relu),
        "relu6": (dnn.relu6, lambda x: np.clip(x, 0, 6)),
        "leaky_relu": (lambda x: dnn.leaky_relu(x, 0.25), lambda x: np.where(x > 0, x, x / 4)),
        "hardtanh": (dnn.hardtanh, lambda x: np.clip(x, -1, 1)),
        "hardsigmoid": (dnn.hardsigmoid, lambda x: np.clip(x + 3, 0, 6) / 6),
        "hardswish": (dnn.hardswish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
        "clamp": (lambda x: dnn.clamp(x, -0.5, 2), lambda x: np.clip(x, -0.5, 2)),
    },
    "activations": {
        "sigmoid": (dnn.sigmoid, reference.sigmoid),
        "tanh": (dnn.tanh, np.tanh),
        "elu": (lambda x: dnn.elu(x, 0.5), lambda x: reference.elu(x, 0.5)),
        "gelu": (dnn.gelu, lambda x: x / 2 * (1 + erf(x / math.sqrt(2)))),
        "gelu tanh": (lambda x: dnn.gelu(x, approximate="tanh"), gelu_tanh),
        "silu": (dnn.silu, lambda x: x * reference.sigmoid(x)),
        "softplus": (lambda x: dnn.softplus(x, 2, 5), lambda x: np.where(2 * x > 5, x, np.logaddexp(0, 2 * x) / 2)),
    },
}
BINARY = {
    "arithmetic": {
        "add": (dnn.add, np.add),
        "sub": (lambda a, b: dnn.sub(a, b, alpha=2), lambda a, b: a - 2 * b),
        "mul": (dnn.mul, np.multiply),
        "div": (dnn.div, np.divide),
        "add_square": (dnn.add_square, lambda a, b: a + b * b),
        "maximum": (dnn.maximum, np.maximum),
        "minimum": (dnn.minimum, np.minimum),
    },
    "others": {
        "fmod": (dnn.fmod, np.fmod),
        "remainder": (dnn.remainder, np.remainder),
        "floor_divide": (dnn.floor_divide, np.floor_divide),
        "pow": (dnn.pow, np.power),
        "atan2": (dnn.atan2, np.arctan2),
        "where": (lambda a, b: dnn.where(a > b, a, b), lambda a, b: np.where(a > b, a, b)),
    },
}
PREDICATES = {
    "eq": (dnn.eq, np.equal),
    "ne": (dnn.ne, np.not_equal),
    "gt": (dnn.gt, np.greater),
    "ge": (dnn.ge, np.greater_equal),
    "lt": (dnn.lt, np.less),
    "le": (dnn.le, np.less_equal),
    "logical_and": (dnn.logical_and, np.logical_and),
    "logical_or": (dnn.logical_or, np.logical_or),
    "logical_xor": (dnn.logical_xor, np.logical_xor),
    "logical_not": (lambda a, b: dnn.logical_not(a), lambda a, b: np.logical_not(a)),
    "isnan": (lambda a, b: dnn.isnan(a), lambda a, b: np.isnan(a)),
}
BACKWARD = {
    "relu": (dnn.relu_backward, reference.relu),
    "leaky_relu": (lambda dy, x: dnn.leaky_relu_backward(dy, x, 0.25), UNARY["rectifiers"]["leaky_relu"][1]),
    "tanh": (dnn.tanh_backward, np.tanh),
    "sigmoid": (dnn.sigmoid_backward, reference.sigmoid),
    "elu": (lambda dy, x: dnn.elu_backward(dy, x, 0.5), UNARY["activations"]["elu"][1]),
    "gelu": (dnn.gelu_backward, UNARY["activations"]["gelu"][1]),
    "gelu tanh": (lambda dy, x: dnn.gelu_backward(dy, x, "tanh"), gelu_tanh),
    "silu": (dnn.silu_backward, UNARY["activations"]["silu"][1]),
    "softplus": (dnn.softplus_backward, lambda x: np.logaddexp(0, x)),
}


def compare(run, table, arrays, dtype, **limits):
    """All of a table's functions as the outputs of one graph."""
    actual = run(lambda *xs: {name: function(*xs) for name, (function, _) in table.items()}, *arrays)
    with np.errstate(all="ignore"):
        expected = {name: plain(*(x.values for x in arrays)) for name, (_, plain) in table.items()}
    check(actual, expected, dtype, floor=1, **limits)


def pairs(rng, dtype):
    """Every pair of special numbers, and ordinary ones."""
    a, b = (np.concatenate([grid.ravel(), rng.standard_normal(95) * 2]) for grid in np.meshgrid(SPECIAL, SPECIAL))
    return [array(a, dtype), array(b, dtype)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("family", UNARY)
def test_unary(run, rng, family, dtype):
    compare(run, UNARY[family], [array([*SPECIAL, *rng.standard_normal(113) * 2], dtype)], dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("family", BINARY)
def test_binary(run, rng, family, dtype):
    compare(run, BINARY[family], pairs(rng, dtype), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_predicates(run, rng, dtype):
    compare(run, PREDICATES, pairs(rng, dtype), "bool")


@pytest.mark.parametrize("dtype", FLOATS)
def test_backward(run, rng, dtype):
    def differentiated(forward):
        return lambda dy, x: dy * (forward(x + 1e-6) - forward(x - 1e-6)) / 2e-6

    table = {name: (function, differentiated(forward)) for name, (function, forward) in BACKWARD.items()}
    x = array([30, -30, 96, -96, *rng.standard_normal(124) * 2], dtype)
    compare(run, table, [normal(rng, 128, dtype), x], dtype, tolerance=1e-7 if dtype == "float64" else None)


def test_every_mode_of_cudnn_has_a_function():
    renamed = {"max": "maximum", "min": "minimum", "mod": "fmod", "floor_mod": "remainder", "identity": "clone"}
    renamed |= {"neq": "ne", "binary_select": "where"}
    for mode in bindings.PointwiseMode:
        name = mode.name.lower().removeprefix("cmp_").removesuffix("_fwd").replace("_bwd", "_backward")
        name = name.replace("swish", "silu").replace("_approx_tanh", "")
        assert renamed.get(name, name) in dnn.__all__, mode


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integers(run, rng, dtype):
    table = {
        "sum and product": lambda a, b: a * b - a + 3,
        "floor_divide": lambda a, b: a // b,
        "remainder": lambda a, b: a % b,
        "cube": lambda a, b: abs(-b) ** 3,
    }
    top = np.iinfo(dtype).max
    arrays = [array(rng.integers(-top, top, 64), dtype), array(rng.choice([-5, -2, -1, 1, 3, 4], 64), dtype)]
    compare(run, {name: (function, function) for name, function in table.items()}, arrays, dtype)


def test_boolean_operators(run):
    a, b = array([0, 0, 1, 1], "bool"), array([0, 1, 0, 1], "bool")

    def function(a, b):
        return [a & b, a | b, a ^ b, ~a, a + b, a * b, True & b]

    check(run(function, a, b), function(a.values, b.values), "bool")


def test_numbers_on_either_side(run, rng):
    def function(x):
        return [(2 - x) * 0.5 + 1, 3 / (x * x + 1), 2**x, np.float32(1.5) * +x]

    x = normal(rng, (3, 5), "float16")
    check(run(function, x), function(x.values), "float16")


@pytest.mark.parametrize(
    "shapes",
    [
        ((), ()),
        ((2, 5, 3, 7), (2, 5, 1, 1)),
        ((2, 5, 3, 7), (3, 7)),
        ((4, 1, 3), (5, 1)),
        ((2, 1, 2, 1, 2, 1, 2, 3), (3, 1, 2, 1, 2, 1, 3)),
        ((0, 3), (3,)),
        ((70001, 1, 2), (2,)),
    ],
    ids=str,
)
def test_broadcasting(run, rng, shapes):
    a, b = (normal(rng, shape, "float32") for shape in shapes)
    check(run(lambda a, b: dnn.tanh(a) * b, a, b), np.tanh(a.values) * b.values, "float32")


def test_types_are_promoted(run, rng):
    h, f, one = normal(rng, 8, "float16"), normal(rng, 8, "float32"), array(1.5, "float64")
    i = array(rng.integers(1, 9, 8), "int32")

    def function(h, f, one, i):
        return [h + f, h * one, i / 2, i * h, (f > 0) * f]

    expected = function(h.values, f.values, one.values, i.values)
    check(run(function, h, f, one, i), expected, ["float32", "float16", "float32", "float16", "float32"])


def test_cast_rounds_to_even_and_saturates(run):
    x = array([0.5, 1.5, 2.5, -0.5, -1.7, 200.0, -200.0, 1e6], "float32")
    expected = {
        "int8": [0, 2, 2, 0, -2, 127, -128, 127],
        "uint8": [0, 2, 2, 0, 0, 200, 0, 255],
        "int32": [0, 2, 2, 0, -2, 200, -200, 10**6],
        "float8_e4m3fn": [0.5, 1.5, 2.5, -0.5, -1.75, 192, -192, 448],
        "float8_e5m2": [0.5, 1.5, 2.5, -0.5, -1.75, 192, -192, 57344],
        "bool": [True] * 8,
    }
    check(run(lambda x: {name: dnn.cast(x, name) for name in expected}, x), expected, {name: name for name in expected})


def test_to_truncates_and_wraps(run):
    x, i = array([0.5, 1.5, -1.7, 0, 100.9], "float32"), array([1, -1, 127, 128, 300], "int32")
    actual = run(lambda x, i: [x.int(), x.astype(np.int8), i.to("int8"), i.to("uint8"), i.half(), x.bool()], x, i)
    types = ["int32", "int8", "int8", "uint8", "float16", "bool"]
    check(actual, [v.values.astype(dtype) for v, dtype in zip([x, x, i, i, i, x], types, strict=True)], types)


def test_gen_index_and_masked_fill(run, rng):
    x = normal(rng, (2, 5, 5), "float32")
    actual = run(lambda x: [x.masked_fill(dnn.gen_index(x, -1) > dnn.gen_index(x, 1), 0), dnn.gen_index(x, 0)], x)
    check(actual, [np.tril(x.values), np.indices(x.shape)[0]], ["float32", "int32"])


@pytest.mark.gpu
@pytest.mark.parametrize("kept", list(itertools.product((0, 1), repeat=3))[1:-1], ids=str)
def test_every_broadcast_in_every_position(kept):
    """Three operands keep the three axes apart, so that the engine cannot be shown fewer."""
    rng, shape = np.random.default_rng(0), (3, 5, 7)
    x, y = (
        normal(rng, shape, "float32"),
        normal(rng, [n if k else 1 for n, k in zip(shape, kept, strict=True)], "float32"),
    )
    z = normal(rng, (3, 1, 7), "float32")
    results = execute(lambda x, y, z: dnn.where(y > 0, dnn.exp(y) - x * z, y / (x * x + 1)), x, y, z)
    x, y, z = x.values, y.values, z.values
    check(results, np.where(y > 0, np.exp(y) - x * z, y / (x * x + 1)), "float32")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 8, 1, 1), (2, 8, 1, 1), (1, 1, 5, 6)], ids=str)
def test_broadcasts_after_a_convolution(shape):
    rng = np.random.default_rng(0)
    x, w = normal(rng, (2, 8, 5, 6), "float16", "channels_last"), normal(rng, (8, 8, 1, 1), "float16")
    arrays = x, w, normal(rng, shape, "float16")

    def function(x, w, y):
        return dnn.maximum(y, y - dnn.conv2d(x, w))

    check(execute(function, *arrays), interpret(function, *arrays).values, "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [slice(8, 24), slice(0, 32, 2)], ids=str)
def test_gaps_between_rows_and_within_them(columns):
    x = normal(np.random.default_rng(0), (3, 5, 32), "float16")
    check(execute(lambda x: x[:, :4, columns] * 2, x), x.values[:, :4, columns] * 2, "float16")
