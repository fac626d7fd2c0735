"""Pooling, against PyTorch in float64."""

import math

import numpy as np
import pytest
from support.peers.namesakes import agree, second_order
from support.running import FLOATS, array, channels_last, check, normal, plan

import cudnn_cy as dnn

LAYOUTS = ("contiguous", "channels_last")


def random_case(seed):
    """An input with many ties, and the arguments of its windows."""
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    size = rng.integers(1, 5, rank)
    shape = (rng.integers(1, 3), rng.choice([1, 3, 8]), *(size + rng.integers(0, 6, rank)))
    order = [None, channels_last(rank + 2), rng.permutation(rank + 2).tolist()][seed // 12 % 3]
    x = array(rng.integers(-3, 4, shape) / 4, FLOATS[seed % 4], order)
    window = (size.tolist(), rng.integers(1, 4, rank).tolist(), rng.integers(0, size // 2 + 1).tolist())
    return rng, rank, x, window


@pytest.mark.parametrize("seed", range(36))
def test_max(run, seed):
    rng, rank, x, window = random_case(seed)
    ceil_mode = bool(rng.integers(2))
    agree(run, lambda f, x: getattr(f, f"max_pool{rank}d")(x, *window, ceil_mode=ceil_mode), x)


@pytest.mark.parametrize("seed", range(36))
def test_average(run, seed):
    rng, rank, x, window = random_case(seed)
    extra = [bool(rng.integers(2)), bool(rng.integers(2)), *[3] * (rank > 1 and seed % 5 == 0)]
    agree(run, lambda f, x: getattr(f, f"avg_pool{rank}d")(x, *window, *extra), x)


@pytest.mark.parametrize(("rank", "dtype"), [(1, "float64"), (2, "float16"), (3, "float32")])
def test_dilated_max(run, rng, rank, dtype):
    x = array(rng.integers(-3, 4, (3, *[7] * rank)), dtype)
    agree(run, lambda f, x: getattr(f, f"max_pool{rank}d")(x, 3, 2, 1, 2, True), x)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_max_of_integers(run, rng, dtype):
    x = array(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, 3, 4, 6), endpoint=True), dtype)
    agree(run, lambda f, x: f.max_pool2d(x, 3, 2, 1), x)


def test_dilated_average(run, rng):
    def call(f, x):
        if f is dnn:
            return f.avg_pool2d(x, 3, 2, 1, dilation=2)
        return f.conv2d(x, x.new_full((2, 1, 3, 3), 1 / 9), None, 2, 1, 2, 2)

    agree(run, call, normal(rng, (2, 2, 7, 8)))


def with_extremes(rng, dtype, layout):
    x = rng.integers(-2, 3, (2, 8, 6, 7)).astype(float)
    x[0, 0], x[0, 1, :3], x[1, 0, 2, 2:4], x[1, 1, 3, 3] = -math.inf, -math.inf, math.nan, math.inf
    x[0, 2] = -255 * 2.0**120 if dtype == "bfloat16" else np.finfo(dtype).min
    return array(x, dtype, channels_last(4) if layout == "channels_last" else None)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_max_of_nan_and_infinities(run, rng, dtype, layout):
    agree(run, lambda f, x: f.max_pool2d(x, 3, 2, 1), with_extremes(rng, dtype, layout), gradients=False)


@pytest.mark.parametrize(("dtype", "dilation"), [("float16", 1), ("float32", 2)])
def test_indices(run, rng, dtype, dilation):
    x = with_extremes(rng, dtype, "channels_last")
    agree(run, lambda f, x: f.max_pool2d(x, 3, 2, 1, dilation, True, return_indices=True)[1], x, gradients=False)


@pytest.mark.parametrize(
    ("shape", "size", "dtype"),
    [
        ((2, 16, 7, 7), 1, "float16"),
        ((2, 16, 7, 7), 1, "bfloat16"),
        ((2, 3, 150, 160), 1, "float32"),
        ((2, 3, 13, 13), 6, "float32"),
        ((2, 3, 10, 8), (7, 2), "float16"),
        ((2, 3, 5, 11), (8, 4), "float64"),
        ((3, 5, 6), (None, 3), "float32"),
    ],
)
def test_adaptive(run, rng, shape, size, dtype):
    agree(run, lambda f, x: f.adaptive_avg_pool2d(x, size), normal(rng, shape, dtype, "channels_last"))


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(0, 2, 4, 4), (70000, 2, 2, 2), (1, 70000, 2, 2), (1, 2, 140000, 2)])
def test_empty_and_long(run, rng, name, shape, layout):
    if shape[2] > 4 and run.__name__ == "interpret":
        pytest.skip("the interpreter visits each window")
    agree(run, lambda f, x: getattr(f, name)(x, 2), normal(rng, shape, "float32", layout))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_half_sums_in_float32(run, layout):
    x = array(np.full((1, 8, 64, 64), 100.0), "float16", channels_last(4) if layout == "channels_last" else None)
    check(run(lambda x: dnn.avg_pool2d(x, 32), x), np.full((1, 8, 2, 2), 100.0), "float16")


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_second_derivative(run, rng, name):
    agree(run, second_order(lambda f, x: getattr(f, name)(x, 3, 2, 1)), normal(rng, (1, 2, 5, 4)))


@pytest.mark.planning
def test_a_pool_takes_the_activation_before_it(rng):
    def net(x, w):
        return dnn.adaptive_avg_pool2d(dnn.max_pool2d(dnn.relu(dnn.conv2d(x, w)), 3, 2, 1), 1)

    x, w = (normal(rng, shape, "float16", "channels_last") for shape in ((2, 64, 14, 14), (64, 64, 3, 3)))
    assert [step.operations for step in plan(net, x, w).steps] == [("conv",), ("relu", "max_pool", "avg_pool")]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dnn.max_pool1d(x, 3, padding=4), "at most half"),
        (lambda x: dnn.max_pool1d(x, 4), "does not fit"),
        (lambda x: dnn.max_pool1d(x, 2, 1, 1, 4), "wholly in the padding"),
        (lambda x: dnn.max_pool3d(x, 1), "4 or 5 dimensions"),
        (lambda x: dnn.avg_pool2d(x, 1, divisor_override=0), "divisor_override"),
        (lambda x: dnn.avg_pool1d(x, 1, 0), "stride must be at least 1"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(dnn.Graph().input("x", (1, 2, 3), "float32"))
