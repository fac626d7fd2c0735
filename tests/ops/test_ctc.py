"""The CTC loss, against PyTorch in float64."""

import math

import numpy as np
import pytest
from support.peers.namesakes import agree
from support.running import array, check, execute, normal

import cudnn_cy as dnn

# Among them: repeats that just fit, repeats that do not, no labels, and short inputs.
LABELS = [[0, 1, 1], [2, 2, 2], [], [3], [1, 0, 2, 3], [1, 1]]
INPUT_LENGTHS = [8, 5, 4, 1, 6, 2]


def targets(labels, blank, concatenated):
    labels = [[label + (label >= blank) for label in row] for row in labels]
    longest = max(map(len, labels))
    rows = (
        np.array([label for row in labels for label in row])
        if concatenated
        else [row + [-7] * (longest - len(row)) for row in labels]
    )
    return array(rows, "int64"), [len(row) for row in labels]


@pytest.mark.parametrize(
    ("dtype", "blank", "concatenated", "as_arrays", "reduction", "zero_infinity"),
    [
        ("float32", 0, False, False, "none", False),
        ("float32", 2, True, True, "mean", True),
        ("float16", 4, True, False, "sum", True),
        ("float64", 1, False, True, "none", False),
    ],
)
def test_ctc_loss(run, rng, dtype, blank, concatenated, as_arrays, reduction, zero_infinity):
    labels, lengths = targets(LABELS, blank, concatenated)
    given = [array(each, "int64") for each in (INPUT_LENGTHS, lengths)] * as_arrays

    def call(f, x, labels, *given):
        return f.ctc_loss(x, labels, *(given or (INPUT_LENGTHS, lengths)), blank, reduction, zero_infinity)

    agree(run, call, array(rng.standard_normal((8, 6, 5)) - 2, dtype), labels, *given, slack=2)


@pytest.mark.parametrize("scale", [1, 12])
def test_long_and_confident_inputs(run, rng, scale):
    lengths, durations = [12, 3, 7], [40, 33, 18]

    def call(f, x, labels):
        return f.ctc_loss(f.log_softmax(x, 2), labels, durations, lengths, reduction="none")

    labels = array(rng.integers(1, 9, (3, 12)), "int32")
    agree(run, call, normal(rng, (40, 3, 9), "float32", scale=scale), labels, slack=10 * scale)


@pytest.mark.gpu
def test_tiny_probabilities_stay_finite(rng):
    def both(x, labels):
        loss, pullback = dnn.vjp(lambda x: dnn.ctc_loss(dnn.log_softmax(x, 2), labels, [40, 33, 18], [12, 3, 7]), x)
        return loss, pullback(1.0)[0]

    results = execute(both, normal(rng, (40, 3, 9), "float32", scale=60), array(rng.integers(1, 9, (3, 12)), "int32"))
    assert all(np.isfinite(result.values).all() for result in results)


def test_without_a_batch(run, rng):
    x, labels = normal(rng, (4, 3), "float32"), array([1, 2], "int64")
    agree(run, lambda f, x, labels: f.ctc_loss(x, labels, (4,), (2,), reduction="none"), x, labels, gradients=False)


def test_empty_and_impossible_sequences(run):
    x, labels = array(np.zeros((2, 3, 3)), "float32"), array([[1] * 3] * 3, "int64")
    durations, lengths = array([0, 0, 2], "int64"), array([0, 1, 3], "int64")
    losses = run(lambda *xs: dnn.ctc_loss(*xs, reduction="none"), x, labels, durations, lengths)
    check(losses, np.array([0, math.inf, math.inf]), "float32")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([9], [2]), "input_lengths must be between"), (([4], [1]), "add up to 1"), (([4], [2], 3), "blank must be")],
)
def test_errors(arguments, message):
    graph = dnn.Graph()
    with pytest.raises(ValueError, match=message):
        dnn.ctc_loss(graph.input("x", (4, 1, 3), "float32"), graph.input("labels", (2,), "int64"), *arguments)
