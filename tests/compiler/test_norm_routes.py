"""Which steps normalization takes, and that fusing it changes no result."""

import numpy as np
import pytest
from support import interpreter
from support.running import array, normal, plan, trace

import cudnn_cy as dnn
from cudnn_cy._compiler import rewrite
from cudnn_cy._ir import norm_relu
from cudnn_cy._ir.graph import Program


def operands(layout="channels_last", dtype="float16"):
    rng = np.random.default_rng(0)
    images = [normal(rng, (4, 16, 5, 7), dtype, layout) for _ in range(3)]
    return [*images, *(array(rng.uniform(0.5, 2, 16), "float32") for _ in range(4))]


def training_step(tail):
    def step(x, z, dy, w, b, mean, variance):
        def forward(x, z, w, b):
            return tail(dnn.batch_norm(x, mean, variance, w, b, True), z, mean)

        y, pullback = dnn.vjp(forward, x, z, w, b)
        return y, *pullback(dy)

    return step


def names(function, *arrays):
    return [name for step in plan(function, *arrays).steps for name in step.operations if name != "fill"]


@pytest.mark.planning
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        (lambda y, z, mean: y, ["batch_norm", "batch_norm_backward"]),
        (lambda y, z, mean: dnn.relu(y), ["batch_norm_relu", "relu_batch_norm_backward"]),
        (lambda y, z, mean: dnn.relu(y + z), ["batch_norm_add_relu", "relu_batch_norm_backward"]),
    ],
)
def test_one_step_each_way_with_the_running_statistics(tail, expected, dtype):
    assert names(training_step(tail), *operands(dtype=dtype)) == expected


@pytest.mark.planning
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_one_step_each_way_over_the_last_axis(name):
    def step(x, dy, w):
        y, pullback = dnn.vjp(lambda x, w: getattr(dnn, name)(x, 7, w), x, w)
        return y, pullback(dy)

    assert names(step, *operands("contiguous")[:2], array(np.ones(7), "float16")) == [name, f"{name}_backward"]


@pytest.mark.parametrize(
    ("tail", "is_fused"),
    [
        (lambda y, z, mean: dnn.relu(y), True),
        (lambda y, z, mean: dnn.relu(dnn.tanh(z) + y), True),
        (lambda y, z, mean: dnn.relu(y + z) + y, False),
        (lambda y, z, mean: dnn.relu(y + z[0]), False),
        (lambda y, z, mean: dnn.relu(y + z * mean.reshape(16, 1, 1).to("float16")), False),
    ],
)
def test_fusion_keeps_the_results(tail, is_fused):
    arrays = operands()
    inputs, results = trace(lambda *xs: (*training_step(tail)(*xs), *xs[-2:]), arrays)
    after = rewrite.simplify(Program(tuple(inputs), tuple(results)))
    assert any(node.op is norm_relu.NORM_RELU for node in after.nodes()) == is_fused
    bindings = {value: x.values for value, x in zip(inputs, arrays, strict=True)}
    for actual, expected in zip(*(interpreter.evaluate(v, bindings) for v in (after.outputs, results)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_composed_bits_are_the_sign_bits():
    x = operands()[0]
    (value,), _ = trace(lambda x: x, [x])
    bits = interpreter.evaluate([norm_relu.composed_bits(value), norm_relu.SIGN_BITS(value)], {value: x.values})
    np.testing.assert_array_equal(*bits)
