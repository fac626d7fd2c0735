"""Softmax, argmax and the classification losses, against PyTorch in float64."""

import math

import numpy as np
import pytest
from support.peers.namesakes import agree, second_order
from support.running import FLOATS, array, check, interpret, normal

import cudnn_cy as dnn

NAMES = ("softmax", "log_softmax")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", range(12))
def test_softmax(run, name, seed):
    rng, rank = np.random.default_rng(seed), seed % 5
    x = array(rng.standard_normal(rng.integers(1, 8, rank)), FLOATS[seed % 4], rng.permutation(rank).tolist())
    dim = int(rng.integers(-rank, rank)) if rank else 0
    agree(run, lambda f, x: getattr(f, name)(x, dim), x, slack=2)


@pytest.mark.parametrize(
    "shape", [(0, 3, 2), (70000, 3, 1), (70000, 3, 2), (2, 70000, 1), (2, 70000, 2), (2, 3, 70000)]
)
def test_empty_and_long(run, rng, shape):
    agree(run, lambda f, x: f.softmax(x, 1), normal(rng, shape, "float32"))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [3, 100, 511, 512, 513])
def test_extremes(run, name, dim, dtype, length):
    x = np.full((6, length), -1000.0)
    x[1, 1:], x[2], x[3, 1], x[4, 2] = -math.inf, -math.inf, math.nan, math.inf
    if name == "log_softmax" and length < 512:  # its NaN for such a row may be -inf
        x[2, 0] = 0
    x[5] = np.finfo("float16" if dtype == "bfloat16" else dtype).min
    agree(run, lambda f, x: getattr(f, name)(x, dim), array(x if dim else x.T, dtype), gradients=False)


@pytest.mark.parametrize("name", NAMES)
def test_second_derivative(run, rng, name):
    agree(run, second_order(lambda f, x: getattr(f, name)(x, 1)), normal(rng, (3, 5)))


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize(
    ("dtype", "dim"), [("float16", 1), ("bfloat16", -1), ("float32", 0), ("float64", None), ("int64", 1)]
)
def test_position_of_the_extreme(run, rng, name, dtype, dim):
    x = rng.integers(-2, 3, (4, 5, 6)).astype(float)
    if dtype != "int64":
        x[0], x[1, 2:4, 3:5], x[2], x[:, 0, 0] = -math.inf, math.nan, math.inf, -math.inf
    x = array(x, dtype, (2, 0, 1))
    check(run(lambda x: getattr(dnn, name)(x, dim), x), getattr(np, name)(x.values, dim), "int64")


def test_one_hot(run, rng):
    agree(run, lambda f, labels: f.one_hot(labels, 5), array(rng.integers(0, 5, (3, 4)), "int64"))


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "weighted", "keywords"),
    [
        ("cross_entropy", (6, 5), "float32", False, {}),
        ("cross_entropy", (6, 5), "float16", False, {"ignore_index": 2}),
        ("cross_entropy", (3, 5, 2, 4), "float64", True, {"ignore_index": 2, "label_smoothing": 0.2}),
        ("cross_entropy", (5,), "float32", False, {"reduction": "none"}),
        ("nll_loss", (6, 5), "bfloat16", True, {"reduction": "sum"}),
        ("nll_loss", (6, 5, 3), "float32", False, {"reduction": "none", "ignore_index": 0}),
    ],
)
def test_losses(run, rng, name, shape, dtype, weighted, keywords):
    labels = array(rng.integers(0, 5, shape[:1] * (len(shape) > 1) + shape[2:]), "int64")
    weights = [array(rng.uniform(0.5, 2, 5), dtype)] * weighted

    def call(f, x, labels, *weights):
        return getattr(f, name)(x, labels, *weights, **keywords)

    agree(run, call, normal(rng, shape, dtype), labels, *weights, gradients=[0], slack=2)


def test_cross_entropy_with_probabilities(run, rng):
    x, target = normal(rng, (4, 5, 2)), array(rng.random((4, 5, 2)), "float64")
    agree(run, lambda f, x, target: f.cross_entropy(x, target, label_smoothing=0.1), x, target)


def test_cross_entropy_has_the_wider_dtype_of_scores_and_probabilities(rng):
    x, target = normal(rng, (4, 5), "float16"), array(rng.random((4, 5)), "float64")
    agree(interpret, lambda f, target, x: f.cross_entropy(x, target), target, x, gradients=False)


@pytest.mark.parametrize("keywords", [{"size_average": 0}, {"reduce": 0}, {"size_average": True, "reduction": "sum"}])
@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_the_older_flags_of_the_reduction(rng, keywords):
    labels = array([1, 0, 4], "int64")
    agree(interpret, lambda f, x, labels: f.cross_entropy(x, labels, **keywords), normal(rng, (3, 5)), labels)


def test_one_sample_may_have_its_label_in_a_vector(rng):
    agree(interpret, lambda f, x, label: f.nll_loss(x, label), normal(rng, 5), array([3], "int64"), gradients=False)


def test_methods(rng):
    agree(interpret, lambda _, x: x.softmax(0) * x.argmax(0) + x.log_softmax(-1) * x.argmin(), normal(rng, (3, 5)))


def test_one_hot_needs_the_number_of_classes():
    with pytest.raises(dnn.NotSupportedError, match="num_classes"):
        dnn.one_hot(dnn.Graph().input("x", (3,), "int64"))
