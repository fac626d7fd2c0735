"""einsum, as a series of products of two operands."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from cudnn_cy._core import dtypes
from cudnn_cy._ir import linear, promotion, views
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.pointwise import cast, widen
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ops import checks
from cudnn_cy._ops.conversion import converted
from cudnn_cy._tracing import operation

__all__ = ["einsum"]

_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_SUBSCRIPTS = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


class _Term(NamedTuple):
    """An operand with a label for each axis. The axes of an ellipsis have digits, which count from its end."""

    value: Value
    labels: str

    def arranged(self, *groups: str) -> Value:
        """With an axis for each group of labels. A label that only one side has is of size 1."""
        sizes = dict(zip(self.labels, self.value.shape, strict=True))
        order = _among("".join(groups) + self.labels, sizes)
        x = views.permute(self.value, [self.labels.index(label) for label in order])
        return views.reshape(x, [math.prod(sizes.get(label, 1) for label in group) for group in groups])

    def summed(self, kept: Collection[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        y = reduce("sum", self.value, axes, self.value.dtype if dtypes.is_floating(self.value.dtype) else "int64")
        shape = [size for size, label in zip(y.shape, self.labels, strict=True) if label in kept]
        return _Term(views.reshape(y, shape), _among(self.labels, kept)) if axes else self


def _among(labels: str, chosen: Collection[str]) -> str:
    return "".join(label for label in dict.fromkeys(labels) if label in chosen)


def _spelled(sublist: object) -> str:
    if not isinstance(sublist, tuple | list) or any(x is not ... and x not in range(len(_LETTERS)) for x in sublist):
        raise ValueError(f"einsum: a sublist holds ... and integers from 0 to 51, not {checks.describe(sublist)}")
    return "".join("..." if x is ... else _LETTERS[x] for x in sublist)


def _arguments(args: Sequence[Any]) -> tuple[str, list[Value]]:
    if len(args) < 2 or not isinstance(args[0], str | Value):
        raise TypeError("einsum: give an equation and its operands, or each operand followed by its sublist")
    if isinstance(args[0], str):
        equation, given = args[0], args[1] if len(args) == 2 and isinstance(args[1], tuple | list) else args[1:]
    else:
        equation = ",".join(map(_spelled, args[1::2])) + (f"->{_spelled(args[-1])}" if len(args) % 2 else "")
        given = args[:-1:2]
    return equation, [checks.array("einsum", f"operand {number}", x) for number, x in enumerate(given)]


def _ellipsis(count: int) -> str:
    return "".join(map(str, reversed(range(count))))


def _parsed(equation: str, operands: Sequence[Value]) -> tuple[list[_Term], str]:
    """The terms, and the labels of the result."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    parts, terms = left.split(","), []
    for part in (*parts, result):
        if not _SUBSCRIPTS.fullmatch(part):
            raise ValueError(f"einsum: subscripts are letters and at most one ellipsis, not {part!r} in {equation!r}")
    if len(parts) != len(operands):
        raise ValueError(f"einsum: {equation!r} is for {len(parts)} operands, but there are {len(operands)}")
    for number, (part, x) in enumerate(zip(parts, operands, strict=True)):
        terms.append(_Term(x, part.replace("...", _ellipsis(x.ndim - len(part) + 3))))
        if len(terms[-1].labels) != x.ndim:
            raise ValueError(f"einsum: the subscripts {part!r} do not fit operand {number} of shape {x.shape}")
    if not arrow:
        result = "..." + "".join(letter for letter in _LETTERS if left.count(letter) == 1)
    for letter in result.replace("...", ""):
        if letter not in left or result.count(letter) > 1:
            raise ValueError(f"einsum: {letter!r} must be in an operand, and only once in the result: {equation!r}")
    return terms, result.replace("...", _ellipsis(max(sum(map(str.isdigit, term.labels)) for term in terms)))


