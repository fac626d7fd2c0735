"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from cudnn_cy._ir import attention as ir
from cudnn_cy._ir import indexing, leaves, modifiers, promotion, scaled_attention
from cudnn_cy._ir.graph import Shape, Value
from cudnn_cy._ir.pointwise import broadcast_shapes, cast, pointwise, where, widen
from cudnn_cy._ir.random import keep_mask
from cudnn_cy._ir.views import broadcast_to, full, reshape, transpose, with_rank
from cudnn_cy._ops import checks, sequences
from cudnn_cy._ops.growing import GrowingAttention
from cudnn_cy._tracing import operation
from cudnn_cy._tracing.operations import call_back
from cudnn_cy.bindings import NotSupportedError

__all__ = ["scaled_dot_product_attention", "varlen_attn"]

_NAME = "scaled_dot_product_attention"
_HALVES = ("float16", "bfloat16")


@GrowingAttention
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
    query_lengths: Value | None = None,
    key_lengths: Value | None = None,
    align: str = "top_left",
    page_table: Value | None = None,
    score_mod: Callable[..., Any] | None = None,
    sinks: Value | None = None,
    query_scale: Value | float | None = None,
    key_scale: Value | float | None = None,
    value_scale: Value | float | None = None,
    output_scale: Value | float | None = None,
    seed: int | None = None,
    out: Value | None = None,
) -> Value:
    """`softmax(scale * query @ key.mT + attn_mask) @ value`, on arrays of (..., heads, positions, features).

    A boolean `attn_mask` is True where a query may see a key; any other is added to the scores. `window=n` lets query i
    see the n keys that end with key i, and `window=(left, right)` those from i - left to i + right, with None for no
    limit. The masks combine, and a query that sees no key gives zeros. `seed` is that of `dropout`.

    `query_lengths` and `key_lengths` are integer arrays with the shape of the batch. What lies past a length is
    ignored, and the queries there give zeros. `align="bottom_right"` puts the diagonal of `is_causal` and `window`
    through each sequence's last query and last key. With a `page_table` of (batch, pages of a sequence), `key` and
    `value` are (pages, heads, page size, features).

    `score_mod(score, batch, head, q_index, kv_index)` is traced, and changes each scaled score before the masks do.
    `sinks`, of shape (heads,), adds one logit to each row's softmax.

    Any operand may be fp8, and stands for its elements times its scale, which is a number or broadcasts to it. If all
    three are fp8, the result is bfloat16. With `output_scale` it is divided by that, and has the dtype of `query`.

    float16, bfloat16 and fp8 run on cuDNN's fused engines, which keep no scores in memory.
    """
    q, k, v, dtype = _checked(_NAME, (query, key, value))
    scales = [
        _scale(f"{name}_scale", given, x.shape)
        for name, given, x in (("query", query_scale, q), ("key", key_scale, k), ("value", value_scale, v))
    ]
    divisor = _scale("output_scale", output_scale, ())
    result_dtype = q.dtype if divisor else dtype
    is_plain = all(x is None for x in (attn_mask, page_table, score_mod, sinks)) and not checks.number(
        _NAME, "dropout_p", dropout_p
    )
    is_fp8 = is_plain and q.size and {q.dtype, k.dtype, v.dtype} == {"float8_e4m3fn"}
    if not (is_fp8 := is_fp8 and all(each is None or not each.ndim for each in scales)):
        q, k, v = (scaled_attention.dequantized(x, each, dtype) for x, each in zip((q, k, v), scales, strict=True))
    is_causal, enable_gqa = checks.flag(_NAME, "is_causal", is_causal), checks.flag(_NAME, "enable_gqa", enable_gqa)
    checks.choice(_NAME, "align", align, ("top_left", "bottom_right"))
    table = None if page_table is None else _table(page_table, q, k, v)
    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (with_rank(x, max(rank, 3)) for x in (q, k, v))
    batch = q.shape[:1] if table else broadcast_shapes([x.shape[:-3] for x in (q, k, v)], _NAME)
    heads, queries, keys = (
        _heads(_NAME, q, k, v, enable_gqa),
        q.shape[-2],
        k.shape[-2] * (table.shape[1] if table else 1),
    )
    shape = (*batch, heads, queries, v.shape[-1])[-rank:]

    bias = None if attn_mask is None else _bias(attn_mask, q.dtype, (*shape[:-1], keys), batch)
    dropout = checks.number(_NAME, "dropout_p", dropout_p)
    if not 0 <= dropout <= 1:
        raise ValueError(f"{_NAME}: dropout_p must be between 0 and 1, not {dropout}")
    seed = None if seed is None else checks.integer(_NAME, "seed", seed)
    factor = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else checks.number(_NAME, "scale", scale)
    has_lengths = any(each is not None for each in (query_lengths, key_lengths, table))
    settings = _banded(ir.Settings(float(factor), has_lengths=has_lengths), window, is_causal, align, queries, keys)

    q = _flattened(broadcast_to(q, (*batch, heads, *q.shape[-2:])), batch)
    k, v = (each if table else _flattened(each, batch) for each in (k, v))
    x = ir.Operands(q, k, v, bias, sinks=None if sinks is None else _sinks(sinks, heads))
    if settings.has_lengths:
        counts = sequences.lengths(_NAME, "key_lengths", key_lengths, batch, keys)
        x = x._replace(
            query_lengths=sequences.lengths(_NAME, "query_lengths", query_lengths, batch, queries),
            key_lengths=counts,
            page_table=table and sequences.page_table(_NAME, table, counts, k),
        )
    if not math.prod(shape) or not keys or not v.size or dropout == 1:
        return full(shape, 0, result_dtype)
    if is_fp8:
        factors = [each or full((), 1, "float32") for each in (*scales, divisor)]
        factors[:2] = (indexing.checked(each, pointwise("lt", each, 0), "fp8 attention") for each in factors[:2])
        operands = *x.present[:3], *factors, *x.present[3:]
        return reshape(scaled_attention.SCALED_ATTENTION(*operands, settings=settings, dtype=result_dtype), shape)
    # The compiler may shift a row of a bias, which only a softmax of that row alone does not notice.
    if score_mod is not None or (x.sinks and attn_mask is not None and attn_mask.dtype != "bool"):
        if x.bias and attn_mask is not None and attn_mask.dtype == "bool":  # a wider mask might absorb the scores
            x = x._replace(bias=cast(x.bias, "float16"))
        x, settings = _with_modifier(x, settings, score_mod)
    settings = settings._replace(has_bias=bool(x.bias), is_paged=bool(table), has_sinks=bool(x.sinks))
    if table and table.size < k.shape[0] and (any(scales[1:]) or dtype != key.dtype or dtype != value.dtype):
        x, settings = ir.without_pages(x, settings)  # so that only the pages in use are widened

    if not q.size or (q.dtype not in _HALVES and math.prod(x.scores_shape) <= 2 * ir.BLOCK):
        keep = keep_mask(x.scores_shape, dropout, q.dtype, seed) if dropout else None
        y = ir.composed(x, settings, keep)
    else:
        y = ir.ATTENTION(
            *x._replace(draw=ir.new_draw(seed) if dropout else None).present,
            settings=settings._replace(dropout=float(dropout)),
        )
    return reshape(cast(widen(y) / divisor, result_dtype) if divisor else y, shape)


