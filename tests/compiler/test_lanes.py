"""The generic kernel moves several neighbours at once where size, strides and alignment allow it, and else one."""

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


@pytest.mark.parametrize("run", [pytest.param(emulate, marks=EMULATED), pytest.param(execute, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("part", PARTS)
def test_each_element_is_right(part, dtype, run, monkeypatch):
    monkeypatch.setattr(generic, "LARGE", 1)
    function, arrays = work(PARTS[part][0]), operands(dtype)
    with dnn.options(dynamic=True):
        check(run(function, *arrays), function(*(x.values for x in arrays)), [dtype, "bool"], tolerance=0)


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
