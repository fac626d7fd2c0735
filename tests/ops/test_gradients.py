"""Every gradient rule of the IR, against finite differences."""

import math

import numpy as np
import pytest
from support import reference
from support.interpreter import evaluate
from support.running import array, normal, trace

import cudnn_cy as dnn
from cudnn_cy._ir.gradients import backward
from cudnn_cy._ir.graph import ancestors
from cudnn_cy._ir.leaves import input_array
from cudnn_cy._ir.pointwise import GRADIENTS

ONE, TWO = [(3, 4)], [(2, 3, 4), (3, 1)]
WINDOW = {"stride": (2, 1), "padding": ((1, 0), 1), "dilation": (1, 2), "groups": 2}
X, W, Y = (2, 4, 4, 3), (2, 2, 2, 2), (2, 2, 2, 3)

CASES = {
    name: (getattr(dnn, name), ONE)
    for names in (
        ["abs", "neg", "ceil", "floor", "trunc", "sign", "square", "reciprocal", "exp", "sin", "cos", "tan", "erf"],
        ["tanh", "sigmoid", "relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "hardtanh", "hardswish"],
        ["sum", "mean", "prod", "amax", "amin", "norm", "var", "std", "flatten", "contiguous"],
    )
    for name in names
}
CASES |= {
    name: (getattr(dnn, name), TWO)
    for name in ["add", "sub", "mul", "div", "maximum", "minimum", "fmod", "remainder", "atan2", "add_square"]
}
CASES |= {
    "log": (lambda x: dnn.log(abs(x)), ONE),
    "sqrt": (lambda x: dnn.sqrt(abs(x)), ONE),
    "rsqrt": (lambda x: dnn.rsqrt(abs(x)), ONE),
    "pow": (lambda a, b: abs(a) ** b, TWO),
    "powers": (lambda x: x**3 + x**5 + 2.0**x, ONE),
    "gelu tanh": (lambda x: dnn.gelu(x, "tanh"), ONE),
    "softplus": (lambda x: dnn.softplus(x, 2.0, 1.0), ONE),
    "relu_backward": (dnn.relu_backward, ONE * 2),
    "gelu_backward": (dnn.gelu_backward, ONE * 2),
    "where": (lambda a, b: dnn.where(a > 0, a, b), TWO),
    "clamp": (lambda a, b: dnn.clamp(a, b, 1.0), TWO),
    "cast": (lambda x: x.float().double(), ONE),
    "prod of a zero": (lambda x: (x - x[0, 0]).prod(1), ONE),
    "norms": (lambda x: sum(dnn.vector_norm(x, order, 0) for order in (1, 3, math.inf, -math.inf)), ONE),
    "views": (lambda x: x.permute(2, 0, 1).reshape(4, 6)[::-2, None, 1::2].expand(2, 3, 3), TWO[:1]),
    "cat": (lambda a, b: dnn.cat([a[0], b, a[1]], 1), TWO),
    "conv": (lambda x, w, b: dnn.conv2d(x, w, b, **WINDOW, mode="convolution"), [X, W, (2,)]),
    "conv_backward_data": (lambda w, dy: dnn.conv_backward_data(X, w, dy, **WINDOW), [W, Y]),
    "conv_backward_filter": (lambda x, dy: dnn.conv_backward_filter(x, W, dy, **WINDOW), [X, Y]),
    "conv_transpose": (lambda x, w: dnn.conv_transpose1d(x, w, output_padding=2, dilation=3), [(2, 3), (2, 1, 2)]),
    "matmul": (dnn.matmul, [(2, 1, 3, 4), (3, 4, 2)]),
    "matmul of vectors": (dnn.matmul, [(4,), (4,)]),
    "linear": (dnn.linear, [(2, 3, 4), (5, 4), (5,)]),
}


def gradients(function, arrays, rng):
    inputs, y = trace(function, arrays)
    cotangent, dy = input_array(y.shape, y.dtype), rng.standard_normal(y.shape)
    bindings = {value: x.values for value, x in zip(inputs, arrays, strict=True)}
    return inputs, y, dy, evaluate(backward([y], [cotangent], inputs), {**bindings, cotangent: dy})


@pytest.mark.parametrize("name", CASES)
def test_against_finite_differences(rng, name):
    function, shapes = CASES[name]
    arrays = [normal(rng, shape) for shape in shapes]
    inputs, y, dy, actual = gradients(function, arrays, rng)
    expected = reference.gradients(
        lambda *xs: evaluate([y], dict(zip(inputs, xs, strict=True)))[0], [x.values for x in arrays], dy
    )
    for found, numerical in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found, numerical, rtol=1e-6, atol=1e-7, strict=True)


def test_every_pointwise_rule_is_among_the_cases(rng):
    results = [trace(function, [normal(rng, shape) for shape in shapes])[1] for function, shapes in CASES.values()]
    assert {node.name for node in ancestors(results)} >= set(GRADIENTS) - {"checked"}  # of integers alone


@pytest.mark.parametrize(
    ("function", "shares"),
    [
        (dnn.relu, [0, 0, 1, 1]),
        (dnn.abs, [-1, 0, 1, 1]),
        (dnn.hardtanh, [0, 1, 0, 0]),
        (lambda x: dnn.clamp(x, 0, 1), [0, 1, 1, 1]),
        (lambda x: dnn.maximum(x, 0), [0, 0.5, 1, 1]),
        (dnn.amax, [0, 0, 0.5, 0.5]),
        (lambda x: dnn.norm(x * 0), [0, 0, 0, 0]),
        (lambda x: dnn.std(x[2:]), [0, 0, 0, 0]),
    ],
)
def test_at_kinks(rng, function, shares):
    *_, dy, (actual,) = gradients(function, [array([-1, 0, 1, 1], "float64")], rng)
    np.testing.assert_array_equal(actual, dy * shares)


def test_of_an_empty_batch(rng):
    for function, shapes in [(dnn.conv2d, [(0, 5, 6, 8), (3, 5, 5, 6)]), (dnn.matmul, [(2, 3, 0), (0, 4)])]:
        *_, actual = gradients(function, [normal(rng, shape) for shape in shapes], rng)
        for found, shape in zip(actual, shapes, strict=True):
            np.testing.assert_array_equal(found, np.zeros(shape), strict=True)
