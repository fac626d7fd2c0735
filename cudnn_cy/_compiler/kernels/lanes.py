"""How indices and expressions differ between the lanes of a thread: the neighbouring elements that it takes at once."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cudnn_cy._compiler.kernels import index as ix
from cudnn_cy._compiler.kernels.index import Atom, Either, Index, Lookup, Loop, Quotient, Within
from cudnn_cy._compiler.kernels.loops import Access, Expression, reachable, steps_of
from cudnn_cy._compiler.places import FULL_ALIGNMENT


class Progression(NamedTuple):
    step: int | None  # from one lane to the next; None if that is irregular
    multiple: int  # what the first lane's value is known to be a multiple of


class Counters:
    """Each group of loops is run by one counter, of which the loops are the digits.

    An address that is contiguous across several loops thereby becomes a multiple of the counter, with no division.
    """

    def __init__(self, *groups: Sequence[Loop]) -> None:
        self.counters = [Loop(steps_of(group)) for group in groups]
        self._digits: Mapping[Loop, Index] = {
            loop: digit
            for group, counter in zip(groups, self.counters, strict=True)
            for loop, digit in zip(group, ix.unravel(ix.of(counter), [each.size for each in group]), strict=True)
        }
        self._known: dict[Index, Index] = {}

    def resolved(self, index: Index) -> Index:
        if index not in self._known:
            self._known[index] = index.replaced(self._digits)
        return self._known[index]

    def condition(self, condition: Within) -> Within:
        return Within(self.resolved(condition.position), condition.size)


class Lanes:
    """`width` consecutive values of one counter. The methods on indices take resolved ones."""

    def __init__(self, counters: Counters, counter: Loop, width: int) -> None:
        self.counters, self.counter, self.width = counters, counter, width
        self._progressions: dict[Index, Progression] = {}
        self._varies: dict[Expression, bool] = {}

    def progression(self, index: Index) -> Progression:
        if index not in self._progressions:
            step: int | None = 0
            multiple = index.constant
            for atom, factor in index.terms.items():
                inner = self.of_atom(atom)
                step = None if step is None or inner.step is None else step + inner.step * factor
                multiple = math.gcd(multiple, inner.multiple * factor)
            self._progressions[index] = Progression(step, multiple)
        return self._progressions[index]

    def of_atom(self, atom: Atom) -> Progression:
        if self.width == 1:
            return Progression(0, 1)
        if isinstance(atom, Quotient):
            return Progression(0 if self.is_uniform(Within(*atom)) else None, 1)
        if isinstance(atom, Either):
            then, otherwise = self.progression(atom.then), self.progression(atom.otherwise)
            is_regular = self.is_uniform(atom.condition) and then.step == otherwise.step
            return Progression(then.step if is_regular else None, math.gcd(then.multiple, otherwise.multiple))
        if isinstance(atom, Lookup):
            return Progression(None if self.varies(atom.expression) else 0, 1)
        return Progression(1, self.width) if atom is self.counter else Progression(0, 1)

    def is_uniform(self, condition: Within) -> bool:
        """Whether no multiple of the size falls between two lanes."""
        step, multiple = self.progression(condition.position)
        return step == 0 or (step == 1 and math.gcd(multiple, condition.size) % self.width == 0)

    def is_vector(self, access: Access) -> bool:
        """Whether aligned instructions can move all its lanes together."""
        step, multiple = self.progression(self.counters.resolved(access.address))
        alignment = min(self.width * access.itemsize, FULL_ALIGNMENT)
        is_aligned = math.gcd(multiple * access.itemsize, access.place.alignment) % alignment == 0
        return step == 1 and is_aligned and all(self.is_uniform(self.counters.condition(c)) for c in access.mask)

    def varies(self, expression: Expression) -> bool:
        if expression not in self._varies:
            is_ready = all(x in self._varies for x in expression.operands)
            for each in [expression] if is_ready else reachable([expression], stop_at_reductions=True):
                self._varies[each] = self.width > 1 and self._differs(each)
        return self._varies[expression]

    def _differs(self, expression: Expression) -> bool:
        op, detail, counters = expression.op, expression.detail, self.counters
        if op == "reduce":  # lanes along the reduced loops end in one result
            return self.counter is counters.counters[0]
        if op in ("load", "position") and self.progression(counters.resolved(expression.indices[0])).step != 0:
            return True
        mask = detail.mask if op == "load" else detail if op == "select" else ()
        is_masked_alike = all(self.is_uniform(counters.condition(condition)) for condition in mask)
        return not is_masked_alike or any(map(self.varies, expression.operands))