@operation
def varlen_attn(
    query: Value,
    key: Value,
    value: Value,
    cu_seq_q: Value,
    cu_seq_k: Value,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    out: Value | None = None,
) -> Value:
    """Attention within sequences that lie one after another in arrays of (tokens, heads, features).

    Sequence i has the queries from `cu_seq_q[i]` up to `cu_seq_q[i + 1]`, at most `max_q` of them, and its keys
    likewise. `window_size` is (left, right) with -1 for no limit, so (-1, 0) is causal. It is aligned at each
    sequence's last query and last key. A token that is in no sequence gives zeros.
    """
    name, named = "varlen_attn", {"query": query, "key": key, "value": value}
    if getattr(return_aux, "lse", return_aux):
        raise NotSupportedError(f"{name}: it does not return the log-sum-exp that return_aux asks for")
    for argument, x in named.items():
        if checks.floating(name, argument, x).ndim != 3:
            raise ValueError(f"{name}: {argument} must be (tokens, heads, features), not {x.shape}")
    if key.shape[0] != value.shape[0]:
        raise ValueError(f"{name}: key has {key.shape[0]} tokens, but value has {value.shape[0]}")
    most, sides = (
        checks.integers(name, "max_q and max_k", (max_q, max_k)),
        checks.integers(name, "window_size", window_size),
    )
    if min(most) < 0:
        raise ValueError(f"{name}: max_q and max_k must be at least 0, not {max_q} and {max_k}")
    if len(sides) != 2 or min(sides) < -1:
        raise ValueError(f"{name}: window_size must be (left, right), with -1 for no limit, not {sides}")
    longest = min(most[0] or 1, query.shape[0]), min(most[1] or 1, key.shape[0])
    starts, queries = sequences.edges(name, "cu_seq_q", cu_seq_q, query.shape[0], longest[0])
    key_starts, keys = sequences.edges(name, "cu_seq_k", cu_seq_k, key.shape[0], longest[1])
    if starts.size != key_starts.size:
        raise ValueError(f"{name}: cu_seq_q has the shape {cu_seq_q.shape}, but cu_seq_k has {cu_seq_k.shape}")
    *operands, dtype = _checked(name, [transpose(with_rank(x, 4), 1, 2) for x in named.values()])
    q, k, v = (cast(x, dtype) for x in operands)
    heads = _heads(name, q, k, v, checks.flag(name, "enable_gqa", enable_gqa))
    shape = query.shape[0], heads, v.shape[3]
    if not (math.prod(shape) and min(longest) and queries.size):
        return full(shape, 0, dtype)
    factor = 1 / math.sqrt(q.shape[-1] or 1) if scale is None else checks.number(name, "scale", scale)
    window = tuple(None if side == -1 else side for side in sides)
    settings = _banded(ir.Settings(float(factor), has_lengths=True), window, False, "bottom_right", *longest)
    operands = [broadcast_to(q, (1, heads, *q.shape[2:])), k, v, queries, keys, starts, key_starts]
    return reshape(transpose(ir.ATTENTION(*operands, settings=settings._replace(longest=longest)), 1, 2), shape)


