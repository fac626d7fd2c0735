"""From values to positions and back: argmax, argmin and one_hot."""

from __future__ import annotations

from cudnn_cy._core import dtypes
from cudnn_cy._core.shapes import check_limits
from cudnn_cy._ir import indexing
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.pointwise import cast
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import reshape
from cudnn_cy._ops import checks
from cudnn_cy._tracing import operation
from cudnn_cy.bindings import NotSupportedError

__all__ = ["argmax", "argmin", "one_hot"]


def _position(name: str, input: object, dim: object, keepdim: bool) -> Value:
    x = checks.array(name, "input", input)
    axes = tuple(range(x.ndim)) if dim is None else checks.axes(name, "dim", checks.integer(name, "dim", dim), x.ndim)
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"{name}: a dimension to search has no elements; the shape is {x.shape}")
    y = reduce(name, x, axes, "int64")
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return y if checks.flag(name, "keepdim", keepdim) else reshape(y, kept)


@operation
def argmax(input: Value, dim: int | None = None, keepdim: bool = False, *, out: Value | None = None) -> Value:
    """Where the largest element first lies along `dim`, or in the flattened array, as int64. NaN is the largest."""
    return _position("argmax", input, dim, keepdim)


@operation
def argmin(input: Value, dim: int | None = None, keepdim: bool = False, *, out: Value | None = None) -> Value:
    """Where the smallest element first lies along `dim`, or in the flattened array, as int64. NaN is the smallest."""
    return _position("argmin", input, dim, keepdim)


def indices(name: str, argument: str, x: object) -> Value:
    value = checks.array(name, argument, x)
    if dtypes.is_floating(value.dtype) or value.dtype == "bool":
        raise TypeError(f"{name}: {argument} must be of an integer dtype, not {value.dtype}")
    return value


@operation
def one_hot(tensor: Value, num_classes: int = -1, *, out: Value | None = None) -> Value:
    """int64 rows of `num_classes` zeros, with a one at each index. One out of range raises at a later call."""
    labels, classes = indices("one_hot", "tensor", tensor), checks.integer("one_hot", "num_classes", num_classes)
    if classes == -1:
        raise NotSupportedError("one_hot: give num_classes, since a shape cannot depend on an array's values")
    if classes < 1:
        raise ValueError(f"one_hot: num_classes must be positive, not {classes}")
    check_limits("one_hot", (*labels.shape, classes))
    labels = indexing.checked(labels, indexing.is_outside(labels, classes), "one_hot")
    return cast(indexing.is_at(reshape(labels, (*labels.shape, 1)), labels.ndim, classes), "int64")
