"""Pooling, resampling and depthwise convolutions as index maps and reductions. No gradient needs a scatter."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from cudnn_cy._compiler.passes import products
from cudnn_cy._compiler.passes.sweep import Sweep
from cudnn_cy._compiler.primitives import COMBINE, COPY, UNFOLD
from cudnn_cy._core import dtypes
from cudnn_cy._ir import indexing, linear, pooling, promotion, tables, views
from cudnn_cy._ir.graph import Node, Shape, Value
from cudnn_cy._ir.pointwise import cast, pointwise, quotient, where, widen
from cudnn_cy._ir.pooling import Windows
from cudnn_cy._ir.reduction import reduce

MOST_UNROLLED = 32  # elements of a window
MOST_TABULATED = 1 << 16  # pairs of a window and a position in it, along one axis


def _over_taps(mode: str, x: Value, axes: Sequence[int]) -> Value:
    """Reduces and drops the axes of the positions within a window. Sums stay in the accumulator's type."""
    dtype = promotion.accumulator(x.dtype) if mode == "sum" else x.dtype
    is_unrolled = 1 < math.prod(x.shape[axis] for axis in axes) <= MOST_UNROLLED
    y = COMBINE(x, mode=mode, axes=tuple(axes), dtype=dtype) if is_unrolled else reduce(mode, x, axes, dtype)
    return views.reshape(y, [size for axis, size in enumerate(y.shape) if axis not in axes])


def _over_windows(mode: str, x: Value) -> Value:
    return _over_taps(mode, x, range(2, x.ndim, 2))


def _lowest(dtype: str) -> float:
    return -math.inf if dtypes.is_floating(dtype) else int(np.iinfo(dtype).min)


def _is_global(windows: Windows, extent: Shape) -> bool:
    return windows.size == extent and max(windows.counts) == max(windows.dilation) == 1 and not any(windows.padding)


def _pooled(mode: str, x: Value, windows: Windows) -> Value:
    """Large windows that overlap are reduced one axis at a time."""
    taps, rank = math.prod(windows.size), len(windows.size)
    if _is_global(windows, x.shape[2:]):
        return reduce(mode, x, range(2, x.ndim), promotion.accumulator(x.dtype) if mode == "sum" else None)
    if taps > max(MOST_UNROLLED, max(windows.size)) and taps * math.prod(windows.counts) > 2 * math.prod(x.shape[2:]):
        for axis in range(rank):
            unit = Windows((1,) * rank, (1,) * rank, (0,) * rank, (1,) * rank, x.shape[2:])
            x = _pooled(
                mode, x, Windows(*(views.with_axis(a, axis, b[axis]) for a, b in zip(unit, windows, strict=True)))
            )
        return x
    return _over_windows(mode, UNFOLD(x, windows=windows, fill=0 if mode == "sum" else _lowest(x.dtype)))


def _averaged(total: Value, extent: Shape, windows: Windows, padded: bool) -> Value:
    counts = math.prod(windows.size) if padded else pooling.elements_within(windows, extent, (0,) * len(extent))
    if np.min(counts) == np.max(counts):
        return total * (1 / int(np.max(counts)))
    return total * tables.table(1 / counts, total.dtype)


def pool(node: Node, sweep: Sweep) -> Value:
    (x,), windows = node.inputs, node.params["windows"]
    if node.name == "max_pool":
        return _pooled("amax", x, windows)
    return cast(_averaged(_pooled("sum", x, windows), x.shape[2:], windows, node.params["padded"]), x.dtype)


def _best_taps(x: Value, y: Value, windows: Windows) -> Value:
    """The row-major position within its window of each maximum: the first of equals, but the last NaN."""
    elements, count = UNFOLD(x, windows=windows, fill=_lowest(x.dtype)), math.prod(windows.size)
    inside = UNFOLD(views.full((1, 1, *x.shape[2:]), True, "bool"), windows=windows, fill=False)
    tap = cast(
        indexing.iota([size if axis > 1 and axis % 2 == 0 else 1 for axis, size in enumerate(elements.shape)]), "int32"
    )
    maxima = views.reshape(y, [1 if axis > 1 and axis % 2 == 0 else size for axis, size in enumerate(elements.shape)])
    merit = where(pointwise("ge", elements, maxima), where(inside, -tap, -count), -count)
    best = _over_windows("amax", where(pointwise("ne", elements, elements), tap + 1, merit))
    return cast(where(pointwise("gt", best, 0), best - 1, -best), "uint8" if count < 255 else "int32")


