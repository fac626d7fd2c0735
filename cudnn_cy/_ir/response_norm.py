"""Local response normalization across channels, its gradient, and the same from simpler primitives."""

from __future__ import annotations

import math
from typing import Any

from cudnn_cy._ir import pooling, views
from cudnn_cy._ir.gradients import backward, backward_apart
from cudnn_cy._ir.graph import Primitive, Value
from cudnn_cy._ir.pointwise import cast, pointwise, widen

# Both have the parameters size, alpha, beta and k.
LRN = Primitive("local_response_norm", lambda x, **_: [(x.shape, x.dtype)])
LRN_BACKWARD = Primitive("local_response_norm_backward", lambda dy, x, y, **_: [(x.shape, x.dtype)])


def composed(x: Value, *, size: int, alpha: float, beta: float, k: float) -> list[Value]:
    """The channels are pooled as if they were the rows of an image."""
    (batch, channels, *extent), wide = x.shape, widen(x)
    means = wide * wide
    if size > 1:
        columns = math.prod(extent)
        windows = pooling.Windows((size, 1), (1, 1), (size // 2, 0), (1, 1), (channels + 1 - size % 2, columns))
        pooled = pooling.avg_pool(views.reshape(means, (1, batch, channels, columns)), windows, padded=True)
        means = views.reshape(views.narrow(pooled, 2, 0, channels), x.shape)
    return [cast(widen(x) * pointwise("pow", means * alpha + k, -beta), x.dtype)]  # anew, so that `wide` is not stored


def composed_backward(dy: Value, x: Value, y: Value, **params: Any) -> list[Value]:
    wide = widen(x)
    return [cast(backward(composed(wide, **params), [widen(dy)], [wide])[0], x.dtype)]


LRN.gradient(lambda node, dy: [LRN_BACKWARD(dy, *node.inputs, node.output, **node.params)])
LRN_BACKWARD.gradient(lambda node, *cotangents: backward_apart(composed_backward, node, cotangents))
