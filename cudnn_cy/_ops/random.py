"""Dropout."""

from __future__ import annotations

from cudnn_cy._ir import random
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.pointwise import cast, widen
from cudnn_cy._ops import checks
from cudnn_cy._tracing import passing_operation

__all__ = ["dropout"]


@passing_operation
def dropout(
    input: Value,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    seed: int | None = None,
    out: Value | None = None,
) -> Value:
    """Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`.

    Each call, and each replay of a CUDA graph, draws a new mask. With `seed` the mask depends on the seed and the
    shape alone, on any GPU. Without it, PyTorch's tensors follow `torch.manual_seed`, and others `manual_seed`.
    """
    x, chance = checks.array("dropout", "input", input), checks.number("dropout", "p", p)
    if not 0 <= chance <= 1:
        raise ValueError(f"dropout: p must be between 0 and 1, not {chance}")
    seed = None if seed is None else checks.integer("dropout", "seed", seed)
    if not checks.flag("dropout", "training", training) or chance == 0:
        return x
    checks.floating("dropout", "input", x)
    return cast(widen(x) * random.kept(x.shape, chance, seed) * random.keep_scale(chance), x.dtype)
