"""The compiler's entry: runs the passes in order."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cudnn_cy import bindings as b
from cudnn_cy._compiler import layouts as layout_pass
from cudnn_cy._compiler import link, memory, movement, places, rewrite, scalars
from cudnn_cy._compiler import lowering as lowering  # importing it registers the lowerings
from cudnn_cy._compiler.calls import Call
from cudnn_cy._compiler.places import Buffer, Place
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.report import Report, Step
from cudnn_cy._compiler.schedule import Schedule, leaf_place
from cudnn_cy._compiler.target import Target
from cudnn_cy._ir import leaves, linear
from cudnn_cy._ir.graph import Program, Shape
from cudnn_cy._runtime.building import Workshop
from cudnn_cy._runtime.executable import Executable

# From this many convolutions on, one change of layout at each end costs less than cuDNN's own inside each of them.
CHANNELS_LAST_FROM = 3


class Layout(NamedTuple):
    """How an input lies in memory."""

    strides: Shape  # in elements; they may be zero or negative
    alignment: int = 16  # of its first element: 1, 2, 4, 8 or 16 bytes


class Overlap(NamedTuple):
    """An input that is stored to shares memory with another input."""

    written: int
    other: int
    identical: bool  # the same address, shape, strides and dtype


class Scheduled(NamedTuple):
    calls: list[Call]
    homes: dict[Buffer, Buffer]  # the temporaries that are computed straight into an output or an input
    outputs: list[Place]


@dataclass(frozen=True)
class Compiled:
    output_strides: tuple[Shape, ...]  # dense, but not always row-major
    executable: Executable | None  # None if the target is not a GPU of this machine
    memory: int  # bytes of temporaries and workspace
    report: Report

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.report.steps

    @property
    def text(self) -> str:
        return self.report.text()

    @property
    def dot(self) -> str:
        return self.report.dot()

    @property
    def svg(self) -> str:
        return self.report.svg()


def compile_program(
    program: Program,
    layouts: Sequence[Layout],
    policy: Policy,
    target: Target,
    *,
    overlaps: Collection[Overlap] = (),
    row_major: bool = False,
) -> Compiled:
    """With `row_major` every output is; otherwise each follows the layout of what it is computed from."""
    scalar_count = len(program.scalars)
    program, derive = scalars.hoist_scalars(program)
    program = rewrite.simplify(program)
    executable = None
    if target.device is None:
        scheduled = schedule_program(program, layouts, policy, target, overlaps, row_major)
        linker = link.Linker(program, scheduled.calls, scheduled.homes)
    else:
        with Workshop(target.device) as workshop:
            while True:  # the cache remembers an engine that failed to build, so the next round finds another route
                scheduled = schedule_program(program, layouts, policy, target, overlaps, row_major)
                if link.build_all(scheduled.calls, target):
                    break
            linker = link.Linker(program, scheduled.calls, scheduled.homes)
            executable = linker.executable(target, workshop, scalar_count, derive)
    count = len(linker.calls)
    summary = f"{count} step{'s' * (count != 1)} on {target.name} with cuDNN {b.get_version()}"
    summary += f"; {linker.arena} bytes of temporaries and workspace"
    summary += f"; {len(linker.setup)} more ran once, on constants" if linker.setup else ""
    report = Report(program, linker.calls, scheduled.homes, summary)
    return Compiled(tuple(place.strides for place in scheduled.outputs), executable, linker.arena, report)


def schedule_program(
    program: Program,
    layouts: Sequence[Layout],
    policy: Policy,
    target: Target,
    overlaps: Collection[Overlap] = (),
    row_major: bool = False,
) -> Scheduled:
    nodes = program.nodes()
    inputs = [
        Place(Buffer("input", index=index, alignment=layout.alignment), value.shape, layout.strides, value.dtype)
        for index, (value, layout) in enumerate(zip(program.inputs, layouts, strict=True))
    ]
    known = dict(zip(program.inputs, inputs, strict=True))
    known |= {value: Place(Buffer("scalar", index=i), (), (), "float64") for i, value in enumerate(program.scalars)}
    known |= {node.output: leaf_place(node) for node in nodes if node.op in (leaves.LITERAL, leaves.CONSTANT)}

    natural = layout_pass.natural_orders(nodes, known)
    orders = [places.row_major(value.ndim) if row_major else natural[value] for value in program.outputs]
    free = frozenset() if row_major else program.any_layout
    schedule = Schedule(known, policy, target)
    schedule.wanted = {value: orders[i] for i, value in enumerate(program.outputs) if i not in free}
    schedule.wanted |= {value: inputs[slot].order for slot, value in program.stores}
    schedule.prefers_channels_last = sum(node.op in linear.CONVOLUTIONS for node in nodes) >= CHANNELS_LAST_FROM
    schedule.compute(program.results)

    outputs = [
        places.new_place("output", v.shape, v.dtype, schedule.places[v].order if i in free else orders[i], i)
        for i, v in enumerate(program.outputs)
    ]
    moves = [(schedule.places[value], place) for value, place in zip(program.outputs, outputs, strict=True)]
    for slot, value in program.stores:
        source = schedule.places[value]
        if source.buffer.kind == "input":  # another store may overwrite it first
            staged = schedule.allocate(value, inputs[slot].order)
            schedule.copy(source, staged)
            source = staged
        moves.append((source, inputs[slot]))
    deliveries = [movement.copy(source.broadcast(place.shape), place) for source, place in moves if place.size]

    shared: dict[Buffer, dict[Buffer, bool]] = {}
    for written, other, identical in overlaps:
        shared.setdefault(inputs[written].buffer, {})[inputs[other].buffer] = identical
    calls, homes = memory.write_in_place(memory.drop_unread(schedule.calls + deliveries), deliveries, shared)
    return Scheduled(calls, homes, outputs)
