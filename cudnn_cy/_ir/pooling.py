"""Pooling over the 1 to 3 spatial axes of (N, C, *spatial)."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudnn_cy._ir import promotion, tables
from cudnn_cy._ir.gradients import backward
from cudnn_cy._ir.graph import Node, Primitive, Shape, Value
from cudnn_cy._ir.leaves import input_array
from cudnn_cy._ir.pointwise import cast, pointwise, where, widen
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import RESHAPE, broadcast_to, cat, embed, narrow, reshape, with_axis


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

    def side_by_side(self) -> Windows:
        """The same windows in the result of `unfold`."""
        rank = len(self.size)
        return Windows(self.size, self.size, (0,) * rank, (1,) * rank, self.counts)


# The mode is max_pool or avg_pool, with _backward after it for the second. An average counts what lies outside the
# array as zeros if `padded`, and otherwise not at all. Only the gradient of a maximum takes x and y after dy.
POOL = Primitive("pool", lambda x, windows, mode, padded: [(x.shape[:2] + windows.counts, x.dtype)])
# A maximum that may give the lowest finite number in place of -inf.
FINITE_MAX_POOL = Primitive("finite_max_pool", POOL.shape_rule)
POOL_BACKWARD = Primitive("pool_backward", lambda dy, *_, shape, windows, mode, padded: [(shape, dy.dtype)])


def max_pool(x: Value, windows: Windows) -> Value:
    return POOL(x, windows=windows, mode="max_pool", padded=False)


def finite_max_pool(x: Value, windows: Windows) -> Value:
    return FINITE_MAX_POOL(x, windows=windows, mode="max_pool", padded=False)


def avg_pool(x: Value, windows: Windows, padded: bool) -> Value:
    """If `padded`, no window may reach further past the end than the padding."""
    return POOL(x, windows=windows, mode="avg_pool", padded=padded)


def unfold(x: Value, windows: Windows, fill: float) -> Value:
    """Lays the windows side by side: each spatial axis gets the length count * size."""
    for axis, (size, stride, padding, dilation, count) in enumerate(zip(*windows, strict=True), 2):
        reach = (count - 1) * stride + (size - 1) * dilation + 1
        length = max(reach, padding + x.shape[axis])
        x = embed(x, with_axis(x.shape, axis, length), with_axis((0,) * x.ndim, axis, padding), fill=fill)
        if dilation == 1 and (count == 1 or stride == size):
            x = narrow(x, axis, 0, reach)
            continue
        apart = (*x.shape[:axis], count, 1, *x.shape[axis + 1 :])
        parts = [reshape(narrow(x, axis, offset * dilation, count, stride), apart) for offset in range(size)]
        x = reshape(cat(parts, axis + 1), with_axis(x.shape, axis, count * size))
    return x


def repeat(x: Value, axis: int, times: int) -> Value:
    """Each element `times` over."""
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = broadcast_to(reshape(x, (*before, 1, *after)), (*before, times, *after))
    return reshape(spread, with_axis(x.shape, axis, x.shape[axis] * times))


def _spread(y: Value, windows: Windows) -> Value:
    """Each window's value at all of its elements, as `unfold` lays them out."""
    for axis, size in enumerate(windows.size, 2):
        y = repeat(y, axis, size)
    return y


def elements_within(windows: Windows, extent: Shape, margin: Shape) -> NDArray[np.int64]:
    """How many elements of each window lie in the array, or within `margin` of it."""
    total = np.ones((), np.int64)
    for axis, (length, extra) in enumerate(zip(extent, margin, strict=True)):
        positions = windows.positions(axis)
        total = np.multiply.outer(total, ((positions >= -extra) & (positions < length + extra)).sum(1))
    return total


def _flat_positions(windows: Windows, extent: Shape) -> Value:
    """Of each element of `unfold` within its channel. The padding gets one past the last."""
    volume, flat = math.prod(extent), np.zeros((1, 1))
    for axis, length in enumerate(extent):
        positions = windows.positions(axis).ravel()
        flat = np.add.outer(flat * length, np.where((positions >= 0) & (positions < length), positions, np.inf))
    return tables.table(np.minimum(flat, volume), tables.counting_type(volume + 1))


def max_positions(x: Value, y: Value, windows: Windows) -> Value:
    """Where in its channel each maximum lies, as a float: the first of equals, but the last NaN, as in PyTorch."""
    elements, positions = unfold(x, windows, -math.inf), _flat_positions(windows, x.shape[2:])
    merit = where(pointwise("ge", elements, _spread(y, windows)), -positions, -math.prod(x.shape[2:]))
    best = finite_max_pool(where(pointwise("ne", elements, elements), positions + 1, merit), windows.side_by_side())
    return pointwise("floor", where(pointwise("gt", best, 0), best - 1, -best))  # which ends the gradient


def _divisors(shape: Shape, windows: Windows, padded: bool, dtype: str) -> Value | int:
    if padded:
        return math.prod(windows.size)
    return tables.table(elements_within(windows, shape[2:], (0,) * len(windows.size)), promotion.accumulator(dtype))


def composed(x: Value, windows: Windows, mode: str, padded: bool) -> Value:
    is_max = mode == "max_pool"
    pairs = [length for pair in zip(windows.counts, windows.size, strict=True) for length in pair]
    elements = reshape(unfold(x, windows, -math.inf if is_max else 0), (*x.shape[:2], *pairs))
    axes, shape = range(3, elements.ndim, 2), x.shape[:2] + windows.counts
    if is_max:
        return reshape(reduce("amax", elements, axes), shape)
    total = reshape(reduce("sum", elements, axes, promotion.accumulator(x.dtype)), shape)
    return cast(total / _divisors(x.shape, windows, padded, x.dtype), x.dtype)


def composed_backward(dy: Value, *forward: Value, shape: Shape, windows: Windows, mode: str, padded: bool) -> Value:
    if mode == "max_pool_backward":
        x, y = forward
        chosen = pointwise("eq", _spread(max_positions(x, y, windows), windows), _flat_positions(windows, shape[2:]))
        shares = where(chosen, _spread(widen(dy), windows), 0)
    else:
        shares = _spread(widen(dy) / _divisors(shape, windows, padded, dy.dtype), windows)
    source = input_array(shape, shares.dtype)  # unfolding is linear, so its gradient never reads this
    return cast(backward([unfold(source, windows, 0)], [shares], [source])[0], dy.dtype)


@POOL.gradient
def _(node: Node, dy: Value) -> list[Value]:
    (x,), params = node.inputs, {**node.params, "mode": f"{node.name}_backward"}
    return [POOL_BACKWARD(dy, *((x, node.output) if node.name == "max_pool" else ()), shape=x.shape, **params)]


@POOL_BACKWARD.gradient
def _(node: Node, ddx: Value) -> list[Value | None]:
    dy, forward = RESHAPE(node.inputs[0], shape=node.inputs[0].shape), node.inputs[1:]
    return [*backward([composed_backward(dy, *forward, **node.params)], [ddx], [dy]), *[None] * len(forward)]
