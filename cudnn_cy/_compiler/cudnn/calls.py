"""The two kinds of call to cuDNN: a backend graph, and a fixed-function call."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cudnn_cy import bindings as b
from cudnn_cy._compiler import primitives
from cudnn_cy._compiler.calls import Call, Locate
from cudnn_cy._compiler.context import Refused
from cudnn_cy._compiler.cudnn import engines
from cudnn_cy._compiler.cudnn.descriptions import Builder
from cudnn_cy._compiler.cudnn.engines import Built, Choice
from cudnn_cy._compiler.lowering import Lowering
from cudnn_cy._compiler.places import Place
from cudnn_cy._compiler.target import Target
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._runtime import steps


@dataclass(eq=False, kw_only=True)
class BackendCall(Call):
    kind = "backend"

    choice: Choice
    bound: dict[int, Place]
    built: Built | None = None
    copies: Sequence[Call] = ()  # they bring the operands in `values` into the layouts that it reads

    @property
    def is_compiled(self) -> bool:
        return self.choice.candidate is not None and self.choice.candidate.compiled_at_run_time

    @property
    def has_tensor_cores(self) -> bool:
        return self.choice.candidate is not None and b.BackendNumericalNote.TENSOR_CORE in self.choice.candidate.notes

    @property
    def engine(self) -> int | None:
        return self.choice.candidate.index if self.choice.candidate else None

    @property
    def engine_kind(self) -> str:
        if self.is_compiled:
            return "specialized runtime" if self.nodes[0].op not in primitives.PRODUCTS else "generic fusion"
        return "precompiled single" if len(self.choice.graph) == 1 else "specialized precompiled"

    def compilation(self, target: Target) -> Hashable | None:
        return self.choice if self.choice.built is None and self.is_compiled else None

    def build(self, target: Target) -> bool:
        self.built = self.choice.built if self.choice.build() else None
        self.scratch.size = self.built.workspace if self.built else 0
        return self.built is not None

    def link(self, locate: Locate, target: Target) -> steps.Launch:
        assert self.built is not None
        addresses = [*map(locate, self.bound.values()), locate(self.workspace)]
        return steps.BackendLaunch(self.built.plan, self.built.lock, list(self.bound), addresses)


@dataclass(eq=False, kw_only=True)
class FixedCall(Call):
    """The launch gets the addresses of `operands` and then the workspace; and `integers`, then the workspace's size."""

    kind = "fixed"
    is_exclusive = True

    function: str
    launch: type[steps.FixedLaunch]
    operands: Sequence[Place | None]
    descriptors: Sequence[b.Descriptor | None] = ()
    integers: Sequence[int] = ()
    reals: Sequence[float] = ()
    is_double: bool = False

    @property
    def engine(self) -> str:
        return self.function

    @property
    def engine_kind(self) -> str:
        return "fixed function"

    def link(self, locate: Locate, target: Target) -> steps.Launch:
        addresses = [*map(locate, self.operands), locate(self.workspace)]
        return self.launch(self.descriptors, [*self.integers, self.scratch.size], self.reals, addresses, self.is_double)


def add_backend(
    lowering: Lowering,
    nodes: Sequence[Node],
    builder: Builder,
    results: Mapping[Value, Place],
    needs_compiling: bool = False,
    **fields: Any,
) -> None:
    """Raises Refused unless cuDNN has an engine for the graph."""
    found = lowering.check_errata(nodes)
    avoided = {engine: erratum.reason for erratum in found for engine in erratum.engines if type(engine) is int}
    may_compile = not lowering.context.is_reference or nodes[0].op not in primitives.PRODUCTS
    choice = engines.choose(
        builder.graph, lowering.policy, lowering.target, tuple(sorted(avoided)), needs_compiling, may_compile
    )
    written = {place.buffer for place in builder.written}
    reads = [place for place in builder.bound.values() if place.buffer not in written]
    call = BackendCall(reads=reads, writes=builder.written, choice=choice, bound=builder.bound, **fields)
    call.scratch.size = choice.workspace
    call.reasons += [f"engine {engine} is avoided: {avoided[engine]}" for engine in choice.passed_over]
    call.reasons += choice.rejected.values()
    lowering.add(call, nodes, results)
    call.copies = lowering.copies_for(reads, {place.buffer for place in call.values.values()})


def add_fixed(
    lowering: Lowering, node: Node, results: Mapping[Value, Place], workspace: int = 0, **fields: Any
) -> None:
    """The call writes the places of `results`, and reads its other operands."""
    lowering.check_errata([node], fields["function"])
    limit = lowering.policy.workspace_limit
    if limit is not None and workspace > limit:
        raise Refused(f"it needs {workspace} bytes of workspace, more than workspace_limit={limit}")
    written = {place.buffer for place in results.values()}
    reads = [place for place in fields["operands"] if place and place.buffer not in written]
    call = FixedCall(reads=reads, writes=list(results.values()), **fields)
    call.scratch.size = workspace
    lowering.add(call, [node], results)
