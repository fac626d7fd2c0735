"""Sequences that lie one after another along the third axis of (1, heads, tokens, features)."""

from __future__ import annotations

from cudnn_cy._ir import indexing, sorting
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.leaves import literal
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ir.scattering import take
from cudnn_cy._ir.views import broadcast_to, narrow, reshape, transpose

# In these, `edges` is int32 of (sequences + 1, 1, 1, 1). It never decreases, and stays within the tokens.


def _rows(x: Value, rows: Value) -> Value:
    """(batch, heads, positions, features) as rows of (heads, features), of which it takes some."""
    flat = reshape(transpose(x, 1, 2), (x.shape[0] * x.shape[2], x.shape[1], x.shape[3]))
    inside = pointwise("minimum", pointwise("maximum", rows, 0), flat.shape[0] - 1)
    return take(flat, [reshape(inside, (rows.size, 1, 1))], [0], "varlen_attn")


def padded(x: Value, edges: Value, longest: int) -> Value:
    """As (sequences, heads, longest, features). The padding holds other tokens."""
    batch = edges.size - 1
    taken = _rows(x, narrow(edges, 0, 0, batch) + indexing.iota((1, longest, 1, 1)))
    return transpose(reshape(taken, (batch, longest, x.shape[1], x.shape[3])), 1, 2)


def packed(x: Value, edges: Value, tokens: int, longest: int) -> Value:
    """The opposite, of an array that may be broadcast. A token outside every sequence gets zeros."""
    batch, at, edges = edges.size - 1, indexing.iota((tokens,)), reshape(edges, (edges.size,))
    owners = cast(sorting.SEARCH(cast(narrow(edges, 0, 1, batch), "int64"), cast(at, "int64")), "int32")
    rows = owners * longest + at - take(edges, [owners], [0], "varlen_attn")
    taken = _rows(broadcast_to(x, (batch, x.shape[1], longest, x.shape[3])), rows)
    is_inside = pointwise(
        "logical_and", pointwise("ge", at, narrow(edges, 0, 0, 1)), pointwise("lt", at, narrow(edges, 0, batch, 1))
    )
    kept = where(reshape(is_inside, (tokens, 1, 1)), taken, literal(0, x.dtype))
    return transpose(reshape(kept, (1, *kept.shape)), 1, 2)
