"""Rearranging elements. Within a graph most of these cost nothing; called eagerly they give a new array, not a view."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from cudnn_cy._ir import promotion
from cudnn_cy._ir import views as ir
from cudnn_cy._ir.graph import Shape, Value
from cudnn_cy._ir.pointwise import cast
from cudnn_cy._ops import checks
from cudnn_cy._tracing import operation, view_operation

__all__ = [
    "broadcast_to", "cat", "chunk", "flatten", "flip", "narrow", "permute", "reshape", "split", "squeeze", "stack",
    "transpose", "unbind", "unsqueeze",
]  # fmt: skip


@view_operation
def reshape(input: Value, shape: Sequence[int], *, out: Value | None = None) -> Value:
    """The same elements, in row-major order, in another shape. One size may be -1, to be inferred."""
    x, sizes = checks.array("reshape", "input", input), checks.integers("reshape", "shape", shape)
    if sizes.count(-1) > 1 or min(sizes, default=0) < -1:
        raise ValueError(f"reshape: shape may have a single -1 and no other negative size, but is {sizes}")
    known = math.prod(size for size in sizes if size != -1)
    if -1 in sizes and known == 0:
        raise ValueError(f"reshape: the -1 in {sizes} cannot be inferred beside a size of 0")
    full = [x.size // known if size == -1 else size for size in sizes]
    if math.prod(full) != x.size:
        raise ValueError(f"reshape: input of shape {x.shape} has {x.size} elements, which do not make shape {sizes}")
    return ir.reshape(x, full)


@view_operation
def flatten(input: Value, start_dim: int = 0, end_dim: int = -1, *, out: Value | None = None) -> Value:
    """Merges the dimensions from `start_dim` to `end_dim`, inclusive."""
    x = checks.array("flatten", "input", input)
    start = checks.axis("flatten", "start_dim", start_dim, x.ndim)
    end = checks.axis("flatten", "end_dim", end_dim, x.ndim) + 1
    if start >= end:
        raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return ir.reshape(x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


@view_operation
def squeeze(input: Value, dim: int | Sequence[int] | None = None, *, out: Value | None = None) -> Value:
    """Drops the dimensions of size 1: all of them, or those among `dim`."""
    x = checks.array("squeeze", "input", input)
    axes = range(x.ndim) if dim is None else checks.axes("squeeze", "dim", dim, x.ndim)
    return ir.reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


def _with_new_axis(x: Value, axis: int) -> Value:
    return ir.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@view_operation
def unsqueeze(input: Value, dim: int, *, out: Value | None = None) -> Value:
    """Inserts a dimension of size 1."""
    x = checks.array("unsqueeze", "input", input)
    return _with_new_axis(x, checks.axis("unsqueeze", "dim", dim, x.ndim + 1))


@view_operation
def permute(input: Value, dims: Sequence[int], *, out: Value | None = None) -> Value:
    """Puts the dimensions in the order `dims`."""
    x = checks.array("permute", "input", input)
    if len(checks.integers("permute", "dims", dims)) != x.ndim:
        raise ValueError(f"permute: dims must name each dimension of shape {x.shape} once, but is {dims}")
    return ir.permute(x, checks.axes("permute", "dims", dims, x.ndim))


@view_operation
def transpose(input: Value, dim0: int, dim1: int, *, out: Value | None = None) -> Value:
    """Exchanges two dimensions."""
    x = checks.array("transpose", "input", input)
    first, second = checks.axis("transpose", "dim0", dim0, x.ndim), checks.axis("transpose", "dim1", dim1, x.ndim)
    return x if first == second else ir.transpose(x, first, second)


@operation
def flip(input: Value, dims: int | Sequence[int], *, out: Value | None = None) -> Value:
    """Reverses the order along `dims`."""
    x = checks.array("flip", "input", input)
    axes = checks.axes("flip", "dims", dims, x.ndim)
    steps = [-1 if axis in axes else 1 for axis in range(x.ndim)]
    starts = [max(size - 1, 0) if axis in axes else 0 for axis, size in enumerate(x.shape)]
    return ir.strided_slice(x, starts, x.shape, steps)


@view_operation
def broadcast_to(input: Value, size: Sequence[int], *, out: Value | None = None) -> Value:
    """Repeats along new leading dimensions and those of size 1. A size of -1 keeps the one that `input` has."""
    x, sizes = checks.array("broadcast_to", "input", input), checks.integers("broadcast_to", "size", size)
    new = len(sizes) - x.ndim
    if new >= 0:
        kept = [own if wanted == -1 else wanted for own, wanted in zip(x.shape, sizes[new:], strict=True)]
        shape = (*sizes[:new], *kept)
        if min(shape, default=0) >= 0 and all(own in (1, wanted) for own, wanted in zip(x.shape, kept, strict=True)):
            return ir.broadcast_to(x, shape)
    raise ValueError(f"broadcast_to: input of shape {x.shape} cannot be broadcast to {sizes}")


def _in_one_dtype(name: str, tensors: object) -> list[Value]:
    if not isinstance(tensors, tuple | list):
        raise TypeError(f"{name}: tensors must be a list or tuple of arrays, not {checks.describe(tensors)}")
    if not tensors:
        raise ValueError(f"{name}: tensors is empty")
    xs = [checks.array(name, f"tensors[{index}]", x) for index, x in enumerate(tensors)]
    dtype = functools.reduce(promotion.promote, (x.dtype for x in xs))
    return [cast(x, dtype) for x in xs]


def _shapes(xs: Sequence[Value]) -> str:
    return ", ".join(str(x.shape) for x in xs)


@operation
def cat(tensors: Sequence[Value], dim: int = 0, *, out: Value | None = None) -> Value:
    """Joins arrays along a dimension that they have."""
    xs = _in_one_dtype("cat", tensors)
    xs = [x for x in xs if x.shape != (0,)] or xs  # PyTorch lets an empty vector go with any shape
    if any(x.ndim == 0 for x in xs):
        raise ValueError("cat: arrays of no dimensions cannot be joined; use stack")
    axis = checks.axis("cat", "dim", dim, xs[0].ndim)
    if len({(x.ndim, ir.with_axis(x.shape, axis, 0)) for x in xs}) > 1:
        raise ValueError(f"cat: the shapes may differ only in dimension {axis}, but are {_shapes(xs)}")
    return ir.cat(xs, axis)


@operation
def stack(tensors: Sequence[Value], dim: int = 0, *, out: Value | None = None) -> Value:
    """Joins arrays of one shape along a new dimension."""
    xs = _in_one_dtype("stack", tensors)
    if len({x.shape for x in xs}) > 1:
        raise ValueError(f"stack: the shapes must be equal, but are {_shapes(xs)}")
    axis = checks.axis("stack", "dim", dim, xs[0].ndim + 1)
    return ir.cat([_with_new_axis(x, axis) for x in xs], axis)


def _to_divide(name: str, argument: str, input: object, dim: int) -> tuple[Value, int]:
    x = checks.array(name, argument, input)
    if x.ndim == 0:
        raise ValueError(f"{name}: {argument} must have at least one dimension")
    return x, checks.axis(name, "dim", dim, x.ndim)


def _sizes_of_at_most(most: int, length: int) -> Shape:
    return tuple(min(most, length - start) for start in range(0, length, most)) if length else (0,)


def _pieces(x: Value, axis: int, sizes: Shape) -> tuple[Value, ...]:
    ends = itertools.accumulate(sizes)
    return tuple(ir.narrow(x, axis, end - size, size) for size, end in zip(sizes, ends, strict=True))


@view_operation
def split(tensor: Value, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Value, ...]:
    """Pieces of the given sizes, or of one size, of which the last may fall short."""
    x, axis = _to_divide("split", "tensor", tensor, dim)
    sizes, length = checks.integers("split", "split_size_or_sections", split_size_or_sections), x.shape[axis]
    if isinstance(split_size_or_sections, tuple | list):
        if sum(sizes) != length or min(sizes, default=0) < 0:
            raise ValueError(f"split: the sizes {sizes} do not divide up the {length} elements of dimension {axis}")
        return _pieces(x, axis, sizes)
    if sizes[0] < min(length, 1):
        raise ValueError(f"split: the size of a piece must be positive, not {sizes[0]}")
    return _pieces(x, axis, _sizes_of_at_most(sizes[0], length))


@view_operation
def chunk(input: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    """At most `chunks` pieces of one size, of which the last may fall short."""
    x, axis = _to_divide("chunk", "input", input, dim)
    count, length = checks.integer("chunk", "chunks", chunks), x.shape[axis]
    if count < 1:
        raise ValueError(f"chunk: chunks must be at least 1, not {count}")
    return _pieces(x, axis, _sizes_of_at_most(-(-length // count), length) if length else (0,) * count)


@view_operation
def narrow(input: Value, dim: int, start: int, length: int, *, out: Value | None = None) -> Value:
    """`length` elements along `dim`, from `start` on."""
    x, axis = _to_divide("narrow", "input", input, dim)
    first, count = checks.integer("narrow", "start", start), checks.integer("narrow", "length", length)
    first += x.shape[axis] * (first < 0)
    if not 0 <= first <= first + count <= x.shape[axis]:
        raise ValueError(f"narrow: {count} elements from {start} do not fit dimension {axis} of shape {x.shape}")
    return ir.narrow(x, axis, first, count)


@view_operation
def unbind(input: Value, dim: int = 0) -> tuple[Value, ...]:
    """The slices along `dim`, each without that dimension."""
    x, axis = _to_divide("unbind", "input", input, dim)
    return tuple(ir.reshape(y, x.shape[:axis] + x.shape[axis + 1 :]) for y in _pieces(x, axis, (1,) * x.shape[axis]))
