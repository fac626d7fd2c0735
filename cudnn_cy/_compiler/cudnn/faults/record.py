"""The record of one known fault of cuDNN, and the switches for finding out whether a machine still has it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cudnn_cy._compiler import errata
from cudnn_cy._compiler.target import Target

HERE = "9.19 on an H100"  # where a fault was seen, unless its record says otherwise


class Operand(NamedTuple):
    """Random numbers of both signs. Those of an 8-bit type are small integers."""

    shape: tuple[int, ...]
    dtype: str = "float16"
    channels_last: bool = True
    scale: float = 1.0
    value: float | None = None  # of every element instead


class Reproducer(NamedTuple):
    function: Callable[..., Any]  # of the module cudnn_cy and the arrays
    operands: Sequence[Operand]
    tolerance: float | None = None  # as a share of the largest result; by default a few roundings of its dtype


@dataclass
class Experiment:
    """For `doctor --numerics`, which sets these in a process of its own."""

    avoids: bool = True  # apply the remedies
    checks: bool = True  # compare fused steps with their unfused route
    fuses: bool = False  # take cuDNN's runtime engines for epilogues, as autotune may
    preferred: int | None = None  # an engine that is tried first
    offered: dict[int, bool] = field(default_factory=dict)  # the engines that cuDNN has offered, and if they compile


experiment = Experiment()


@dataclass(frozen=True)
class Fault:
    name: str
    symptom: str  # what cuDNN does
    remedy: str  # what the compiler does instead
    reproducer: Reproducer
    # The scope, as in an Erratum. Left empty, it is every release or GPU.
    cudnn: str = ""
    gpus: tuple[str, ...] = ()
    # The condition is either a function of what its one caller in the compiler passes, or the fields of an Erratum.
    condition: Callable[..., object] = lambda: True
    erratum: Mapping[str, Any] | None = None
    source: str = HERE
    is_switchable: bool = True  # False if the fault could end the process, or the compiler has no other way

    @property
    def is_avoided(self) -> bool:
        return experiment.avoids or not self.is_switchable

    def applies(self, *arguments: Any, target: Target | None = None) -> bool:
        """Whether the remedy is needed. A fault of some GPUs needs the target."""
        is_in_scope = not (self.cudnn or self.gpus) or errata.is_in_scope(self.cudnn, self.gpus, target)
        return is_in_scope and self.is_avoided and bool(self.condition(*arguments))

    def as_erratum(self) -> errata.Erratum:
        assert self.erratum is not None
        return errata.Erratum(self.symptom, **self.erratum, cudnn=self.cudnn, gpus=self.gpus)
