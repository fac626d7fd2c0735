"""Decides which values are stages: those that have memory of their own, unless their readers join their kernel.

Every other value is computed anew wherever it is read. That is what fuses, and what keeps a gradient from storing
float32 intermediates of its forward pass.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cudnn_cy._compiler import primitives
from cudnn_cy._compiler.kernels.schedules import SHORTEST_TILE_SIDE
from cudnn_cy._compiler.passes import costs
from cudnn_cy._compiler.passes.sweep import Uses
from cudnn_cy._compiler.places import Place
from cudnn_cy._core import dtypes
from cudnn_cy._ir import indexing, leaves, promotion, scattering, views
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._ir.pointwise import POINTWISE

MOST_WORK = 200  # instructions for each element
MOST_DEPTH = 64  # of nodes, through which a kernel is built by recursion
MOST_WINDOW_WORK = 24  # for each element of a window, of which a kernel may unroll dozens
MOST_ARRAYS = 10
MOST_BRANCHES = 256  # of an index, which each nested index map multiplies
_GATHERS = (indexing.GATHER, scattering.TAKE)
_EXPANDING = (POINTWISE, primitives.UNFOLD, primitives.PIECES, *_GATHERS)
_ALWAYS = {*primitives.STANDALONE, *primitives.REDUCTIONS, *leaves.LEAVES, primitives.COPY, primitives.JOINED}
_ALWAYS.add(primitives.WRITE)
_MOVING = {*views.VIEWS, views.ARRANGE, views.CAT, views.EMBED, primitives.UNFOLD, primitives.PIECES, *_GATHERS}
_CHOOSING = ("where", "maximum", "minimum", "relu", "abs", "neg")
_EXTREMES = ("amax", "amin", "abs_max", "argmax", "argmin")


class _Cost(NamedTuple):
    """Of computing a value where it is read."""

    work: float
    reads: Mapping[Value, int]  # the bytes of each array that is loaded
    follows_reduction: bool = False  # it is pointwise work on a reduction's results, which that kernel does for nothing
    depth: int = 0
    branches: int = 1


def is_strided_view(node: Node, places: Mapping[Value, Place]) -> bool:
    return node.op in views.VIEWS and places[node.output].buffer is places[node.inputs[0]].buffer


def bases(nodes: Sequence[Node], places: Mapping[Value, Place]) -> dict[Value, Value]:
    """For each value, the one whose memory it would be a view of."""
    found: dict[Value, Value] = {}
    for node in nodes:
        for y in node.outputs:
            found[y] = found[node.inputs[0]] if is_strided_view(node, places) else y
    return found


def find_stages(nodes: Sequence[Node], uses: Uses, places: Mapping[Value, Place]) -> set[Value]:
    base = bases(nodes, places)
    evaluations, passes, reduced, windowed = _demand(nodes, uses, places)
    stages = {base[x] for x in uses.results} | {
        base[x] for n in nodes if n.op in primitives.STANDALONE for x in n.inputs
    }
    # When each stage is overwritten, and each value is last read.
    overwritten = {base[n.inputs[0]]: n.serial for n in reversed(nodes) if n.op is primitives.WRITE}
    last_read = {base[x]: node.serial for node in nodes for x in node.inputs} if overwritten else {}
    stages.update(overwritten)
    read_in_calls = {base[x] for node in nodes if not node.constant for x in node.inputs}
    found: dict[Value, _Cost] = {}
    for node in nodes:
        y = node.output
        if is_strided_view(node, places):
            source = found[node.inputs[0]]
            found[y] = (
                _loaded(y, places[y], source.follows_reduction)
                if base[y] in stages
                else source._replace(work=source.work + 1, depth=source.depth + 1)
            )
            continue
        cost = found[y] = _computed(node, [found[x] for x in node.inputs])
        extra, readers = cost.work - costs.LOAD - 1, passes[y] / max(y.size, 1)
        times = evaluations[y] / max(y.size, 1)
        if (
            node.op in _ALWAYS
            or y in stages
            or (node.constant and cost.reads and y in read_in_calls)
            or cost.work > (MOST_WINDOW_WORK if y in windowed else MOST_WORK)
            or len(cost.reads) > MOST_ARRAYS
            or cost.depth > MOST_DEPTH
            or cost.branches > MOST_BRANCHES
            or any(node.serial < overwritten.get(base[x], -1) <= last_read.get(y, -1) for x in cost.reads)
            or (cost.follows_reduction and times > 1)
            or (y in reduced and _transposes(node, found, places))
            or (cost.reads and costs.is_worth_storing(y, extra, times, sum(cost.reads.values()), readers))
        ):
            if y not in stages and _widens(node) and base[node.inputs[0]] is node.inputs[0]:
                x = node.inputs[0]  # which takes fewer bytes
                stages.add(x)
                found[x] = _loaded(x, places[x], cost.follows_reduction)
                found[y] = _computed(node, [found[x]])
                continue
            stages.update(node.outputs)
            follows = node.op in primitives.REDUCTIONS or cost.follows_reduction
            found.update({each: _loaded(each, places[each], follows) for each in node.outputs})
    return stages


def _widens(node: Node) -> bool:
    is_cast = node.name == "cast" and not node.constant
    return is_cast and dtypes.itemsize(node.inputs[0].dtype) < dtypes.itemsize(node.output.dtype)


def _loaded(value: Value, place: Place, follows_reduction: bool) -> _Cost:
    if place.buffer.on_host:
        return _Cost(0, {})
    return _Cost(costs.LOAD, {value: place.compact().size * dtypes.itemsize(value.dtype)}, follows_reduction)


def _computed(node: Node, operands: Sequence[_Cost]) -> _Cost:
    if node.op in _ALWAYS:
        return _Cost(0, {})
    distinct = dict(zip(node.inputs, operands, strict=True))
    work = costs.instructions(node) + sum(each.work for each in distinct.values())
    if node.op is primitives.COMBINE:
        work *= node.inputs[0].size // node.output.size
    elif node.op in _GATHERS:  # its positions are mostly shared by a thread's lanes
        work -= min(operands[1].work, costs.LOAD)
    reads = {value: size for each in operands for value, size in each.reads.items()}
    follows = node.op is POINTWISE and any(
        c.follows_reduction and x.size == node.output.size for x, c in distinct.items()
    )
    depth, branches = max([0, *(each.depth for each in operands)]), max([1, *(each.branches for each in operands)])
    own = 2 * len(node.params["pieces"]) - 1 if node.op is primitives.PIECES else 3 if node.op is views.RESHAPE else 1
    return _Cost(work, reads, follows, depth + 1, branches * own)


def _demand(
    nodes: Sequence[Node], uses: Uses, places: Mapping[Value, Place]
) -> tuple[Counter[Value], Counter[Value], set[Value], set[Value]]:
    """How many elements of each value are asked for: in all, and not counting the repeats within one reader.

    Then the values that a reduction reads through pointwise work alone, and those that are read in windows.
    """
    evaluations: Counter[Value] = Counter()
    passes: Counter[Value] = Counter()
    reduced: set[Value] = set()
    windowed: set[Value] = set()
    for node in reversed(nodes):
        y, is_view = node.output, is_strided_view(node, places)
        for x in dict.fromkeys(node.inputs):
            if is_view:
                evaluations[x] += evaluations[y]
                passes[x] += passes[y] * min(x.size, y.size) // max(y.size, 1)
            else:
                count = y.size if node.op in _EXPANDING else x.size
                evaluations[x] += count
                passes[x] += min(count, x.size)
            if node.op in primitives.REDUCTIONS or (
                y in reduced and node.op in (POINTWISE, views.ARRANGE, *views.VIEWS)
            ):
                reduced.add(x)
            if node.op is primitives.UNFOLD or (node.op in _GATHERS and y.size > x.size) or (is_view and y in windowed):
                windowed.add(x)
    return evaluations, passes, reduced, windowed


def _transposes(node: Node, found: Mapping[Value, _Cost], places: Mapping[Value, Place]) -> bool:
    """Whether it needs a tile, which the kernel of a reduction does not have."""
    y, own = node.output, places[node.output].fastest_axis
    if node.op not in (POINTWISE, views.ARRANGE) or own is None or y.shape[own] < SHORTEST_TILE_SIDE:
        return False
    large = [places[x] for x in node.inputs if x.size == y.size and max(found[x].reads.values(), default=0) >= y.size]
    return any(not place.is_broadcast and place.fastest_axis != own for place in large)


def find_rounded(nodes: Sequence[Node]) -> set[Value]:
    """The values of a narrow type among which an extreme is sought. Other readers may compare them with it."""
    sought: set[Value] = set()
    for node in reversed(nodes):
        if node.name in _EXTREMES or (node.output in sought and (node.op in _MOVING or node.name in _CHOOSING)):
            sought.update(x for x in node.inputs if promotion.accumulator(x.dtype) != x.dtype)
    return sought
