"""Rules for the operators that stand for a whole `nn.MultiheadAttention` or `nn.TransformerEncoderLayer` in inference.

They need no PyTorch.
"""

from __future__ import annotations

import math
from typing import Any

import cudnn_cy

dnn: Any = cudnn_cy
_OF_KEYS = 1  # the mask type of a (batch, keys) mask


def attention(query: Any, key: Any, value: Any, width: int, heads: int, *others: Any) -> tuple[Any, Any]:
    """The result and the attention weights. Any element of the mask that is not 0 hides its key."""
    in_weight, in_bias, out_weight, out_bias, mask, has_weights, is_averaged, mask_type = others
    if query is key is value:
        projected = dnn.linear(query, in_weight, in_bias).split(width, -1)
    else:
        projected = map(dnn.linear, (query, key, value), in_weight.split(width), in_bias.split(width))
    q, k, v = (x.reshape(*x.shape[:2], heads, width // heads).transpose(1, 2) for x in projected)
    seen = None if mask is None else dnn.logical_not(mask[:, None, None] if mask_type == _OF_KEYS else mask)
    y = dnn.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).reshape(query.shape)
    weights = dnn.zeros(0, dtype=query.dtype)
    if has_weights:
        scores = (q * (width // heads) ** -0.5) @ k.transpose(2, 3)
        weights = dnn.softmax(scores if seen is None else dnn.where(seen, scores, -math.inf), -1)
        weights = weights.mean(1) if is_averaged else weights
    return dnn.linear(y, out_weight, out_bias), weights


def encoder_layer(x: Any, width: int, heads: int, *others: Any) -> Any:
    projections, (is_gelu, norms_first, eps), norms = others[:4], others[4:7], (others[7:9], others[9:11])
    up, down, (mask, mask_type) = others[11:13], others[13:15], others[15:]

    def attend(x: Any) -> Any:
        return attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Any) -> Any:
        return dnn.linear((dnn.gelu if is_gelu else dnn.relu)(dnn.linear(x, *up)), *down)

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if norms_first:
            x = x + block(dnn.layer_norm(x, (width,), *norm, eps))
        else:
            x = dnn.layer_norm(x + block(x), (width,), *norm, eps)
    return x
