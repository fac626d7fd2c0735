"""Pooling of (N, C, *spatial), or of one such sample without the batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from cudnn_cy._core.shapes import check_limits
from cudnn_cy._ir import indexing, pooling, promotion, tables
from cudnn_cy._ir.graph import Shape, Value
from cudnn_cy._ir.pointwise import cast, widen
from cudnn_cy._ir.pooling import Windows
from cudnn_cy._ir.views import full, reshape, with_rank
from cudnn_cy._ops import checks
from cudnn_cy._tracing import operation

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d",
]  # fmt: skip

Sizes: TypeAlias = int | Sequence[int]


def _batched(name: str, x: Value, rank: int) -> Value:
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(f"{name}: input must have {rank + 1} or {rank + 2} dimensions, not the shape {x.shape}")
    if 0 in x.shape[-rank:]:
        raise ValueError(f"{name}: input has an empty spatial dimension; its shape is {x.shape}")
    return with_rank(x, rank + 2)


def _like(y: Value, input: Value) -> Value:
    return reshape(y, y.shape[-input.ndim :])


def _windows(
    name: str, extent: Shape, kernel_size: object, stride: object, padding: object, dilation: object, ceil_mode: bool
) -> Windows:
    rank, ceil_mode = len(extent), checks.flag(name, "ceil_mode", ceil_mode)
    sizes = checks.per_axis(name, "kernel_size", kernel_size, rank, 1)
    strides = sizes if stride in (None, (), []) else checks.per_axis(name, "stride", stride, rank, 1)
    paddings = checks.per_axis(name, "padding", padding, rank, 0)
    dilations = checks.per_axis(name, "dilation", dilation, rank, 1)
    counts = []
    for length, size, step, margin, gap in zip(extent, sizes, strides, paddings, dilations, strict=True):
        if margin > size // 2:
            raise ValueError(f"{name}: padding {paddings} must be at most half of kernel_size {sizes}")
        count = (length + 2 * margin - gap * (size - 1) - 1 + (step - 1) * ceil_mode) // step + 1
        counts.append(count - ((count - 1) * step >= length + margin))  # no window starts after the array
    if min(counts) < 1:
        raise ValueError(
            f"{name}: kernel_size {sizes} with dilation {dilations} does not fit the size {extent} padded by {paddings}"
        )
    windows = Windows(sizes, strides, paddings, dilations, tuple(counts))
    if max(dilations) > 1 and not pooling.elements_within(windows, extent, (0,) * rank).all():
        raise ValueError(f"{name}: with dilation {dilations}, a window lies wholly in the padding {paddings}")
    return windows


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    return operation(function)


def _max_pool(rank: int) -> Callable[..., Any]:
    name = f"max_pool{rank}d"

    def max_pool(
        input: Value,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        out: Value | None = None,
    ) -> Value | tuple[Value, Value]:
        """The largest element of each window; NaN if any is. The gradient goes to the first of equal maxima.

        `return_indices` adds where in its flattened channel each lies, as int64.
        """
        if checks.array(name, "input", input).dtype == "bool":
            raise TypeError(f"{name}: input must be floating-point or of an integer dtype, not bool")
        x = _batched(name, input, rank)
        windows = _windows(name, x.shape[2:], kernel_size, stride, padding, dilation, ceil_mode)
        y = pooling.max_pool(x, windows)
        maxima = _like(y, input)
        if checks.flag(name, "return_indices", return_indices):
            return maxima, _like(pooling.MAX_POSITIONS(x, y, windows=windows), input)
        return maxima

    return _named(max_pool, name)


def _average(x: Value, windows: Windows, count_include_pad: bool, divisor: int | None) -> Value:
    if divisor is None and not (count_include_pad and any(windows.padding)):
        return pooling.avg_pool(x, windows, padded=False)
    # What ceil_mode adds after the padding is never counted.
    with_padding = pooling.elements_within(windows, x.shape[2:], windows.padding)
    if (with_padding == math.prod(windows.size)).all() and divisor in (None, math.prod(windows.size)):
        return pooling.avg_pool(x, windows, padded=True)
    factors = pooling.elements_within(windows, x.shape[2:], (0,) * len(windows.size)) / (divisor or with_padding)
    mean = pooling.avg_pool(x, windows, padded=False)
    return cast(mean * tables.table(factors, promotion.accumulator(x.dtype)), x.dtype)


def _avg_pool(rank: int) -> Callable[..., Any]:
    name = f"avg_pool{rank}d"

    def avg_pool(
        input: Value,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: Sizes = 1,
        out: Value | None = None,
    ) -> Value:
        """The mean of each window, or its sum over `divisor_override`."""
        x = _batched(name, checks.floating(name, "input", input), rank)
        windows = _windows(name, x.shape[2:], kernel_size, stride, padding, dilation, ceil_mode)
        divisor = None if divisor_override is None else checks.integer(name, "divisor_override", divisor_override)
        if divisor == 0:
            raise ValueError(f"{name}: divisor_override must not be 0")
        return _like(_average(x, windows, checks.flag(name, "count_include_pad", count_include_pad), divisor), input)

    return _named(avg_pool, name)


def _adaptive_windows(x: Value, counts: Shape) -> tuple[list[int], list[int], dict[int, tuple[Any, Any]]]:
    """Window i of m, on an axis of n, runs from floor(i n / m) to ceil((i + 1) n / m).

    This gives their sizes and strides. Those are 1 on an axis where they vary, which has its starts and ends instead.
    """
    sizes, strides, uneven = [], [], {}
    for axis, (length, count) in enumerate(zip(x.shape[2:], counts, strict=True), 2):
        starts, ends = np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)
        steps, lengths = set(np.diff(starts).tolist()) or {length}, set((ends - starts).tolist())
        is_even = len(steps) == len(lengths) == 1 and 0 not in steps
        sizes.append(lengths.pop() if is_even else 1)
        strides.append(steps.pop() if is_even else 1)
        if not is_even:
            uneven[axis] = starts, ends
    return sizes, strides, uneven


def adaptive_average(x: Value, counts: Shape) -> Value:
    given, rank, (sizes, strides, uneven) = x, len(counts), _adaptive_windows(x, counts)
    if max(sizes) > 1:
        pooled = tuple(x.shape[axis] if axis in uneven else count for axis, count in enumerate(counts, 2))
        x = pooling.avg_pool(x, Windows(tuple(sizes), tuple(strides), (0,) * rank, (1,) * rank, pooled), padded=False)
    for axis, (starts, ends) in uneven.items():
        positions = np.add.outer(np.arange((ends - starts).max()), starts)
        weights = np.broadcast_to(1 / (ends - starts), positions.shape)
        x = indexing.resample(widen(x), axis, np.where(positions < ends, positions, -1), weights)
    return cast(x, given.dtype)


def _adaptive_maxima(x: Value, counts: Shape) -> tuple[Value, Value]:
    """And their positions. Uneven windows are laid side by side, each filled up with its last element."""
    rank, (sizes, strides, uneven) = len(counts), _adaptive_windows(x, counts)
    sources = with_rank(indexing.iota(x.shape[2:]), x.ndim)
    for axis, (starts, ends) in uneven.items():
        sizes[axis - 2] = strides[axis - 2] = int((ends - starts).max())
        positions = np.minimum(np.add.outer(starts, np.arange(sizes[axis - 2])), ends[:, None] - 1).reshape(1, -1)
        x, sources = (indexing.resample(each, axis, positions) for each in (x, sources))
    windows = Windows(tuple(sizes), tuple(strides), (0,) * rank, (1,) * rank, counts)
    y = pooling.max_pool(x, windows)
    found = pooling.MAX_POSITIONS(x, y, windows=windows)
    if uneven:
        table = reshape(sources, (1, sources.size))
        found = reshape(cast(indexing.pick(table, 1, reshape(found, (y.size, 1))), "int64"), y.shape)
    return y, found


def _output_size(name: str, x: Value, wanted: object) -> Shape:
    if isinstance(wanted, tuple | list) and len(wanted) == x.ndim - 2:
        wanted = [length if size is None else size for size, length in zip(wanted, x.shape[2:], strict=True)]
    counts = checks.per_axis(name, "output_size", wanted, x.ndim - 2, 0)
    check_limits(name, x.shape[:2] + counts)
    return counts


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    name = f"adaptive_max_pool{rank}d"

    def adaptive_max_pool(
        input: Value, output_size: int | Sequence[int | None], return_indices: bool = False, *, out: Value | None = None
    ) -> Value | tuple[Value, Value]:
        """The maxima of windows that cover the input and give `output_size`. A size of None is the input's.

        `return_indices` adds where in its flattened channel each lies, as int64.
        """
        x = _batched(name, checks.floating(name, "input", input), rank)
        if 0 in (counts := _output_size(name, x, output_size)):
            y, found = (full(x.shape[:2] + counts, 0, dtype) for dtype in (x.dtype, "int64"))
        else:
            y, found = _adaptive_maxima(x, counts)
        if checks.flag(name, "return_indices", return_indices):
            return _like(y, input), _like(found, input)
        return _like(y, input)

    return _named(adaptive_max_pool, name)


def _adaptive_avg_pool(rank: int) -> Callable[..., Any]:
    name = f"adaptive_avg_pool{rank}d"

    def adaptive_avg_pool(input: Value, output_size: int | Sequence[int | None], *, out: Value | None = None) -> Value:
        """The means of windows that cover the input and give `output_size`. A size of None is the input's."""
        x = _batched(name, checks.floating(name, "input", input), rank)
        counts = _output_size(name, x, output_size)
        return _like(full(x.shape[:2] + counts, 0, x.dtype) if 0 in counts else adaptive_average(x, counts), input)

    return _named(adaptive_avg_pool, name)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))
