"""Attention on fp8 arrays, each of which stands for its elements times a scale."""

from __future__ import annotations

from cudnn_cy._ir.attention import ATTENTION, Settings
from cudnn_cy._ir.gradients import backward_apart
from cudnn_cy._ir.graph import Primitive, Value
from cudnn_cy._ir.pointwise import cast, widen

HALF = "bfloat16"  # it holds every number of fp8, and its product with any scale

# (q, k, v, their scales, that of the result, perhaps the lengths) -> the result. Its weights may be rounded to fp8.
SCALED_ATTENTION = Primitive(
    "scaled_attention", lambda q, k, v, *_, settings, dtype: [((*q.shape[:3], v.shape[3]), dtype)]
)


def dequantized(x: Value, scale: Value | None, dtype: str) -> Value:
    return cast(widen(x) * scale if scale else x, dtype)


def composed(*inputs: Value, settings: Settings, dtype: str) -> Value:
    operands = (dequantized(x, scale, HALF) for x, scale in zip(inputs[:3], inputs[3:6], strict=True))
    return cast(widen(ATTENTION(*operands, *inputs[7:], settings=settings)) / inputs[6], dtype)


SCALED_ATTENTION.gradient(lambda node, dy: backward_apart(lambda *xs, **how: [composed(*xs, **how)], node, [dy]))
