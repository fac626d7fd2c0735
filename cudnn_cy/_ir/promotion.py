"""The dtype of a result, by PyTorch's rules."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from cudnn_cy._core import dtypes
from cudnn_cy._ir.graph import Value

DEFAULT_FLOAT = "float32"
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
HALVES = ("float16", "bfloat16")


def category(dtype: str) -> int:
    """0 for bool, 1 for integers, 2 for floats."""
    return 2 if dtypes.is_floating(dtype) else int(dtype != "bool")


def promote(a: str, b: str) -> str:
    if a == b or category(a) != category(b):
        return max(a, b, key=category)
    if dtypes.itemsize(a) != dtypes.itemsize(b):
        return max(a, b, key=dtypes.itemsize)
    return DEFAULT_FLOAT if dtypes.is_floating(a) else "int16"


def result_type(operands: Sequence[Value]) -> str:
    """An array with dimensions outranks one without, and that a Python number, within one category."""
    ranked: tuple[list[str], ...] = ([], [], [])
    for value in operands:
        ranked[2 if value.weak else 0 if value.shape else 1].append(value.dtype)
    result = None
    for rank, found in enumerate(ranked):
        if found:
            dtype = reduce(promote, found)
            if result is None:
                result = dtype
            elif category(dtype) > category(result):
                result = DEFAULT_FLOAT if rank == 2 and dtypes.is_floating(dtype) else dtype
    assert result is not None
    return result


def accumulator(dtype: str) -> str:
    """The type in which arithmetic on `dtype` is done."""
    return DEFAULT_FLOAT if dtype in HALVES or dtype in FLOAT8 else dtype
