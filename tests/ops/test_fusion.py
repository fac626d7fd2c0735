"""The graphs that must be a single step."""

import numpy as np
import pytest
from support import reference
from support.interpreter import saturated
from support.running import array, channels_last, check, normal, plan

import cudnn_cy as dnn

LAYOUTS = ["contiguous", "channels_last"]


def gate(rng, dtype, layout):
    a, b, c = arrays = [normal(rng, (4, 16, 9, 7), dtype, layout) for _ in range(3)]
    return lambda a, b, c: dnn.sigmoid(a + b * c), arrays, reference.sigmoid(a.values + b.values * c.values)


def residual(rng, dtype, layout):
    x, w, skip = (normal(rng, shape, dtype, layout) for shape in [(4, 16, 9, 7), (32, 16, 3, 3), (4, 32, 9, 7)])
    bias = normal(rng, 32, dtype)
    y = reference.relu(reference.conv(x.values, w.values, padding=1) + bias.values[:, None, None] + skip.values)
    return lambda x, w, bias, skip: dnn.relu(dnn.conv2d(x, w, bias, padding=1) + skip), [x, w, bias, skip], y


def quantized(rng, dtype, product):
    """Small integers and scales that are powers of two: every sum is exact, so only the last rounding is at stake."""
    shapes = [(2, 32, 8, 8), (32, 32, 3, 3)] if product == "conv" else [(64, 128), (32, 128)]
    x, w = (array(rng.integers(-4, 5, shape), dtype, channels_last(len(shape))) for shape in shapes)
    channels = (32, 1, 1) if product == "conv" else (32,)
    scale = array(2.0 ** rng.integers(-3, 3, channels), "float32")
    bias = array(rng.integers(-80, 80, channels) / 8, "float32")

    def function(x, w, scale, bias):
        y = dnn.conv2d(x, w, padding=1) if product == "conv" else dnn.linear(x, w)
        return dnn.cast(dnn.relu(y * scale + bias), dtype)

    y = reference.conv(x.values, w.values, padding=1) if product == "conv" else x.values @ w.values.T
    expected = saturated(reference.relu(y * scale.values + bias.values), dtype)
    assert np.any(expected < y * scale.values + bias.values - 50), "nothing saturates"
    return function, [x, w, scale, bias], expected


CASES = [(case, dtype, layout) for case in (gate, residual) for dtype in ("float16", "float32") for layout in LAYOUTS]
CASES += [(quantized, "int8", "conv"), (quantized, "float8_e4m3fn", "conv"), (quantized, "float8_e4m3fn", "matmul")]
each_case = pytest.mark.parametrize(("case", "dtype", "variant"), CASES)


@pytest.mark.planning
@each_case
def test_is_one_step(rng, case, dtype, variant):
    function, arrays, _ = case(rng, dtype, variant)
    planned = plan(function, *arrays)
    assert len(planned.steps) == 1, planned.explain()


@pytest.mark.gpu
@each_case
def test_is_one_step_on_this_gpu(rng, case, dtype, variant):
    function, arrays, _ = case(rng, dtype, variant)
    planned = dnn.fuse(function).compile(*(x.on_gpu() for x in arrays))
    assert len(planned.steps) == 1, planned.explain()


@each_case
def test_numbers(run, rng, case, dtype, variant):
    function, arrays, expected = case(rng, dtype, variant)
    check(run(function, *arrays), expected, dtype)
