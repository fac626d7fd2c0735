"""The planned work: what each step reads and writes, and how it becomes something that the executor runs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from cudnn_cy._compiler.places import Buffer, Place
from cudnn_cy._compiler.target import Target
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._runtime import steps

Locate: TypeAlias = Callable[[Place | None], tuple[int, int]]


@dataclass(eq=False, kw_only=True)
class Call:
    kind: ClassVar[str]
    is_exclusive: ClassVar[bool] = False  # it may use memory of cuDNN's handle, so no two such calls run at once

    reads: list[Place]
    writes: list[Place]
    nodes: Sequence[Node] = ()  # none for a copy or a fill
    values: dict[Value, Place] = field(default_factory=dict)  # the operands and results of a library's `nodes`
    # Pairs of a buffer that it reads and one that it writes, which may be the same memory.
    in_place: set[tuple[Buffer, Buffer]] = field(default_factory=set)
    reasons: list[str] = field(default_factory=list)
    scratch: Buffer = field(default_factory=lambda: Buffer("temporary"))  # the workspace

    @property
    def operations(self) -> tuple[str, ...]:
        return tuple(node.name for node in self.nodes)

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

    def compilation(self, target: Target) -> Hashable | None:
        """What `build` would have to compile, if anything. Calls that give the same share the work."""
        return None

    def build(self, target: Target) -> bool:
        """The slow part of linking, which may run on another thread. False if cuDNN turns out to refuse it."""
        return True

    def link(self, locate: Locate, target: Target) -> steps.Launch:
        raise NotImplementedError