def max_positions(node: Node, sweep: Sweep) -> Value:
    (x, y), windows = node.inputs, node.params["windows"]
    offsets, starts = np.zeros((), np.int64), np.zeros((), np.int64)
    for axis, length in enumerate(x.shape[2:]):
        positions = windows.positions(axis)
        offsets = np.add.outer(offsets * length, positions[0] - positions[0, 0])
        starts = np.add.outer(starts * length, positions[:, 0])
    within = indexing.GATHER(tables.along(offsets.ravel(), 0, x.ndim, "int64"), _best_taps(x, y, windows), axis=0)
    return within + tables.table(starts, "int64")


def _taken(x: Value, axis: int, positions: np.ndarray[Shape, np.dtype[np.int64]]) -> Value:
    """`axis` becomes the two of `positions`. A position of -1 gives some element."""
    y = indexing.GATHER(
        x, tables.along(np.maximum(positions, 0).ravel(), axis, x.ndim, tables.index_type(x.shape[axis])), axis=axis
    )
    return views.reshape(y, (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]))


def _table(values: np.ndarray[Shape, np.dtype[np.generic]], axis: int, rank: int, dtype: str) -> Value:
    """A matrix on `axis` and the next."""
    return tables.table(values.reshape((1,) * axis + values.shape + (1,) * (rank - axis - 2)), dtype)


def _covered(windows: Windows, axis: int, length: int) -> np.ndarray[Shape, np.dtype[np.int64]]:
    """The positions of (tap, window), with -1 for the padding."""
    positions = windows.positions(axis).T
    return np.where((positions >= 0) & (positions < length), positions, -1)


def _is_tabulated(windows: Windows, axis: int) -> bool:
    return windows.size[axis] * windows.counts[axis] <= MOST_TABULATED or windows.dilation[axis] > 1


