"""Picks the fastest of cuDNN's engines, or of cuBLASLt's algorithms, for each step."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cudnn_cy import bindings as b
from cudnn_cy._compiler.calls import Call
from cudnn_cy._compiler.cublas import MatmulCall
from cudnn_cy._compiler.cudnn.calls import BackendCall
from cudnn_cy._compiler.cudnn.engines import Built, Candidate
from cudnn_cy._compiler.primitives import ATTENTIONS
from cudnn_cy._compiler.target import Target
from cudnn_cy._compiler.tuning import timing
from cudnn_cy._compiler.tuning.timing import Progress, Scratch
from cudnn_cy._core import dtypes
from cudnn_cy._runtime import steps
from cudnn_cy._runtime.building import Workshop
from cudnn_cy._runtime.executable import Executable


def tune(calls: Sequence[Call], target: Target, workshop: Workshop, progress: Progress) -> None:
    assert target.device is not None
    pending: dict[object, BackendCall | MatmulCall] = {}
    for call in calls:
        if isinstance(call, BackendCall | MatmulCall) and not call.is_setup and can_be_timed(call):
            choice = call.choice if isinstance(call, BackendCall) else call.algorithms
            pending |= {choice: call} if choice and not choice.is_tuned else {}
    for number, call in enumerate(pending.values(), 1):
        progress.show(f"{' + '.join(call.operations)[:40]} ({number} of {len(pending)})")
        if isinstance(call, BackendCall):
            _tune_engines(call, target.device, workshop)
        else:
            _tune_algorithms(call, target.device, workshop)


def can_be_timed(call: Call) -> bool:
    """The work of attention depends on its lengths, which are 0 in the scratch arrays."""
    return not any(node.op in ATTENTIONS and node.params["settings"].has_lengths for node in call.nodes)


def _tune_engines(call: BackendCall, device: int, workshop: Workshop) -> None:
    def build(candidate: Candidate) -> Built | None:
        with Workshop(device):
            return call.choice.attempt(candidate)

    with ThreadPoolExecutor() as pool:
        rivals = [built for built in pool.map(build, call.choice.rivals()) if built]
    best = 0
    if len(rivals) > 1:
        scratch = Scratch(workshop, list(call.bound.values()))
        addresses = [(steps.BASE_ABSOLUTE, address) for address in scratch.addresses] + [(steps.BASE_ARENA, 0)]
        launches = [steps.BackendLaunch(each.plan, each.lock, list(call.bound), addresses) for each in rivals]
        executables = [Executable(device, [x], each.workspace, 0, 0) for x, each in zip(launches, rivals, strict=True)]
        best = _winner(call, scratch, workshop, executables, [each.candidate.index for each in rivals])
    if rivals:
        call.choice.adopt(rivals[best], is_tuned=True)


def _tune_algorithms(call: MatmulCall, device: int, workshop: Workshop) -> None:
    assert call.algorithms is not None
    rivals, present = call.algorithms.found, list(dict.fromkeys(filter(None, call.operands)))
    scratch = Scratch(workshop, present)
    known = dict(zip(present, scratch.addresses, strict=True))
    addresses = [(steps.BASE_ABSOLUTE, known[x] if x else 0) for x in call.operands] + [(steps.BASE_ARENA, 0)]
    executables = [Executable(device, [call.launch(each, addresses)], each.workspace, 0, 0) for each in rivals]
    best = _winner(call, scratch, workshop, executables, range(len(rivals)))
    call.algorithms.adopt(rivals, best, f"{' + '.join(call.operations)}: algorithm {best} of {call.engine}")


def _winner(
    call: Call, scratch: Scratch, workshop: Workshop, rivals: Sequence[Executable], names: Sequence[int]
) -> int:
    """The fastest whose results are those of the first."""
    left = list(range(len(rivals)))
    while (best := left[timing.fastest(workshop, [rivals[i] for i in left], [])]) and not _agree(
        scratch, call, rivals[0], rivals[best]
    ):
        message = "autotune passes over engine %s for %s: its results differ from those of engine %s"
        logging.getLogger("cudnn_cy").info(message, names[best], " + ".join(call.operations), names[0])
        left.remove(best)
    return best


def _agree(scratch: Scratch, call: Call, first: Executable, rival: Executable) -> bool:
    """An engine that skips work wins the race. The limit is wide, since it is such faults that this looks for."""
    try:
        expected = scratch.results(first, call.writes)
    except (MemoryError, b.NotSupportedError):  # then the first is no choice at all
        return True
    try:
        actual = scratch.results(rival, call.writes)
    except (MemoryError, b.NotSupportedError):
        return False
    for (dtype, wanted), (_, found) in zip(expected, actual, strict=True):
        is_finite = np.isfinite(wanted)
        limit = np.abs(wanted[is_finite]).max(initial=0) / (4 if dtypes.itemsize(dtype) == 1 else 32)
        if not (np.abs(found[is_finite] - wanted[is_finite]) <= limit).all():
            return False
    return True
