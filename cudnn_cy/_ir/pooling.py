"""Pooling over the 1 to 3 spatial axes of (N, C, *spatial)."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudnn_cy._ir import indexing
from cudnn_cy._ir.graph import Node, Primitive, Shape, Value
from cudnn_cy._ir.views import broadcast_to, reshape, with_axis


class Windows(NamedTuple):
    """With one entry for each spatial axis. The first window starts `padding` before the array, and the last may end
    anywhere after it."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    counts: Shape

    def positions(self, axis: int) -> NDArray[np.int64]:
        """Where each element of each window lies on a spatial axis, as (count, size)."""
        starts = np.arange(self.counts[axis]) * self.stride[axis] - self.padding[axis]
        return np.add.outer(starts, np.arange(self.size[axis]) * self.dilation[axis])


# The mode is max_pool or avg_pool, with _backward after it for the second. An average counts what lies outside the
# array as zeros if `padded`, and otherwise not at all. Only the gradient of a maximum takes x and y after dy.
POOL = Primitive("pool", lambda x, windows, mode, padded: [(x.shape[:2] + windows.counts, x.dtype)])
# (x, its maxima) -> where in its channel each lies: the first of equals, but the last NaN, as in PyTorch.
MAX_POSITIONS = Primitive("max_pool_positions", lambda x, y, windows: [(y.shape, "int64")])
POOL_BACKWARD = Primitive("pool_backward", lambda dy, *_, shape, windows, mode, padded: [(shape, dy.dtype)])


def max_pool(x: Value, windows: Windows) -> Value:
    return POOL(x, windows=windows, mode="max_pool", padded=False)


def avg_pool(x: Value, windows: Windows, padded: bool) -> Value:
    """If `padded`, no window may reach further past the end than the padding."""
    return POOL(x, windows=windows, mode="avg_pool", padded=padded)


def repeat(x: Value, axis: int, times: int) -> Value:
    """Each element `times` over."""
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = broadcast_to(reshape(x, (*before, 1, *after)), (*before, times, *after))
    return reshape(spread, with_axis(x.shape, axis, x.shape[axis] * times))


def elements_within(windows: Windows, extent: Shape, margin: Shape) -> NDArray[np.int64]:
    """How many elements of each window lie in the array, or within `margin` of it."""
    total = np.ones((), np.int64)
    for axis, (length, extra) in enumerate(zip(extent, margin, strict=True)):
        size, stride, padding, dilation, count = (each[axis] for each in windows)
        starts = np.arange(count) * stride - padding
        first, end = (np.clip(-((starts - edge) // dilation), 0, size) for edge in (-extra, length + extra))
        total = np.multiply.outer(total, end - first)
    return total


@POOL.gradient
def _(node: Node, dy: Value) -> list[Value]:
    (x,), params = node.inputs, {**node.params, "mode": f"{node.name}_backward"}
    return [POOL_BACKWARD(dy, *((x, node.output) if node.name == "max_pool" else ()), shape=x.shape, **params)]


@POOL_BACKWARD.gradient
def _(node: Node, ddx: Value) -> list[Value | None]:
    windows = node.params["windows"]
    if node.name == "avg_pool_backward":
        return [avg_pool(ddx, windows, node.params["padded"])]
    _, x, y = node.inputs
    rows, count = (*x.shape[:2], 1, math.prod(x.shape[2:])), math.prod(windows.counts)
    positions = reshape(MAX_POSITIONS(x, y, windows=windows), (*x.shape[:2], count, 1))
    return [reshape(indexing.pick(reshape(ddx, rows), 3, positions), y.shape), None, None]
