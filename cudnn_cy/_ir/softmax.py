"""Softmax and its logarithm along one axis."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_cy._ir.gradients import backward
from cudnn_cy._ir.graph import Node, Primitive, Value
from cudnn_cy._ir.pointwise import cast, pointwise, widen
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import RESHAPE

# The mode is softmax or log_softmax, with _backward after it for the second.
SOFTMAX = Primitive("softmax", lambda x, axis, mode: [(x.shape, x.dtype)])
SOFTMAX_BACKWARD = Primitive("softmax_backward", lambda y, dy, axis, mode: [(y.shape, y.dtype)])


def softmax(x: Value, axis: int) -> Value:
    """A row with nothing but -inf gives NaN, as in PyTorch."""
    return SOFTMAX(x, axis=axis % x.ndim, mode="softmax")


def log_softmax(x: Value, axis: int) -> Value:
    return SOFTMAX(x, axis=axis % x.ndim, mode="log_softmax")


def composed_backward(y: Value, dy: Value, axis: int, mode: str) -> Value:
    dtype, y, dy = y.dtype, widen(y), widen(dy)
    if mode == "softmax_backward":
        return cast(y * (dy - reduce("sum", y * dy, [axis])), dtype)
    return cast(dy - pointwise("exp", y) * reduce("sum", dy, [axis]), dtype)


@SOFTMAX.gradient
def _(node: Node, dy: Value) -> list[Value]:
    return [SOFTMAX_BACKWARD(node.output, dy, axis=node.params["axis"], mode=f"{node.name}_backward")]


@SOFTMAX_BACKWARD.gradient
def _(node: Node, ddx: Value) -> Sequence[Value]:
    y, dy = (RESHAPE(value, shape=value.shape) for value in node.inputs)  # apart, even if they are one value
    return backward([composed_backward(y, dy, **node.params)], [ddx], [y, dy])
