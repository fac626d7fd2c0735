"""Asks cuDNN which engines run a graph, picks one by the policy, and builds its execution plan."""

from __future__ import annotations

import contextlib
import itertools
import json
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from cudnn_cy import bindings as b
from cudnn_cy._compiler import versions
from cudnn_cy._compiler.caching import disk, process
from cudnn_cy._compiler.context import Refused
from cudnn_cy._compiler.cudnn import descriptions, preferences
from cudnn_cy._compiler.cudnn.descriptions import Operations
from cudnn_cy._compiler.cudnn.faults import fusion, products
from cudnn_cy._compiler.cudnn.faults.record import experiment
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._runtime import exhaustion
from cudnn_cy._runtime.steps import PlanLock

Note = b.BackendNumericalNote
# These lose digits that the dtype has, or spread one NaN over a whole image.
_INEXACT = {Note.REDUCED_PRECISION_REDUCTION, Note.FFT, Note.WINOGRAD_TILE_6x6, Note.WINOGRAD_TILE_13x13}
_USUAL_MODES = (b.BackendHeurMode.A, b.BackendHeurMode.FALLBACK)
_TUNING_MODES = (b.BackendHeurMode.A, b.BackendHeurMode.B, b.BackendHeurMode.FALLBACK)
# How many engine configurations autotuning times. Each of the second kind must be compiled first.
MOST_PRECOMPILED, MOST_COMPILED = 16, 4
MOST_REJECTED = 3  # after so many engines have failed their check, the graph is given up


@dataclass
class Candidate:
    config: b.backend.EngineConfig | None  # None if its plan comes from the disk
    index: int
    compiled_at_run_time: bool
    notes: frozenset[b.BackendNumericalNote] = frozenset()

    @staticmethod
    def of(config: b.backend.EngineConfig) -> Candidate:
        engine = config.engine
        at_run_time = b.BackendBehaviorNote.RUNTIME_COMPILATION in engine.behavior_note
        return Candidate(config, engine.global_index, at_run_time, frozenset(engine.numerical_note))

    @cached_property
    def workspace(self) -> int:
        try:
            return self.config.workspace_size if self.config and versions.has(versions.ENGINE_WORKSPACE) else 0
        except b.CudnnError:  # the built plan will tell
            return 0

    @cached_property
    def knobs(self) -> dict[int, int]:
        return {int(k.knob_type): k.knob_value for k in self.config.knob_choices} if self.config else {}

    @cached_property
    def identity(self) -> str:
        return f"{self.index} {sorted(self.knobs.items())}"


class Built(NamedTuple):
    candidate: Candidate
    plan: b.backend.ExecutionPlan
    lock: PlanLock
    workspace: int


