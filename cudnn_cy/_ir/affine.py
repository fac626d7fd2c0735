"""A scale and a shift for each channel. It is a primitive so that the compiler can fold it into a convolution."""

from __future__ import annotations

from cudnn_cy._ir.graph import Node, Primitive, Value
from cudnn_cy._ir.pointwise import cast

# x * scale + shift in the dtype of x. The other two are (1, C, 1, ...), in the accumulator's type.
AFFINE = Primitive("affine", lambda x, scale, shift: [(x.shape, x.dtype)])


def expanded(x: Value, scale: Value, shift: Value) -> Value:
    return cast(x * scale + shift, x.dtype)


@AFFINE.gradient
def _(node: Node, dy: Value) -> list[Value]:
    x, scale, _ = node.inputs
    dy = cast(dy, scale.dtype)
    return [dy * scale, dy * x, dy]
