"""The references' written-out gradients and dynamic programming, against their definitions."""

import itertools
from functools import partial

import numpy as np
import pytest
from support import reference
from support.tolerance import NUMERICAL_GRADIENT, assert_close


def test_convolution_of_a_ramp():
    x, w = np.arange(6).reshape(1, 1, 6), np.array([[[1, 10]]])
    assert reference.conv(x, w, stride=2, padding=[(1, 2)], dilation=2).tolist() == [[[10, 31, 53, 5]]]


def test_convolution_gradients_are_its_derivatives():
    normal = np.random.default_rng(0).standard_normal
    geometry = {"stride": (2, 1), "padding": ((2, 0), 1), "dilation": (1, 2), "groups": 2}
    x, w, dy = normal((2, 4, 6, 4)), normal((6, 2, 3, 2)), normal((2, 6, 3, 4))
    dx, dw = reference.gradients(partial(reference.conv, **geometry), (x, w), dy)
    assert_close(reference.conv_backward_data(x.shape, w, dy, **geometry), dx, NUMERICAL_GRADIENT)
    assert_close(reference.conv_backward_filter(x, w.shape, dy, **geometry), dw, NUMERICAL_GRADIENT)


@pytest.mark.parametrize("label", [[], [1], [1, 1], [2, 1, 2]])
def test_ctc_loss_sums_every_alignment(label):
    log_probs = reference.log_softmax(np.random.default_rng(0).standard_normal((5, 1, 3)), 2)
    likelihood = sum(
        np.exp(log_probs[range(5), 0, path].sum())
        for path in itertools.product(range(3), repeat=5)
        if [symbol for symbol, _ in itertools.groupby(path) if symbol] == label
    )
    assert_close(reference.ctc_loss(log_probs, [label], [5]), [-np.log(likelihood)])


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1.0001])
def test_the_tolerance_rejects(wrong):
    with pytest.raises(AssertionError):
        assert_close(np.float32([wrong, 0]), [1, 0])
