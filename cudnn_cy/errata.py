"""The engines that the compiler avoids because they are known to be wrong. You can add to them."""

from collections.abc import Sequence
from typing import Any

from cudnn_cy._compiler import errata as _errata
from cudnn_cy._compiler.cudnn import faults as _faults
from cudnn_cy._compiler.errata import Erratum
from cudnn_cy._tracing import signature_tables as _signature_tables

__all__ = ["Erratum", "add", "entries", "remove"]


def entries() -> list[Erratum]:
    """The errata in force: the package's, those of the file that CUDNN_CY_ERRATA names, and those that were added."""
    return [*_faults.errata(), *_errata.of_the_user()]


def add(reason: str, operations: str | Sequence[str], **conditions: Any) -> Erratum:
    """Adds `Erratum(reason, operations, **conditions)` for this process, and returns it.

    Functions and layers compile anew at their next call. A Plan, or a CUDA graph, keeps the steps that it has.
    """
    erratum = Erratum(reason, operations, **conditions)
    _errata.added.append(erratum)
    _signature_tables.clear()
    return erratum


def remove(erratum: Erratum) -> None:
    """Takes back an erratum that `add` returned."""
    if erratum not in _errata.added:
        raise ValueError(f"errata.remove: {erratum!r} is not among those that were added.")
    _errata.added.remove(erratum)
    _signature_tables.clear()
