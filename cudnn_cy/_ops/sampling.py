"""Sampling an image or a volume on a grid of points."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from cudnn_cy._core.shapes import check_limits
from cudnn_cy._ir import sampling, tables
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.linear import matmul
from cudnn_cy._ir.pointwise import cast, pointwise, where, widen
from cudnn_cy._ir.views import arrange, cat, embed, narrow, reshape, transpose
from cudnn_cy._ops import checks
from cudnn_cy._tracing import operation

__all__ = ["affine_grid", "grid_sample"]

_Real = TypeVar("_Real", Value, NDArray[np.float64])


@operation
def affine_grid(
    theta: Value, size: Sequence[int], align_corners: bool | None = None, *, out: Value | None = None
) -> Value:
    """The grid for `grid_sample` that maps a result of shape `size` by `theta`: (N, 2, 3), or (N, 3, 4) for volumes."""
    matrices, shape = checks.floating("affine_grid", "theta", theta), checks.integers("affine_grid", "size", size)
    if len(shape) not in (4, 5) or min(shape) < 1:
        raise ValueError(f"affine_grid: size must be 4 or 5 positive integers, not {shape}")
    batch, extent, rank = shape[0], shape[2:], len(shape) - 2
    if matrices.shape != (batch, rank, rank + 1):
        raise ValueError(
            f"affine_grid: for size {shape}, theta must have the shape {(batch, rank, rank + 1)}, not {matrices.shape}"
        )
    align_corners = checks.flag("affine_grid", "align_corners", align_corners)
    check_limits("affine_grid", (batch, *extent, rank))
    lines = [(2 * np.arange(n) + 1 - n) / (max(n - 1, 1) if align_corners else n) for n in extent]
    points = np.reshape([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(extent)], (rank + 1, -1))
    rows = reshape(widen(matrices), (batch * rank, rank + 1))
    mapped = reshape(cast(matmul(rows, tables.table(points, rows.dtype)), theta.dtype), (batch, rank, points.shape[1]))
    return reshape(arrange(transpose(mapped), range(3)), (batch, *extent, rank))


def cubic_weights(t: _Real, a: float = -0.75) -> list[_Real]:
    """Keys' cubic convolution: of the pixels at -1, 0, 1 and 2, for a point at `t` between 0 and 1."""
    u = 1 - t
    return [t * u * u * a, (t * (a + 2) - (a + 3)) * t * t + 1, (u * (a + 2) - (a + 3)) * u * u + 1, u * t * t * a]


def _clipped(x: Value, low: float, high: float) -> Value:
    """It has no gradient at the limits themselves, and NaN becomes `low`."""
    return where(pointwise("gt", x, low), where(pointwise("lt", x, high), x, high), low)


def _padded(position: Value, length: int, padding_mode: str, align_corners: bool) -> Value:
    """The position from which a point outside the image takes its value."""
    if padding_mode == "zeros":
        return _clipped(position, -2, length + 1)
    low, span = (0.0, length - 1) if align_corners else (-0.5, length)
    if padding_mode == "reflection" and span:
        phase = pointwise("fmod", pointwise("abs", position - low), 2 * span)
        position = where(pointwise("lt", phase, span), phase, 2 * span - phase) + low
    return _clipped(position, 0, length - 1)


def _rounded(x: Value) -> Value:
    """To the nearest integer, and halves to the even one."""
    up = pointwise("floor", x + 0.5)
    return pointwise("floor", where(pointwise("eq", up - x, 0.5), pointwise("floor", up * 0.5) * 2, up))


def _taps(
    position: Value, length: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Value, Value | int]]:
    """The pixels along one axis that a point is made of, each with its weight."""
    if mode == "bicubic":  # each pixel is padded by itself
        low = pointwise("floor", position)
        weights = enumerate(cubic_weights(position - low), -1)
        return [(_padded(low + offset, length, padding_mode, align_corners), weight) for offset, weight in weights]
    position = _padded(position, length, padding_mode, align_corners)
    if mode == "nearest":
        return [(_rounded(position), 1)]
    low = pointwise("floor", position)
    return [(low, low + 1 - position), (low + 1, position - low)]


