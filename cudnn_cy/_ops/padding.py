"""Padding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cudnn_cy._core import dtypes
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.views import broadcast_to, cat, embed, full, narrow, strided_slice, with_axis
from cudnn_cy._ops import checks
from cudnn_cy._tracing import operation

__all__ = ["pad"]


def _constant(x: Value, margins: Sequence[tuple[int, int]], fill: float) -> Value:
    if x.dtype == "bool":
        fill = bool(fill)
    elif not dtypes.is_floating(x.dtype):
        if not np.iinfo(x.dtype).min <= fill <= np.iinfo(x.dtype).max:
            raise ValueError(f"pad: value {fill} is out of the range of {x.dtype}")
        fill = int(fill)
    pairs = list(zip(x.shape, margins, strict=True))
    shape, kept = [n + sum(pair) for n, pair in pairs], [n + min(p, 0) + min(q, 0) for n, (p, q) in pairs]
    if min(kept, default=1) <= 0:
        return full(shape, fill, x.dtype)
    cropped = strided_slice(x, [max(-before, 0) for before, _ in margins], kept)
    return embed(cropped, shape, [max(before, 0) for before, _ in margins], fill=fill)


def _extended(x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    total, start = x.shape[axis] + before + after, max(-before, 0)
    if mode == "circular":  # it crops first, and the others last
        x, start = narrow(x, axis, start, max(x.shape[axis] - start + min(after, 0), 0)), 0
    length, before, after = x.shape[axis], max(before, 0), max(after, 0)
    most = {"reflect": length - 1, "circular": length}.get(mode, max(before, after) if length else 0)
    if max(before, after) > max(most, 0):
        raise ValueError(f"pad: mode {mode!r} adds at most {most} to dimension {axis}, not {max(before, after)}")
    if mode == "reflect":
        ends = [narrow(x, axis, before, before, -1), narrow(x, axis, length - 2, after, -1)]
    elif mode == "circular":
        ends = [narrow(x, axis, length - before, before), narrow(x, axis, 0, after)]
    else:
        edges = ((0, before), (length - 1, after))
        ends = [broadcast_to(narrow(x, axis, at, 1), with_axis(x.shape, axis, size)) for at, size in edges]
    return narrow(cat([ends[0], x, ends[1]], axis), axis, start, total)


@operation
def pad(
    input: Value, pad: Sequence[int], mode: str = "constant", value: float | None = None, *, out: Value | None = None
) -> Value:
    """`pad` is what to add before and after the last dimension, then the one before it, and so on.

    Negative amounts crop. `mode` is constant, reflect, replicate or circular.
    """
    x, amounts = checks.array("pad", "input", input), checks.integers("pad", "pad", pad)
    checks.choice("pad", "mode", mode, ("constant", "reflect", "replicate", "circular"))
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ValueError(f"pad: pad must have two entries for each of up to {x.ndim} dimensions, not {amounts}")
    margins = [(0, 0)] * (x.ndim - len(amounts) // 2) + list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if any(length + sum(pair) < 0 for length, pair in zip(x.shape, margins, strict=True)):
        raise ValueError(f"pad: pad {amounts} crops more than the shape {x.shape} has")
    fill = 0 if value is None else checks.number("pad", "value", value)
    if mode == "constant":
        return _constant(x, margins, fill)
    if fill != 0:
        raise ValueError(f"pad: value has no meaning for mode {mode!r}")
    for axis, (before, after) in enumerate(margins):
        if before or after:
            x = _extended(x, axis, before, after, mode)
    return x
