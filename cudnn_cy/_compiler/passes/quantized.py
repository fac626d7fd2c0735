"""Moves a dequantization into the matmul that reads it, so that the weights cross memory only as they are stored."""

from __future__ import annotations

import math

from cudnn_cy._compiler.kernels import quantized as kernel
from cudnn_cy._compiler.passes import costs
from cudnn_cy._compiler.passes.sweep import Sweep
from cudnn_cy._compiler.primitives import QUANTIZED_MATMUL, RUN_TIME
from cudnn_cy._ir import linear, quantized, views
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._ir.pointwise import cast, widen
from cudnn_cy._ir.quantized import DEQUANTIZE
from cudnn_cy._ir.reduction import reduce


def _fused(a: Value, b: Value, dtype: str) -> Value | None:
    """The rows of `a` times `b`, if that is one dequantized matrix or its transpose."""
    source, is_transposed = b, False
    while source.op in (views.RESHAPE, views.PERMUTE) and source.size == math.prod(source.shape[-2:]):
        (inner,) = source.node.inputs
        if source.op is views.PERMUTE and sorted(source.node.params["order"][-2:]) == [
            source.ndim - 2,
            source.ndim - 1,
        ]:
            is_transposed ^= source.node.params["order"][-1] != source.ndim - 1
        elif source.op is views.PERMUTE or inner.shape[-2:] != source.shape[-2:]:
            return None
        source = inner
    if source.op is not DEQUANTIZE or source.size != math.prod(source.shape[-2:]):
        return None
    (weight, scales), block = (views.reshape(x, x.shape[-2:]) for x in source.node.inputs), source.node.params["block"]
    if not is_transposed:
        if weight.dtype == quantized.PACKED:  # a byte would hold parts of two results
            return None
        weight, scales, block = views.transpose(weight), views.transpose(scales), (block[-1], block[-2])
    rows = views.reshape(a, (a.size // a.shape[-1], a.shape[-1]))
    y = QUANTIZED_MATMUL(rows, weight, scales, block=block[-2:], dtype=dtype)
    return views.reshape(y, (*a.shape[:-1], y.shape[1]))


def into_product(node: Node, sweep: Sweep) -> Value | None:
    (a, b), dtype = node.inputs, node.output.dtype
    if y := _fused(a, b, dtype):
        return y
    y = _fused(views.transpose(b), views.transpose(a), dtype)
    return y and views.transpose(y)


def dequantize(node: Node, sweep: Sweep) -> Value:
    """Constant weights stay quantized, too: folded, they would take the memory that quantizing was to save."""
    weight, scales = (RUN_TIME(x) if x.node.constant else x for x in node.inputs)
    return quantized.composed(weight, scales, **node.params)


def unfused(node: Node, sweep: Sweep) -> Value | None:
    """Unless our kernel takes the product."""
    (x, weight, scales), y = node.inputs, node.output
    if kernel.takes(node):
        return None
    w = DEQUANTIZE(weight, scales, block=node.params["block"], dtype=x.dtype)
    if y.shape[0] > costs.MOST_REDUCED_ROWS:
        return linear.matmul(x, views.transpose(w), y.dtype)
    terms = widen(views.reshape(x, (y.shape[0], 1, x.shape[1]))) * widen(w)
    return cast(views.reshape(reduce("sum", terms, [2]), y.shape), y.dtype)
