"""Random masks and numbers as a hash of each position, which the kernel that reads them computes."""

from __future__ import annotations

import hashlib

import numpy as np

from cudnn_cy._compiler.passes.sweep import Sweep
from cudnn_cy._compiler.primitives import RANDOM_KEY, RUN_TIME
from cudnn_cy._ir import indexing, leaves, promotion, tables, views
from cudnn_cy._ir.graph import Node, Shape, Value
from cudnn_cy._ir.pointwise import cast, pointwise, quotient, wrap
from cudnn_cy._ir.random import DIGITS

_PRIME = 2**31 - 1
_ROW = 4096


def _stretch(count: int, sweep: Sweep) -> tuple[Value, int]:
    """A call has one key, and its draws take successive stretches of that key's sequence."""
    key, start = sweep.shared.get(RANDOM_KEY) or RANDOM_KEY(), sweep.shared.get(draw)
    first = int(leaves.literal_value(start) or 0) if start else 0
    sweep.shared |= {RANDOM_KEY: key, draw: leaves.literal(first + count)}
    return key, first


def _bits(key: Value, first: int, shape: Shape) -> Value:
    """32 for each element, as int64."""
    return pointwise("random_bits", key, cast(indexing.iota(shape), "int64") + first)


def _kept(key: Value, first: int, shape: Shape, p: float) -> Value:
    return pointwise("ge", _bits(key, first, shape), round(p * 2**32))


def draw(node: Node, sweep: Sweep) -> Value:
    y = node.output
    return cast(_kept(*_stretch(y.size, sweep), y.shape, node.params["p"]), y.dtype)


def uniform(node: Node, sweep: Sweep) -> Value:
    y, digits = node.output, DIGITS[node.output.dtype]

    def whole_number(count: int) -> Value:
        return quotient(_bits(*_stretch(y.size, sweep), y.shape), 2 ** (32 - count))

    whole = wrap(whole_number(digits), "int32") if digits < 32 else whole_number(digits - 32) * 2**32 + whole_number(32)
    return cast(cast(whole, promotion.accumulator(y.dtype)) * 2.0**-digits, y.dtype)


def kept_by_draw(draw: Value, shape: Shape, dropout: float) -> Value:
    """Attention's dropout mask, where cuDNN has no generator for it."""
    high, low = (views.reshape(views.narrow(draw, 0, index, 1), ()) for index in range(2))
    return cast(_kept(high * 2**31 + low, 0, shape, dropout), "float32")


def seeded_draw(node: Node, sweep: Sweep) -> Value:
    """The mask is a matrix, with a key for each row and each column. Each round squares modulo a prime."""
    y, seed = node.output, node.params["seed"]

    def keys(name: str, count: int, axis: int) -> Value:
        stream = np.frombuffer(hashlib.shake_128(f"{name} {seed}".encode()).digest(4 * count), "<u4")
        return RUN_TIME(tables.along(stream, axis, 2, "int64"))

    rows, columns = keys("rows", -(-y.size // _ROW), 0), keys("columns", min(y.size, _ROW), 1)
    x = rows + columns
    for key in (rows, columns):
        x = pointwise("fmod", x, _PRIME)
        x = x * x + key
    matrix = pointwise("ge", pointwise("fmod", x, _PRIME), round(node.params["p"] * _PRIME))
    return views.reshape(views.narrow(views.reshape(matrix, (matrix.size,)), 0, 0, y.size), y.shape)
