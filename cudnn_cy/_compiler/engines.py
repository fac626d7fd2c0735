"""Asks cuDNN which engines run a graph, picks one by the policy, and builds its execution plan."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from cudnn_cy import bindings as b
from cudnn_cy._compiler import cache, descriptions
from cudnn_cy._compiler.descriptions import Description, Graph, Refused
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._runtime.steps import PlanLock

Note = b.BackendNumericalNote
_PRODUCTS = ("OperationConvolution", "OperationMatmul")
# These lose digits that the dtype has, or spread one NaN over a whole image.
_INEXACT = {Note.REDUCED_PRECISION_REDUCTION, Note.FFT, Note.WINOGRAD_TILE_6x6, Note.WINOGRAD_TILE_13x13}


@dataclass
class Candidate:
    config: b.backend.EngineConfig
    index: int
    notes: frozenset[b.BackendNumericalNote]
    compiled_at_run_time: bool

    @staticmethod
    def of(config: b.backend.EngineConfig) -> Candidate:
        engine = config.engine
        at_run_time = b.BackendBehaviorNote.RUNTIME_COMPILATION in engine.behavior_note
        return Candidate(config, engine.global_index, frozenset(engine.numerical_note), at_run_time)

    @cached_property
    def workspace(self) -> int:
        try:
            return self.config.workspace_size
        except b.CudnnError:  # older releases tell only of a built plan
            return 0


class Choice:
    """The engines for one graph, best first. Building drops those that then fail; with none left it is a refusal."""

    def __init__(self, graph: Graph, policy: Policy, target: Target) -> None:
        self.graph, self.policy, self.target = graph, policy, target
        self.plan: b.backend.ExecutionPlan | None = None
        self.plan_lock = PlanLock()
        self.workspace = 0
        self.failure = ""
        self._lock = threading.Lock()
        self._objections: list[str] = []
        self._candidates = self._search()
        self.candidate: Candidate | None = None
        self._advance()

    def build(self) -> bool:
        """Makes the plan, which may compile for a second. False if no engine is left."""
        with self._lock:
            while self.plan is None and self.candidate is not None:
                try:
                    plan = b.backend.ExecutionPlan(
                        engine_config=self.candidate.config, **self.target.graph_attributes()
                    )
                    workspace = plan.finalize().workspace_size
                except MemoryError:
                    raise
                except b.CudnnError as error:
                    self._objections.append(f"engine {self.candidate.index} failed to build: {error}")
                else:
                    if self._fits(workspace):
                        self.plan, self.workspace = plan, workspace
                        break
                self._advance()
            return self.plan is not None

    def reason(self) -> str:
        """Why there is no engine."""
        if self.failure or self._objections:
            return self.failure or "; ".join(list(dict.fromkeys(self._objections))[:3])
        details: Counter[str] = Counter()
        for index in range(self._built.engine_global_count):
            try:
                self._config(index)
            except b.CudnnError as error:
                details[error.detail.split("\n")[0][:160]] += 1
        common = [detail for detail, _ in details.most_common() if detail][:3]
        return "no engine accepts it" + (f" ({'; '.join(common)})" if common else "")

    def _advance(self) -> None:
        self.candidate = next(self._candidates, None)
        self.workspace = self.candidate.workspace if self.candidate else 0

    def _search(self) -> Iterator[Candidate]:
        try:
            self._built = descriptions.build(self.graph, **self.target.graph_attributes())
        except b.CudnnError as error:
            self.failure = str(error)
            return
        forced = self.policy.engine if type(self.policy.engine) is int and _is_product(self.graph) else None
        for mode in (b.BackendHeurMode.A, b.BackendHeurMode.FALLBACK):
            for config in self._suggestions(mode):
                candidate = Candidate.of(config)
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

    def _suggestions(self, mode: b.BackendHeurMode) -> list[b.backend.EngineConfig]:
        try:
            source = b.backend.EngineHeuristics(
                operation_graph=self._built, mode=mode, **self.target.engine_attributes()
            )
            return list(source.finalize().results)
        except b.CudnnError:
            return []

    def _config(self, index: int) -> b.backend.EngineConfig:
        engine = b.backend.Engine(operation_graph=self._built, global_index=index, **self.target.engine_attributes())
        return b.backend.EngineConfig(engine=engine.finalize()).finalize()

    def _allowed(self, candidate: Candidate, forced: bool) -> bool:
        notes = candidate.notes
        # The matmul engine that calls cuBLASLt uses TF32 and has no note that says so.
        is_matmul = any(operation.kind == "OperationMatmul" for operation in self.graph)
        rounds = is_matmul or Note.DOWN_CONVERT_INPUTS in notes or Note.TENSOR_CORE in notes
        if rounds and not self.policy.allow_tf32 and _multiplies_float32(self.graph):
            self._objections.append("some engines would round float32 operands, and allow_tf32 is off")
        elif Note.NONDETERMINISTIC in notes and self.policy.deterministic:
            self._objections.append("some engines are not deterministic")
        elif notes & _INEXACT and not forced:
            self._objections.append("some engines are less exact than the dtype")
        else:
            return self._fits(candidate.workspace)
        return False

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


def choose(graph: Graph, policy: Policy, target: Target) -> Choice:
    choice = cache.cached((graph, policy, target), lambda: Choice(graph, policy, target))
    if choice.candidate is None:
        raise NoEngine(choice)
    return choice


def _is_product(graph: Graph) -> bool:
    return any(operation.kind.startswith(_PRODUCTS) for operation in graph)


def _multiplies_float32(graph: Graph) -> bool:
    operands = {"Forward": "x", "BackwardData": "dy", "BackwardFilter": "x", "": "adesc"}
    for operation in graph:
        if operation.kind.startswith(_PRODUCTS):
            direction = operation.kind.removeprefix(_PRODUCTS[0]).removeprefix(_PRODUCTS[1])
            tensor: Description = operation.get(operands[direction])
            return bool(tensor.get("data_type") == b.DataType.FLOAT)
    return False
