"""The compiler's entry: runs the passes in order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from cudnn_cy import bindings as b
from cudnn_cy._compiler import cache, disk, link, memory, movement, places, rewrite, scalars, tuning
from cudnn_cy._compiler import layouts as layout_pass
from cudnn_cy._compiler import lowering as lowering  # importing it registers the lowerings
from cudnn_cy._compiler.calls import BackendCall, Call
from cudnn_cy._compiler.errata import Erratum
from cudnn_cy._compiler.places import Buffer, Place
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.report import Report, Step
from cudnn_cy._compiler.schedule import Schedule, Strategy, leaf_place
from cudnn_cy._compiler.target import Target
from cudnn_cy._compiler.verification import Verifier
from cudnn_cy._core import driver
from cudnn_cy._ir import leaves, linear
from cudnn_cy._ir.graph import Program, Shape
from cudnn_cy._runtime import exhaustion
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
    inputs: list[Place]
    outputs: list[Place]


@dataclass(frozen=True)
class Compiled:
    output_strides: tuple[Shape, ...]  # dense, but not always row-major
    executable: Executable | None  # None if the target is not a GPU of this machine
    memory: int  # bytes of temporaries and workspace
    report: Report
    verifier: Verifier | None = None  # it must have passed before the executable runs

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.report.steps


def compile_program(
    program: Program,
    layouts: Sequence[Layout],
    policy: Policy,
    target: Target,
    *,
    overlaps: Collection[Overlap] = (),
    row_major: bool = False,
    more_errata: Sequence[Erratum] = (),
) -> Compiled:
    """With `row_major` every output is; otherwise each follows the layout of what it is computed from."""
    scalar_count, verify = len(program.scalars), policy.verify
    policy = replace(policy, verify=False)  # the engines that are checked are those that run unchecked
    program, derive = scalars.hoist_scalars(program)
    program = rewrite.simplify(program)

    def scheduled_by(strategy: Strategy) -> Scheduled:
        return schedule_program(program, layouts, policy, target, overlaps, row_major, strategy, more_errata)

    executable, verifier, strategy = None, None, usual_strategy(program)
    if target.device is None:
        scheduled = scheduled_by(strategy)
        linker = link.Linker(program, scheduled.calls, scheduled.homes)
    else:
        with (
            Workshop(target.device) as workshop,
            exhaustion.told(target.device),
            closing(tuning.Progress()) as progress,
        ):

            def built_by(strategy: Strategy) -> Scheduled:
                while True:  # the cache remembers an engine that failed to build, so the next round goes another way
                    scheduled = scheduled_by(strategy)
                    if policy.autotune:
                        tuning.tune_engines(scheduled.calls, workshop, progress)
                    if link.build_all(scheduled.calls, target):
                        return scheduled

            def race(strategies: Sequence[Strategy]) -> int:
                """Each rival is linked for this alone, so that no random state of the final plan is advanced."""
                rivals = list(map(built_by, strategies))
                linkers = [link.Linker(program, rival.calls, rival.homes) for rival in rivals]
                executables = [each.executable(target, workshop, scalar_count, derive) for each in linkers]
                progress.show(f"{len(rivals)} layouts and partitions")
                scratch = tuning.Scratch(workshop, [*rivals[0].inputs, *rivals[0].outputs])
                return tuning.fastest(workshop, executables, scratch.addresses, scalar_count)

            if policy.autotune:
                strategy = _tuned_strategy(program, strategy, scheduled_by, race, (policy, target.identity))
            scheduled = built_by(strategy)
            linker = link.Linker(program, scheduled.calls, scheduled.homes)
            executable = linker.executable(target, workshop, scalar_count, derive)
        if verify:
            verifier = Verifier(program, scheduled.calls, derive, policy, target, _compile_reference)
    count = len(linker.calls)
    summary = f"{count} step{'s' * (count != 1)} on {target.name} with cuDNN {b.get_version()}"
    summary += f"; {linker.arena} bytes of temporaries and workspace"
    summary += f"; {len(linker.setup)} more ran once, on constants" if linker.setup else ""
    summary += "" if driver.is_loadable() else "; without a CUDA driver, cuDNN offers no engine that compiles"
    report = Report(program, linker.calls, scheduled.homes, summary)
    return Compiled(tuple(place.strides for place in scheduled.outputs), executable, linker.arena, report, verifier)


def _compile_reference(program: Program, target: Target, avoided: Sequence[Erratum]) -> Executable:
    layouts = [Layout(places.dense_strides(value.shape)) for value in program.inputs]
    executable = compile_program(program, layouts, Policy(), target, row_major=True, more_errata=avoided).executable
    assert executable is not None
    return executable


def usual_strategy(program: Program) -> Strategy:
    is_network = sum(node.op in linear.CONVOLUTIONS for node in program.nodes()) >= CHANNELS_LAST_FROM
    return Strategy(channels_last=is_network, padded_channels=is_network)


def _tuned_strategy(
    program: Program,
    usual: Strategy,
    scheduled_by: Callable[[Strategy], Scheduled],
    race: Callable[[Sequence[Strategy]], int],
    circumstances: object,
) -> Strategy:
    """The fastest of the usual strategy and those that differ from it in one choice, and give other steps."""
    if any("int" in value.dtype and value.dtype != "int8" for value in program.inputs):
        return usual  # lengths and indices cannot be made up
    rivals: dict[str, Strategy] = {}
    for strategy in (usual, *(usual._replace(**{name: not value}) for name, value in usual._asdict().items())):
        steps = [
            (c.operations, c.choice.graph if isinstance(c, BackendCall) else c.engine)
            for c in scheduled_by(strategy).calls
        ]
        rivals.setdefault(repr(steps), strategy)
    strategies, key = list(rivals.values()), ("strategy", list(rivals), circumstances)
    if len(strategies) == 1:
        return usual

    def winner() -> int:
        stored = disk.load(key)
        index = race(strategies) if stored is None else int(stored)
        if stored is None:
            disk.store(key, "strategy", repr(strategies[index]), str(index).encode())
        return index

    return strategies[cache.cached(repr(key), winner)]


def schedule_program(
    program: Program,
    layouts: Sequence[Layout],
    policy: Policy,
    target: Target,
    overlaps: Collection[Overlap] = (),
    row_major: bool = False,
    strategy: Strategy | None = None,
    more_errata: Sequence[Erratum] = (),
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
    schedule = Schedule(known, policy, target, strategy or usual_strategy(program), more_errata)
    schedule.wanted = {value: orders[i] for i, value in enumerate(program.outputs) if i not in free}
    schedule.wanted |= {value: inputs[slot].order for slot, value in program.stores}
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
    return Scheduled(calls, homes, inputs, outputs)
