"""The variants of attention beside cudnn-frontend and compiled flex_attention. Arguments: a share and a count."""

import importlib.util
import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from timing import WITH_COMPILE, alone, captured, distance, microseconds, report
from torch.nn.attention import flex_attention as flex

import cudnn_cy as dnn

BATCH, HEADS, LENGTH, FEATURES = 4, 16, 4096, 128
attention = dnn.scaled_dot_product_attention
Call = Callable[[], Any]


class Variant(NamedTuple):
    ours: Call
    frontend: Callable[[Any], Call]  # of the module sdpa_frontend
    flex: Callable[[], Call] | None = None
    counted: Any = True  # the elements of the result that the peers define


def normal(*shape: int) -> Any:
    return torch.randn(shape or (BATCH, HEADS, LENGTH, FEATURES), device="cuda", dtype=torch.bfloat16)


def integers(*values: int) -> Any:
    return torch.tensor(values, device="cuda", dtype=torch.int32)


def flexible(q: Any, k: Any, v: Any, sees: Any = None, score_mod: Any = None) -> Callable[[], Call]:
    def made() -> Call:
        mask = sees and flex.create_block_mask(sees, q.shape[0], None, q.shape[2], k.shape[2])
        return partial(torch.compile(flex.flex_attention, dynamic=False), q, k, v, score_mod, mask)

    return made


def causal(b: Any, h: Any, i: Any, j: Any) -> Any:
    return i >= j


def lengths() -> Variant:
    q, k, v, n = normal(), normal(), normal(), integers(4096, 3000, 2000, 1000)
    return Variant(
        partial(attention, q, k, v, is_causal=True, query_lengths=n, key_lengths=n),
        lambda f: f.sdpa(q, k, v, use_causal_mask=True, use_padding_mask=True, seq_len_q=n, seq_len_kv=n),
        flexible(q, k, v, lambda b, h, i, j: (i >= j) & (i < n[b])),
        torch.arange(LENGTH, device="cuda")[:, None] < n.view(-1, 1, 1, 1),
    )


def packed() -> Variant:
    counts = [4096, 3000, 2000, 1000, 3500, 1500, 900, 388]
    edges, (q, k, v) = integers(0, *itertools.accumulate(counts)), normal(3, sum(counts), HEADS, FEATURES)
    owners = torch.repeat_interleave(integers(*counts))
    batch = [x.transpose(0, 1)[None] for x in (q, k, v)]
    peer = flexible(batch[0], batch[1], batch[2], lambda b, h, i, j: (i >= j) & (owners[i] == owners[j]))
    return Variant(
        partial(dnn.varlen_attn, q, k, v, edges, edges, LENGTH, LENGTH, window_size=(-1, 0)),
        lambda f: f.packed(q, k, v, edges, LENGTH),
        lambda: partial(lambda call: call()[0].transpose(0, 1), peer()),
    )


def paged_decode() -> Variant:
    q, (k, v), n = normal(32, 32, 1, FEATURES), normal(2, 32 * 64, 8, 64, FEATURES), integers(*[4000] * 32)
    table = torch.randperm(32 * 64, device="cuda", dtype=torch.int32).view(32, 1, 64, 1)
    pages = {f"paged_attention_{name}_table": table for name in "kv"} | {"paged_attention_max_seq_len_kv": LENGTH}
    return Variant(
        partial(attention, q, k, v, enable_gqa=True, key_lengths=n, page_table=table.view(32, 64)),
        lambda f: f.sdpa(q, k, v, use_padding_mask=True, seq_len_q=torch.ones_like(n), seq_len_kv=n, **pages),
    )


def bottom_right() -> Variant:
    q, k, v = normal(BATCH, HEADS, 1024, FEATURES), normal(), normal()
    return Variant(
        partial(attention, q, k, v, is_causal=True, align="bottom_right"),
        lambda f: f.sdpa(q, k, v, use_causal_mask_bottom_right=True),
        flexible(q, k, v, lambda b, h, i, j: i + LENGTH - 1024 >= j),
    )


