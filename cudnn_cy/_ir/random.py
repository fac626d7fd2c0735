"""Random masks and numbers."""

from __future__ import annotations

import math

from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Primitive, Shape, Value
from cudnn_cy._ir.leaves import literal
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ir.views import full

# Each element is 0 with probability p, and otherwise some other number.
DRAW = Primitive("dropout", lambda shape, p: [(shape, "float16")], effect=True)
# Each element is false with probability p. It depends on the seed and on its row-major position alone.
SEEDED_DRAW = Primitive("seeded_dropout", lambda shape, p, seed: [(shape, "bool")])
# Each multiple of 2 ** -DIGITS[dtype] in [0, 1) is equally likely. `dtype` holds them exactly, so none rounds to 1.
UNIFORM = Primitive("uniform", lambda shape, dtype: [(shape, dtype)], effect=True)
DIGITS = {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8, "float8_e4m3fn": 4, "float8_e5m2": 3}


def uniform(shape: Shape, dtype: str) -> Value:
    return full(shape, 0, dtype) if 0 in shape else UNIFORM(shape=tuple(shape), dtype=dtype)


def normal(shape: Shape, dtype: str) -> Value:
    """By the Box-Muller transform."""
    a, b = (uniform(shape, promotion.accumulator(dtype)) for _ in range(2))
    return cast(pointwise("sqrt", pointwise("log", 1 - a) * -2) * pointwise("cos", b * (2 * math.pi)), dtype)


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
