"""Random masks."""

from __future__ import annotations

from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Primitive, Shape, Value
from cudnn_cy._ir.leaves import literal
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ir.views import full

# Each element is 0 with probability p, and otherwise some other number.
DRAW = Primitive("dropout", lambda shape, p: [(shape, "float16")], effect=True)
# Each element is false with probability p. It depends on the seed and on its row-major position alone.
SEEDED_DRAW = Primitive("seeded_dropout", lambda shape, p, seed: [(shape, "bool")])


def kept(shape: Shape, p: float, seed: int | None = None) -> Value:
    """Booleans, each false with probability `p`. Without a seed, every call draws anew."""
    if p in (0, 1) or 0 in shape:
        return full(shape, p == 0, "bool")
    if seed is None:
        return pointwise("ne", DRAW(shape=tuple(shape), p=float(p)), 0)
    return SEEDED_DRAW(shape=tuple(shape), p=float(p), seed=seed)


def keep_scale(p: float) -> float:
    """What the kept elements are multiplied by, so that the mean stays."""
    return 1 / (1 - p) if p < 1 else 0.0


def keep_mask(shape: Shape, p: float, dtype: str, seed: int | None = None) -> Value:
    """Each element is 0 with probability `p`, and otherwise 1 / (1 - p)."""
    return cast(where(kept(shape, p, seed), literal(keep_scale(p), promotion.accumulator(dtype)), 0), dtype)