def _table(page_table: object, q: Value, k: Value, v: Value) -> Value:
    table = sequences.integers(_NAME, "page_table", page_table)
    if q.ndim != 4 or table.ndim != 2 or table.shape[0] != q.shape[0]:
        wanted = "query of (batch, heads, positions, features) and page_table of (batch, pages of a sequence)"
        raise ValueError(f"{_NAME}: expected {wanted}, not {q.shape} and {table.shape}")
    if k.ndim != 4 or v.ndim != 4 or k.shape[0] != v.shape[0]:
        wanted = "with a page table, key and value must be (pages, heads, page size, features)"
        raise ValueError(f"{_NAME}: {wanted}, not {k.shape} and {v.shape}")
    return table


def _sinks(sinks: object, heads: int) -> Value:
    logits = checks.floating(_NAME, "sinks", sinks)
    if logits.shape != (heads,):
        raise ValueError(f"{_NAME}: sinks must have one element for each head, ({heads},), not {logits.shape}")
    return reshape(logits, (1, heads, 1, 1))


def _with_modifier(x: ir.Operands, settings: ir.Settings, score_mod: object) -> tuple[ir.Operands, ir.Settings]:
    """The bias becomes a part of the modifier."""
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"{_NAME}: score_mod must be a function, not {checks.describe(score_mod)}")
    indices = [ir.positions(axis, size) for axis, size in enumerate(x.scores_shape)]
    result = score = leaves.input_array(x.scores_shape, promotion.accumulator(x.q.dtype), "score")
    if score_mod is not None:
        result = checks.operand(_NAME, "the result of score_mod", call_back(score_mod, score, *indices))
    if result.ndim > 4 or broadcast_shapes([result.shape, score.shape], "score_mod") != score.shape:
        raise ValueError(
            f"{_NAME}: score_mod must keep the shape of the scores, {score.shape}, not give {result.shape}"
        )
    result = cast(result, score.dtype)
    modifier, extras = modifiers.extract(result + x.bias if x.bias else result, score, indices[2:])
    return x._replace(bias=None, extras=tuple(extras)), settings._replace(modifier=modifier)


def _checked(operation: str, operands: Sequence[object]) -> tuple[Value, Value, Value, str]:
    """And the dtype that they are computed in, unless that is fp8."""
    named = dict(zip(("query", "key", "value"), operands, strict=True))
    q, k, v = (checks.floating(operation, name, x) for name, x in named.items())
    dtype, *others = {q.dtype, k.dtype, v.dtype} - set(promotion.FLOAT8) or {scaled_attention.HALF}
    if others:
        found = f"{q.dtype}, {k.dtype} and {v.dtype}"
        raise TypeError(f"{operation}: query, key and value must have one dtype, or be fp8, not {found}")
    for name, x in zip(named, (q, k, v), strict=True):
        if x.ndim < 2:
            raise ValueError(f"{operation}: {name} must be (..., positions, features), not {x.shape}")
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"{operation}: query has {q.shape[-1]} features, but key has {k.shape[-1]}")
    if k.shape[-2] != v.shape[-2]:
        raise ValueError(f"{operation}: key has {k.shape[-2]} positions, but value has {v.shape[-2]}")
    return q, k, v, dtype


def _scale(argument: str, given: object, shape: Shape) -> Value | None:
    if given is None:
        return None
    scale = cast(checks.operand(_NAME, argument, given), "float32")
    if scale.size == 1:
        return reshape(scale, ())
    if scale.ndim > len(shape) or any(n not in (1, m) for n, m in zip(scale.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{_NAME}: {argument} of shape {scale.shape} does not broadcast to {shape}")
    return scale


def _heads(name: str, q: Value, k: Value, v: Value, grouped: bool) -> int:
    heads, *others = counts = [x.shape[-3] for x in (q, k, v)]
    found = f"{name}: query, key and value have {counts[0]}, {counts[1]} and {counts[2]} heads"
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


def _banded(settings: ir.Settings, window: object, is_causal: bool, align: str, queries: int, keys: int) -> ir.Settings:
    """With the limits that hide something. A diagonal that does not depend on lengths is counted from the top left."""
    left, right = _limits(window, is_causal)
    if align == "bottom_right" and (settings.has_lengths or (queries > keys and (left, right) != (None, None))):
        left = None if left is None or left >= keys - 1 else left
        right = None if right is None or right >= queries - 1 else right
        is_limited = (left, right) != (None, None)
        return settings._replace(left=left, right=right, has_lengths=True, is_bottom_right=is_limited)
    shift = keys - queries if align == "bottom_right" else 0
    left = None if left is None or left - shift >= queries - 1 else left - shift
    return settings._replace(left=left, right=None if right is None or right + shift >= keys - 1 else right + shift)


def _limits(window: object, is_causal: bool) -> tuple[int | None, int | None]:
    """How far a query sees to the left and to the right."""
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
    return left, 0 if is_causal else right
