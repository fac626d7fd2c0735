"""Quantized weights."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_cy._ir import promotion, quantized
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.views import full
from cudnn_cy._ops import checks
from cudnn_cy._tracing import operation

__all__ = ["dequantize"]


@operation
def dequantize(
    weight: Value, scales: Value, block_size: int | Sequence[int], *, dtype: object = None, out: Value | None = None
) -> Value:
    """Each element of `weight` times the scale of its block. Inside a graph, the product that reads it does that.

    `weight` is int8 or fp8, or uint8 with two int4 in each byte of its last dimension: in two's complement, and the
    first in the low four bits. That dimension of the result is then twice as long.

    `block_size` counts elements of the result along its last dimension, or its last few. `scales` has an element for
    each block; the last block of a dimension may fall short. The result has their dtype, or float32 if that is fp8.
    """
    name = "dequantize"
    w, factors = checks.array(name, "weight", weight), checks.floating(name, "scales", scales)
    if w.dtype not in ("int8", quantized.PACKED, *promotion.FLOAT8):
        raise TypeError(f"{name}: weight must be int8, fp8, or uint8 with two int4 in each byte, not {w.dtype}")
    given = checks.integers(name, "block_size", block_size)
    if not 1 <= len(given) <= w.ndim or min(given) < 1:
        raise ValueError(
            f"{name}: block_size must have positive sizes for the last dimensions of {w.shape}, not {given}"
        )
    shape, sizes = quantized.unpacked_shape(w), (1,) * (w.ndim - len(given)) + given
    counts = tuple(-(-length // size) for length, size in zip(shape, sizes, strict=True))
    if factors.shape != counts:
        held = f"{shape} int4" if w.dtype == quantized.PACKED else f"{shape}"
        raise ValueError(f"{name}: {held} weights in blocks of {given} need scales of {counts}, not {factors.shape}")
    default = "float32" if factors.dtype in promotion.FLOAT8 else factors.dtype
    result = default if dtype is None else checks.dtype(name, "dtype", dtype)
    checks.choice(name, "dtype", result, (*promotion.HALVES, "float32", "float64"))
    if not w.size:
        return full(shape, 0, result)
    return quantized.DEQUANTIZE(w, factors, block=tuple(map(min, sizes, shape)), dtype=result)
