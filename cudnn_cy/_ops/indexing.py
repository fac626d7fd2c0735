"""Indexing with integers, slices, None and Ellipsis, by NumPy's rules."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple, TypeAlias

from cudnn_cy._ir.graph import Operand, Shape, Value
from cudnn_cy._ir.pointwise import where
from cudnn_cy._ir.views import broadcast_to, embed, full, reshape, strided_slice
from cudnn_cy._ops import checks
from cudnn_cy._ops.conversion import converted
from cudnn_cy._tracing import operation, view_operation

# An index as part of a call's signature: a slice is (start, stop, step), and Ellipsis is "...".
Key: TypeAlias = tuple[int | str | tuple[int | None, ...] | None, ...]


def key_of(index: object) -> Key:
    return tuple(map(_entry, index if isinstance(index, tuple) else (index,)))


def _entry(item: Any) -> int | str | tuple[int | None, ...] | None:
    if item is None or item is Ellipsis:
        return None if item is None else "..."
    if isinstance(item, slice):
        return tuple(None if part is None else _position(part) for part in (item.start, item.stop, item.step))
    return _position(item)


def _position(item: Any) -> int:
    if isinstance(item, bool) or not hasattr(item, "__index__") or getattr(item, "ndim", 0) > 0:
        raise TypeError(f"index: only integers, slices, None and ... can index an array, not {type(item).__name__}")
    return operator.index(item)


class _Selection(NamedTuple):
    starts: list[int]
    sizes: list[int]
    steps: list[int]
    shape: list[int]  # without the axes that integers remove, and with those that None adds


def _select(shape: Shape, key: Key) -> _Selection:
    used = sum(item not in (None, "...") for item in key)
    if used > len(shape):
        raise IndexError(f"index: {used} indices are too many for shape {shape}")
    if key.count("...") > 1:
        raise IndexError("index: there can be only one ellipsis")
    gap = key.index("...") if "..." in key else len(key)
    items: list[Any] = [*key[:gap], *[(None,)] * (len(shape) - used), *key[gap + 1 :]]
    found = _Selection([], [], [], [])
    for item in items:
        if item is None:
            found.shape.append(1)
            continue
        axis = len(found.starts)
        if isinstance(item, int):
            if not -shape[axis] <= item < shape[axis]:
                raise IndexError(f"index: {item} is out of range for dimension {axis} of shape {shape}")
            chosen = range(item % shape[axis], item % shape[axis] + 1)
        else:
            chosen = range(shape[axis])[slice(*item)]
            found.shape.append(len(chosen))
        found.starts.append(chosen.start if chosen else 0)
        found.sizes.append(len(chosen))
        found.steps.append(chosen.step if len(chosen) > 1 else 1)
    return found


@view_operation
def getitem(input: Value, key: Key) -> Value:
    """`input[index]`, for `key_of(index)`."""
    x = checks.array("index", "input", input)
    starts, sizes, steps, shape = _select(x.shape, key)
    return reshape(strided_slice(x, starts, sizes, steps), shape)


@operation
def setitem(input: Value, key: Key, value: Operand, *, out: Value | None = None) -> Value:
    """`input` as it is after `input[index] = value`."""
    x, new = checks.array("index", "input", input), checks.operand("index", "the assigned value", value)
    starts, sizes, steps, shape = _select(x.shape, key)
    pairs = zip(reversed(new.shape), reversed(shape), strict=False)
    if new.ndim > len(shape) or any(size not in (1, needed) for size, needed in pairs):
        raise ValueError(f"index: a value of shape {new.shape} cannot be assigned to a part of shape {tuple(shape)}")
    part = reshape(broadcast_to(converted(new, x.dtype), shape), sizes)
    placed = embed(part, x.shape, starts, steps)
    if part.size == x.size:
        return placed
    return where(embed(full(sizes, True, "bool"), x.shape, starts, steps, fill=False), placed, x)