class Choice:
    """The engines for one graph, best first. Building drops those that then fail; with none left it is a refusal."""

    def __init__(
        self,
        graph: Operations,
        policy: Policy,
        target: Target,
        avoided: tuple[int, ...] = (),
        needs_compiling: bool = False,
        may_compile: bool = True,
    ) -> None:
        self.graph, self.policy, self.target, self.avoided = graph, policy, target, avoided
        self.needs_compiling, self.may_compile = needs_compiling, may_compile
        self.candidate: Candidate | None = None
        self.built: Built | None = None
        self.is_tuned = False
        self.trusted: Built | None = None  # it has passed its check
        self.rejected: dict[int, str] = {}  # by engine: how it failed its check
        self.failure = ""
        self.passed_over: list[int] = []  # those of `avoided` that the heuristics would have preferred
        self._met: set[int] = set()
        self._lock = threading.RLock()
        self._objections: list[str] = []
        self._taken = 0
        self._key = ("plan", graph, policy, target.identity, avoided, needs_compiling, may_compile)
        if target.device is None or not self._restore():
            self.candidate = self._next()

    @property
    def workspace(self) -> int:
        return self.built.workspace if self.built else self.candidate.workspace if self.candidate else 0

    @property
    def host_bytes(self) -> int:
        """Roughly. A plan that compiles at run time holds its source and its code."""
        return 4 << 20 if self.candidate and self.candidate.compiled_at_run_time else 64 << 10

    def build(self) -> bool:
        """Makes the plan, which may compile for a second. False if no engine is left."""
        with self._lock:
            while self.built is None and self.candidate is not None:
                if built := self.attempt(self.candidate):
                    self.adopt(built)
                else:
                    self.candidate = self._next()
            return self.built is not None

    def attempt(self, candidate: Candidate) -> Built | None:
        if self.built and self.built.candidate.identity == candidate.identity:
            return self.built
        return self._finalized(candidate, engine_config=candidate.config)

    def adopt(self, built: Built, is_tuned: bool = False) -> None:
        """Makes `built` the choice, and keeps on disk what was slow to come by."""
        candidate = built.candidate
        if self.is_tuned:  # read from the disk, or tuned by another thread meanwhile
            self.built = self.built or built
            return
        self.candidate, self.built, self.is_tuned = candidate, built, is_tuned
        if candidate.config is None or not (is_tuned or candidate.compiled_at_run_time):
            return
        record = {"index": candidate.index, "identity": candidate.identity, "is_tuned": is_tuned, "plan": None}
        record |= {"passed_over": self.passed_over, "notes": sorted(map(int, candidate.notes))}
        if candidate.compiled_at_run_time:
            with contextlib.suppress(b.CudnnError):  # not every engine can be written out
                record["plan"] = built.plan.json_representation
        if is_tuned or record["plan"]:
            label = f"{descriptions.summary(self.graph)}: engine {candidate.index} on {self.target.name}"
            disk.store(self._key, "plan", label, json.dumps(record).encode())

    def verdict_key(self, candidate: Candidate) -> tuple[object, ...]:
        return "verdict", self._key, candidate.identity

    def reject(self, built: Built, reason: str) -> None:
        with self._lock:
            if built is self.built:  # or else another thread has done so
                self.rejected[built.candidate.index] = reason
                self._objections.insert(0, reason)
                self.built, self.is_tuned, self._taken = None, False, 0
                self.candidate = self._next() if len(self.rejected) < MOST_REJECTED else None

    def rivals(self) -> list[Candidate]:
        """What autotuning should time, starting with the usual choice."""
        distinct: dict[str, Candidate] = {}
        with self._lock:
            usual = itertools.islice(self._ranked(_USUAL_MODES), 1)
            for candidate in itertools.chain(usual, self._ranked(_TUNING_MODES)):
                distinct.setdefault(candidate.identity, candidate)
        found = distinct.values()
        slow = [candidate for candidate in found if candidate.compiled_at_run_time][MOST_COMPILED:]
        quick = [candidate for candidate in found if not candidate.compiled_at_run_time][MOST_PRECOMPILED:]
        return [candidate for candidate in found if candidate not in slow + quick]

    def _next(self) -> Candidate | None:
        """Asks anew each time: to keep the dozens of other suggestions for every cached graph costs far more."""
        candidate = next(itertools.islice(self._ranked(_USUAL_MODES), self._taken, None), None)
        self._taken += 1
        self.passed_over = sorted(self._met)
        return candidate

    def _ranked(self, modes: Sequence[b.BackendHeurMode]) -> Iterator[Candidate]:
        ranked = preferences.reordered(self.graph, self._search(modes if experiment.avoids else _TUNING_MODES))
        if experiment.avoids:
            return ranked
        found = sorted(ranked, key=lambda candidate: candidate.index != experiment.preferred)
        experiment.offered |= {candidate.index: candidate.compiled_at_run_time for candidate in found}
        return iter(found)

    def _restore(self) -> bool:
        payload = disk.load(self._key)
        if payload is None:
            return False
        record = json.loads(payload)
        if record["plan"]:
            if not self._is_still_allowed(record):
                return False
            stored = Candidate(None, record["index"], True)
            stored.identity = record["identity"]
            self.built = self._finalized(stored, json_representation=record["plan"])
            self.candidate = self.built.candidate if self.built else None
        else:
            self.candidate = self._find(record["identity"])
        self.passed_over = record.get("passed_over", [])
        self.is_tuned = record["is_tuned"] and self.candidate is not None
        return self.candidate is not None

    def _is_still_allowed(self, record: dict[str, Any]) -> bool:
        """A kernel may have been stored before its fault was known. Its notes, if any, save asking the heuristics."""
        if "notes" in record:
            return not self._known_fault(frozenset(map(Note, record["notes"])), True)
        return self._find(record["identity"]) is not None

    def _find(self, identity: str) -> Candidate | None:
        return next((each for each in self._search(_TUNING_MODES) if each.identity == identity), None)

    def _finalized(self, candidate: Candidate, **source: Any) -> Built | None:
        try:
            plan = b.backend.ExecutionPlan(**source, **self.target.graph_attributes()).finalize()
        except b.CudnnError as error:
            exhaustion.check(error, self.target.device)  # no fault of the engine's, and so not to be remembered
            self._objections.append(f"engine {candidate.index} failed to build: {error}")
            return None
        return Built(candidate, plan, PlanLock(), plan.workspace_size) if self._fits(plan.workspace_size) else None

    def reason(self) -> str:
        """Why there is no engine."""
        if self.failure or self._objections:
            return self.failure or "; ".join(list(dict.fromkeys(self._objections))[:3])
        details: Counter[str] = Counter()
        for index in range(self._described.engine_global_count):
            try:
                self._config(index)
            except b.CudnnError as error:
                details[error.detail.split("\n")[0][:160]] += 1
        common = [detail for detail, _ in details.most_common() if detail][:3]
        return "no engine accepts it" + (f" ({'; '.join(common)})" if common else "")

    def _search(self, modes: Sequence[b.BackendHeurMode]) -> Iterator[Candidate]:
        try:
            operations = self._described
        except b.CudnnError as error:
            exhaustion.check(error, self.target.device)
            self.failure = str(error)
            return
        is_product = descriptions.multiplied_type(self.graph) is not None
        forced = self.policy.engine if type(self.policy.engine) is int and is_product else None
        for mode in modes:
            suggested: Iterable[Candidate] = map(Candidate.of, self._suggestions(operations, mode))
            if self.policy.dynamic:
                suggested = sorted(suggested, key=lambda candidate: candidate.compiled_at_run_time)
            for candidate in suggested:
                if forced in (None, candidate.index) and self._allowed(candidate, forced is not None):
                    yield candidate
        if forced is not None:
            try:
                candidate = Candidate.of(self._config(forced))
            except b.CudnnError as error:
                self._objections.append(f"engine {forced} refuses it: {error}")
            else:
                if self._allowed(candidate, True):
                    yield candidate

    @cached_property
    def _described(self) -> b.backend.OperationGraph:
        return descriptions.build(self.graph, **self.target.graph_attributes())

    def _suggestions(
        self, operations: b.backend.OperationGraph, mode: b.BackendHeurMode
    ) -> list[b.backend.EngineConfig]:
        try:
            source = b.backend.EngineHeuristics(
                operation_graph=operations, mode=mode, **self.target.engine_attributes()
            )
            return list(source.finalize().results)
        except b.CudnnError as error:
            exhaustion.check(error, self.target.device)
            return []

    def _config(self, index: int) -> b.backend.EngineConfig:
        engine = b.backend.Engine(
            operation_graph=self._described, global_index=index, **self.target.engine_attributes()
        )
        return b.backend.EngineConfig(engine=engine.finalize()).finalize()

    def _allowed(self, candidate: Candidate, forced: bool) -> bool:
        notes = candidate.notes
        if candidate.index in self.rejected or (candidate.compiled_at_run_time and not self.may_compile):
            return False
        rounds = (
            products.SILENT_TF32.applies(self.graph) or Note.DOWN_CONVERT_INPUTS in notes or Note.TENSOR_CORE in notes
        )
        if candidate.index in self.avoided:
            self._met.add(candidate.index)
            self._objections.append(f"engine {candidate.index} is among the errata")
        elif fault := self._known_fault(notes, candidate.compiled_at_run_time):
            self._objections.append(fault)
        elif rounds and not self.policy.allow_tf32 and descriptions.multiplied_type(self.graph) == b.DataType.FLOAT:
            self._objections.append("some engines would round float32 operands, and allow_tf32 is off")
        elif Note.NONDETERMINISTIC in notes and self.policy.deterministic:
            self._objections.append("some engines are not deterministic")
        elif notes & _INEXACT and not forced:
            self._objections.append("some engines are less exact than the dtype")
        elif not forced and (fault := self._cliff(candidate)):
            self._objections.append(fault)
        else:
            return self._fits(candidate.workspace)
        return False

    def _cliff(self, candidate: Candidate) -> str | None:
        is_needless = candidate.compiled_at_run_time and not self.needs_compiling
        is_asked = len(self.graph) > 1 and experiment.avoids
        return preferences.cliff(self.graph, candidate.notes, is_needless) if is_asked else None

    def _known_fault(self, notes: frozenset[b.BackendNumericalNote], is_compiled: bool) -> str | None:
        offer = fusion.Offer(self.graph, notes, is_compiled, self.needs_compiling)
        return next((fault.symptom for fault in fusion.OF_ENGINES if fault.applies(offer)), None)

    def _fits(self, workspace: int) -> bool:
        limit = self.policy.workspace_limit
        if limit is not None and workspace > limit:
            self._objections.append(f"some engines need more workspace than workspace_limit={limit}")
        return limit is None or workspace <= limit


class NoEngine(Refused):
    def __init__(self, choice: Choice) -> None:
        self.choice = choice

    def __str__(self) -> str:
        return self.choice.reason()  # late, because it asks every engine


def choose(
    graph: Operations,
    policy: Policy,
    target: Target,
    avoided: tuple[int, ...] = (),
    needs_compiling: bool = False,
    may_compile: bool = True,
) -> Choice:
    key = graph, policy, target, avoided, needs_compiling, may_compile
    choice = process.cached(key, lambda: Choice(*key), lambda made: made.host_bytes)
    if choice.candidate is None:
        raise NoEngine(choice)
    return choice
