"""The arguments of attention that say where its sequences are. Kernels check them, and keep them in range."""

from __future__ import annotations

import math
from typing import NamedTuple

from cudnn_cy._ir import attention, indexing
from cudnn_cy._ir.graph import Shape, Value
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.scattering import take
from cudnn_cy._ir.views import broadcast_to, full, narrow, reshape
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


class Packing(NamedTuple):
    """Sequences that lie one after another along the first axis of an array."""

    starts: Value  # (batch,)
    lengths: Value
    tokens: int
    longest: int

    @staticmethod
    def of(name: str, argument: str, boundaries: object, tokens: int, longest: int) -> Packing:
        edges = integers(name, argument, boundaries)
        if edges.ndim != 1 or not edges.size:
            raise ValueError(f"{name}: {argument} must be (sequences + 1,), not {edges.shape}")
        edges, longest = _within(name, edges, tokens + 1), min(longest, tokens)
        starts, ends = (narrow(edges, 0, first, edges.size - 1) for first in range(2))
        return Packing(starts, _within(name, ends - starts, longest + 1), tokens, longest)

    def padded(self, x: Value) -> Value:
        """(tokens, heads, features) as (batch, longest, heads, features). The padding holds other tokens."""
        batch = self.starts.size
        rows = pointwise(
            "minimum", reshape(self.starts, (batch, 1)) + indexing.iota((1, self.longest)), self.tokens - 1
        )
        taken = take(x, [reshape(rows, (rows.size, 1, 1))], [0], "varlen_attn")
        return reshape(taken, (batch, self.longest, *x.shape[1:]))

    def packed(self, x: Value) -> Value:
        """The opposite. A token outside every sequence gets zeros."""
        batch = self.starts.size
        offsets = indexing.iota((self.tokens, 1)) - reshape(self.starts, (1, batch))
        is_inside = pointwise("logical_and", pointwise("ge", offsets, 0), pointwise("lt", offsets, self.lengths))
        rows = reduce("amax", where(is_inside, offsets + indexing.iota((1, batch)) * self.longest, -1), [1])
        rows = reshape(rows, (self.tokens, 1, 1))
        taken = take(
            reshape(x, (batch * self.longest, *x.shape[2:])), [pointwise("maximum", rows, 0)], [0], "varlen_attn"
        )
        return where(pointwise("ge", rows, 0), taken, 0)
