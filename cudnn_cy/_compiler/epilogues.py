"""The pointwise work that may follow a product in the same step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from cudnn_cy._compiler.places import Buffer, Place
from cudnn_cy._ir.graph import Node, Value


class Leaks(NamedTuple):
    """The operands of a convolution from which a NaN may reach results that do not depend on it."""

    source: bool = False
    weights: bool = False


class Epilogue(NamedTuple):
    """activation(alpha * product + beta * skip + bias), each part optional. A compiled one may be any chain."""

    nodes: tuple[Node, ...]  # the product first
    route: Literal["cublas", "cudnn", "compiled"] = "cudnn"  # the last is one of cuDNN's runtime engines
    alpha: float = 1.0
    beta: float = 1.0
    skip: Value | None = None
    bias: Value | None = None
    activation: str | None = None
    obstacle: Exception | None = None  # why a longer one was refused
    leaks: Leaks = Leaks()  # with any, kernels/repair.py follows the product, which is then alone

    @property
    def result(self) -> Value:
        return self.nodes[-1].output

    def in_place(self, skip: Place | None, result: Place, others: Sequence[Place]) -> set[tuple[Buffer, Buffer]]:
        """The result may overwrite the skip, unless that is also another operand."""
        is_free = skip is not None and not skip.offset and all(skip.buffer is not x.buffer for x in others)
        return {(skip.buffer, result.buffer)} if skip and is_free else set()
