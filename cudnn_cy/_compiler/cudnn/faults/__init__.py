"""The known faults of cuDNN. The site's table is made from these records, and `doctor --numerics` reproduces them."""

from __future__ import annotations

import functools

from cudnn_cy._compiler.cudnn.faults import attention, fusion, products
from cudnn_cy._compiler.cudnn.faults.record import Fault
from cudnn_cy._compiler.errata import Erratum, concerns, of_the_user
from cudnn_cy._compiler.target import Target


@functools.cache
def known() -> tuple[Fault, ...]:
    return tuple(x for module in (products, fusion, attention) for x in vars(module).values() if isinstance(x, Fault))


@functools.cache
def _errata() -> list[tuple[Fault, Erratum]]:
    return [(fault, fault.as_erratum()) for fault in known() if fault.erratum]


def errata(every: bool = False) -> list[Erratum]:
    """The faults whose condition is an erratum, whatever their scope. With `every`, those that are switched off too."""
    return [erratum for fault, erratum in _errata() if every or fault.is_avoided]


def errata_for(target: Target) -> list[Erratum]:
    """Ours and the user's, as far as they concern this GPU and the loaded cuDNN."""
    return [each for each in (*errata(), *of_the_user()) if concerns(each, target)]
