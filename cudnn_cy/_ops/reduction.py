"""Reductions over `dim`: one dimension, several, or all of them for None. Half types accumulate in float32."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import TypeAlias

from cudnn_cy._core import dtypes
from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Shape, Value
from cudnn_cy._ir.leaves import literal
from cudnn_cy._ir.pointwise import cast, pointwise, where, widen
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import detach, full, reshape
from cudnn_cy._ops import checks
from cudnn_cy._ops.arithmetic import power
from cudnn_cy._ops.conversion import converted
from cudnn_cy._tracing import operation

__all__ = [
    "all", "amax", "amin", "any", "logsumexp", "mean", "norm", "normalize", "prod", "std", "sum", "var", "vector_norm",
]  # fmt: skip

Dims: TypeAlias = int | Sequence[int] | None

_NORMS = {1: "norm1", 2: "norm2", math.inf: "abs_max"}


def _axes(name: str, x: Value, dim: Dims) -> Shape:
    return checks.axes(name, "dim", () if dim is None else dim, x.ndim) or tuple(range(x.ndim))


def _shaped(y: Value, axes: Shape, keepdim: bool) -> Value:
    return y if keepdim else reshape(y, [size for axis, size in enumerate(y.shape) if axis not in axes])


def _typed(name: str, x: Value, dtype: object) -> tuple[Value, str]:
    """The operand and the result's dtype. Widening a half type to its accumulator takes no conversion."""
    default = x.dtype if dtypes.is_floating(x.dtype) else "int64"
    result = default if dtype is None else checks.dtype(name, "dtype", dtype)
    return x if result == promotion.accumulator(x.dtype) else converted(x, result), result


def _accumulate(name: str, input: object, dim: Dims, keepdim: bool, dtype: object) -> Value:
    given = checks.array(name, "input", input)
    x, result = _typed(name, given, dtype)
    if name == "mean" and not dtypes.is_floating(result):
        found = given.dtype if dtype is None else result
        raise TypeError(f"mean: input or dtype must be floating-point, not {found}")
    axes = _axes(name, x, dim)
    return _shaped(reduce(name, x, axes, result), axes, keepdim)


@operation
def sum(
    input: Value, dim: Dims = None, keepdim: bool = False, *, dtype: object = None, out: Value | None = None
) -> Value:
    """The sum, after converting to `dtype`. Integers and booleans give int64."""
    return _accumulate("sum", input, dim, keepdim, dtype)


@operation
def mean(
    input: Value, dim: Dims = None, keepdim: bool = False, *, dtype: object = None, out: Value | None = None
) -> Value:
    """The mean, after converting to `dtype`."""
    return _accumulate("mean", input, dim, keepdim, dtype)


@operation
def prod(
    input: Value, dim: Dims = None, keepdim: bool = False, *, dtype: object = None, out: Value | None = None
) -> Value:
    """The product, after converting to `dtype`. Integers and booleans give int64."""
    return _accumulate("prod", input, dim, keepdim, dtype)


def _extreme(name: str, input: object, dim: Dims, keepdim: bool) -> Value:
    x = checks.array(name, "input", input)
    axes = _axes(name, x, dim)
    return _shaped(reduce(name, x, axes), axes, keepdim)


@operation
def amax(input: Value, dim: Dims = (), keepdim: bool = False, *, out: Value | None = None) -> Value:
    """The largest element; NaN if any is."""
    return _extreme("amax", input, dim, keepdim)


@operation
def amin(input: Value, dim: Dims = (), keepdim: bool = False, *, out: Value | None = None) -> Value:
    """The smallest element; NaN if any is."""
    return _extreme("amin", input, dim, keepdim)


def _truth(name: str, input: object, dim: Dims, keepdim: bool) -> Value:
    x = checks.array(name, "input", input)
    axes = tuple(range(x.ndim)) if dim is None else checks.axes(name, "dim", dim, x.ndim)
    if builtins.all(x.shape[axis] for axis in axes):
        y = reduce("amin" if name == "all" else "amax", cast(x, "bool"), axes)
    else:
        y = full(reduce("sum", x, axes).shape, name == "all", "bool")
    return _shaped(cast(y, "uint8") if x.dtype == "uint8" else y, axes, checks.flag(name, "keepdim", keepdim))


@operation
def all(input: Value, dim: Dims = None, keepdim: bool = False, *, out: Value | None = None) -> Value:
    """Whether every element is nonzero. uint8 gives uint8, and any other dtype bool."""
    return _truth("all", input, dim, keepdim)


@operation
def any(input: Value, dim: Dims = None, keepdim: bool = False, *, out: Value | None = None) -> Value:
    """Whether some element is nonzero. uint8 gives uint8, and any other dtype bool."""
    return _truth("any", input, dim, keepdim)