def _gathered(x: Value, taps: Sequence[Sequence[tuple[Value, Value | int]]]) -> Value:
    """The weighted sum over every choice of one tap on each axis. Taps are (N, 1, points)."""
    (batch, channels, *extent), count = x.shape, taps[0][0][0].shape[2]
    volume, indices, weights = math.prod(extent), [], []
    for corner in itertools.product(*taps):
        flat: Value | int = 0
        for (pixel, _), length in zip(corner, extent, strict=True):
            pixel = cast(pixel, tables.counting_type(2 * volume))
            outside = pointwise("logical_or", pointwise("lt", pixel, 0), pointwise("ge", pixel, length))
            flat = flat * length + where(outside, -math.inf, pixel)
        indices.append(reshape(pointwise("maximum", flat, -1), (batch, count)))
        weights.append(math.prod(weight for _, weight in corner))
    values = sampling.gather(reshape(x, (batch, channels, volume)), cat(indices, 1))
    terms = [narrow(values, 2, index * count, count) * weight for index, weight in enumerate(weights)]
    return sum(terms[1:], terms[0])


def at_least_two_pixels(x: Value) -> Value:
    """With zeros after an axis of one pixel, on which the sampler could tell no two points apart."""
    return embed(x, (*x.shape[:2], *(max(length, 2) for length in x.shape[2:])), (0,) * x.ndim)


@operation
def grid_sample(
    input: Value,
    grid: Value,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    *,
    out: Value | None = None,
) -> Value:
    """`input` (N, C, H, W) at the points of `grid` (N, rows, columns, 2), or likewise a volume.

    A point is (x, y), from -1 to 1 across the image. `mode` is bilinear, nearest or bicubic, and `padding_mode` zeros,
    border or reflection.
    """
    name, aligned = "grid_sample", checks.flag("grid_sample", "align_corners", align_corners)
    x, points = checks.floating(name, "input", input), checks.floating(name, "grid", grid)
    checks.choice(name, "mode", mode, ("bilinear", "nearest") + ("bicubic",) * (x.ndim != 5))
    checks.choice(name, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if x.ndim not in (4, 5) or 0 in x.shape[2:]:
        raise ValueError(f"{name}: input must have 4 or 5 dimensions and some pixels, not the shape {x.shape}")
    batch, extent, rank = x.shape[0], x.shape[2:], x.ndim - 2
    if points.ndim != x.ndim or (points.shape[0], points.shape[-1]) != (batch, rank):
        wanted = f"({batch}, {'*, ' * rank}{rank})"
        raise ValueError(f"{name}: for input of shape {x.shape}, grid must have the shape {wanted}, not {points.shape}")
    if points.dtype != x.dtype:
        raise TypeError(f"{name}: input is {x.dtype}, but grid is {points.dtype}")
    x, points, shape = widen(x), widen(points), x.shape[:2] + points.shape[1:-1]
    is_native = (mode, rank) == ("bilinear", 2)
    if is_native and aligned and padding_mode == "zeros" and min(extent) > 1:
        return sampling.LAID_OUT_LIKE(input, cast(sampling.sample(x, points), input.dtype))

    def position(axis: int) -> Value:
        coordinate, length = narrow(points, rank + 1, rank - 1 - axis, 1), extent[axis]
        return (coordinate + 1) * ((length - 1) / 2) if aligned else ((coordinate + 1) * length - 1) * 0.5

    if is_native:
        x = at_least_two_pixels(x)
        pixels = {axis: _padded(position(axis), extent[axis], padding_mode, aligned) for axis in (1, 0)}
        y = sampling.sample(x, cat([at * (2 / (x.shape[2 + axis] - 1)) - 1 for axis, at in pixels.items()], 3))
    else:
        flat = [reshape(position(axis), (batch, 1, math.prod(shape[2:]))) for axis in range(rank)]
        y = _gathered(x, [_taps(at, n, mode, padding_mode, aligned) for at, n in zip(flat, extent, strict=True)])
    return sampling.LAID_OUT_LIKE(input, cast(reshape(y, shape), input.dtype))
