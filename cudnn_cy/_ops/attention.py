"""Scaled dot-product attention."""

from __future__ import annotations

import math

from cudnn_cy._ir import attention as ir
from cudnn_cy._ir.graph import Shape, Value
from cudnn_cy._ir.pointwise import broadcast_shapes, cast, where
from cudnn_cy._ir.random import keep_mask
from cudnn_cy._ir.views import broadcast_to, full, reshape, with_rank
from cudnn_cy._ops import checks
from cudnn_cy._tracing import operation

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"
_HALVES = ("float16", "bfloat16")


@operation
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: int | tuple[int | None, int | None] | None = None,
    seed: int | None = None,
    out: Value | None = None,
) -> Value:
    """`softmax(scale * query @ key.mT + attn_mask) @ value`, on arrays of (..., heads, positions, features).

    A boolean `attn_mask` is True where a query may see a key; any other is added to the scores. `window=n` lets query i
    see the n keys that end with key i, and `window=(left, right)` those from i - left to i + right, with None for no
    limit. The masks combine, and a query that sees no key gives zeros. `seed` is that of `dropout`.

    float16 and bfloat16 run on cuDNN's fused engines, which keep no scores in memory.
    """
    q, k, v = _checked(query, key, value)
    is_causal, enable_gqa = checks.flag(_NAME, "is_causal", is_causal), checks.flag(_NAME, "enable_gqa", enable_gqa)
    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (with_rank(x, max(rank, 3)) for x in (q, k, v))
    batch, heads = broadcast_shapes([x.shape[:-3] for x in (q, k, v)], _NAME), _heads(q, k, v, enable_gqa)
    queries, keys = q.shape[-2], k.shape[-2]
    shape = (*batch, heads, queries, v.shape[-1])[-rank:]

    bias = None if attn_mask is None else _bias(attn_mask, q.dtype, (*shape[:-1], keys), batch)
    dropout = checks.number(_NAME, "dropout_p", dropout_p)
    if not 0 <= dropout <= 1:
        raise ValueError(f"{_NAME}: dropout_p must be between 0 and 1, not {dropout}")
    seed = None if seed is None else checks.integer(_NAME, "seed", seed)
    factor = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else checks.number(_NAME, "scale", scale)
    settings = ir.Settings(float(factor), *_limits(window, is_causal, queries, keys), has_bias=bias is not None)
    if not math.prod(shape) or not keys or dropout == 1:
        return full(shape, 0, q.dtype)

    q = broadcast_to(q, (*batch, heads, *q.shape[-2:]))
    x = ir.Operands(_flattened(q, batch), _flattened(k, batch), _flattened(v, batch), bias)
    if not q.size or (q.dtype not in _HALVES and math.prod(x.scores_shape) <= 2 * ir.BLOCK):
        keep = keep_mask(x.scores_shape, dropout, q.dtype, seed) if dropout else None
        return reshape(ir.composed(x, settings, keep), shape)
    if dropout:
        x, settings = x._replace(draw=ir.new_draw(seed)), settings._replace(dropout=dropout)
    return reshape(ir.ATTENTION(*x.present, settings=settings), shape)


def _checked(query: object, key: object, value: object) -> tuple[Value, Value, Value]:
    named = {"query": query, "key": key, "value": value}
    q, k, v = (checks.floating(_NAME, name, x) for name, x in named.items())
    if len({q.dtype, k.dtype, v.dtype}) > 1 or q.dtype not in (*_HALVES, "float32", "float64"):
        found = f"{q.dtype}, {k.dtype} and {v.dtype}"
        raise TypeError(f"{_NAME}: query, key and value must have one dtype of 16 bits or more, not {found}")
    for name, x in zip(named, (q, k, v), strict=True):
        if x.ndim < 2:
            raise ValueError(f"{_NAME}: {name} must be (..., positions, features), not {x.shape}")
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"{_NAME}: query has {q.shape[-1]} features, but key has {k.shape[-1]}")
    if k.shape[-2] != v.shape[-2]:
        raise ValueError(f"{_NAME}: key has {k.shape[-2]} positions, but value has {v.shape[-2]}")
    return q, k, v


def _heads(q: Value, k: Value, v: Value, grouped: bool) -> int:
    heads, *others = counts = [x.shape[-3] for x in (q, k, v)]
    found = f"{_NAME}: query, key and value have {counts[0]}, {counts[1]} and {counts[2]} heads"
    if grouped:
        if any(heads % count if count else heads for count in others):
            raise ValueError(f"{found}, but the last two must divide the first")
        return heads
    if len(set(counts) - {1}) > 1:
        raise ValueError(f"{found}; for grouped queries pass enable_gqa=True")
    return next((count for count in counts if count != 1), 1)


def _flattened(x: Value, batch: Shape) -> Value:
    return reshape(broadcast_to(x, (*batch, *x.shape[-3:])), (math.prod(batch), *x.shape[-3:]))


def _bias(attn_mask: object, dtype: str, scores: Shape, batch: Shape) -> Value:
    mask = checks.array(_NAME, "attn_mask", attn_mask)
    if mask.dtype not in ("bool", "float32", dtype):
        raise TypeError(f"{_NAME}: attn_mask must be bool, float32 or of the dtype of query, {dtype}, not {mask.dtype}")
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(size not in (1, needed) for size, needed in pairs):
        raise ValueError(f"{_NAME}: attn_mask of shape {mask.shape} does not broadcast to the scores' shape {scores}")
    bias = with_rank(cast(where(mask, 0.0, -math.inf), dtype) if mask.dtype == "bool" else mask, len(batch) + 3)
    return reshape(bias, (1, *bias.shape[-3:])) if math.prod(bias.shape[:-3]) == 1 else _flattened(bias, batch)


def _limits(window: object, is_causal: bool, queries: int, keys: int) -> tuple[int | None, int | None]:
    """How far a query sees to the left and to the right; None where that hides nothing."""
    left = right = None
    if isinstance(window, tuple | list):
        if len(window) != 2:
            raise ValueError(f"{_NAME}: window must be one integer or (left, right), not {checks.describe(window)}")
        left, right = (None if side is None else checks.integer(_NAME, "window", side) for side in window)
        if min(left or 0, right or 0) < 0:
            raise ValueError(f"{_NAME}: the sides of window must be at least 0, or None for no limit, not {window}")
    elif window is not None:
        left, right = checks.integer(_NAME, "window", window) - 1, 0
        if left < 0:
            raise ValueError(f"{_NAME}: window must be at least 1, not {window}")
    right = 0 if is_causal else right
    return None if left is None or left >= queries - 1 else left, None if right is None or right >= keys - 1 else right
