"""A matmul, or a convolution that is one, as three batches of matrices: (batch, rows, columns)."""

from __future__ import annotations

import math
from typing import NamedTuple

from cudnn_cy._compiler.places import FULL_ALIGNMENT, Place
from cudnn_cy._core import dtypes
from cudnn_cy._ir import linear
from cudnn_cy._ir.graph import Node

SWAPPED = (0, 2, 1)


class Product(NamedTuple):
    """y = a @ b. An operand that serves the whole batch has a stride of 0 on it."""

    a: Place
    b: Place
    y: Place

    def transposed(self) -> Product:
        return Product(self.b.permute(SWAPPED), self.a.permute(SWAPPED), self.y.permute(SWAPPED))


def pitch(place: Place) -> int | None:
    """From one row of a matrix to the next, if the elements of each are adjacent."""
    (_, rows, columns), (_, down, across) = place.shape, place.strides
    if place.buffer.on_host or (columns > 1 and across != 1) or (rows > 1 and down < columns):
        return None
    return down if rows > 1 else columns


def is_readable(place: Place | None) -> bool:
    return place is not None and place.strides[0] >= 0 and bool(pitch(place) or pitch(place.permute(SWAPPED)))


def is_aligned(place: Place) -> bool:
    """Tensor cores are fastest where every row, or every column, starts on a multiple of 16 bytes."""
    outer = [place.strides[axis] for axis in place.moving_axes if place.strides[axis] != 1]
    return math.gcd(place.alignment, *(n * dtypes.itemsize(place.dtype) for n in outer)) % FULL_ALIGNMENT == 0


def batched(place: Place, batch: tuple[int, ...]) -> Place | None:
    """None if its leading axes are not one run in memory."""
    return place.broadcast(batch + place.shape[-2:]).reshape((math.prod(batch), *place.shape[-2:]))


def stacked(place: Place) -> Place | None:
    """All its rows as one matrix."""
    return place.reshape((1, math.prod(place.shape[:-1]), place.shape[-1]))


def is_pointwise_convolution(node: Node) -> bool:
    """Of one pixel, with no stride, padding or groups."""
    geometry = node.params["geometry"]
    filters = node.output if node.op is linear.CONV_FILTER else node.inputs[1]
    is_plain = geometry.groups == 1 and max(geometry.stride) == 1 and not any(geometry.before + geometry.after)
    return bool(is_plain and max(filters.shape[2:]) == 1)


def product_of(node: Node, a: Place, b: Place, y: Place) -> Product | None:
    """None if the node is no product of matrices in these places."""
    if node.op is linear.MATMUL:
        return _product(batched(a, y.shape[:-2]), batched(b, y.shape[:-2]), batched(y, y.shape[:-2]))
    if not is_pointwise_convolution(node):
        return None
    first, second, third = (_pixels(place) for place in (a, b, y))
    if first is None or second is None or third is None:
        return None
    if node.op is linear.CONV_FILTER:
        x, dy = stacked(first), stacked(second)
        return _product(dy and dy.permute(SWAPPED), x, stacked(third))
    filters = stacked(second)
    filters = filters and batched(filters.permute(SWAPPED) if node.op is linear.CONV else filters, first.shape[:1])
    return _product(first, filters, third)


def _pixels(image: Place) -> Place | None:
    """A row for each pixel."""
    batch, channels, *extent = image.shape
    return image.permute((0, *range(2, len(image.shape)), 1)).reshape((batch, math.prod(extent), channels))


def _product(a: Place | None, b: Place | None, y: Place | None) -> Product | None:
    if a is None or b is None or y is None:
        return None
    rows, result = stacked(a), stacked(y)
    if not b.strides[0] and rows and result and is_readable(rows) and is_readable(result):  # the batch is more rows
        a, b, y = rows, b._replace(shape=(1, *b.shape[1:])), result
    return Product(a, b, y) if all(map(is_readable, (a, b, y))) else None
