"""Integer expressions of a kernel's loops: the coordinates of an element, and its address.

An index is a sum of multiples of atoms. A remainder is written as `x - n * (x // n)`, so splitting an axis and joining
it again cancels by plain addition.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias


@dataclass(eq=False)
class Loop:
    """A variable that runs from 0 to `size` - 1."""

    size: int


class Quotient(NamedTuple):
    """Rounded down. The dividend is negative only for elements that a mask leaves out."""

    dividend: Index
    divisor: int


class Within(NamedTuple):
    """The condition 0 <= position < size."""

    position: Index
    size: int


class Either(NamedTuple):
    condition: Within
    then: Index
    otherwise: Index


@dataclass(frozen=True)
class Lookup:
    """An integer that the kernel computes. One outside 0 to `size` - 1 counts as the last, so no access can stray."""

    expression: Any  # a loops.Expression
    size: int


Atom: TypeAlias = Loop | Quotient | Either | Lookup
Mask: TypeAlias = tuple[Within, ...]


class Index:
    __slots__ = ("_hash", "constant", "terms")

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant
        self._hash: int | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __add__(self, other: Index | int) -> Index:
        return Index(self.terms, self.constant + other) if isinstance(other, int) else weighted([self, other], [1, 1])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return weighted([self], [factor])

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole = Index({a: c // divisor for a, c in self.terms.items() if c % divisor == 0}, self.constant // divisor)
        rest = Index({a: c for a, c in self.terms.items() if c % divisor}, self.constant % divisor)
        low, high = rest.bounds()
        if low < 0:
            return of(Quotient(self, divisor))
        if high < divisor:
            return whole
        if isinstance(inner := rest.atom, Quotient):
            return whole + of(Quotient(inner.dividend, inner.divisor * divisor))
        return whole + of(Quotient(rest, divisor))

    @property
    def atom(self) -> Atom | None:
        """The atom that it is, with no factor and nothing added."""
        return next(iter(self.terms)) if not self.constant and list(self.terms.values()) == [1] else None

    def bounds(self) -> tuple[int, int]:
        low = high = self.constant
        for atom, factor in self.terms.items():
            ends = [end * factor for end in _bounds(atom)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def atoms(self) -> Iterator[Atom]:
        """Those inside other atoms too."""
        for atom in self.terms:
            yield atom
            if isinstance(atom, Quotient):
                yield from atom.dividend.atoms()
            elif isinstance(atom, Either):
                for inner in (atom.condition.position, atom.then, atom.otherwise):
                    yield from inner.atoms()

    def loops(self) -> frozenset[Loop]:
        found: set[Loop] = set()
        for atom in self.atoms():
            if isinstance(atom, Loop):
                found.add(atom)
            elif isinstance(atom, Lookup):
                found |= atom.expression.loops
        return frozenset(found)

    def slopes(self) -> dict[Loop, float]:
        """About how far it moves with one step of each loop. A looked-up position is taken to move by one."""
        found: dict[Loop, float] = {}
        for atom, factor in self.terms.items():
            if isinstance(atom, Quotient):
                inner = {loop: slope / atom.divisor for loop, slope in atom.dividend.slopes().items()}
            elif isinstance(atom, Either):
                inner = atom.otherwise.slopes() | atom.then.slopes()
            else:
                inner = dict.fromkeys([atom] if isinstance(atom, Loop) else atom.expression.loops, 1.0)
            for loop, slope in inner.items():
                found[loop] = max(found.get(loop, 0.0), abs(slope * factor))
        return found

    def replaced(self, loops: Mapping[Loop, Index]) -> Index:
        def new(atom: Atom) -> Index:
            if isinstance(atom, Quotient):
                return of(Quotient(atom.dividend.replaced(loops), atom.divisor))
            if isinstance(atom, Either):
                condition = Within(atom.condition.position.replaced(loops), atom.condition.size)
                return of(Either(condition, atom.then.replaced(loops), atom.otherwise.replaced(loops)))
            return loops[atom] if isinstance(atom, Loop) and atom in loops else of(atom)

        return weighted(map(new, self.terms), self.terms.values(), self.constant)


Coordinates: TypeAlias = tuple[Index, ...]
ZERO = Index({})


def of(atom: Atom) -> Index:
    return Index({atom: 1})


def weighted(indices: Iterable[Index], factors: Iterable[int], constant: int = 0) -> Index:
    terms: dict[Atom, int] = {}
    for index, factor in zip(indices, factors, strict=True):
        constant += index.constant * factor
        for atom, own in index.terms.items():
            terms[atom] = terms.get(atom, 0) + own * factor
    return Index({atom: factor for atom, factor in terms.items() if factor}, constant)


def unravel(flat: Index, shape: Sequence[int]) -> Coordinates:
    """The coordinates of the element that has this position in row-major order."""
    found = []
    first = next((axis for axis, size in enumerate(shape) if size != 1), 0)
    for axis in reversed(range(len(shape))):
        outer = flat // shape[axis] if axis > first else ZERO
        found.append(flat - outer * shape[axis] if shape[axis] != 1 else ZERO)
        flat = outer
    return tuple(reversed(found))


def within(position: Index, size: int) -> Mask | None:
    """No condition if it always holds, and None if it never does."""
    low, high = position.bounds()
    if high < 0 or low >= size:
        return None
    return () if low >= 0 and high < size else (Within(position, size),)


def _bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Quotient):
        low, high = atom.dividend.bounds()
        return low // atom.divisor, high // atom.divisor
    if isinstance(atom, Either):
        ends = (*atom.then.bounds(), *atom.otherwise.bounds())
        return min(ends), max(ends)
    return 0, atom.size - 1
