"""Repeating, rolling, shuffling and masking elements. Each is an index map, which the kernel that reads it applies."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cudnn_cy._core.shapes import MAX_RANK, check_limits
from cudnn_cy._ir import indexing, scattering, sorting, views
from cudnn_cy._ir.graph import Shape, Value
from cudnn_cy._ir.leaves import literal
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.sampling import LAID_OUT_LIKE
from cudnn_cy._ops import checks
from cudnn_cy._ops.positions import indices
from cudnn_cy._tracing import operation
from cudnn_cy.bindings import NotSupportedError

__all__ = ["pixel_shuffle", "pixel_unshuffle", "repeat", "repeat_interleave", "roll", "tril", "triu"]


def _triangle(name: str, comparison: str, input: object, diagonal: object) -> Value:
    x, offset = checks.array(name, "input", input), checks.integer(name, "diagonal", diagonal)
    if x.ndim < 2:
        raise ValueError(f"{name}: input must have at least two dimensions, not the shape {x.shape}")
    rows, columns = x.shape[-2:]
    distance = indexing.iota((1, columns)) - indexing.iota((rows, 1))
    return where(pointwise(comparison, distance, max(min(offset, columns), -rows)), x, literal(0, x.dtype))


@operation
def tril(input: Value, diagonal: int = 0, *, out: Value | None = None) -> Value:
    """Each matrix with zeros above `diagonal`, which counts upward from the main one."""
    return _triangle("tril", "le", input, diagonal)


@operation
def triu(input: Value, diagonal: int = 0, *, out: Value | None = None) -> Value:
    """Each matrix with zeros below `diagonal`, which counts upward from the main one."""
    return _triangle("triu", "ge", input, diagonal)


def _rolled(x: Value, axis: int, shift: int) -> Value:
    if not x.size:
        return x
    moved, length = shift % x.shape[axis], x.shape[axis]
    return views.cat([views.narrow(x, axis, length - moved, moved), views.narrow(x, axis, 0, length - moved)], axis)


@operation
def roll(
    input: Value, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None, *, out: Value | None = None
) -> Value:
    """Moves the elements along `dims`, or in the flattened array. Those that leave at one end enter at the other."""
    x, steps = checks.array("roll", "input", input), checks.integers("roll", "shifts", shifts)
    given = checks.integers("roll", "dims", () if dims is None else dims)
    if len(steps) != max(len(given), 1):
        raise ValueError(f"roll: shifts {steps} must have one entry for each of dims {given}, or one without dims")
    axes = [checks.axis("roll", "dims", dim, x.ndim) for dim in given]
    if not axes or not x.ndim:
        return views.reshape(_rolled(views.reshape(x, (x.size,)), 0, steps[0]), x.shape)
    for axis, step in zip(axes, steps, strict=True):
        x = _rolled(x, axis, step)
    return x


def _repeated(x: Value, axis: int, times: int, is_interleaved: bool) -> Value:
    if times == 1:
        return x
    cut = axis + is_interleaved
    before, after = x.shape[:cut], x.shape[cut:]
    if x.ndim == MAX_RANK:
        before, after = (math.prod(before),), (math.prod(after),)
    spread = views.broadcast_to(views.reshape(x, (*before, 1, *after)), (*before, times, *after))
    return views.reshape(spread, views.with_axis(x.shape, axis, x.shape[axis] * times))


@operation
def repeat(input: Value, repeats: Sequence[int], *, out: Value | None = None) -> Value:
    """Copies of the whole array side by side, `repeats` along each dimension. Further entries add leading ones."""
    x, counts = checks.array("repeat", "input", input), checks.integers("repeat", "repeats", repeats)
    if len(counts) < x.ndim or min(counts, default=0) < 0:
        raise ValueError(f"repeat: repeats needs a count of 0 or more for each dimension of {x.shape}, not {counts}")
    check_limits("repeat", counts)
    x = views.with_rank(x, len(counts))
    for axis, times in enumerate(counts):
        x = _repeated(x, axis, times, is_interleaved=False)
    return x


def _by_counts(x: Value, axis: int, repeats: Value, size: int | None) -> Value:
    name, length = "repeat_interleave", x.shape[axis]
    if repeats.ndim > 1 or repeats.size not in (1, length):
        raise ValueError(f"{name}: repeats must have one count, or one for each of {length}, not {repeats.shape}")
    if size is None:
        raise NotSupportedError(f"{name}: give output_size, since a shape cannot depend on an array's values")
    if size < 0 or (size and not length):
        raise ValueError(f"{name}: {length} slices cannot be repeated to an output_size of {size}")
    if not size:
        return views.narrow(x, axis, 0, 0)
    counts = views.broadcast_to(cast(repeats, "int64"), (length,))
    ends = sorting.cumsum(counts, 0, "int64")
    is_wrong = pointwise("ne", views.narrow(ends, 0, length - 1, 1), size)
    is_wrong = pointwise("logical_or", is_wrong, reduce("amax", indexing.is_outside(counts, size + 1), [0]))
    positions = indexing.checked(sorting.SEARCH(ends, cast(indexing.iota((size,)), "int64")), is_wrong, name)
    return scattering.take(x, [views.reshape(positions, views.with_axis((1,) * x.ndim, axis, size))], [axis], name)


@operation
def repeat_interleave(
    input: Value,
    repeats: int | Value | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
    out: Value | None = None,
) -> Value:
    """Each slice along `dim`, or each element of the flattened array, `repeats` times in a row.

    An array of `repeats` has a count for each slice, and needs their sum as `output_size`; a wrong sum or a negative
    count raises at a later call. Without `repeats`, `input` holds the counts, and the indices 0, 1, ... are repeated.
    """
    name = "repeat_interleave"
    x = checks.array(name, "input", input)
    if repeats is None:
        x, repeats = cast(indexing.iota((x.size,)), x.dtype), x
    axis = 0 if dim is None else checks.axis(name, "dim", dim, x.ndim)
    x = views.reshape(x, (x.size,)) if dim is None or not x.ndim else x
    size = None if output_size is None else checks.integer(name, "output_size", output_size)
    if isinstance(repeats, Value) and not repeats.weak:
        return _by_counts(x, axis, indices(name, "repeats", repeats), size)
    times = checks.integer(name, "repeats", repeats)
    if times < 0:
        raise ValueError(f"{name}: repeats must not be negative, but is {times}")
    if size not in (None, times * x.shape[axis]):
        raise ValueError(f"{name}: output_size is {size}, but the repeats make {times * x.shape[axis]}")
    return _repeated(x, axis, times, is_interleaved=True)


def _shuffled(x: Value, parts: Shape, order: Shape, image: Shape) -> Value:
    """The last three axes are split into `parts`, which are put in `order` and merged to `image`."""
    batch = x.shape[:-3]
    y = views.permute(views.reshape(x, (math.prod(batch), *parts)), (0, *(1 + axis for axis in order)))
    y = views.reshape(y, batch + image)
    return LAID_OUT_LIKE(x, y) if x.ndim == 4 else y


def _image(name: str, input: object, argument: str, factor: object) -> tuple[Value, int]:
    x, side = checks.array(name, "input", input), checks.integer(name, argument, factor)
    if x.ndim < 3:
        raise ValueError(f"{name}: input must be (..., channels, height, width), not {x.shape}")
    if side < 1:
        raise ValueError(f"{name}: {argument} must be positive, not {side}")
    return x, side


@operation
def pixel_shuffle(input: Value, upscale_factor: int, *, out: Value | None = None) -> Value:
    """Turns (..., C * r * r, H, W) into (..., C, H * r, W * r): each r * r channels become a square of pixels."""
    x, r = _image("pixel_shuffle", input, "upscale_factor", upscale_factor)
    (channels, rest), (height, width) = divmod(x.shape[-3], r * r), x.shape[-2:]
    if rest:
        raise ValueError(f"pixel_shuffle: the {x.shape[-3]} channels are not a multiple of {r} * {r}")
    return _shuffled(x, (channels, r, r, height, width), (0, 3, 1, 4, 2), (channels, height * r, width * r))


@operation
def pixel_unshuffle(input: Value, downscale_factor: int, *, out: Value | None = None) -> Value:
    """The inverse of `pixel_shuffle`."""
    x, r = _image("pixel_unshuffle", input, "downscale_factor", downscale_factor)
    if x.shape[-2] % r or x.shape[-1] % r:
        raise ValueError(f"pixel_unshuffle: the height and width {x.shape[-2:]} are not multiples of {r}")
    channels, height, width = x.shape[-3], x.shape[-2] // r, x.shape[-1] // r
    return _shuffled(x, (channels, height, r, width, r), (0, 2, 4, 1, 3), (channels * r * r, height, width))
