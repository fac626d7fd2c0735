"""Reading and writing an array at the positions in other arrays, one for each of some of its axes.

The positions have the array's rank, and broadcast along the other axes. Of the indexed axes, only the first may be
longer than 1 in them. A position out of range is neither read nor written, and a later call raises an IndexError that
names `operation`.
"""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_cy._ir.graph import Node, Primitive, Shape, Value
from cudnn_cy._ir.pointwise import broadcast_shapes
from cudnn_cy._ir.views import full, strided_slice


def _taken_shape(x: Value, *positions: Value, axes: Shape, operation: str) -> list[tuple[Shape, str]]:
    others = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return [(broadcast_shapes([others, *(each.shape for each in positions)], operation), x.dtype)]


TAKE = Primitive("take", _taken_shape)
# (x, source, *positions): x with `source` written, or with `adds` added, at the positions. Along the other axes it goes
# to the slice that `starts` and `steps` give. Of several writes to one element, any may win.
PUT = Primitive("put", lambda x, *_, axes, starts, steps, adds, operation: [(x.shape, x.dtype)])
# The first operand, whose gradient goes to the second instead.
SURROGATE = Primitive("surrogate", lambda x, stand_in: [(x.shape, x.dtype)])


def take(x: Value, positions: Sequence[Value], axes: Sequence[int], operation: str) -> Value:
    y = TAKE(x, *positions, axes=tuple(axes), operation=operation)
    if y.size:
        _check_not_empty(x, axes, operation)
    return y


def put(
    x: Value,
    source: Value,
    positions: Sequence[Value],
    axes: Sequence[int],
    operation: str,
    *,
    adds: bool = False,
    starts: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Value:
    """`source` has the dtype of `x`, and the positions broadcast to its shape."""
    if not source.size:
        return x
    _check_not_empty(x, axes, operation)
    starts, steps = tuple(starts or (0,) * x.ndim), tuple(steps or (1,) * x.ndim)
    return PUT(x, source, *positions, axes=tuple(axes), starts=starts, steps=steps, adds=adds, operation=operation)


def _check_not_empty(x: Value, axes: Sequence[int], operation: str) -> None:
    if any(x.shape[axis] == 0 for axis in axes):
        raise IndexError(f"{operation}: every index is out of range, since the indexed dimension has no elements")


def taken_like(put_node: Node, x: Value, positions: Sequence[Value]) -> Value:
    """The elements of `x` that a PUT would write with these positions."""
    params, source = put_node.params, put_node.inputs[1]
    sizes = [x.shape[axis] if axis in params["axes"] else size for axis, size in enumerate(source.shape)]
    part = strided_slice(x, params["starts"], sizes, params["steps"])
    return take(part, positions, params["axes"], params["operation"])


@TAKE.gradient
def _(node: Node, dy: Value) -> list[Value | None]:
    x, *positions = node.inputs
    dx = put(full(x.shape, 0, dy.dtype), dy, positions, node.params["axes"], node.params["operation"], adds=True)
    return [dx, *[None] * len(positions)]


@PUT.gradient
def _(node: Node, dy: Value) -> list[Value | None]:
    _, source, *positions = node.inputs
    dx = dy if node.params["adds"] else PUT(dy, full(source.shape, 0, dy.dtype), *positions, **node.params)
    return [dx, taken_like(node, dy, positions), *[None] * len(positions)]


SURROGATE.gradient(lambda node, dy: [None, dy])
