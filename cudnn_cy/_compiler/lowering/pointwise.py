"""Groups of pointwise nodes: cuDNN's fusion engine, else smaller groups, a fixed-function call, the generic kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from cudnn_cy import bindings as b
from cudnn_cy._compiler import fixed, generic, layouts, places
from cudnn_cy._compiler.descriptions import Builder, Refused, data_type
from cudnn_cy._compiler.lowering import modes
from cudnn_cy._compiler.partition import Group, has_engine
from cudnn_cy._compiler.places import FULL_ALIGNMENT, INDEX_LIMIT, Order, Place
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._core import dtypes
from cudnn_cy._ir import promotion, views
from cudnn_cy._ir.graph import Node, Shape, Value
from cudnn_cy._ir.pointwise import POINTWISE
from cudnn_cy._runtime import tensor_steps

ENGINE_RANK = 3  # with four axes the engine takes channels last alone, and few broadcasts
# Beyond these the engine accepts a graph, and its launch fails: a grid has 65535 blocks along two of its axes.
LONGEST_ROW = MOST_MATRICES = 65535
USUAL_ROW = 512
_BINARY = {"add": "ADD", "mul": "MUL", "maximum": "MAX", "minimum": "MIN"}
_ACTIVATIONS = {"relu": "RELU", "tanh": "TANH", "sigmoid": "SIGMOID"}


@lowers(POINTWISE)
def _group(schedule: Schedule, group: Group) -> None:
    nodes, shape = group.nodes, group.last.output.shape
    operands = {value: schedule.places[value].broadcast(shape) for value in modes.operands_of(nodes)}
    needed = schedule.uses.escaping(nodes)
    order = _cheapest_order(shape, list(operands.values()), [schedule.wanted.get(value) for value in needed])
    results = {value: schedule.allocate(value, order) for value in needed}
    # The engine compiles for each size, which does not pay for work that runs once or whose sizes vary.
    is_lasting = not group.last.constant and not schedule.policy.dynamic
    if has_engine(group.last) and is_lasting and group.last.output.size < INDEX_LIMIT:
        try:
            return _fused(schedule, nodes, dict(operands), results, order)
        except Refused as refusal:
            if len(nodes) > 1 and not isinstance(refusal, _RowTooLong):
                half = len(nodes) // 2
                schedule.lower_all(nodes[:half])
                reason = "cuDNN has no engine for these and the steps before together"
                return schedule.lower_all(nodes[half:], str(refusal) if isinstance(refusal, modes.TooWide) else reason)
    with suppress(Refused):
        if len(nodes) == 1 and _fixed(schedule, group.last, operands, results[group.last.output], order):
            return None
    kernel = generic.elementwise(nodes, operands, results, order, schedule.policy.dynamic)
    return schedule.add(kernel, nodes, results)


def _cheapest_order(shape: Shape, operands: Sequence[Place], wanted: Sequence[Order | None]) -> Order:
    """The one that leaves the fewest elements to be copied."""
    results = [places.new_place("output", shape, "bool", order) for order in wanted if order]
    options = [*(place.order for place in results), layouts.leading_order(len(shape), operands)]
    options += [place.order for place in operands if not place.is_broadcast]
    arrays = [place._replace(strides=tuple(map(abs, place.strides))) for place in (*operands, *results)]
    return min(options, key=lambda order: sum(p.compact().size for p in arrays if not p.descends(order)))


def _fused(
    schedule: Schedule,
    nodes: Sequence[Node],
    operands: dict[Value, Place],
    results: Mapping[Value, Place],
    order: Order,
) -> None:
    """Shows cuDNN the same memory as three row-major axes, and copies only the operands that cannot be seen so."""
    shape = nodes[-1].output.shape
    dense = places.dense_strides(shape, order)
    for value, place in operands.items():
        if not place.buffer.on_host and not _is_readable(place, order):
            operands[value] = schedule.dense(place.compact(), order).broadcast(shape)

    def walk(spread: Value | None = None) -> list[int]:
        strides = [place.strides for value, place in operands.items() if value is not spread]
        return places.collapse(shape, [dense, *strides], order)[0]

    def fits(sizes: Sequence[int]) -> bool:
        if len(sizes) == ENGINE_RANK:
            return sizes[0] <= MOST_MATRICES and sizes[-1] <= LONGEST_ROW
        return len(sizes) < ENGINE_RANK

    def is_full(place: Place) -> bool:
        return not place.is_broadcast and not place.buffer.on_host

    while not fits(walk()) or not any(map(is_full, operands.values())):  # the engine sizes its work by an operand
        uneven = [value for value, place in operands.items() if not place.is_dense(order)]
        worst = min(uneven, key=lambda v: (len(walk(v)), operands[v].buffer.on_host, -len(operands[v].moving_axes)))
        place = operands[worst]
        if place.buffer.on_host and worst.weak:
            place = place._replace(dtype="float32")
        operands[worst] = schedule.dense(place, order)

    everything = [*operands.values(), *results.values()]
    sizes, strides = places.collapse(shape, [dense, *(place.strides for place in everything)], order)
    sizes, strides = _folded(sizes, strides)
    front = ENGINE_RANK - len(sizes)
    seen = [
        place._replace(shape=(1,) * front + tuple(sizes), strides=(0,) * front + tuple(steps))
        for place, steps in zip(everything, strides[1:], strict=True)
    ]
    builder = Builder()
    read = [modes.as_float(_without_vectors(schedule, place)) for place in seen[: len(operands)]]
    tensors = {value: builder.read(place) for value, place in zip(operands, read, strict=True)}
    written = dict(zip(results, seen[len(operands) :], strict=True))
    modes.add_nodes(builder, nodes, tensors, written, places.row_major(ENGINE_RANK))
    schedule.backend(nodes, builder, results, specialized=False, elementwise=list(builder.bound.values()))


class _RowTooLong(Refused):
    """No smaller group would fare better."""


def _folded(sizes: list[int], strides: list[list[int]]) -> tuple[list[int], list[list[int]]]:
    """The same walk with a long last axis made into two: the engine works in tiles of many short rows."""
    if not sizes or len(sizes) == ENGINE_RANK or sizes[-1] <= (8 * USUAL_ROW if len(sizes) == 1 else LONGEST_ROW):
        return sizes, strides
    *outer, length = sizes
    divisors = [n for n in range(8, 64 * USUAL_ROW) if length % n == 0] if length % USUAL_ROW else [USUAL_ROW]
    if not divisors or math.prod(outer) > MOST_MATRICES:
        if length <= LONGEST_ROW:
            return sizes, strides
        if outer:
            raise _RowTooLong
        divisors = [1]
    row = min(divisors, key=lambda n: abs(math.log2(n / USUAL_ROW)) + 3 * bool(n % 8))  # eights load at once
    return [*outer, length // row, row], [[*steps[:-1], steps[-1] * row, steps[-1]] for steps in strides]


def _without_vectors(schedule: Schedule, place: Place) -> Place:
    """Of three axes, the engine broadcasts along one or all. Along two it accepts the operand, and reads beyond it."""
    if 1 in place.shape or len(place.moving_axes) != 1:
        return place
    longest = max((axis for axis in range(ENGINE_RANK) if not place.strides[axis]), key=place.shape.__getitem__)
    return schedule.dense(place._replace(shape=views.with_axis(place.shape, longest, 1))).broadcast(place.shape)


def _is_readable(place: Place, order: Order) -> bool:
    """The engine accepts gaps within a row, and then reads as if there were none."""
    if place.compact().is_dense(order):
        return True
    *outer, inner = (place.strides[axis] for axis in order if place.shape[axis] != 1)
    aligned = all(stride * dtypes.itemsize(place.dtype) % FULL_ALIGNMENT == 0 for stride in outer if stride)
    is_full = not place.is_broadcast and place.alignment == FULL_ALIGNMENT and place.span < INDEX_LIMIT
    return is_full and inner == 1 and aligned and place.descends(order)


def _fixed(schedule: Schedule, node: Node, operands: Mapping[Value, Place], y: Place, order: Order) -> bool:
    """One node as a fixed-function call, if there is one for it."""
    xs = [operands[value] for value in node.inputs]
    if (
        y.dtype not in fixed.FLOATS
        or y.size >= INDEX_LIMIT
        or any(x.dtype != y.dtype or not x.is_dense(order) for x in xs)
    ):
        return False
    flat = fixed.tensor(y.dtype, (1, 1, 1, y.size), (1, 1, 1, 1))
    operation: b.OpTensorDescriptor | b.ActivationDescriptor
    if node.name in _BINARY:
        operation = b.OpTensorDescriptor()
        operation.set(b.OpTensorOp[_BINARY[node.name]], data_type(promotion.accumulator(y.dtype)), fixed.PROPAGATE_NAN)
    elif node.name in _ACTIVATIONS:
        operation = b.ActivationDescriptor()
        operation.set(b.ActivationMode[_ACTIVATIONS[node.name]], fixed.PROPAGATE_NAN, 0)
    else:
        return False
    schedule.fixed(
        [node],
        {node.output: y},
        function="cudnnOpTensor" if node.name in _BINARY else "cudnnActivationForward",
        step=tensor_steps.Binary if node.name in _BINARY else tensor_steps.Activation,
        operands=[y, *xs],
        descriptors=[flat, operation],
        is_double=y.dtype == "float64",
    )
    return True
