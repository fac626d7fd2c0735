"""Softmax and its logarithm."""

from __future__ import annotations

from collections.abc import Callable

from cudnn_cy._core import dtypes
from cudnn_cy._ir import softmax as ir
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.views import reshape
from cudnn_cy._ops import checks
from cudnn_cy._ops.conversion import converted
from cudnn_cy._tracing import operation

__all__ = ["log_softmax", "softmax"]


def _along(name: str, function: Callable[[Value, int], Value], input: object, dim: object, dtype: object) -> Value:
    x = checks.array(name, "input", input)
    if dtype is not None:
        x = converted(x, checks.dtype(name, "dtype", dtype))
    if not dtypes.is_floating(x.dtype):
        raise TypeError(f"{name}: input or dtype must be floating-point, not {x.dtype}")
    axis = int(x.ndim not in (0, 1, 3)) if dim is None else checks.axis(name, "dim", dim, x.ndim)
    return reshape(function(reshape(x, x.shape or (1,)), axis), x.shape)


@operation
def softmax(input: Value, dim: int | None = None, *, dtype: object = None, out: Value | None = None) -> Value:
    """`exp(input)` over its sum along `dim`, after converting to `dtype`. A row of nothing but -inf gives NaN."""
    return _along("softmax", ir.softmax, input, dim, dtype)


@operation
def log_softmax(input: Value, dim: int | None = None, *, dtype: object = None, out: Value | None = None) -> Value:
    """The logarithm of `softmax`, which does not underflow."""
    return _along("log_softmax", ir.log_softmax, input, dim, dtype)
