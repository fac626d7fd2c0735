"""Reductions, against float64."""

import math

import numpy as np
import pytest
from support.running import FLOATS, array, check, normal

import cudnn_cy as dnn


def norm_of(order):
    def plain(x, axis, keepdims):
        return (np.abs(x) ** order).sum(axis, keepdims=keepdims) ** (1 / order)

    return lambda x, dim, keepdim: dnn.vector_norm(x, order, dim, keepdim), plain


REDUCTIONS = {
    "sum": (dnn.sum, np.sum),
    "mean": (dnn.mean, np.mean),
    "prod": (dnn.prod, np.prod),
    "amax": (dnn.amax, np.max),
    "amin": (dnn.amin, np.min),
    "norm 1": norm_of(1),
    "norm 2": norm_of(2),
    "norm inf": (
        lambda x, dim, keepdim: dnn.norm(x, math.inf, dim, keepdim),
        lambda x, axis, keepdims: np.abs(x).max(axis, keepdims=keepdims),
    ),
}


def compare(run, table, x, dim, keepdim=False):
    actual = run(lambda x: {name: function(x, dim, keepdim) for name, (function, _) in table.items()}, x)
    with np.errstate(invalid="ignore"):
        expected = {name: plain(x.values, dim, keepdims=keepdim) for name, (_, plain) in table.items()}
    check(actual, expected, x.dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_types(run, rng, dtype):
    compare(run, REDUCTIONS, normal(rng, (3, 5, 4, 7), dtype), 1, keepdim=True)


@pytest.mark.parametrize(
    ("shape", "order", "dim"),
    [
        ((), None, None),
        ((9,), None, -1),
        ((3, 2, 4), None, None),
        ((2, 5, 3, 2), (0, 2, 3, 1), (0, 2, 3)),
        ((4, 1, 3), (2, 1, 0), 1),
        ((2, 3, 2, 2, 1, 2, 3, 2), None, (0, 2, 5, 7)),
        ((70001, 2), None, 1),
        ((0, 3), None, 1),
    ],
    ids=str,
)
def test_dimensions(run, rng, shape, order, dim):
    compare(run, REDUCTIONS, array(rng.standard_normal(shape), "float32", order), dim)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nan_and_infinities(run, dtype):
    rows = [[1, math.nan, 2], [math.nan, 1, 2], [1, 2, math.inf], [-math.inf] * 3, [math.inf, -math.inf, 0], [0, -2, 3]]
    compare(run, REDUCTIONS, array(rows, dtype), 1)


def test_other_norms(run, rng):
    x = array(rng.standard_normal((4, 9)) * (rng.random((4, 9)) < 0.9), "float32")
    orders = (0, 3, 0.5, -math.inf)
    actual = run(lambda x: [dnn.vector_norm(x, order, 1) for order in orders], x)
    check(actual, [np.linalg.norm(x.values, order, 1) for order in orders], "float32")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_variance_about_a_large_mean(run, rng, dtype):
    x = array(rng.standard_normal((6, 40)) + 300, dtype)
    actual = run(lambda x: [x.var(1), dnn.std(x, 0, correction=0, keepdim=True)], x)
    check(actual, [x.values.var(1, ddof=1), x.values.std(0, keepdims=True)], dtype)


def test_half_accumulates_in_float32(run, rng):
    x = array(rng.random((2, 200_000)), "float16")
    actual = run(lambda x: [x.mean(1), x.sum(1, dtype="float32"), x.norm(dim=1)], x)
    expected = [x.values.mean(1), x.values.sum(1), np.linalg.norm(x.values, axis=1)]
    check(actual, expected, ["float16", "float32", "float16"])


def test_integers_and_booleans(run, rng):
    x = array(rng.integers(-(2**31), 2**31, (3, 7)), "int32")
    actual = run(lambda x: [x.sum(1), x.amax(0), (x > 0).sum(), (x > 0).amin(0)], x)
    expected = [x.values.sum(1), x.values.max(0), (x.values > 0).sum(), (x.values > 0).all(0)]
    check(actual, expected, ["int64", "int32", "int64", "bool"])


def test_no_elements(run):
    actual = run(lambda x: [x.sum(0), x.prod(0), x.mean(0), x.norm(dim=0)], array(np.empty((0, 2)), "float32"))
    check(actual, [[0, 0], [1, 1], [math.nan] * 2, [0, 0]], "float32")
