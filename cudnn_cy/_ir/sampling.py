"""Bilinear sampling, and on it a gather whose gradient the sampler scatters."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_cy._ir import tables
from cudnn_cy._ir.gradients import backward
from cudnn_cy._ir.graph import Node, Primitive, Value
from cudnn_cy._ir.linear import matmul
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ir.pooling import repeat
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import RESHAPE, cat, embed, full, narrow, reshape, transpose, with_axis

# x is (N, C, H, W) and the grid (N, rows, columns, 2), of one dtype: float32 or float64. A point is (across, down),
# with -1 and 1 at the centres of the corner pixels. Outside the image there are zeros.
SAMPLE = Primitive("grid_sample", lambda x, grid: [(x.shape[:2] + grid.shape[1:3], x.dtype)])
SAMPLE_BACKWARD = Primitive("grid_sample_backward", lambda x, grid, dy: [(x.shape, x.dtype), (grid.shape, x.dtype)])
# y itself, to be returned in the image layout of `model`.
LAID_OUT_LIKE = Primitive("laid_out_like", lambda model, y: [(y.shape, y.dtype)])

MAX_CHANNELS = 1024  # of one call: they are the threads of a block
MAX_BATCH = 65535


def sample(x: Value, grid: Value) -> Value:
    """SAMPLE, for any number of images and channels."""
    (batch, channels, *extent), points = x.shape, grid.shape[1:3]
    if not x.size or not grid.size:
        return full((batch, channels, *points), 0, x.dtype)
    if channels > MAX_CHANNELS:  # the excess becomes more images
        groups = -(-channels // MAX_CHANNELS)
        each = -(-channels // groups)
        x = reshape(embed(x, with_axis(x.shape, 1, groups * each), (0,) * 4), (batch * groups, each, *extent))
        return narrow(reshape(sample(x, repeat(grid, 0, groups)), (batch, groups * each, *points)), 1, 0, channels)
    pieces = [(start, min(MAX_BATCH, batch - start)) for start in range(0, batch, MAX_BATCH)]
    return cat([SAMPLE(narrow(x, 0, *piece), narrow(grid, 0, *piece)) for piece in pieces], 0)


def gather(x: Value, positions: Value) -> Value:
    """`x[n, c, positions[n, p]]`, or 0 where that is out of range. `x` is float32 or float64.

    It is exact. A row is stretched to a power of two, so that its coordinates are; and each element is followed by a
    zero, since a neighbour's weight of 0 would make NaN of an infinity.
    """
    (batch, channels, length), count = x.shape, positions.shape[1]
    span = 1 << (2 * length - 1).bit_length()
    dtype = "float64" if x.dtype == "float64" else tables.counting_type(2 * span)
    row = embed(cast(x, dtype), (batch, channels, span + 1), (0, 0, 0), (1, 1, 2))
    across = reshape(cast(positions, dtype) * (4 / span) - 1, (batch, 1, count, 1))
    y = sample(reshape(row, (batch, channels, 1, span + 1)), embed(across, (batch, 1, count, 2), (0,) * 4, fill=-1))
    return cast(reshape(y, (batch, channels, count)), x.dtype)


def composed(x: Value, grid: Value) -> Value:
    """SAMPLE as products with each point's weights for all rows and all columns. It takes much memory."""
    (batch, channels, height, width), count = x.shape, grid.shape[1] * grid.shape[2]
    points = reshape(grid, (batch, count, 2))

    def weights(coordinate: int, length: int) -> Value:
        position = (narrow(points, 2, coordinate, 1) + 1) * ((length - 1) / 2)
        low = pointwise("floor", position)
        distance, rest = tables.along(range(length), 2, 3, x.dtype) - low, position - low
        return where(pointwise("eq", distance, 0), 1 - rest, where(pointwise("eq", distance, 1), rest, 0))

    lines = matmul(reshape(x, (batch, channels * height, width)), transpose(weights(0, width)))
    rows = reshape(transpose(weights(1, height)), (batch, 1, height, count))
    y = reduce("sum", reshape(lines, (batch, channels, height, count)) * rows, [2])
    return reshape(y, x.shape[:2] + grid.shape[1:3])


def composed_backward(x: Value, grid: Value, dy: Value) -> list[Value]:
    x, grid = (RESHAPE(value, shape=value.shape) for value in (x, grid))  # apart, even if they are one value
    return backward([composed(x, grid)], [dy], [x, grid])


SAMPLE.gradient(lambda node, dy: SAMPLE_BACKWARD.apply(*node.inputs, dy))
LAID_OUT_LIKE.gradient(lambda node, dy: [None, dy])


@SAMPLE_BACKWARD.gradient
def _(node: Node, *cotangents: Value | None) -> Sequence[Value]:
    inputs = [RESHAPE(value, shape=value.shape) for value in node.inputs]
    return backward(composed_backward(*inputs), cotangents, inputs)