def _diagonal(term: _Term) -> _Term:
    """With each label once."""
    x, labels = term
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = labels.index(label), labels.rindex(label)
            if (size := x.shape[pair[0]]) != x.shape[pair[1]]:
                raise ValueError(f"einsum: {label!r} is repeated for different sizes in the shape {term.value.shape}")
            others = [axis for axis in range(x.ndim) if axis not in pair]
            flat = views.reshape(views.permute(x, [*others, *pair]), [*(x.shape[axis] for axis in others), size * size])
            x = views.narrow(flat, flat.ndim - 1, 0, size, size + 1)
            labels = "".join(labels[axis] for axis in others) + label
    return _Term(x, labels)


def _sizes(terms: Sequence[_Term]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            if size != 1 and sizes.get(label, 1) not in (1, size):
                what = "an axis of the ellipsis" if label.isdigit() else repr(label)
                raise ValueError(f"einsum: {what} has the sizes {sizes[label]} and {size}, which do not broadcast")
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    return sizes


def _without_ones(term: _Term) -> _Term:
    """An axis of size 1 broadcasts, as a missing one does."""
    labels = "".join(label for label, size in zip(term.labels, term.value.shape, strict=True) if size != 1)
    return _Term(term.arranged(*labels), labels)


def _product(a: _Term, b: _Term, kept: str, sizes: Mapping[str, int]) -> _Term:
    """Sums over the labels that both have, but for those in `kept`. The result follows that order where it can."""
    shared = _among(max(a, b, key=lambda term: term.value.size).labels, set(a.labels) & set(b.labels))
    batch, inner = _among(shared, kept), _among(shared, set(shared) - set(kept))
    rows, columns = (_among(term.labels, set(term.labels) - set(shared)) for term in (a, b))
    dtype = promotion.promote(a.value.dtype, b.value.dtype)
    if not inner:
        labels = _among(kept, a.labels + b.labels)
        return _Term(a.arranged(*labels) * b.arranged(*labels), labels)
    if rows and columns and kept.index(columns[0]) < kept.index(rows[0]):
        a, b, rows, columns = b, a, columns, rows
    if dtypes.is_floating(dtype) and (rows or columns):
        y = linear.matmul(a.arranged(batch, rows, inner), b.arranged(batch, inner, columns))
    else:  # dot products, and integers, are one reduction kernel
        terms = widen(a.arranged(batch, rows, "", inner)) * widen(b.arranged(batch, "", columns, inner))
        y = converted(reduce("sum", terms, [3], terms.dtype if dtypes.is_floating(dtype) else "int64"), dtype)
    labels = batch + rows + columns
    return _Term(views.reshape(y, [sizes[label] for label in labels]), labels)


def _contracted(terms: list[_Term], result: str, sizes: Mapping[str, int]) -> _Term:
    """Each step multiplies the pair that has the smallest result, and of those the least work."""

    def needed(*used: int) -> str:
        return result + "".join(term.labels for number, term in enumerate(terms) if number not in used)

    def cost(pair: tuple[int, int]) -> list[int]:
        labels = {label for number in pair for label in terms[number].labels}
        return [math.prod(sizes[label] for label in each) for each in (labels & set(needed(*pair)), labels)]

    terms = [term.summed(needed(number)) for number, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=cost)
        terms[first] = _product(terms[first], terms[second], needed(first, second), sizes)
        del terms[second]
    return terms[0]


@operation
def einsum(*args: Any, out: Value | None = None) -> Value:
    """`einsum("bij,bjk->bik", a, b)`: multiplies the operands, and sums over the labels that the result lacks.

    Without `->`, the result has the labels that occur once, in alphabetical order. `...` stands for the dimensions
    that have no label, and a label that an operand repeats takes its diagonal. Sizes of 1 broadcast. The operands may
    also be one list, or alternate with lists of integers as labels. They are promoted to one dtype.
    """
    equation, operands = _arguments(args)
    terms, result = _parsed(equation, operands)
    dtype = functools.reduce(promotion.promote, (x.dtype for x in operands))
    dtype = "float32" if dtype in promotion.FLOAT8 else dtype  # as matmul gives
    terms = [_diagonal(_Term(cast(x, dtype), labels)) for x, labels in terms]
    sizes = _sizes(terms)
    return _contracted(list(map(_without_ones, terms)), result, sizes).arranged(*result)