def window() -> Variant:
    q, k, v = normal(), normal(), normal()
    return Variant(
        partial(attention, q, k, v, window=1024),
        lambda f: f.sdpa(q, k, v, use_causal_mask=True, sliding_window_length=1024),
        flexible(q, k, v, lambda b, h, i, j: (i >= j) & (i - j < 1024)),
    )


def sinks() -> Variant:
    q, k, v, logits = normal(), normal(), normal(), normal(HEADS).float()
    return Variant(
        partial(attention, q, k, v, is_causal=True, sinks=logits),
        lambda f: f.sdpa(q, k, v, use_causal_mask=True, sink_token=logits.view(1, -1, 1, 1)),
    )


def fp8() -> Variant:
    (q, k, v), scale = (normal().to(torch.float8_e4m3fn) for _ in range(3)), torch.ones(1, 1, 1, 1, device="cuda")
    scales = dict.fromkeys(("query_scale", "key_scale", "value_scale", "output_scale"), scale)
    return Variant(partial(attention, q, k, v, is_causal=True, **scales), lambda f: f.fp8(q, k, v, scale))


def soft_cap() -> Variant:
    q, k, v = (normal(BATCH, HEADS, 2048, FEATURES) for _ in range(3))
    return Variant(
        partial(attention, q, k, v, score_mod=lambda score, *_: 30 * dnn.tanh(score / 30)),
        lambda f: f.soft_cap(q, k, v, 30.0),
        flexible(q, k, v, score_mod=lambda score, b, h, i, j: 30 * torch.tanh(score / 30)),
    )


def alibi() -> Variant:
    q, k, v, slopes = normal(), normal(), normal(), 2 ** (-8 / HEADS * torch.arange(1.0, HEADS + 1, device="cuda"))

    def sloped(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return score + slopes[h] * (j - i)

    table = dnn.asarray(slopes)
    return Variant(
        partial(attention, q, k, v, is_causal=True, score_mod=lambda score, b, h, i, j: score + table[h] * (j - i)),
        lambda f: f.sdpa(q, k, v, use_causal_mask=True, use_alibi_mask=True),
        flexible(q, k, v, causal, sloped),
    )


def documents() -> Variant:
    q, k, v, starts = (
        normal(),
        normal(),
        normal(),
        torch.arange(LENGTH, device="cuda", dtype=torch.int32) // 1500 * 1500,
    )
    table = dnn.asarray(starts)

    def within(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return dnn.where(j >= table[i], score, -torch.inf)

    return Variant(
        partial(attention, q, k, v, is_causal=True, score_mod=within),
        lambda f: f.documents(q, k, v, starts),
        flexible(q, k, v, lambda b, h, i, j: (i >= j) & (j >= starts[i])),
    )


VARIANTS = lengths, packed, paged_decode, bottom_right, window, sinks, fp8, soft_cap, alibi, documents


def main(share: int, count: int) -> None:
    torch.set_grad_enabled(False)
    contests = []
    for make in VARIANTS[share::count]:
        variant, has_frontend = make(), importlib.util.find_spec("cudnn")
        peers = [
            variant.frontend(importlib.import_module("sdpa_frontend")) if has_frontend else None,
            variant.flex() if variant.flex and WITH_COMPILE else None,
        ]
        results = [
            call().float().where(torch.as_tensor(variant.counted, device="cuda"), 0)
            for call in (variant.ours, *peers)
            if call
        ]
        contests.append((make.__name__, [variant.ours, *peers], [distance(results[0], y) for y in results[1:]]))
    with alone():
        for name, calls, errors in contests:
            times = iter(microseconds(*(captured(call) for call in calls if call), calls=10))
            report(case=name.replace("_", " "), times=[call and next(times) for call in calls], errors=errors)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
