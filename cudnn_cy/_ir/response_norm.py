"""Local response normalization across channels, its gradient, and the same from simpler primitives."""

from __future__ import annotations

from typing import Any

from cudnn_cy._ir import views
from cudnn_cy._ir.gradients import backward, backward_apart
from cudnn_cy._ir.graph import Primitive, Value
from cudnn_cy._ir.pointwise import cast, pointwise, widen

# Both have the parameters size, alpha, beta and k.
LRN = Primitive("local_response_norm", lambda x, **_: [(x.shape, x.dtype)])
LRN_BACKWARD = Primitive("local_response_norm_backward", lambda dy, x, y, **_: [(x.shape, x.dtype)])


def composed(x: Value, *, size: int, alpha: float, beta: float, k: float) -> list[Value]:
    channels, wide = x.shape[1], widen(x)
    before, after = min(size // 2, channels - 1), min((size - 1) // 2, channels - 1)
    shape, starts = views.with_axis(x.shape, 1, before + channels + after), views.with_axis((0,) * x.ndim, 1, before)
    squares = views.embed(wide * wide, shape, starts)
    first, *others = (views.narrow(squares, 1, start, channels) for start in range(before + after + 1))
    return [cast(wide * pointwise("pow", sum(others, first) * (alpha / size) + k, -beta), x.dtype)]


def composed_backward(dy: Value, x: Value, y: Value, **params: Any) -> list[Value]:
    return backward(composed(x, **params), [dy], [x])


LRN.gradient(lambda node, dy: [LRN_BACKWARD(dy, *node.inputs, node.output, **node.params)])
LRN_BACKWARD.gradient(lambda node, *cotangents: backward_apart(composed_backward, node, cotangents))
