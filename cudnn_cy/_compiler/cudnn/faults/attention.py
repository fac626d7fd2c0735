"""Faults of the fused engines for attention."""

from __future__ import annotations

import math
from typing import Any

from cudnn_cy import bindings as b
from cudnn_cy._compiler.cudnn.faults.record import Fault, Operand, Reproducer
from cudnn_cy._ir.attention import Operands, Settings

_FRONTEND, _UNFUSED = "cudnn-frontend", "runs it unfused"
ABSORBING = 2.0**28  # a mask of this size leaves float32 scores no digits
HIDDEN = -(2.0**60)  # it absorbs any score, and stays exact when the engines scale it


def _heads(queries: int, keys: int, features: int = 64, shared: int = 1) -> list[Operand]:
    key = Operand((2, 4 // shared, keys, features), channels_last=False)
    return [Operand((2, 4, queries, features), channels_last=False), key, key]


def _forward(operands: list[Operand], **how: Any) -> Reproducer:
    return Reproducer(lambda f, *xs: f.scaled_dot_product_attention(*xs, **how), operands)


def _backward(operands: list[Operand], **how: Any) -> Reproducer:
    def gradients(f: Any, q: Any, k: Any, v: Any, *mask: Any) -> Any:
        y, pullback = f.vjp(lambda *xs: f.scaled_dot_product_attention(*xs, *mask, **how), q, k, v)
        return [y, *pullback(f.cos(y * 9))]

    return Reproducer(gradients, operands, 3e-2)


def _past_a_length(f: Any, q: Any, k: Any, v: Any) -> Any:
    v = f.where(f.arange(128)[:, None] < 100, v, math.nan)
    return f.scaled_dot_product_attention(q, k, v, key_lengths=f.full((2,), 100, dtype="int32"))


def _is_plain(x: Operands, settings: Settings) -> bool:
    _, _, queries, keys = x.scores_shape
    has_more = settings.left is not None or settings.right or x.bias or settings.dropout
    return not (has_more or settings.has_lengths or settings.modifier or queries % 64 or keys % 128)


# The conditions of these take the Operands and the Settings, and the step is refused.

NEGATIVE_SCALE = Fault(
    "negative scale",
    "the fused engines give NaN unless the scale is positive",
    _UNFUSED,
    _forward(_heads(128, 128), is_causal=True, scale=-0.125),
    condition=lambda x, settings: not settings.scale >= 2.0**-100,
)
CAUSAL_GROUPED_QUERY = Fault(
    "one causal query",
    "the fused engines misplace a causal mask on a single query with grouped heads",
    _UNFUSED,
    _forward(_heads(1, 128, shared=2), is_causal=True, enable_gqa=True),
    condition=lambda x, settings: (
        x.scores_shape[2] == 1 and settings.right is not None and min(x.k.shape[1], x.v.shape[1]) < x.q.shape[1]
    ),
)
EARLY_RELEASES = Fault(
    "early attention",
    "before cuDNN 9.10.2 only plain and causal attention on whole tiles is reliable",
    _UNFUSED,
    _backward(_heads(100, 100), window=32),
    cudnn="..9.10.1",
    condition=lambda x, settings: not _is_plain(x, settings),
    source=_FRONTEND,
)
BROKEN_RELEASES = Fault(
    "attention in 9.10",
    "attention is reported to be wrong in cuDNN 9.10.0 and 9.10.1",
    _UNFUSED,
    _backward(_heads(128, 128)),
    cudnn="9.10.0..9.10.1",
    condition=lambda x, settings: True,
    source=_FRONTEND,
)
LONG_WINDOW = Fault(
    "long window",
    "cuDNN 9.14.0 is reported to get a window that is not causal wrong over more than 1,024 keys",
    _UNFUSED,
    _forward(_heads(1280, 1280), window=(100, None)),
    cudnn="9.14.0",
    condition=lambda x, settings: settings.left is not None and settings.right != 0 and x.scores_shape[3] > 1024,
    source=_FRONTEND,
)
BROKEN_DROPOUT = Fault(
    "attention dropout",
    "dropout in attention is reported to be wrong in cuDNN 9.11.1 to 9.13",
    _UNFUSED,
    _backward(_heads(128, 128), dropout_p=2.0**-30, seed=0),
    cudnn="9.11.1..9.13",
    condition=lambda x, settings: settings.dropout,
    source="PyTorch",
)
OF_STEPS = (NEGATIVE_SCALE, CAUSAL_GROUPED_QUERY, EARLY_RELEASES, BROKEN_RELEASES, LONG_WINDOW, BROKEN_DROPOUT)

ONE_QUERY_GRADIENT = Fault(
    "gradient of one query",
    "the fused gradient of a single query can crash or give NaN",
    _UNFUSED,
    _backward(_heads(1, 128)),
    erratum={"operations": "attention_backward", "shapes": "*, *, 1, *"},
    source="PyTorch and cudnn-frontend",
    is_switchable=False,
)
ONE_QUERY_ON_BLACKWELL = Fault(
    "one query on Blackwell",
    "a single query is reported to go wrong on this GPU",
    _UNFUSED,
    _forward(_heads(1, 128)),
    cudnn="..9.9",
    gpus=("10",),
    erratum={"operations": "attention", "shapes": "*, *, 1, *"},
    source=_FRONTEND,
)
UNEQUAL_FEATURES = Fault(
    "unequal features",
    "cuDNN 9.11 and 9.12 get the gradient of these feature sizes wrong",
    _UNFUSED,
    _backward([*_heads(128, 128, 192)[:2], _heads(128, 128, 128)[2]]),
    cudnn="9.11..9.12",
    erratum={"operations": "attention_backward", "shapes": ["*, *, *, 129..192", "*, *, *, *", "*, *, *, 65..128"]},
    source=_FRONTEND,
)

# These change the operands.

SHARED_MASK_ROW = Fault(
    "shared mask row",
    "the gradient misreads a mask that has one row for all queries",
    "repeats the row",
    _backward([*_heads(128, 128), Operand((2, 1, 1, 128), channels_last=False)]),
)
HUGE_MASK = Fault(
    "huge mask",
    "if a finite mask hides a whole row, that row can come out as zeros, and its gradient too large",
    "shifts such a row of the mask, and scales its cotangent",
    _backward([x._replace(dtype="bfloat16") for x in (*_heads(128, 128), Operand((1, 1, 128, 128), value=-1e30))]),
)
LEAKY_PADDING = Fault(
    "leaky padding",
    "a NaN or an infinity past a sequence's length reaches its results",
    "describes the batch as packed sequences; with pages or dropout, the check picks another engine",
    Reproducer(_past_a_length, _heads(128, 128)),
    gpus=("9",),
)
STRIDES_OF_RESULT = Fault(
    "strides of the cotangent",
    "the gradient can read the cotangent with the strides of the result",
    "gives both one layout",
    Reproducer(
        lambda f, q, k, v, dy: list(f.vjp(f.scaled_dot_product_attention, q, k, v)[1](dy.transpose(1, 2))),
        [*_heads(128, 128), Operand((2, 128, 4, 64), channels_last=False)],
        3e-2,
    ),
    cudnn="..9.18",
    condition=lambda y, dy: y.strides != dy.strides,
    source="PyTorch",
)
PADDED_KEYS = Fault(
    "padded keys",
    "the gradient may count the keys that fill up its last tile, and give NaN for very negative scores",
    "states the lengths",
    _backward([x._replace(value=value) for x, value in zip(_heads(64, 64), (8, -8, None), strict=True)]),
    condition=lambda keys: keys % 128 and (keys % 64 == 0 or b.get_version() <= 91500),
    source="PyTorch",
)
