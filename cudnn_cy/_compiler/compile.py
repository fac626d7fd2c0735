"""The compiler's entry: plans a program, and for a GPU of this machine tunes, builds and links it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from cudnn_cy import bindings as b
from cudnn_cy._compiler import link, listing, places, planning, primitives
from cudnn_cy._compiler.checking import trust
from cudnn_cy._compiler.checking.verification import Verifier
from cudnn_cy._compiler.context import Context, Refused, Strategy
from cudnn_cy._compiler.cudnn import faults
from cudnn_cy._compiler.cudnn.calls import BackendCall
from cudnn_cy._compiler.cudnn.faults.record import experiment
from cudnn_cy._compiler.errata import Erratum
from cudnn_cy._compiler.passes import scalars
from cudnn_cy._compiler.planning import Layout, Overlap, Planned, Request
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.report import Report, Step
from cudnn_cy._compiler.target import Target
from cudnn_cy._compiler.tuning import engines, strategies, timing
from cudnn_cy._core import driver, mailbox
from cudnn_cy._ir import linear
from cudnn_cy._ir.graph import Program, Shape
from cudnn_cy._runtime import exhaustion
from cudnn_cy._runtime.building import Workshop
from cudnn_cy._runtime.executable import Executable

# From this many convolutions on, one change of layout at each end costs less than cuDNN's own inside each of them.
CHANNELS_LAST_FROM = 3
STEP_BYTES = 16 << 10  # of host memory, with its nodes


@dataclass(frozen=True)
class Compiled:
    output_strides: tuple[Shape, ...]  # dense, but not always row-major
    executable: Executable | None  # None if the target is not a GPU of this machine
    memory: int  # bytes of temporaries and workspace
    report: Report
    passes: Callable[[], str]  # runs them again, and prints each one's result
    is_random: bool
    host_bytes: int  # an estimate of what it holds
    verifier: Verifier | None = None  # it must have passed before the executable runs

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.report.steps


def usual_strategy(program: Program) -> Strategy:
    is_network = sum(node.op in linear.CONVOLUTIONS for node in program.nodes()) >= CHANNELS_LAST_FROM
    return Strategy(channels_last=is_network, padded_channels=is_network, compiled_epilogues=experiment.fuses)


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
    scalar_count, verify = len(program.scalars), policy.verify
    policy = replace(policy, verify=False)  # the engines that are checked are those that run unchecked
    program, derive = scalars.hoist_scalars(program)
    request, strategy = Request(program, layouts, overlaps, row_major), usual_strategy(program)
    in_force = [*faults.errata_for(target), *more_errata]
    unchecked: dict[Hashable, Refused] = {}  # the steps for whose check there was no memory

    def context(strategy: Strategy) -> Context:
        return Context(policy, target, strategy, in_force, refusals=dict(unchecked))

    def planned_by(strategy: Strategy) -> Planned:
        return planning.plan(request, context(strategy))

    executable, verifier = None, None
    if target.device is None:
        planned = planned_by(strategy)
        linker = link.Linker(program, planned)
    else:
        with (
            Workshop(target.device) as workshop,
            exhaustion.told(target.device),
            closing(timing.Progress()) as progress,
        ):

            def built_by(strategy: Strategy) -> Planned:
                while True:  # the cache remembers an engine that has failed, so the next round goes another way
                    if policy.autotune:  # first, since whether a step needs a repair depends on its engine
                        engines.tune(planned_by(strategy).calls, target, workshop, progress)
                    planned = planned_by(strategy)
                    trials = trust.pending(
                        planned.calls, Context(policy, target, strategy, in_force, refusals=unchecked)
                    )
                    is_built = link.build_all([*planned.calls, *(x for each in trials for x in each.calls)], target)
                    if is_built and all([each.passes(workshop) for each in trials]):
                        return planned

            def race(rivals: Sequence[Strategy]) -> int:
                plans = list(map(built_by, rivals))
                linked = [
                    link.Linker(program, each).executable(target, workshop, scalar_count, derive) for each in plans
                ]
                progress.show(f"{len(rivals)} layouts and partitions")
                scratch = timing.Scratch(workshop, [*plans[0].inputs, *plans[0].outputs])
                mailbox.check()
                winner = timing.fastest(workshop, linked, scratch.addresses, scalar_count)
                with suppress(IndexError):  # the scratch arrays are no valid indices or weights
                    mailbox.check()
                return winner

            if policy.autotune:
                strategy = strategies.fastest(program, strategy, planned_by, race, (policy, target.identity))
            planned = built_by(strategy)
            linker = link.Linker(program, planned)
            executable = linker.executable(target, workshop, scalar_count, derive)
        if verify:
            verifier = Verifier(program, planned, derive, policy, target, _compile_reference)
    count = len(linker.calls)
    summary = f"{count} step{'s' * (count != 1)} on {target.name} with cuDNN {b.get_version()}"
    summary += f"; {linker.arena} bytes of temporaries and workspace"
    summary += f"; {len(linker.setup)} more ran once, on constants" if linker.setup else ""
    summary += "" if driver.is_loadable() else "; without a CUDA driver, cuDNN offers no engine that compiles"
    report = Report(program, linker.calls, planned.homes, summary)
    passes = functools.partial(listing.of_passes, request, context(strategy), report)
    is_random = any(node.op is primitives.RANDOM_KEY for call in linker.calls for node in call.nodes[:1])
    choices = {call.choice for call in linker.calls if isinstance(call, BackendCall)}
    host_bytes = STEP_BYTES * count + sum(choice.host_bytes for choice in choices)
    strides = tuple(place.strides for place in planned.outputs)
    return Compiled(strides, executable, linker.arena, report, passes, is_random, host_bytes, verifier)


def _compile_reference(program: Program, target: Target, avoided: Sequence[Erratum]) -> Executable:
    layouts = [Layout(places.dense_strides(value.shape)) for value in program.inputs]
    executable = compile_program(program, layouts, Policy(), target, row_major=True, more_errata=avoided).executable
    assert executable is not None
    return executable
