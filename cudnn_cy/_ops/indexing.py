"""Indexing with integers, slices, None, Ellipsis and arrays of integers.

The rules are NumPy's, except that an integer removes its dimension before the arrays are placed, as in PyTorch.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cudnn_cy._core import dtypes, inspection
from cudnn_cy._core.shapes import check_limits
from cudnn_cy._ir import scattering, tables
from cudnn_cy._ir.graph import Operand, Shape, Value
from cudnn_cy._ir.pointwise import broadcast_shapes, cast, pointwise, where
from cudnn_cy._ir.views import broadcast_to, embed, full, permute, reshape, strided_slice, with_axis
from cudnn_cy._ops import checks
from cudnn_cy._ops.conversion import converted
from cudnn_cy._tracing import Traced, operation, view_operation
from cudnn_cy._tracing.trace import active_trace
from cudnn_cy.bindings import NotSupportedError

# An index as the argument of a call: a slice is (start, stop, step), Ellipsis is "...", and any sequence is a list.
Key: TypeAlias = tuple[Any, ...]
_WHOLE = (None,)
_KINDS = "only integers, slices, None, ... and arrays or lists of integers can index an array"


def key_of(index: object) -> Key:
    return tuple(map(_entry, index if isinstance(index, tuple) else (index,)))


def is_basic(key: Key) -> bool:
    """Whether it selects a view."""
    return all(item is None or isinstance(item, int | str | tuple) for item in key)


def _entry(item: Any) -> Any:
    if item is None or item is Ellipsis:
        return None if item is None else "..."
    if isinstance(item, slice):
        return tuple(None if part is None else _bound(part) for part in (item.start, item.stop, item.step))
    if isinstance(item, list | tuple | range):
        return np.asarray(item).tolist()
    if isinstance(item, Traced) or inspection.is_array(item):
        is_number = not isinstance(item, Traced) and not active_trace() and _is_integer_on_host(item)
        return operator.index(item) if is_number else item
    if isinstance(item, bool) or not hasattr(item, "__index__"):
        raise TypeError(f"index: {_KINDS}, not {type(item).__name__}")
    return operator.index(item)


def _is_integer_on_host(array: Any) -> bool:
    view = inspection.describe(array)
    return view["shape"] == () and view["device"] < 0 and "int" in view["dtype"]


def _bound(item: Any) -> int:
    if isinstance(item, bool) or not hasattr(item, "__index__") or getattr(item, "ndim", 0) > 0:
        hint = ". For a position that is known only at run time, index with an array" if hasattr(item, "shape") else ""
        raise TypeError(f"index: a slice takes integers, not {type(item).__name__}{hint}")
    return operator.index(item)


class _Selection(NamedTuple):
    starts: list[int]
    sizes: list[int]  # an axis that an array indexes is whole
    steps: list[int]
    shape: list[int]  # of the result
    # For each axis that an array indexes, its positions. They are flattened along the first of these axes.
    positions: dict[int, Value]
    order: list[int]  # of the axes in the result


def _is_mask(item: object) -> bool:
    return isinstance(item, Value) and item.dtype == "bool"


def _items(shape: Shape, key: Key) -> list[Any]:
    """With slices in place of the ellipsis, and an array of integers for each axis that a list indexes."""
    items = [np.array(item) if isinstance(item, list) else item for item in key]
    widths = [
        0 if x is None or isinstance(x, str) else x.ndim if getattr(x, "dtype", "") == "bool" else 1 for x in items
    ]
    if sum(widths) > len(shape):
        raise IndexError(f"index: {sum(widths)} indices are too many for shape {shape}")
    gaps = sum(isinstance(item, str) for item in items)
    if gaps > 1:
        raise IndexError("index: there can be only one ellipsis")
    found: list[Any] = []
    axis, left = 0, len(shape) - sum(widths)
    for item, width in zip(items, widths, strict=True):
        if getattr(item, "dtype", "") == "bool" and item.shape != shape[axis : axis + width]:
            raise IndexError(f"index: a mask of shape {item.shape} does not fit dimension {axis} of shape {shape}")
        if isinstance(item, str):
            found, width = [*found, *[_WHOLE] * left], left
        elif isinstance(item, np.ndarray):
            found += item.nonzero() if item.dtype == bool else [item]
        else:
            found.append(item)
        axis += width
    return found + [_WHOLE] * (len(shape) - axis)


def _positions(item: Any, shape: Shape, axis: int) -> Value:
    """With the negative ones counted from the end."""
    size = shape[axis]
    if isinstance(item, np.ndarray):
        if item.size and item.dtype.kind != "i":
            raise TypeError(f"index: {_KINDS}, not a list of {item.dtype}")
        if wrong := item[(item < -size) | (item >= size)].tolist():
            raise IndexError(f"index: {wrong[0]} is out of range for dimension {axis} of shape {shape}")
        return tables.table(np.where(item < 0, item + size, item), "int64")
    if _is_mask(item):
        raise NotSupportedError(
            "index: a boolean array selects a number of elements that depends on its values. It can only be assigned "
            "one value or slice for all of them, with no other array in the index. Use where or masked_fill"
        )
    if dtypes.is_floating(item.dtype):
        raise TypeError(f"index: {_KINDS}, not {checks.describe(item)}")
    if item.dtype == "uint8":
        raise TypeError("index: uint8 is a mask to PyTorch and positions to NumPy. Convert it to bool or int64")
    wide = cast(item, "int64")
    return where(pointwise("lt", wide, 0), wide + size, wide)


def _select(shape: Shape, items: list[Any]) -> _Selection:
    found = _Selection([], [], [], [], {}, list(range(len(shape))))
    arrays: dict[int, Value] = {}
    slots = set()  # where in the result's shape each array with dimensions stands
    for item in items:
        if item is None:
            found.shape.append(1)
            continue
        axis = len(found.starts)
        if isinstance(item, int):
            if not -shape[axis] <= item < shape[axis]:
                raise IndexError(f"index: {item} is out of range for dimension {axis} of shape {shape}")
            chosen = range(item % shape[axis], item % shape[axis] + 1)
        elif isinstance(item, tuple):
            chosen = range(shape[axis])[slice(*item)]
            found.shape.append(len(chosen))
        else:
            chosen, arrays[axis] = range(shape[axis]), _positions(item, shape, axis)
            slots |= {len(found.shape)} if item.ndim else set()
        found.starts.append(chosen.start if chosen else 0)
        found.sizes.append(len(chosen))
        found.steps.append(chosen.step if len(chosen) > 1 else 1)
    if arrays:
        common = broadcast_shapes([each.shape for each in arrays.values()], "index")
        axes = sorted(arrays, key=lambda axis: not arrays[axis].ndim)
        slot = min(slots) if len(slots) == 1 else 0
        found.shape[slot:slot] = common
        check_limits("index", tuple(found.shape))
        if len(slots) > 1:  # arrays that stand apart give the leading dimensions
            found.order.insert(0, found.order.pop(axes[0]))
        for axis in axes:
            spread = broadcast_to(arrays[axis], common) if arrays[axis].ndim else arrays[axis]
            found.positions[axis] = reshape(spread, with_axis((1,) * len(shape), axes[0], spread.size))
    return found


@view_operation
def getitem(input: Value, key: Key) -> Value:
    """`input[index]`, for `key_of(index)`."""
    x = checks.array("index", "input", input)
    starts, sizes, steps, shape, positions, order = _select(x.shape, _items(x.shape, key))
    part = strided_slice(x, starts, sizes, steps)
    if positions:
        part = permute(scattering.take(part, list(positions.values()), list(positions), "index"), order)
    return reshape(part, shape)


@operation
def setitem(input: Value, key: Key, value: Operand, *, out: Value | None = None) -> Value:
    """`input` as it is after `input[index] = value`."""
    x, new = checks.array("index", "input", input), checks.operand("index", "the assigned value", value)
    items = _items(x.shape, key)
    arrays = [item for item in items if isinstance(item, Value | np.ndarray)]
    if len(arrays) == 1 and _is_mask(arrays[0]) and (filled := _filled(x, items, new)):
        return filled
    starts, sizes, steps, shape, positions, order = _select(x.shape, items)
    if (part := _fitted(new, shape, x.dtype)) is None:
        raise ValueError(f"index: a value of shape {new.shape} cannot be assigned to a part of shape {tuple(shape)}")
    if not positions:
        return _patched(x, reshape(part, sizes), starts, steps)
    first = next(iter(positions.values()))
    sizes = [first.shape[axis] if axis in positions else size for axis, size in enumerate(sizes)]
    part = permute(reshape(part, [sizes[axis] for axis in order]), [order.index(axis) for axis in range(x.ndim)])
    return scattering.put(x, part, list(positions.values()), list(positions), "index", starts=starts, steps=steps)


def _fitted(new: Value, shape: list[int], dtype: str) -> Value | None:
    """None if it does not broadcast. It may have more dimensions, of size 1."""
    extra = max(new.ndim - len(shape), 0)
    pairs = zip(reversed(new.shape), reversed(shape), strict=False)
    if math.prod(new.shape[:extra]) != 1 or any(size not in (1, needed) for size, needed in pairs):
        return None
    return broadcast_to(reshape(converted(new, dtype), new.shape[extra:]), shape)


def _patched(x: Value, part: Value, starts: list[int], steps: list[int]) -> Value:
    placed = embed(part, x.shape, starts, steps)
    if part.size == x.size:
        return placed
    return where(embed(full(part.shape, True, "bool"), x.shape, starts, steps, fill=False), placed, x)


def _filled(x: Value, items: list[Any], new: Value) -> Value | None:
    """For an index whose one array is a mask. None unless `new` is the same for all that the mask selects."""
    at, mask = next((at, item) for at, item in enumerate(items) if _is_mask(item))
    end = sum(item is not None for item in items[:at]) + mask.ndim
    starts, sizes, steps, *_ = _select(x.shape, [*items[:at], *[_WHOLE] * mask.ndim, *items[at + 1 :]])
    if (part := _fitted(new, _select(x.shape[end:], items[at + 1 :]).shape, x.dtype)) is None:
        return None
    mask = reshape(mask, (*mask.shape, *(1,) * (x.ndim - end)))
    return _patched(x, where(mask, reshape(part, sizes[end:]), strided_slice(x, starts, sizes, steps)), starts, steps)
