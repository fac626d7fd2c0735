"""Resizing of the spatial axes of (N, C, *spatial). Positions and weights are worked out on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cudnn_cy._core.shapes import check_limits
from cudnn_cy._ir import indexing, sampling
from cudnn_cy._ir.graph import Shape, Value
from cudnn_cy._ir.pointwise import cast, widen
from cudnn_cy._ops import checks
from cudnn_cy._ops.pooling import adaptive_average
from cudnn_cy._ops.sampling import cubic_weights
from cudnn_cy._tracing import operation
from cudnn_cy.bindings import NotSupportedError

__all__ = ["interpolate"]

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}
_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}  # of the filters that antialias
_NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}


def _nearest(x: Value, axis: int, count: int, step: float, offset: float) -> Value:
    length = x.shape[axis]
    # In float32, where PyTorch decides the ties.
    scaled = (np.arange(count, dtype=np.float32) + np.float32(offset)) * np.float32(step)
    return indexing.resample(x, axis, np.minimum(scaled.astype(np.int64), length - 1)[None])


def _centres(length: int, count: int, step: float, align_corners: bool) -> NDArray[np.float64]:
    """Of the result's pixels, among the input's."""
    if align_corners or length == count:
        return np.linspace(0, length - 1, count)
    return (np.arange(count, dtype=np.float64) + 0.5) * step - 0.5


def _filtered(x: Value, axis: int, centres: NDArray[np.float64], cubic: bool) -> Value:
    last = x.shape[axis] - 1
    centres = centres if cubic else np.clip(centres, 0, last)
    low = np.floor(centres).astype(np.int64)
    rest = centres - low
    offsets, weights = (range(-1, 3), cubic_weights(rest)) if cubic else (range(2), [1 - rest, rest])
    return indexing.resample(x, axis, np.clip(np.add.outer(offsets, low), 0, last), np.array(weights))


def _kernel(distance: NDArray[np.float64], mode: str) -> NDArray[np.float64]:
    if mode == "lanczos":
        return np.sinc(distance) * np.sinc(distance / _RADII[mode])
    if mode == "bicubic":
        far, near = cubic_weights(distance % 1, -0.5)[:2]
        return np.where(distance < 1, near, far)
    return 1 - distance


def _antialiased(x: Value, axis: int, count: int, step: float, mode: str) -> Value:
    """When it shrinks, the filter is widened to cover every pixel."""
    width, centres = max(step, 1), (np.arange(count) + 0.5) * step
    reach = width * _RADII[mode]
    positions = np.add.outer(np.arange(2 * math.ceil(reach) + 1), np.floor(centres - reach + 0.5).astype(np.int64))
    distance = np.abs(positions + 0.5 - centres) / width
    inside = (positions >= 0) & (positions < x.shape[axis]) & (distance < _RADII[mode])
    weights = inside * _kernel(distance, mode)
    return indexing.resample(x, axis, np.where(inside, positions, -1), weights / weights.sum(0))


def _target(extent: Shape, size: object, scale_factor: object, recompute: bool) -> tuple[Shape, list[float]]:
    """The result's size, and the input's pixels for each of its own."""
    name, rank = "interpolate", len(extent)
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{name}: give either size or scale_factor")
    if size is not None:
        if recompute:
            raise ValueError(f"{name}: recompute_scale_factor has no meaning with size")
        counts = checks.per_axis(name, "size", size, rank, 1)
    else:
        given = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * rank
        factors = [checks.number(name, "scale_factor", factor) for factor in given]
        if len(factors) != rank:
            raise ValueError(f"{name}: scale_factor must be one number, or one for each of {rank} axes, not {factors}")
        if not all(1 <= length * factor < math.inf for length, factor in zip(extent, factors, strict=True)):
            raise ValueError(f"{name}: scale_factor {factors} makes no valid size of {extent}")
        counts = tuple(math.floor(length * factor) for length, factor in zip(extent, factors, strict=True))
        if not recompute:
            return counts, [1 / factor for factor in factors]
    return counts, [length / count for length, count in zip(extent, counts, strict=True)]


@operation
def interpolate(
    input: Value,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    out: Value | None = None,
) -> Value:
    """Resizes to `size`, or by `scale_factor`.

    `mode` is nearest, nearest-exact, linear, bilinear, bicubic, lanczos, trilinear or area. The first two also take
    uint8.
    """
    name, aligned = "interpolate", checks.flag("interpolate", "align_corners", align_corners)
    antialias = checks.flag(name, "antialias", antialias)
    checks.choice(name, "mode", mode, (*_NEAREST, *_RANKS, "area"))
    x = checks.array(name, "input", input)
    if x.dtype == "uint8" and mode in _RADII:
        raise NotSupportedError(f"{name}: mode {mode!r} does not take uint8 input; convert it to a floating-point type")
    if x.dtype != "uint8" or mode not in _NEAREST:
        checks.floating(name, "input", x)
    extent, ranks = x.shape[2:], [_RANKS[mode] + 2] if mode in _RANKS else [3, 4, 5]
    if x.ndim not in ranks or 0 in extent:
        wanted = " or ".join(map(str, ranks))
        raise ValueError(f"{name}: mode {mode!r} takes input of {wanted} dimensions and some pixels, not {x.shape}")
    if align_corners is not None and mode not in _RANKS:
        raise ValueError(f"{name}: align_corners has no meaning for mode {mode!r}")
    if antialias and mode not in _RADII:
        raise ValueError(f"{name}: antialias needs mode 'bilinear', 'bicubic' or 'lanczos', not {mode!r}")
    if mode == "lanczos" and (aligned or not antialias):
        raise ValueError(f"{name}: mode 'lanczos' needs antialias=True, and does not take align_corners=True")
    counts, steps = _target(
        extent, size, scale_factor, checks.flag(name, "recompute_scale_factor", recompute_scale_factor)
    )
    check_limits(name, x.shape[:2] + counts)
    if mode == "area" or counts == extent:
        return adaptive_average(x, counts)
    axes = list(zip(extent, counts, steps, strict=True))
    for axis, (length, count, step) in enumerate(axes, 2):
        if count == length:
            continue
        if mode in _NEAREST:
            x = _nearest(x, axis, count, step, _NEAREST[mode])
        elif antialias:
            step = (length - 1) / (count - 1) if aligned and count > 1 else 0 if aligned else step
            x = _antialiased(widen(x), axis, count, step, mode)
        else:
            x = _filtered(widen(x), axis, _centres(length, count, step, aligned), mode == "bicubic")
    return sampling.LAID_OUT_LIKE(input, cast(x, input.dtype))
