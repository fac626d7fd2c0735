"""Shapes and strides, and the limits on them."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

MAX_RANK = 8
MAX_ELEMENTS = 2**48


def integers(what: str, value: Any) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    try:
        return tuple(map(operator.index, value if isinstance(value, Iterable) else (value,)))
    except TypeError:
        raise TypeError(f"{what} must be integers, not {value!r}.") from None


def check_limits(caller: str, shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_RANK:
        raise ValueError(f"{caller}: the shape {shape} has more than {MAX_RANK} dimensions.")
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"{caller}: the shape {shape} has more than 2**48 elements.")


def reach_back(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How far negative strides lead below the first element, in the unit of the strides."""
    return sum((size - 1) * -stride for size, stride in zip(shape, strides, strict=True) if stride < 0)


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """`order` has the axes from the slowest to the fastest, and is row-major by default."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)