def _covering(xs: Sequence[Value], windows: Windows, axis: int, length: int) -> tuple[list[Value], Value]:
    """`axis` of each array becomes two: the windows that may cover an element, and the element.

    The last result has those two axes alone: the element's position in that window, or -1 if it is not covered.
    """
    size, stride, padding, _, count = (each[axis] for each in windows)
    rank, depth = xs[0].ndim, -(-size // stride)
    if _is_tabulated(windows, axis):
        entries = indexing.readers(_covered(windows, axis, length), length)
        taken = [_taken(x, axis + 2, np.where(entries < 0, -1, entries % count)) for x in xs]
        return taken, tables.table(np.where(entries < 0, -1, entries // count), "int32")
    position = indexing.iota((1, length)) + padding
    window = quotient(position, stride) - indexing.iota((depth, 1))
    tap = position - window * stride
    flat = views.reshape(window, views.with_axis((1,) * rank, axis + 2, window.size))
    shapes = [(*x.shape[: axis + 2], depth, length, *x.shape[axis + 3 :]) for x in xs]
    taken = [views.reshape(indexing.GATHER(x, flat, axis=axis + 2), shape) for x, shape in zip(xs, shapes, strict=True)]
    for outside in (pointwise("ge", tap, size), pointwise("lt", window, 0), pointwise("ge", window, count)):
        tap = where(outside, -1, tap)
    return taken, tap


def _on_axes(matrix: Value, axis: int, rank: int) -> Value:
    return views.reshape(matrix, (1,) * axis + matrix.shape + (1,) * (rank - axis - 2))


def pool_backward(node: Node, sweep: Sweep) -> Value:
    """Each element sums over the windows that cover it."""
    (dy, *forward), windows, shape = node.inputs, node.params["windows"], node.output.shape
    if not forward:
        dx = _averaged(widen(dy), shape[2:], windows, node.params["padded"])
        if _is_global(windows, shape[2:]):
            return views.broadcast_to(cast(dx, dy.dtype), shape)
        for axis, length in enumerate(shape[2:]):
            if _is_tabulated(windows, axis):
                dx = indexing.resample_back(dx, axis + 2, length, _covered(windows, axis, length))
            else:
                (terms,), own = _covering([dx], windows, axis, length)
                dx = _over_taps(
                    "sum", where(pointwise("ge", _on_axes(own, axis + 2, terms.ndim), 0), terms, 0), [axis + 2]
                )
        return cast(dx, dy.dtype)
    best, shares = _best_taps(forward[0], forward[1], windows), dy
    tap: Value | int = 0
    for axis, length in reversed(list(enumerate(shape[2:]))):
        (best, shares), own = _covering([best, shares], windows, axis, length)
        own = where(pointwise("lt", own, 0), -math.prod(windows.size), own * math.prod(windows.size[axis + 1 :]))
        tap = tap + _on_axes(own, 2 * axis + 2, 2 * len(shape) - 2)
    return cast(_over_windows("sum", where(pointwise("eq", best, tap), shares, 0)), dy.dtype)


def resample(node: Node, sweep: Sweep) -> Value:
    (x,), axis, weights = node.inputs, node.params["axis"], node.params["weights"]
    positions = np.array(node.params["positions"])
    terms = _taken(x, axis, positions)
    if weights is not None:
        terms = terms * _table(np.array(weights), axis, terms.ndim, promotion.accumulator(x.dtype))
    if positions.min() < 0:
        terms = where(_table(positions >= 0, axis, terms.ndim, "bool"), terms, 0)
    return (
        cast(_over_taps("sum", terms, [axis]), x.dtype)
        if len(positions) > 1
        else views.reshape(cast(terms, x.dtype), node.output.shape)
    )


def sample(node: Node, sweep: Sweep) -> Value:
    """Bilinear sampling: the four pixels around each point, of which those outside the image count as zeros."""
    (x, grid), y = node.inputs, node.output
    (batch, channels, height, width), count = x.shape, math.prod(y.shape[2:])
    points, index = views.reshape(grid, (batch, 1, count, 2)), tables.index_type(height * width)

    def taps(coordinate: int, length: int) -> list[tuple[Value, Value, Value]]:
        position = (views.reshape(views.narrow(points, 3, coordinate, 1), (batch, 1, count)) + 1) * ((length - 1) / 2)
        low = pointwise("floor", position)
        return [
            (
                cast(pixel, index),
                weight,
                pointwise("logical_and", pointwise("ge", pixel, 0), pointwise("lt", pixel, length)),
            )
            for pixel, weight in ((low, low + 1 - position), (low + 1, position - low))
        ]

    pixels, terms = views.reshape(x, (batch, channels, height * width)), []
    for row, down, is_row in taps(1, height):
        for column, across, is_column in taps(0, width):
            term = indexing.GATHER(pixels, row * width + column, axis=2) * (down * across)
            terms.append(where(pointwise("logical_and", is_row, is_column), term, 0))
    return views.reshape(sum(terms[1:], terms[0]), y.shape)


def depthwise(node: Node, is_channels_last: bool) -> Value:
    """A convolution with one input channel in each group, or one of its gradients."""
    (a, b), geometry, (image, filters, result) = node.inputs, node.params["geometry"], products.shapes_of(node)
    kernel, each, rank = filters[2:], filters[0] // image[1], len(image)
    spatial = range(2, rank)

    def mirrored(w: Value, flips: bool) -> Value:
        return (
            views.strided_slice(w, (0, 0, *(n - 1 for n in kernel)), w.shape, (1, 1, *[-1] * len(kernel)))
            if flips
            else w
        )

    def beside(x: Value, leading: Shape, first: bool) -> Value:
        """With an axis of size 1 after, or before, each spatial axis, as UNFOLD has them."""
        return views.reshape(
            widen(x), (*leading, *(n for axis in spatial for n in (x.shape[axis], 1)[:: 1 if first else -1]))
        )

    if is_channels_last and node.op is not linear.CONV_FILTER:  # so that a thread loads its weights as a vector
        b = COPY(views.arrange(b, (*range(1, rank), 0)))
    if node.op is linear.CONV_DATA:  # a convolution of dy, with zeros between its elements, by the mirrored filters
        spread = [(n - 1) * stride + 1 for n, stride in zip(result[2:], geometry.stride, strict=True)]
        padding = tuple(d * (n - 1) - p for d, n, p in zip(geometry.dilation, kernel, geometry.before, strict=True))
        windows = Windows(kernel, (1,) * len(kernel), padding, geometry.dilation, image[2:])

        def unfolded(x: Value) -> Value:
            x = views.embed(x, (*x.shape[:2], *spread), (0,) * rank, (1, 1, *geometry.stride))
            return UNFOLD(x, windows=windows, fill=0)

        terms = unfolded(a) * beside(mirrored(b, not geometry.flip), (1, filters[0]), True)
        is_met = unfolded(views.full((1, 1, *result[2:]), True, "bool"))  # those zeros must not meet an infinite weight
        y = _over_windows("sum", where(is_met, terms, 0))
        y = reduce("sum", views.reshape(y, (*image[:2], each, *image[2:])), [2])
        return cast(views.reshape(y, image), node.output.dtype)
    windows = Windows(kernel, geometry.stride, geometry.before, geometry.dilation, result[2:])
    terms = UNFOLD(pooling.repeat(a, 1, each), windows=windows, fill=0)
    if node.op is linear.CONV:
        return cast(
            _over_windows("sum", terms * beside(mirrored(b, geometry.flip), (1, filters[0]), True)), node.output.dtype
        )
    y = reduce("sum", terms * beside(b, result[:2], False), [0, *range(3, terms.ndim, 2)])
    return cast(mirrored(views.reshape(y, filters), geometry.flip), node.output.dtype)
