"""Normalization and softmax as reductions and pointwise work, in the form that fuses into the fewest passes."""

from __future__ import annotations

from cudnn_cy._compiler.passes.sweep import Sweep
from cudnn_cy._compiler.primitives import COPY, MOMENTS, POWERS
from cudnn_cy._ir import normalization, promotion
from cudnn_cy._ir.graph import Node, Shape, Value
from cudnn_cy._ir.pointwise import POINTWISE, cast, pointwise, widen
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import broadcast_to, full


def _result(y: Value, like: Value) -> Value:
    """Unlike after a cast, `y` is rounded only where it is stored."""
    if y.dtype == like.dtype:
        return y
    is_deferred = y.dtype == promotion.accumulator(like.dtype) and like.dtype in promotion.HALVES
    return POINTWISE(y, mode="cast", dtype=like.dtype, compute=y.dtype, weak=False, is_deferred=is_deferred)


def _moments(x: Value, axes: Shape) -> tuple[Value, ...]:
    axes = tuple(axis for axis in axes if x.shape[axis] != 1)
    return MOMENTS.apply(x, axes=axes) if axes else (x, x - x)


def _within_channel(scale: Value, axes: Shape) -> Shape:
    """The normalized axes along which the scale does not change."""
    return tuple(axis for axis in axes if scale.shape[axis] == 1)


def _is_by_channel(node: Node, x: Value, scale: Value, sweep: Sweep) -> bool:
    """With the channels last, a group's elements are no row. Its statistics then come from those of each channel."""
    inner = _within_channel(scale, node.params["axes"])
    return (
        node.name.startswith("group_norm")
        and inner != node.params["axes"]
        and sweep.orders[x].fastest_axis not in inner
    )


def normalized(node: Node, mean: Value, inverse: Value, by_channel: bool) -> Value:
    """The first result of a norm, from the other two."""
    (x, scale, bias, *_), axes = node.inputs, node.params["axes"]
    if by_channel:  # both for each channel, so that they can be loaded as vectors
        factor = COPY(inverse * scale)
        y = (widen(x) - COPY(broadcast_to(mean, factor.shape))) * factor
    elif _within_channel(scale, axes) == axes:
        y = (widen(x) - mean) * (inverse * scale)
    else:
        y = (widen(x) if node.name == "rms_norm" else widen(x) - mean) * inverse * scale
    return _result(y + bias, x)


def norm(node: Node, sweep: Sweep) -> list[Value]:
    (x, scale, _, *running), axes = node.inputs, node.params["axes"]
    wide, inner, count = widen(x), _within_channel(scale, axes), x.size // node.outputs[1].size
    by_channel = _is_by_channel(node, x, scale, sweep)
    if node.name == "rms_norm":
        mean, squares = full(node.outputs[1].shape, 0, wide.dtype), reduce("sum", wide * wide, axes)
    elif by_channel:
        means, squares = _moments(wide, inner)
        mean = reduce("mean", means, axes)
        squares = reduce("sum", (means - mean) * (means - mean) * (x.size // means.size) + squares, axes)
    else:
        mean, squares = _moments(wide, axes)
    inverse = pointwise("rsqrt", squares / count + node.params["eps"])
    results = [normalized(node, mean, inverse, by_channel), mean, inverse]
    if running:
        old_mean, old_variance, momentum = running
        results.append(normalization.moved(old_mean, mean, momentum))
        results.append(normalization.moved(old_variance, squares / (count - 1), momentum))
    return results


def norm_backward(node: Node, sweep: Sweep) -> list[Value]:
    """Where the scale is per channel, two sums over each channel give all three gradients."""
    (dy, x, scale, mean, inverse), axes = node.inputs, node.params["axes"]
    if node.name in ("layer_norm_backward", "rms_norm_backward"):
        return normalization.composed_backward(*node.inputs, **node.params)
    inner, centered, count = _within_channel(scale, axes), widen(x) - mean, x.size // mean.size
    across, along = reduce("sum", widen(dy), inner), reduce("sum", widen(dy) * centered, inner) * inverse
    shift, slope = (reduce("sum", total * scale, axes) * inverse / count for total in (across, along))
    terms = [inverse * scale, slope * inverse, shift, mean]
    if _is_by_channel(node, x, scale, sweep):
        terms = [COPY(broadcast_to(term, across.shape)) for term in terms]
    factor, slope, shift, mean = terms
    dx = widen(dy) * factor - ((widen(x) - mean) * slope + shift)
    shared = [axis for axis, size in enumerate(scale.shape) if size == 1]
    return [_result(dx, x), *(cast(reduce("sum", total, shared), scale.dtype) for total in (along, across))]


def softmax(node: Node, sweep: Sweep) -> Value:
    (x,), axes = node.inputs, (node.params["axis"],)
    wide = widen(x)
    is_rough = x.dtype in promotion.HALVES
    top, total = POWERS.apply(wide, axes=axes, is_rough=is_rough) if x.shape[axes[0]] > 1 else (wide, wide - wide + 1)
    shifted = wide - top
    powers = POINTWISE(shifted, mode="exp", dtype=wide.dtype, compute=wide.dtype, weak=False, is_rough=is_rough)
    y = powers * pointwise("reciprocal", total) if node.name == "softmax" else shifted - pointwise("log", total)
    return _result(y, x)
