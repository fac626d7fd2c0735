"""What every pass may consult besides the program."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cudnn_cy._compiler.errata import Erratum
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._ir.graph import Node


class Refused(Exception):
    """A library cannot run this; the message says why."""


class Strategy(NamedTuple):
    """Choices for the whole graph, which `autotune` settles by measuring."""

    channels_last: bool = False  # for every convolution on tensor cores, whatever its operands' layout
    padded_channels: bool = False  # add channels of zeros where tensor cores need round numbers
    compiled_epilogues: bool = False  # fuse after a product also where that needs one of cuDNN's runtime engines


@dataclass
class Context:
    """Lowering never goes back to an earlier pass. It notes what was refused, and the passes run again."""

    policy: Policy
    target: Target
    strategy: Strategy
    errata: Sequence[Erratum]
    is_reference: bool = False  # for a check: no step is fused, and no product compiles at run time
    refusals: dict[Hashable, Refused] = field(default_factory=dict)
    detours: dict[str, str] = field(default_factory=dict)  # by operation: why it is not one step, for `explain()`

    def refuse(self, nodes: Sequence[Node], refusal: Refused) -> None:
        self.refusals[_signature(nodes)] = refusal

    def refusal(self, *nodes: Node) -> Refused | None:
        """Why nodes like these cannot be one step."""
        return self.refusals.get(_signature(nodes)) if self.refusals else None

    def pass_back(self, made: Node, original: Node) -> None:
        """If a pass must replace a node with one of other shapes, a refusal of that one holds for the original."""
        if refusal := self.refusal(made):
            self.refuse([original], refusal)


def _signature(nodes: Sequence[Node]) -> Hashable:
    return tuple((n.op, tuple((x.shape, x.dtype) for x in n.inputs), tuple(sorted(n.params.items()))) for n in nodes)
