"""Weights of 4 or 8 bits, with a scale for each block of them."""

from __future__ import annotations

from cudnn_cy._ir import indexing, pooling, promotion, views
from cudnn_cy._ir.gradients import backward_apart
from cudnn_cy._ir.graph import MAX_RANK, Primitive, Shape, Value
from cudnn_cy._ir.pointwise import cast, quotient, wrap

PACKED = "uint8"  # holds two int4 in two's complement along the last axis, the first in the low bits


def unpacked_shape(weight: Value) -> Shape:
    return (*weight.shape[:-1], 2 * weight.shape[-1]) if weight.dtype == PACKED else weight.shape


# (weight, scales) -> their product. `block` has a size for each axis, and the last block of an axis may fall short.
DEQUANTIZE = Primitive("dequantize", lambda weight, scales, block, dtype: [(unpacked_shape(weight), dtype)])


def _halves(weight: Value) -> Value:
    """With a new last axis for the two halves of a byte. Each is moved to the top of an int8, which gives its sign."""
    moved = views.reshape(weight, (*weight.shape, 1)) * (16 - 15 * indexing.iota((2,)))
    return cast(wrap(quotient(moved, 16) * 16, "int8"), "float32") * (1 / 16)


def composed(weight: Value, scales: Value, block: Shape, dtype: str) -> Value:
    shape, is_packed = unpacked_shape(weight), weight.dtype == PACKED
    scales = cast(scales, promotion.promote(promotion.accumulator(scales.dtype), promotion.accumulator(dtype)))
    # If the last axis has whole blocks of whole bytes, they get an axis of their own, and a kernel divides less often.
    is_split = is_packed and shape[-1] % block[-1] == block[-1] % 2 == 0 and len(shape) + 2 <= MAX_RANK
    for axis, size in enumerate(block[:-1] if is_split else block):
        if size > 1 and scales.shape[axis] > 1:
            scales = views.narrow(pooling.repeat(scales, axis, size), axis, 0, shape[axis])
    if is_split:
        numbers = _halves(views.reshape(weight, (*shape[:-1], scales.shape[-1], block[-1] // 2)))
        scales = views.reshape(scales, (*scales.shape, 1, 1))
    else:
        numbers = views.reshape(_halves(weight), shape) if is_packed else weight
    return views.reshape(cast(cast(numbers, scales.dtype) * scales, dtype), shape)


DEQUANTIZE.gradient(lambda node, dy: backward_apart(lambda *xs, **params: [composed(*xs, **params)], node, [dy]))
