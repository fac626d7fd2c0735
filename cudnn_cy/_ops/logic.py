"""Comparisons, logic and selection. A boolean takes one byte."""

from __future__ import annotations

from cudnn_cy._ir import indexing, promotion
from cudnn_cy._ir.graph import Operand, Value
from cudnn_cy._ir.pointwise import cast, pointwise
from cudnn_cy._ir.views import broadcast_to
from cudnn_cy._ops import checks
from cudnn_cy._ops.conversion import converted
from cudnn_cy._ops.elementwise import binary, operands, unary
from cudnn_cy._tracing import operation

__all__ = [
    "clamp", "clip", "eq", "ge", "gen_index", "gt", "isnan", "le", "logical_and", "logical_not", "logical_or",
    "logical_xor", "lt", "masked_fill", "ne", "where",
]  # fmt: skip

eq = binary("eq", "`input == other`.")
ne = binary("ne", "`input != other`.")
gt = binary("gt", "`input > other`.")
ge = binary("ge", "`input >= other`.")
lt = binary("lt", "`input < other`.")
le = binary("le", "`input <= other`.")
isnan = unary("isnan", "Whether each element is NaN.", lambda x: pointwise("ne", x, x))

logical_and = binary("logical_and", "Whether both are nonzero.")
logical_or = binary("logical_or", "Whether either is nonzero.")
logical_xor = binary(
    "logical_xor", "Whether just one is nonzero.", lambda a, b: pointwise("ne", cast(a, "bool"), cast(b, "bool"))
)
logical_not = unary("logical_not", "Whether each element is zero.")


def _condition(name: str, argument: str, x: Value) -> Value:
    if x.dtype != "bool":
        raise TypeError(f"{name}: {argument} must be boolean, not {x.dtype}")
    return x


@operation
def where(condition: Value, input: Operand, other: Operand, *, out: Value | None = None) -> Value:
    """`input` where `condition` holds, and `other` elsewhere."""
    mask, a, b = operands("where", condition=condition, input=input, other=other)
    return pointwise("where", _condition("where", "condition", mask), a, b)


@operation
def masked_fill(input: Value, mask: Value, value: Operand, *, out: Value | None = None) -> Value:
    """`value` where `mask` holds, and `input` elsewhere."""
    x, mask, fill = operands("masked_fill", input=checks.array("masked_fill", "input", input), mask=mask, value=value)
    if fill.ndim:
        raise ValueError(f"masked_fill: value must be a single number, not {checks.describe(fill)}; use where")
    if promotion.category(x.dtype) == 1 and (fill.dtype == "float64" or not fill.weak):
        fill = converted(fill, x.dtype)  # or `x` would be promoted, and lose digits as a float
    return cast(pointwise("where", _condition("masked_fill", "mask", mask), fill, x), x.dtype)


def bounded(x: Value, lower: Value | None, upper: Value | None, *, tie: float) -> Value:
    """`tie` is the share of the gradient that an element on a bound keeps."""
    x = x if lower is None else pointwise("maximum", x, lower, tie=tie)
    return x if upper is None else pointwise("minimum", x, upper, tie=tie)


@operation
def clamp(input: Value, min: Operand | None = None, max: Operand | None = None, *, out: Value | None = None) -> Value:
    """Limits each element to the range from `min` to `max`, which are numbers or arrays. NaN stays NaN."""
    given = {argument: bound for argument, bound in (("min", min), ("max", max)) if bound is not None}
    if not given:
        raise ValueError("clamp: at least one of min and max must be given")
    x, *values = operands("clamp", input=input, **given)
    bounds = dict(zip(given, values, strict=True))
    if not x.weak:
        x = converted(x, promotion.result_type([x, *values]))
    return bounded(x, bounds.get("min"), bounds.get("max"), tie=1)


clip = clamp


@operation
def gen_index(input: Value, dim: int, *, dtype: object = "int32", out: Value | None = None) -> Value:
    """An array of `input`'s shape, in which each element is its own index along `dim`."""
    x = checks.array("gen_index", "input", input)
    axis, result = checks.axis("gen_index", "dim", dim, x.ndim), checks.dtype("gen_index", "dtype", dtype)
    shape = [size if each == axis else 1 for each, size in enumerate(x.shape)]
    return broadcast_to(cast(indexing.iota(shape), result), x.shape)