@operation
def logsumexp(input: Value, dim: Dims, keepdim: bool = False, *, out: Value | None = None) -> Value:
    """`log(sum(exp(input)))`, which does not overflow."""
    given = checks.array("logsumexp", "input", input)
    dtype = given.dtype if dtypes.is_floating(given.dtype) else promotion.DEFAULT_FLOAT
    x, axes = cast(given, promotion.accumulator(dtype)), _axes("logsumexp", given, dim)
    top = detach(reduce("amax" if x.size else "sum", x, axes))
    top = where(pointwise("lt", pointwise("abs", top), math.inf), top, 0)
    y = pointwise("log", reduce("sum", pointwise("exp", x - top), axes)) + top
    return _shaped(cast(y, dtype), axes, checks.flag("logsumexp", "keepdim", keepdim))


def _norm(name: str, given: Value, order: float, dim: Dims, keepdim: bool, dtype: object) -> Value:
    x, result = _typed(name, given, dtype)
    if not dtypes.is_floating(result):
        raise TypeError(f"{name}: dtype must be floating-point, not {result}")
    axes = _axes(name, x, dim)
    if (order < 0 or order == math.inf) and builtins.any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"{name}: the norm of order {order} of no elements is undefined; the shape is {x.shape}")
    if order in _NORMS:
        y = reduce(_NORMS[order], x, axes, result)
    elif order == -math.inf:
        y = reduce("amin", pointwise("abs", x), axes, result)
    elif order == 0:
        y = reduce("sum", cast(pointwise("ne", x, 0), promotion.accumulator(result)), axes)
    else:
        y = power(reduce("sum", power(pointwise("abs", widen(x)), literal(order)), axes), literal(1 / order))
    return _shaped(cast(y, result), axes, keepdim)


@operation
def vector_norm(
    x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: object = None, out: Value | None = None
) -> Value:
    """`sum(abs(x) ** ord) ** (1 / ord)`. An infinite `ord` gives the extreme magnitude, and 0 counts the nonzeros."""
    name = "vector_norm"
    return _norm(name, checks.floating(name, "x", x), checks.number(name, "ord", ord), dim, keepdim, dtype)


@operation
def norm(
    input: Value,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    out: Value | None = None,
    dtype: object = None,
) -> Value:
    """`vector_norm` of order `p`; "fro" is 2."""
    if isinstance(p, str) and p != "fro":
        raise ValueError(f"norm: p must be a number or 'fro', not {p!r}")
    order = 2 if p in ("fro", None) else checks.number("norm", "p", p)
    return _norm("norm", checks.floating("norm", "input", input), order, dim, keepdim, dtype)


@operation
def normalize(input: Value, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12, out: Value | None = None) -> Value:
    """`input` over its norm of order `p` along `dim`, or over `eps` if that is larger."""
    given = checks.floating("normalize", "input", input)
    x, least = widen(given), checks.operand("normalize", "eps", eps)
    length = _norm("normalize", x, checks.number("normalize", "p", p), dim, True, None)
    return cast(x / pointwise("maximum", length, least, tie=1), given.dtype)


def _spread(name: str, input: object, dim: Dims, unbiased: bool | None, keepdim: bool, correction: object) -> Value:
    x = checks.floating(name, "input", input)
    if isinstance(dim, bool):  # PyTorch's var(input, unbiased)
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise ValueError(f"{name}: give either unbiased or correction, not both")
    lost = int(unbiased is not False) if correction is None else checks.number(name, "correction", correction)
    axes = _axes(name, x, dim)
    # Two passes: the mean of the squares less the square of the mean cancels when the mean is large.
    deviation = x - reduce("mean", x, axes, promotion.accumulator(x.dtype)) if x.ndim else widen(x) - x
    freedom = math.prod(x.shape[axis] for axis in axes) - lost
    y = reduce("sum", deviation * deviation, axes) * (1 / freedom if freedom > 0 else math.inf)
    if name == "std":  # the selection gives constant data a gradient of 0 rather than NaN
        y = pointwise("sqrt", where(pointwise("eq", y, 0), 0, y))
    return _shaped(cast(y, x.dtype), axes, keepdim)


@operation
def var(
    input: Value,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Value | None = None,
) -> Value:
    """The variance: the sum of squared deviations over `count - correction`. The correction is 1 by default."""
    return _spread("var", input, dim, unbiased, keepdim, correction)


@operation
def std(
    input: Value,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Value | None = None,
) -> Value:
    """The square root of `var`."""
    return _spread("std", input, dim, unbiased, keepdim, correction)
