"""Primitives that rearrange elements and do no arithmetic. Arguments are taken as checked and normalized."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from cudnn_cy._ir.graph import Node, Primitive, Shape, Value
from cudnn_cy._ir.leaves import literal

RESHAPE = Primitive("reshape", lambda x, shape: [(shape, x.dtype)])
PERMUTE = Primitive("permute", lambda x, order: [(tuple(x.shape[axis] for axis in order), x.dtype)])
BROADCAST = Primitive("broadcast", lambda x, shape: [(shape, x.dtype)])
SLICE = Primitive("slice", lambda x, starts, shape, steps: [(shape, x.dtype)])
# A reshape to the operand's own shape, which stops the gradient.
DETACH = Primitive("detach", RESHAPE.shape_rule)
VIEWS = (RESHAPE, PERMUTE, BROADCAST, SLICE, DETACH)
EMBED = Primitive("embed", lambda x, shape, starts, steps, fill: [(shape, x.dtype)])
CAT = Primitive("cat", lambda *xs, axis: [(with_axis(xs[0].shape, axis, sum(x.shape[axis] for x in xs)), xs[0].dtype)])
# The same elements, stored with the axes in `order` from the slowest to the fastest.
ARRANGE = Primitive("arrange", lambda x, order: [(x.shape, x.dtype)])


def with_axis(shape: Sequence[int], axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def base(x: Value) -> Value:
    """What `x` is a view of, through any number of views."""
    while x.op in VIEWS:
        x = x.node.inputs[0]
    return x


def reshape(x: Value, shape: Sequence[int]) -> Value:
    assert math.prod(shape) == x.size
    return x if tuple(shape) == x.shape else RESHAPE(x, shape=tuple(shape))


def with_rank(x: Value, rank: int) -> Value:
    """Adds axes of size 1 in front."""
    return x if x.ndim == rank else reshape(x, (1,) * (rank - x.ndim) + x.shape)


def permute(x: Value, order: Sequence[int]) -> Value:
    return x if tuple(order) == tuple(range(x.ndim)) else PERMUTE(x, order=tuple(order))


def transpose(x: Value, first: int = -2, second: int = -1) -> Value:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return permute(x, order)


def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    x = with_rank(x, len(shape))
    return x if x.shape == tuple(shape) else BROADCAST(x, shape=tuple(shape))


def full(shape: Sequence[int], value: bool | int | float, dtype: str) -> Value:
    return broadcast_to(literal(value, dtype), shape)


def strided_slice(x: Value, starts: Sequence[int], shape: Sequence[int], steps: Sequence[int] | None = None) -> Value:
    """Along each axis, `shape` elements from `starts` on, `steps` apart. A step may be negative."""
    steps = tuple(step if size > 1 else 1 for step, size in zip(steps or (1,) * x.ndim, shape, strict=True))
    if tuple(shape) == x.shape and all(step == 1 for step in steps):
        return x
    return SLICE(x, starts=tuple(starts), shape=tuple(shape), steps=steps)


def narrow(x: Value, axis: int, start: int, size: int, step: int = 1) -> Value:
    starts, steps = with_axis((0,) * x.ndim, axis, start), with_axis((1,) * x.ndim, axis, step)
    return strided_slice(x, starts, with_axis(x.shape, axis, size), steps)


def embed(
    x: Value, shape: Sequence[int], starts: Sequence[int], steps: Sequence[int] | None = None, fill: float = 0
) -> Value:
    """The opposite of a slice: an array of `fill` with `x` placed in it."""
    steps = tuple(steps or (1,) * x.ndim)
    if tuple(shape) == x.shape and all(step == 1 for step in steps):
        return x
    if x.size == 0:
        return full(shape, fill, x.dtype)
    return EMBED(x, shape=tuple(shape), starts=tuple(starts), steps=steps, fill=fill)


def cat(xs: Sequence[Value], axis: int) -> Value:
    """Joins arrays of one dtype."""
    parts = [x for x in xs if x.shape[axis]] or xs[:1]
    return parts[0] if len(parts) == 1 else CAT(*parts, axis=axis)


def detach(x: Value) -> Value:
    return DETACH(x, shape=x.shape)


def arrange(x: Value, order: Sequence[int]) -> Value:
    return ARRANGE(x, order=tuple(order))


RESHAPE.gradient(lambda node, dy: [reshape(dy, node.inputs[0].shape)])
PERMUTE.gradient(lambda node, dy: [permute(dy, sorted(range(dy.ndim), key=node.params["order"].__getitem__))])
BROADCAST.gradient(lambda node, dy: [dy])
DETACH.gradient(lambda node, dy: [None])
ARRANGE.gradient(lambda node, dy: [dy])
SLICE.gradient(lambda node, dy: [embed(dy, node.inputs[0].shape, node.params["starts"], node.params["steps"])])
EMBED.gradient(lambda node, dy: [strided_slice(dy, node.params["starts"], node.inputs[0].shape, node.params["steps"])])


@CAT.gradient
def _(node: Node, dy: Value) -> list[Value]:
    axis = node.params["axis"]
    sizes = [x.shape[axis] for x in node.inputs]
    return [narrow(dy, axis, end - size, size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]
