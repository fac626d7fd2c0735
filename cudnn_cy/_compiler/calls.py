"""The scheduled work: what each step reads and writes, and how it becomes something that the executor runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from cudnn_cy import bindings as b
from cudnn_cy._compiler import cache, disk
from cudnn_cy._compiler.engines import Built, Choice
from cudnn_cy._compiler.places import Buffer, Place
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import nvrtc
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._runtime import steps

if TYPE_CHECKING:
    Address = tuple[int, int]
    Locate = Callable[[Place | None], Address]


@dataclass(eq=False, kw_only=True)
class Call:
    kind: ClassVar[str]

    reads: list[Place]
    writes: list[Place]
    nodes: Sequence[Node] = ()  # none for a copy or a fill
    values: dict[Value, Place] = field(default_factory=dict)  # the operands and results of `nodes`, in their own shapes
    elementwise: list[Place] = field(default_factory=list)  # the reads that its one write may replace
    replaced: list[tuple[Place, Buffer]] = field(default_factory=list)  # a read, and a write that may replace it
    reasons: list[str] = field(default_factory=list)
    scratch: Buffer = field(default_factory=lambda: Buffer("temporary"))  # the workspace

    @property
    def operations(self) -> tuple[str, ...]:
        if self.nodes:
            return tuple(node.name for node in self.nodes)
        return ("fill",) if all(place.buffer.on_host for place in self.reads) else ("copy",)

    @property
    def is_setup(self) -> bool:
        """Whether it runs once, when the plan is built."""
        return bool(self.writes) and self.writes[0].buffer.constant

    @property
    def workspace(self) -> Place | None:
        return Place(self.scratch, (), (), "uint8") if self.scratch.size else None

    @property
    def engine(self) -> int | str | None:
        return None

    @property
    def engine_kind(self) -> str:
        raise NotImplementedError

    @property
    def is_slow_to_build(self) -> bool:
        return False

    def build(self, target: Target) -> bool:
        """The slow part of linking, which may run on another thread. False if cuDNN turns out to refuse it."""
        return True

    def link(self, locate: Locate, target: Target) -> steps.Step:
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class BackendCall(Call):
    kind = "backend"

    choice: Choice
    bound: dict[int, Place]
    specialized: bool  # a pattern that cuDNN has engines of its own for
    built: Built | None = None

    @property
    def engine(self) -> int | None:
        return self.choice.candidate.index if self.choice.candidate else None

    @property
    def engine_kind(self) -> str:
        if self.choice.candidate and self.choice.candidate.compiled_at_run_time:
            return "specialized runtime" if self.specialized else "generic fusion"
        return "precompiled single" if len(self.choice.graph) == 1 else "specialized precompiled"

    @property
    def is_slow_to_build(self) -> bool:
        candidate = self.choice.candidate
        return self.choice.built is None and candidate is not None and candidate.compiled_at_run_time

    def build(self, target: Target) -> bool:
        self.built = self.choice.built if self.choice.build() else None
        self.scratch.size = self.built.workspace if self.built else 0
        return self.built is not None

    def link(self, locate: Locate, target: Target) -> steps.Step:
        assert self.built is not None
        addresses = [*map(locate, self.bound.values()), locate(self.workspace)]
        return steps.BackendStep(self.built.plan, self.built.lock, list(self.bound), addresses)


@dataclass(eq=False, kw_only=True)
class FixedCall(Call):
    """The step gets the addresses of `operands` and then the workspace; and `integers`, then the workspace's size."""

    kind = "fixed"

    function: str
    step: type[steps.FixedStep]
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

    def link(self, locate: Locate, target: Target) -> steps.Step:
        addresses = [*map(locate, self.operands), locate(self.workspace)]
        return self.step(self.descriptors, [*self.integers, self.scratch.size], self.reals, addresses, self.is_double)


@dataclass(eq=False, kw_only=True)
class KernelCall(Call):
    kind = "generic"

    source: str
    operands: Sequence[Place]
    constants: bytes
    blocks: int
    threads: int
    _cubin: bytes = b""

    @property
    def engine_kind(self) -> str:
        return "generic elementwise kernel"

    @property
    def is_slow_to_build(self) -> bool:
        return True

    def build(self, target: Target) -> bool:
        self._cubin = cache.cached((self.source, target.capability), lambda: self._compile(target))
        return True

    def _compile(self, target: Target) -> bytes:
        key = ("kernel", self.source, target.identity)
        cubin = disk.load(key)
        if cubin is None:
            cubin = nvrtc.compile_cubin(self.source, target.capability)
            disk.store(key, "kernel", f"{' + '.join(self.operations)[:80]} on {target.name}", cubin)
        return cubin

    def link(self, locate: Locate, target: Target) -> steps.Step:
        self.build(target)
        kernel = cache.cached((self.source, target), lambda: steps.Kernel(self._cubin))
        return steps.KernelStep(kernel, self.blocks, self.threads, list(map(locate, self.operands)), self.constants)
