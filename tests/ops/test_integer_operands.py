"""An operand of another type than the integers that it meets is converted as in C, before any arithmetic."""

import numpy as np
import pytest
from support.running import array, check

import cudnn_cy as dnn


def test_clamp_wraps_a_lone_input(run):
    x, bounds = array(255, "uint8"), array([-4, 3], "int8")
    check(run(dnn.clamp, x, bounds), np.array([-1, 3]), "int8")
    check(run(lambda x, bounds: dnn.clamp(x, max=bounds), x, bounds), np.array([-4, -1]), "int8")


@pytest.mark.parametrize(("dtype", "divisor", "wrapped"), [("uint8", -4, 252), ("int8", 200, -56), ("int8", -4, -4)])
def test_a_divisor_has_the_sign_that_it_wraps_to(run, dtype, divisor, wrapped):
    x = array(np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 64), dtype)
    check(run(lambda x: (x // divisor, x % divisor), x), np.divmod(x.values.astype(np.int64), wrapped), dtype)


@pytest.mark.parametrize(("value", "filled"), [(2.75, 2), (-1.75, -1), (0.0, 0), (-np.inf, -(2**31))])
def test_masked_fill_truncates_a_float_and_keeps_every_digit_of_the_rest(run, value, filled):
    x, mask = array([2**24 + 1, 5], "int32"), array([False, True], "bool")

    def both(x, mask, fill):
        return dnn.masked_fill(x, mask, value), dnn.masked_fill(x, mask, fill)

    check(run(both, x, mask, array(value, "float32")), [np.array([2**24 + 1, filled])] * 2, "int32")


@pytest.mark.gpu
def test_so_it_does_with_a_float_that_is_known_only_when_it_runs():
    x, mask = np.array([2**24 + 1, 5], np.int32), np.array([False, True])
    filled = [dnn.masked_fill(x, mask, value).tolist() for value in (2.75, -1.75)]
    assert filled == [[2**24 + 1, 2], [2**24 + 1, -1]]


def test_masked_fill_wraps_an_integer_into_a_lone_element(run):
    check(run(dnn.masked_fill, array(3, "uint8"), array(True, "bool"), array(-4, "int32")), np.array(252), "uint8")
