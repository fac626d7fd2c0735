"""The arguments of attention that say where its sequences are. Kernels check them, and keep them in range."""

from __future__ import annotations

import math

from cudnn_cy._ir import attention, indexing
from cudnn_cy._ir.graph import Shape, Value
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import broadcast_to, embed, full, narrow, reshape
from cudnn_cy._ops import checks


def integers(name: str, argument: str, x: object) -> Value:
    value = checks.array(name, argument, x)
    if value.dtype not in ("int32", "int64"):
        raise TypeError(f"{name}: {argument} must be int32 or int64, not {value.dtype}")
    return value


def _within(name: str, x: Value, count: int, is_read: Value | bool = True) -> Value:
    is_outside = indexing.is_outside(x, count)
    return indexing.checked(cast(where(is_outside, 0, x), "int32"), pointwise("logical_and", is_outside, is_read), name)


def lengths(name: str, argument: str, x: object, batch: Shape, capacity: int) -> Value:
    shape = (math.prod(batch), 1, 1, 1)
    if x is None:
        return full(shape, capacity, "int32")
    value = integers(name, argument, x)
    if value.shape != batch and value.size != 1:
        raise ValueError(f"{name}: {argument} must have the shape of the batch, {batch}, not {value.shape}")
    return _within(
        name, reshape(value, shape) if value.size != 1 else broadcast_to(reshape(value, ()), shape), capacity + 1
    )


def page_table(name: str, table: Value, key_lengths: Value, pages: Value) -> Value:
    """The entries past a sequence's length may hold anything."""
    batch, count = table.shape
    is_read = pointwise("lt", attention.positions(2, count) * pages.shape[2], key_lengths)
    return _within(name, reshape(table, (batch, 1, count, 1)), pages.shape[0], is_read)


def edges(name: str, argument: str, x: object, tokens: int, longest: int) -> tuple[Value, Value]:
    """Where packed sequences begin and end, and their lengths. If any is wrong, all are empty."""
    given = cast(integers(name, argument, x), "int64")
    if given.ndim != 1 or not given.size:
        raise ValueError(f"{name}: {argument} must be (sequences + 1,), not {given.shape}")

    def differences(x: Value) -> Value:
        return narrow(x, 0, 1, x.size - 1) - narrow(x, 0, 0, x.size - 1)

    given = reshape(given, (given.size, 1, 1, 1))
    is_misfit = embed(indexing.is_outside(differences(given), longest + 1), given.shape, (0,) * 4, fill=False)
    is_wrong = reduce("amax", pointwise("logical_or", indexing.is_outside(given, tokens + 1), is_misfit), [0])
    valid = indexing.checked(cast(where(is_wrong, 0, given), "int32"), is_wrong, name)
    return valid, differences(valid)
