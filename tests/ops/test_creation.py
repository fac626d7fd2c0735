"""New arrays: their values, dtypes and layouts, and the statistics of the random ones."""

import math

import numpy as np
import pytest
from support.running import FLOATS, array, check, normal, plan, trace

import cudnn_cy as dnn


def test_constants(run):
    def made():
        filled = [dnn.full((2,), value) for value in (1.5, 2**40 + 1, True)]
        converted = [dnn.full((), -2.7, dtype="int8"), dnn.full([2], 0.1, dtype="float64")]
        return [dnn.zeros(2, 3), dnn.ones((4,), dtype="bfloat16"), dnn.zeros(size=(0, 2)), *filled, *converted]

    expected = [np.zeros((2, 3)), np.ones(4), np.zeros((0, 2)), [1.5] * 2, [2**40 + 1] * 2, [True] * 2, -2, [0.1] * 2]
    dtypes = ["float32", "bfloat16", "float32", "float32", "int64", "bool", "int8", "float64"]
    check(run(made), expected, dtypes, tolerance=0)


@pytest.mark.parametrize("value", [0.5, math.nan, 0.0])
def test_a_padded_boolean_keeps_the_truth_of_its_number(run, value):
    def padded(x):
        return dnn.where(dnn.pad(dnn.full_like(x, value, dtype="bool"), (1, 1)), 10.0, 0.0) + dnn.pad(x, (1, 1))

    x = array([1, 2, 3], "float32")
    check(run(padded, x), np.pad(x.values + 10 * bool(value), 1), "float32")


def test_like(run, rng):
    x = normal(rng, (2, 3, 4, 5), "float16", "channels_last")
    actual = run(lambda x: [dnn.zeros_like(x), dnn.ones_like(x, dtype="bool"), dnn.full_like(x, x[0, 0, 0, 1])], x)
    expected = [np.full(x.shape, value) for value in (0, True, x.values[0, 0, 0, 1])]
    check(actual, expected, ["float16", "bool", "float16"], tolerance=0)


@pytest.mark.planning
def test_like_keeps_channels_last(rng):
    x = normal(rng, (2, 3, 4, 5), "float32", "channels_last")
    made = plan(lambda x: [dnn.zeros_like(x), dnn.rand_like(x), dnn.ones_like(x, memory_format="contiguous_format")], x)
    assert [spec.strides for spec in made.outputs] == [(60, 1, 15, 3), (60, 1, 15, 3), (60, 20, 5, 1)]


def test_arange(run):
    ranges = [(5,), (0,), (2, 11, 3), (3, -4, -2), (2**60, 2**60 + 3), (0.0, 1.0, 0.1), (1, 2.5, 0.5), (4.5,)]
    actual = run(lambda: [*(dnn.arange(*each) for each in ranges), dnn.arange(end=3, dtype="float16")])
    expected = [*(np.arange(*each) for each in ranges), [0, 1, 2]]
    check(actual, expected, ["int64"] * 5 + ["float32"] * 3 + ["float16"])


@pytest.mark.parametrize("dtype", FLOATS)
def test_random_numbers_have_their_distribution(run, dtype):
    count = 1 << 16
    draws = run(lambda: [draw(count, dtype=dtype) for draw in (dnn.rand, dnn.rand, dnn.randn)])
    assert {x.dtype for x in draws} == {dtype}
    first, second, bell = (x.values for x in draws)
    assert first.min() >= 0 and first.max() < 1
    levels = (np.arange(count) + 0.5) / count
    assert np.abs(np.sort(first) - levels).max() < 0.016  # 0.012 by chance once in 10**8 runs, and bfloat16's step
    assert np.abs([(1 + math.erf(x / 2**0.5)) / 2 for x in np.sort(bell)] - levels).max() < 0.016
    correlations = np.corrcoef([first, second, bell, bell**2, np.roll(first, 1), np.roll(bell, 1)]) - np.eye(6)
    assert np.abs(correlations).max() < 0.04
    assert dtype != "float64" or (first * 2**32 % 1).std() > 0.25  # it has more than one hash's digits


def test_the_pullback_reuses_the_numbers(run):
    def both(x):
        y, pullback = dnn.vjp(lambda x: x * dnn.randn_like(x), x)
        return [y, pullback(1.0)[0]]

    y, gradient = run(both, array(np.ones(100), "float32"))
    assert y.values.std() > 0.5
    check(gradient, y.values, "float32")


@pytest.mark.gpu
def test_each_call_and_each_replay_draws_anew_and_a_seed_restarts():
    x = dnn.zeros(100)
    replay = dnn.fuse(lambda x: x + dnn.randn_like(x)).compile(x).capture(x)

    def draws():
        dnn.manual_seed(3)
        return [draw().numpy().tobytes() for draw in (lambda: dnn.rand(100), replay) for _ in range(2)]

    first = draws()
    assert len(set(first)) == 4 and draws() == first


@pytest.mark.gpu
def test_eager_calls():
    assert [dnn.full((2,), value).tolist() for value in (1.5, 2.5)] == [[1.5, 1.5], [2.5, 2.5]]
    assert dnn.arange(3, out=dnn.empty((3,), "int32")).tolist() == [0, 1, 2]
    first, second = dnn.ones(3), dnn.ones(3)
    first += 1
    assert (first.tolist(), second.tolist(), dnn.ones(3).tolist()) == ([2] * 3, [1] * 3, [1] * 3)
    assert type(dnn.zeros_like(np.ones(3))) is np.ndarray


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dnn.zeros(), TypeError, "give the size once"),
        (lambda: dnn.ones(2, -1), ValueError, "must not be negative"),
        (lambda: dnn.ones(2.0), TypeError, "size takes integers"),
        (lambda: dnn.zeros(2, device="cpu"), dnn.NotSupportedError, "device must be"),
        (lambda: dnn.rand(2, dtype="int32"), TypeError, "must be floating-point"),
        (lambda: dnn.full((2,), 300, dtype="int8"), ValueError, "300 does not fit int8"),
        (lambda: dnn.full((2,), dnn.ones(2)), ValueError, "a single number"),
        (lambda: dnn.arange(), TypeError, "end is missing"),
        (lambda: dnn.arange(0, 3, 0), ValueError, "do not lead"),
        (lambda: dnn.arange(3, 0), ValueError, "do not lead"),
        (lambda: dnn.arange(math.inf), ValueError, "do not lead"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        trace(call, [])
