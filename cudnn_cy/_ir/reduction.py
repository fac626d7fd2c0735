"""Reductions. Reduced axes stay, with size 1."""

from __future__ import annotations

import math
from collections.abc import Iterable

from cudnn_cy._ir.graph import Node, Primitive, Shape, Value
from cudnn_cy._ir.pointwise import cast, pointwise, sign, where, widen
from cudnn_cy._ir.views import full, reshape

# What each mode gives for no elements. The extremes have no answer.
EMPTY = {"sum": 0, "mean": math.nan, "prod": 1, "norm1": 0, "norm2": 0}


def _shape(x: Value, axes: Iterable[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


REDUCE = Primitive("reduce", lambda x, mode, axes, dtype: [(_shape(x, axes), dtype)])


def reduce(mode: str, x: Value, axes: Iterable[int], dtype: str | None = None) -> Value:
    """`mode` is sum, mean, prod, amax, amin, abs_max, norm1 or norm2. Half types accumulate in float32.

    argmax and argmin give the row-major position among the reduced elements of the first NaN, or else extreme.
    """
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    dtype = dtype or x.dtype
    if not axes and mode.startswith("arg"):
        return full(x.shape, 0, dtype)
    if not axes:
        return cast(pointwise("abs", x) if mode in ("abs_max", "norm1", "norm2") else x, dtype)
    if any(x.shape[axis] == 0 for axis in axes):
        if mode not in EMPTY:
            raise ValueError(f"{mode}: an axis to reduce has no elements; the shape is {x.shape}")
        return full(_shape(x, axes), EMPTY[mode], dtype)
    return REDUCE(x, mode=mode, axes=axes, dtype=dtype)


def sum_to(x: Value, shape: Shape, dtype: str | None = None) -> Value:
    """The opposite of broadcasting."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return reshape(reduce("sum", x, [axis for axis, size in enumerate(padded) if size == 1], dtype), shape)


@REDUCE.gradient
def _(node: Node, dy: Value) -> list[Value]:
    (x,), y, mode, axes = node.inputs, node.output, node.params["mode"], node.params["axes"]
    if mode == "sum":
        return [dy]
    if mode == "mean":
        return [widen(dy) * (y.size / x.size)]
    if mode == "norm1":
        return [dy * sign(x)]
    if mode == "norm2":
        return [where(pointwise("eq", y, 0), 0, widen(x) / y * dy)]
    if mode == "prod":  # the product of the others, without dividing by zero
        is_zero = pointwise("eq", x, 0)
        zeros, nonzero = reduce("sum", cast(is_zero, "float32"), axes), where(is_zero, 1, widen(x))
        return [where(pointwise("gt", zeros, is_zero), 0, reduce("prod", nonzero, axes) / nonzero * dy)]
    # Ties share the gradient.
    extreme = reduce(mode, x, axes) if y.dtype != x.dtype else y
    hit = cast(pointwise("eq", pointwise("abs", x) if mode == "abs_max" else x, extreme), "float32")
    share = hit * (widen(dy) / reduce("sum", hit, axes))
    return [share * sign(x) if mode == "abs_max" else share]
