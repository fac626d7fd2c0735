"""Normalization by an array's own statistics, its gradient, and the same from simpler primitives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cudnn_cy._ir import promotion
from cudnn_cy._ir.gradients import backward_apart
from cudnn_cy._ir.graph import Node, Primitive, Shape, Value
from cudnn_cy._ir.pointwise import cast, widen
from cudnn_cy._ir.reduction import reduce, sum_to
from cudnn_cy._ir.views import full

Types = list[tuple[Shape, str]]


def _forward_types(x: Value, scale: Value, bias: Value, *running: Value, axes: Shape, **_: Any) -> Types:
    reduced = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    statistic = reduced, promotion.accumulator(x.dtype)
    return [(x.shape, x.dtype), statistic, statistic, *((old.shape, old.dtype) for old in running[:2])]


def _backward_types(dy: Value, x: Value, scale: Value, mean: Value, inverse: Value, **_: Any) -> Types:
    return [(x.shape, x.dtype), (scale.shape, scale.dtype), (scale.shape, scale.dtype)]


# (x, scale, bias) -> (y, mean, 1 / deviation) over `axes`. All have one rank; scale and bias have one shape and dtype.
# `mode` is batch_norm, instance_norm, group_norm, layer_norm or rms_norm, whose mean is 0. A batch norm may also
# take (running mean, running variance, momentum), and then also gives the new running mean and variance.
NORM = Primitive("norm", _forward_types)
# (dy, x, scale, mean, 1 / deviation) -> (dx, dscale, dbias). `mode` is that of NORM, followed by _backward.
NORM_BACKWARD = Primitive("norm_backward", _backward_types)


def norm(
    mode: str, x: Value, scale: Value, bias: Value, axes: Sequence[int], eps: float, running: Sequence[Value] = ()
) -> tuple[Value, ...]:
    return NORM.apply(x, scale, bias, *running, mode=mode, axes=tuple(axes), eps=eps)


def moments(x: Value, axes: Shape) -> tuple[Value, Value]:
    """The mean and the biased variance. It takes two passes, since squares lose the digits of a small spread."""
    mean = reduce("mean", widen(x), axes)
    centered = widen(x) - mean
    return mean, reduce("mean", centered * centered, axes)


def moved(old: Value, new: Value, momentum: Value) -> Value:
    """One step of a running average."""
    return cast(cast(old, new.dtype) * (1 - momentum) + new * momentum, old.dtype)


def unbiased(variance: Value, count: int) -> Value:
    return variance * (count / (count - 1))


def _standardized(x: Value, mean: Value, inverse: Value, mode: str) -> Value:
    return (widen(x) if mode.startswith("rms_norm") else widen(x) - mean) * inverse


def composed_backward(
    dy: Value, x: Value, scale: Value, mean: Value, inverse: Value, *, mode: str, axes: Shape
) -> list[Value]:
    """The results of NORM_BACKWARD."""
    unit, scaled = _standardized(x, mean, inverse, mode), widen(dy) * scale
    dx = scaled - unit * reduce("mean", scaled * unit, axes)
    if mode != "rms_norm_backward":
        dx = dx - reduce("mean", scaled, axes)
    sums = [cast(sum_to(terms, scale.shape), scale.dtype) for terms in (widen(dy) * unit, widen(dy))]
    return [cast(dx * inverse, x.dtype), *sums]


@NORM.gradient
def _(node: Node, dy: Value | None, dmean: Value | None, dinverse: Value | None, *_: Any) -> list[Value | None]:
    """As in PyTorch, no gradient passes through the running statistics."""
    (x, scale, *_others), (_y, mean, inverse, *_new) = node.inputs, node.outputs
    mode, axes = node.params["mode"], node.params["axes"]
    gradients: list[Value | None] = [None] * len(node.inputs)
    terms = []
    if dy is not None:
        # Unread, the mean of an RMS norm need not be kept.
        mean = full(mean.shape, 0, mean.dtype) if mode == "rms_norm" else mean
        dx, *gradients[1:3] = NORM_BACKWARD.apply(dy, x, scale, mean, inverse, mode=f"{mode}_backward", axes=axes)
        terms.append(dx)
    # Only a gradient reads the statistics, so these two are for gradients of gradients.
    if dmean is not None and mode != "rms_norm":
        terms.append(dmean * (mean.size / x.size))
    if dinverse is not None:
        terms.append(_standardized(x, mean, inverse, mode) * (dinverse * inverse * inverse * (-mean.size / x.size)))
    gradients[0] = sum(terms[1:], terms[0]) if terms else None
    return gradients


NORM_BACKWARD.gradient(lambda node, *cotangents: backward_apart(composed_backward, node, cotangents))
