"""The passes, in order. They need no GPU, and each one's result can be printed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from cudnn_cy._compiler import places
from cudnn_cy._compiler.calls import Call
from cudnn_cy._compiler.context import Context
from cudnn_cy._compiler.lowering import Lowering
from cudnn_cy._compiler.passes import batching, layout, lower, memory, overwriting, partition, rewrites, sweep
from cudnn_cy._compiler.passes.decompositions import DECOMPOSITIONS
from cudnn_cy._compiler.passes.orders import Orders
from cudnn_cy._compiler.places import Buffer, Order, Place
from cudnn_cy._ir.graph import Program, Shape, Value, substitute
from cudnn_cy._ir.scattering import PUT


class Layout(NamedTuple):
    """How an input lies in memory."""

    strides: Shape  # in elements; they may be zero or negative
    alignment: int = 16  # of its first element: 1, 2, 4, 8 or 16 bytes


class Overlap(NamedTuple):
    """An input that is stored to shares memory with another input."""

    written: int
    other: int
    identical: bool  # the same address, shape, strides and dtype


class Request(NamedTuple):
    """A program whose arithmetic on numbers has been hoisted, and how its arrays lie."""

    program: Program
    layouts: Sequence[Layout]
    overlaps: Collection[Overlap] = ()
    row_major: bool = False  # every output is; otherwise each follows the layout of what it is computed from


class Planned(NamedTuple):
    calls: list[Call]
    homes: dict[Buffer, Buffer]  # the temporaries that lie in an output, an input or another temporary
    inputs: list[Place]
    outputs: list[Place]
    shared: list[Buffer]  # the inputs that overlap


# Is given the name of a pass, and a program or a partition with the places of the values, if they have any yet.
Watcher = Callable[[str, Program | partition.Partition, dict[Value, Place]], None]


def plan(request: Request, context: Context, watch: Watcher = lambda *_: None) -> Planned:
    """A library may refuse a step, which shows only once that is described. The passes then run again, and avoid it."""
    traced = replace(request.program, effects=())  # a random draw that nothing reads changes no other
    traced, overlaps = _without_twins(traced, request.overlaps)
    inputs = [
        Place(Buffer("input", index=index, alignment=each.alignment), value.shape, each.strides, value.dtype)
        for index, (value, each) in enumerate(zip(traced.inputs, request.layouts, strict=True))
    ]
    known = dict(zip(traced.inputs, inputs, strict=True))
    known |= {value: Place(Buffer("scalar", index=i), (), (), "float64") for i, value in enumerate(traced.scalars)}
    natural = Orders(known)
    orders: list[Order | None] = [
        places.row_major(value.ndim) if request.row_major else None if i in traced.any_layout else natural[value].order
        for i, value in enumerate(traced.outputs)
    ]
    orders += [inputs[slot].order for slot, _ in traced.stores]
    overlapping = {slot for overlap in overlaps for slot in overlap[:2]}
    writable = {inputs[slot].buffer for slot, _ in traced.stores if slot not in overlapping}
    watch("traced", traced, {})
    rewritten = sweep.exhaustively(sweep.merge_repeats(traced), rewrites.EARLY, context, known)
    watch("rewrite", rewritten, {})
    while True:
        refused = len(context.refusals)
        program = sweep.exhaustively(rewritten, DECOMPOSITIONS, context, known)
        watch("decompose", program, {})
        program = sweep.merge_repeats(program) if program is not rewritten else program
        program = sweep.Sweep(program, context, known).apply(rewrites.LATE)
        watch("rewrite again", program, {})
        program, placed, groups = _arranged(program, known, orders, writable, context)
        watch("layout", program, placed)
        watch("partition", groups, placed)
        if lowering := lower.lower(groups, placed, context):
            return _delivered(lowering, program, inputs, orders, overlaps)
        assert len(context.refusals) > refused, "no pass avoids the step that was refused"


def _without_twins(program: Program, overlaps: Collection[Overlap]) -> tuple[Program, Collection[Overlap]]:
    """An array that is passed as an operand and as `out` becomes one input, so that a scatter can write in place."""
    partial = {overlap.written for overlap in overlaps if not overlap.identical}
    twins = {program.inputs[other]: program.inputs[written] for written, other, _ in overlaps if written not in partial}
    if not twins or not any(node.op is PUT for node in program.nodes()):
        return program, overlaps
    remaining = [overlap for overlap in overlaps if overlap.written in partial]
    return program.with_results(substitute(program.results, twins)), remaining


def _arranged(
    program: Program,
    known: Mapping[Value, Place],
    orders: Sequence[Order | None],
    writable: Collection[Buffer],
    context: Context,
) -> tuple[Program, dict[Value, Place], partition.Partition]:
    """Layout and partition. Each scatter writes in place, until the order of the steps shows that it cannot."""
    copying: set[int] = set()
    while True:
        laid_out, placed = layout.lay_out(program, known, orders, context, writable, copying)
        groups = partition.partition(laid_out, placed, context)
        if not (early := overwriting.too_early(laid_out, groups, placed)):
            return laid_out, placed, groups
        assert not early <= copying
        copying |= early


def _delivered(
    lowering: Lowering,
    program: Program,
    inputs: list[Place],
    orders: Sequence[Order | None],
    overlaps: Collection[Overlap],
) -> Planned:
    """Ends the calls with a copy of each result to the caller's array, and drops the copies that are needless."""
    found = [lowering.places[value] for value in program.results]
    outputs = [
        places.new_place("output", place.shape, place.dtype, order or place.order, index)
        for index, (_, place, order) in enumerate(zip(program.outputs, found, orders, strict=False))
    ]
    targets = [*outputs, *(inputs[slot] for slot, _ in program.stores)]
    scattered = {place.buffer for call in lowering.calls for place in call.writes if place.buffer.kind == "input"}
    pending = [i for i, target in enumerate(targets) if found[i] != target or target.buffer not in scattered]
    found, targets = [found[i] for i in pending], [targets[i] for i in pending]
    for index, (source, target) in enumerate(zip(found, targets, strict=True)):
        if source.buffer.kind == target.buffer.kind == "input":  # another store may overwrite it first
            found[index] = places.new_place("temporary", target.shape, target.dtype, target.order)
            lowering.copy(source, found[index])
    work, lowering.calls = lowering.calls, []
    for source, target in zip(found, targets, strict=True):
        lowering.copy(source, target)
    deliveries = lowering.calls
    shared: dict[Buffer, dict[Buffer, bool]] = {}
    for written, other, identical in overlaps:
        shared.setdefault(inputs[written].buffer, {})[inputs[other].buffer] = identical
    work = batching.batch(memory.drop_unread(work, deliveries))
    deliveries, homes = memory.write_in_place(work, deliveries, shared)
    memory.reuse_operands(work, deliveries, homes)
    # Those to outputs come first, since they may read an input that a store overwrites.
    returned, stored = (
        [call for call in deliveries if call.writes[0].buffer.kind == kind] for kind in ("output", "input")
    )
    overlapping = [inputs[slot].buffer for overlap in overlaps for slot in overlap[:2]]
    return Planned([*work, *batching.batch(returned), *batching.batch(stored)], homes, inputs, outputs, overlapping)
