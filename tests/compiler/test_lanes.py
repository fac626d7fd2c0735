"""The generic kernel moves several neighbours at once where size, strides and alignment allow it, and else one."""

import functools
import struct

import numpy as np
import pytest
from support.emulator import EMULATED, emulate
from support.machine import calls_of
from support.running import array, check, execute

import cudnn_cy as dnn
from cudnn_cy._compiler import generic

# Of a (6, 3, 64) array: what is taken, and whether eight halves can be moved at once.
PARTS = {
    "whole": (np.s_[...], True),
    "gaps": (np.s_[:, ::2, 8:40], True),
    "rows backwards": (np.s_[::-1, :, :16], True),
    "misaligned": (np.s_[..., 1:33], False),
    "half aligned": (np.s_[..., 4:36], False),
    "ragged": (np.s_[..., :29], False),
    "strided": (np.s_[..., ::2], False),
    "backwards": (np.s_[..., ::-1], False),
}


def work(part):
    def function(x, row, column):
        y = x[part] * row[part[-1] if isinstance(part, tuple) else part] + column
        return [y, y > column]

    return function


def operands(dtype):
    rng = np.random.default_rng(0)
    return [array(rng.integers(0, 4, shape), dtype) for shape in ((6, 3, 64), (64,), (6, 1, 1))]


def is_packed(call):
    return "#define LANES 1\n" not in call.source and bool(struct.unpack_from("2q", call.constants)[1])


RUNS = pytest.mark.parametrize(
    "run", [pytest.param(emulate, marks=EMULATED), pytest.param(execute, marks=pytest.mark.gpu)]
)


@RUNS
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("part", PARTS)
def test_each_element_is_right(part, dtype, run):
    function, arrays = work(PARTS[part][0]), operands(dtype)
    with dnn.options(dynamic=True):
        check(run(function, *arrays), function(*(x.values for x in arrays)), [dtype, "bool"], tolerance=0)


@RUNS
@pytest.mark.parametrize(("before", "after"), [(8, 8), (1, 7), (4, 4), (8, 1)])
def test_a_result_may_lie_anywhere_in_a_larger_array(before, after, run):
    x, row, _ = operands("int16")

    def function(cat, x, row):
        return cat([x[..., :before], x * row + 1, x[..., :after]], -1)

    with dnn.options(dynamic=True):
        actual = run(functools.partial(function, dnn.cat), x, row)
    check(actual, function(np.concatenate, x.values, row.values), "int16")


@pytest.mark.gpu
@pytest.mark.parametrize("part", PARTS)
def test_a_write_reaches_its_view_alone(part):
    cupy, taken = pytest.importorskip("cupy"), PARTS[part][0]
    expected = np.full((6, 3, 64), 7, np.float16)
    x = np.random.default_rng(0).integers(0, 4, expected[taken].shape).astype(np.float16)
    whole = cupy.asarray(expected)
    dnn.fuse(lambda x: x * x + 1, dynamic=True)(cupy.asarray(x), out=whole[taken])
    expected[taken] = x * x + 1
    np.testing.assert_array_equal(whole.get(), expected)


@pytest.mark.planning
@pytest.mark.parametrize(("length", "lanes"), [(2, 8), (16, 4), (30, 2)])
def test_a_long_body_takes_fewer(length, lanes):
    def chain(x):
        return functools.reduce(lambda x, _: dnn.sin(x), range(length), x)

    (call,) = calls_of(chain, [array(np.zeros(64), "float16")], dynamic=True)
    assert f"#define LANES {lanes}\n" in call.source


@pytest.mark.planning
@pytest.mark.parametrize("part", PARTS)
def test_they_are_used_where_they_can_be(part):
    taken, expected = PARTS[part]
    (call,) = calls_of(work(taken), operands("float16"), dynamic=True)
    assert is_packed(call) == expected


@pytest.mark.planning
def test_rows_that_start_anywhere_are_not_packed():
    (call,) = calls_of(lambda x: dnn.erf(x[:, :16]), [array(np.zeros((4, 20)), "float16")], dynamic=True)
    assert not is_packed(call)


@pytest.mark.planning
@pytest.mark.parametrize(("size", "expected"), [(64, False), (generic.LARGE, True)])
def test_without_dynamic_they_are_for_large_arrays(size, expected):
    (call,) = calls_of(dnn.erf, [array(np.zeros(size), "float64")])
    assert is_packed(call) == expected
