"""The loop IR. A kernel is loads through index maps, arithmetic, reductions over one set of loops, and stores."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from cudnn_cy._compiler.kernels.index import Index, Lookup, Loop, Mask
from cudnn_cy._compiler.places import Place
from cudnn_cy._core import dtypes


class Access(NamedTuple):
    """The element at `address` from the start of `place`. Where the mask is false, nothing is read."""

    place: Place
    address: Index
    mask: Mask = ()

    @property
    def itemsize(self) -> int:
        return dtypes.itemsize(self.place.dtype)


class Expression:
    """One number for each step of the loops that it depends on. It compares by identity.

    | op | detail | operands |
    | load | an Access | |
    | number | a literal, which is an argument of the kernel | |
    | constant | an integer that is compiled in | |
    | scalar | the Place of a float of the call | |
    | position | an Index | |
    | select | a Mask | the values where it holds, and elsewhere |
    | report | | a value, whether it is out of range, and the code to leave in the mailbox if so |
    | convert | | one, converted as C does |
    | round | | one, to the nearest value of the dtype; integers and fp8 saturate |
    | reduce | the accumulator's name in prelude.cuh, and the reduced loops | what it adds |
    | field | the name of one of an accumulator's results | a reduce |
    | anything else, a function of prelude.cuh | whether a version with the digits of a half type will do | its own |
    """

    __slots__ = ("detail", "dtype", "level", "lookups", "loops", "op", "operands")

    def __init__(self, op: str, dtype: str, operands: Sequence[Expression] = (), detail: Any = None) -> None:
        self.op, self.dtype, self.operands, self.detail = op, dtype, tuple(operands), detail
        indices = self.indices
        self.lookups: list[Expression] = [a.expression for i in indices for a in i.atoms() if isinstance(a, Lookup)]
        self.loops: frozenset[Loop] = frozenset().union(*(x.loops for x in operands), *(i.loops() for i in indices))
        # How many passes over the reduced loops must have ended before it is known.
        self.level: int = max((x.level for x in (*operands, *self.lookups)), default=0)
        if op == "reduce":
            self.loops, self.level = self.loops - detail[1], self.level + 1

    @property
    def indices(self) -> list[Index]:
        if self.op == "load":
            return [self.detail.address, *(condition.position for condition in self.detail.mask)]
        if self.op == "select":
            return [condition.position for condition in self.detail]
        return [self.detail] if self.op == "position" else []


class Store(NamedTuple):
    access: Access
    expression: Expression
    condition: Expression | None = None  # of a scatter. It is computed from every position that the address looks up.
    adds: bool = False  # atomically

    @property
    def roots(self) -> list[Expression]:
        return [self.expression, self.condition] if self.condition else [self.expression]


@dataclass
class Kernel:
    kept: Sequence[Loop]
    reduced: Sequence[Loop]
    stores: Sequence[Store]
    model: Access  # the array in whose order the loops should run

    @cached_property
    def expressions(self) -> list[Expression]:
        return reachable(root for store in self.stores for root in store.roots)

    @cached_property
    def loads(self) -> list[Expression]:
        return [each for each in self.expressions if each.op == "load"]

    @cached_property
    def reductions(self) -> list[Expression]:
        return [each for each in self.expressions if each.op == "reduce"]

    @cached_property
    def streamed(self) -> list[Expression]:
        """The loads that depend on every loop. The others are broadcast, and come from a cache."""
        return [each for each in self.loads if len(each.loops) == len(self.kept) + len(self.reduced)]

    def is_per_element(self, store: Store) -> bool:
        """False for a store of one number for each result of the reduction."""
        return not self.reduced or not store.access.address.loops().isdisjoint(self.reduced)


def field_type(reduction: Expression, field: str) -> str:
    return reduction.operands[-1].dtype if field == "position" else reduction.dtype


def steps_of(loops: Iterable[Loop]) -> int:
    return math.prod(loop.size for loop in loops)


def reachable(roots: Iterable[Expression], stop_at_reductions: bool = False) -> list[Expression]:
    """`roots` and all that they are computed from, operands first."""
    found: dict[Expression, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        expression, is_ready = pending.pop()
        if is_ready:
            found[expression] = None
        elif expression not in found:
            pending.append((expression, True))
            if not (stop_at_reductions and expression.op == "reduce"):
                pending += [(x, False) for x in reversed((*expression.operands, *expression.lookups))]
    return list(found)


def substituted(stores: Sequence[Store], reductions: Mapping[Expression, Expression]) -> list[Store]:
    """The stores with other reductions in place of theirs. No index may depend on one."""
    new = dict(reductions)
    for old in reachable((store.expression for store in stores), stop_at_reductions=True):
        if old not in new:
            new[old] = Expression(old.op, old.dtype, [new[x] for x in old.operands], old.detail) if old.level else old
    return [Store(store.access, new[store.expression]) for store in stores]
