"""Index maps: for an element of a rearranged array, the coordinates at which its operand is read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cudnn_cy._compiler import primitives
from cudnn_cy._compiler.kernels import index as ix
from cudnn_cy._compiler.kernels.index import ZERO, Coordinates, Either, Index, Mask, Within
from cudnn_cy._compiler.places import dense_strides
from cudnn_cy._ir import views
from cudnn_cy._ir.graph import Node, Primitive, Shape


def broadcast(at: Sequence[Index], shape: Shape) -> Coordinates:
    """The same element in an array of `shape`, which has that rank or none."""
    return tuple(ZERO if size == 1 else index for index, size in zip(at, shape, strict=False))


def reshaped(at: Coordinates, old: Shape, new: Shape) -> Coordinates:
    """Each run of axes is converted by itself, so that the others need no division."""
    found: list[Index] = []
    start = 0
    for end in range(1, len(old) + 1):
        size = math.prod(old[start:end])
        stop = next(n for n in range(len(found), len(new) + 1) if math.prod(new[len(found) : n]) >= size)
        if math.prod(run := new[len(found) : stop]) == size:
            found += ix.unravel(ix.weighted(at[start:end], dense_strides(old[start:end])), run)
            start = end
    return (*found, *[ZERO] * (len(new) - len(found)))


def _sliced(node: Node, at: Coordinates) -> Sequence[Index]:
    return [i * step + start for i, start, step in zip(at, node.params["starts"], node.params["steps"], strict=True)]


def _pieces(node: Node, at: Coordinates) -> Sequence[Index]:
    axis = node.params["axis"]
    end, source = node.output.shape[axis], None
    for size, start, step in reversed(node.params["pieces"]):
        own = (at[axis] - (end - size)) * step + start
        source = own if source is None else ix.of(Either(Within(at[axis], end), own, source))
        end -= size
    return [*at[:axis], source or ZERO, *at[axis + 1 :]]


# Each element of these is an element of the operand.
DIRECT: dict[Primitive, Callable[[Node, Coordinates], Sequence[Index]]] = {
    views.RESHAPE: lambda node, at: reshaped(at, node.output.shape, node.inputs[0].shape),
    views.PERMUTE: lambda node, at: [at[node.params["order"].index(axis)] for axis in range(len(at))],
    views.SLICE: _sliced,
    primitives.PIECES: _pieces,
    **dict.fromkeys((views.BROADCAST, views.ARRANGE, primitives.COPY, primitives.RUN_TIME), lambda node, at: at),
}


def _masked(positions: Sequence[Index], conditions: Sequence[Mask | None]) -> tuple[Sequence[Index], Mask | None]:
    return positions, None if None in conditions else tuple(each for mask in conditions for each in mask or ())


def _embedded(node: Node, at: Coordinates) -> tuple[Sequence[Index], Mask | None]:
    positions, conditions = [], []
    for i, start, step, size in zip(at, node.params["starts"], node.params["steps"], node.inputs[0].shape, strict=True):
        distance, step = (i - start) * (1 if step > 0 else -1), abs(step)
        positions.append(distance // step)
        conditions += [ix.within(distance, (size - 1) * step + 1), ix.within(distance - positions[-1] * step, 1)]
    pairs = zip(node.inputs[0].shape, node.output.shape, strict=True)
    return _masked(positions, [c for axis, (a, b) in enumerate(pairs) if a != b for c in conditions[2 * axis :][:2]])


def _unfolded(node: Node, at: Coordinates) -> tuple[Sequence[Index], Mask | None]:
    positions, conditions = list(at[:2]), []
    for axis, (size, stride, padding, dilation, count) in enumerate(zip(*node.params["windows"], strict=True)):
        length = node.inputs[0].shape[2 + axis]
        positions.append(at[3 + 2 * axis] * stride + at[2 + 2 * axis] * dilation - padding)
        if padding or (count - 1) * stride + (size - 1) * dilation >= length:
            conditions.append(ix.within(positions[-1], length))
    return _masked(positions, conditions)


# These have their parameter `fill` wherever the mask is false, and everywhere if it is None.
FILLED = {views.EMBED: _embedded, primitives.UNFOLD: _unfolded}
