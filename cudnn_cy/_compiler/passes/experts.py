"""The routes of a grouped product: cuDNN's step for experts, a reduction for few rows, or a batch of tiles."""

from __future__ import annotations

from cudnn_cy._compiler.cudnn import experts as cudnn_experts
from cudnn_cy._compiler.passes import costs
from cudnn_cy._compiler.passes.sweep import Sweep
from cudnn_cy._compiler.primitives import COPY, EXPERT_MATMUL
from cudnn_cy._ir import indexing, linear, promotion, segments, sorting, views
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._ir.leaves import literal
from cudnn_cy._ir.pointwise import cast, pointwise, quotient, where
from cudnn_cy._ir.reduction import reduce


def _at(x: Value, positions: Value) -> Value:
    """The entries of `x` along its first axis. A position out of range gives some entry."""
    return indexing.GATHER(x, views.reshape(positions, (positions.size, *[1] * (x.ndim - 1))), axis=0)


def _only(x: Value, is_kept: Value) -> Value:
    """With zeros for the other entries of its first axis."""
    return where(views.reshape(is_kept, (is_kept.size, *[1] * (x.ndim - 1))), x, literal(0, x.dtype))


class _Tiles:
    """Each group is cut into tiles of the mean group's rows. So there are under twice as many tiles as groups."""

    def __init__(self, ends: Value, rows: int) -> None:
        groups, self.rows, self.ends, self.starts = ends.size, rows, ends, segments.starts_of(ends)
        self.size = -(-rows // (8 * groups)) * 8
        self.count = min((rows + groups * (self.size - 1)) // self.size, rows)
        own = self.counts = quotient(ends - self.starts + (self.size - 1), self.size)
        is_before = pointwise("lt", indexing.iota((1, groups)), indexing.iota((groups, 1)))
        self.firsts = views.reshape(reduce("sum", where(is_before, own, 0), [1]), (groups,))  # each group's first tile
        self.owners = pointwise("minimum", segments.owners(self.firsts + own, self.count), groups - 1)

    def of(self, x: Value) -> Value:
        """(rows, N) as (tiles, size, N), filled up with zeros."""
        first = (
            _at(self.starts, self.owners) + (indexing.iota((self.count,)) - _at(self.firsts, self.owners)) * self.size
        )
        rows = views.reshape(first, (self.count, 1)) + indexing.iota((1, self.size))
        is_own = pointwise("lt", rows, views.reshape(_at(self.ends, self.owners), (self.count, 1)))
        return views.reshape(_only(_at(x, rows), is_own), (self.count, self.size, x.shape[1]))

    def back(self, tiles: Value) -> Value:
        """The inverse, for the rows that are in a group."""
        shifts = _at(self.firsts * self.size - self.starts, segments.owners(self.ends, self.rows))
        return _at(views.reshape(tiles, (self.count * self.size, tiles.shape[2])), indexing.iota((self.rows,)) + shifts)

    def totals(self, parts: Value, dtype: str) -> Value:
        """The sum of each group's parts, of which each tile has one."""
        is_first = pointwise("eq", _at(self.firsts, self.owners), indexing.iota((self.count,)))
        heads = views.broadcast_to(views.reshape(is_first, (self.count, 1, 1)), parts.shape)
        sums = sorting.SCAN(parts, heads, axis=0, dtype=dtype) if self.count > 1 else cast(parts, dtype)
        return _only(_at(sums, self.firsts + self.counts - 1), pointwise("gt", self.counts, 0))


def _unfused(a: Value, b: Value, ends: Value, dtype: str) -> Value:
    """The rows after the last group may be anything."""
    (rows, depth), groups = a.shape, ends.size
    if groups == 1:
        return linear.matmul(a, views.reshape(b, b.shape[1:]), dtype)
    if rows <= costs.MOST_ROWS_FOR_EACH_EXPERT * groups:
        wide, own = promotion.accumulator(dtype), _at(b, segments.owners(ends, rows))
        y = reduce("sum", cast(own, wide) * cast(views.reshape(a, (rows, depth, 1)), wide), [1])
        return cast(views.reshape(y, (rows, b.shape[2])), dtype)
    tiles = _Tiles(ends, rows)
    return tiles.back(linear.matmul(tiles.of(a), _at(b, tiles.owners), dtype))


def _operands(node: Node) -> tuple[Value, Value, Value, str]:
    """The ends are stored, so that no large kernel repeats their check."""
    a, b, ends = node.inputs
    return a, b, COPY(ends), node.output.dtype


def grouped(node: Node, sweep: Sweep) -> Value:
    a, b, ends, dtype = _operands(node)
    if costs.is_worth_an_expert_step(a, b) and cudnn_experts.is_offered(a, b, dtype, sweep.context):
        y = EXPERT_MATMUL(a, b, segments.starts_of(ends), dtype=dtype)
    else:
        y = _unfused(a, b, ends, dtype)
    return _only(y, pointwise("lt", indexing.iota(a.shape[:1]), views.narrow(ends, 0, ends.size - 1, 1)))


def expert_matmul(node: Node, sweep: Sweep) -> Value | None:
    """For the reference of a check, and where cuDNN has refused."""
    (a, b, starts), dtype, context = node.inputs, node.output.dtype, sweep.context
    if refusal := context.refusal(node):
        context.detours[node.origin or node.name] = f"grouped_mm is not one step: {refusal}"
    elif cudnn_experts.is_offered(a, b, dtype, context):
        return None
    ends = views.embed(views.narrow(starts, 0, 1, starts.size - 1), starts.shape, (0,), fill=a.shape[0])
    return _unfused(a, b, ends, dtype)


def outer(node: Node, sweep: Sweep) -> Value:
    a, b, ends, dtype = _operands(node)
    tiles = _Tiles(ends, a.shape[0])
    parts = linear.matmul(views.transpose(tiles.of(a)), tiles.of(b), promotion.accumulator(dtype))
    return tiles.totals(parts, dtype)
