"""Convolution with its two transposes, and matrix multiplication. Both operands have one dtype."""

from __future__ import annotations

from typing import NamedTuple

from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Node, Primitive, Shape, Value
from cudnn_cy._ir.pointwise import broadcast_shapes, cast
from cudnn_cy._ir.views import full, reshape, transpose, with_rank


class Geometry(NamedTuple):
    """Of the forward convolution, with one entry for each spatial axis. No padding is negative."""

    stride: Shape
    before: Shape
    after: Shape
    dilation: Shape
    groups: int = 1
    flip: bool = False  # true convolution instead of cross-correlation

    def output_shape(self, x: Shape, w: Shape) -> Shape:
        axes = zip(x[2:], w[2:], self.stride, self.before, self.after, self.dilation, strict=True)
        return (x[0], w[0], *((n + p + q - d * (k - 1) - 1) // s + 1 for n, k, s, p, q, d in axes))

    def reached(self, x: Shape, w: Shape) -> list[list[range]]:
        """For each spatial axis and each tap along it, the positions of the input that the tap meets."""
        axes = zip(x[2:], w[2:], self.output_shape(x, w)[2:], self.stride, self.before, self.dilation, strict=True)
        return [
            [
                range(max(at, at % s), min(at + count * s, n), s)
                for at in range(-p, k * d - p, d)[:: -1 if self.flip else 1]
            ]
            for n, k, count, s, p, d in axes
        ]


def _product_shape(a: Value, b: Value, dtype: str) -> list[tuple[Shape, str]]:
    return [((*broadcast_shapes([a.shape[:-2], b.shape[:-2]], "matmul"), a.shape[-2], b.shape[-1]), dtype)]


# x is (N, C, *spatial), w is (K, C / groups, *spatial) and y is (N, K, *spatial), with 1 to 3 spatial axes.
# Only the compiler gives a `packing`: how many of the caller's groups begin each group, and their inputs and outputs.
# It sets `is_masked` once it has zeroed the weights of the taps that meet no position.
CONV = Primitive("conv", lambda x, w, geometry, dtype, packing=None: [(geometry.output_shape(x.shape, w.shape), dtype)])
CONV_DATA = Primitive(
    "conv_backward_data", lambda dy, w, geometry, shape, dtype, packing=None, is_masked=False: [(shape, dtype)]
)
CONV_FILTER = Primitive("conv_backward_filter", lambda x, dy, geometry, shape, dtype: [(shape, dtype)])
CONVOLUTIONS = (CONV, CONV_DATA, CONV_FILTER)
MATMUL = Primitive("matmul", _product_shape)


def product_type(dtype: str) -> str:
    """The default result of a convolution or matmul: 8-bit operands give their wide accumulator."""
    return "int32" if dtype == "int8" else "float32" if dtype in promotion.FLOAT8 else dtype


def _or_zeros(y: Value) -> Value:
    return y if all(x.size for x in y.node.inputs) else full(y.shape, 0, y.dtype)


def conv(x: Value, w: Value, geometry: Geometry, dtype: str | None = None) -> Value:
    """`dtype` is product_type() or the accumulator's, here and below."""
    return _or_zeros(CONV(x, w, geometry=geometry, dtype=dtype or product_type(x.dtype)))


def conv_backward_data(dy: Value, w: Value, geometry: Geometry, shape: Shape, dtype: str | None = None) -> Value:
    assert geometry.output_shape(shape, w.shape) == dy.shape
    return _or_zeros(CONV_DATA(dy, w, geometry=geometry, shape=shape, dtype=dtype or product_type(dy.dtype)))


def conv_backward_filter(x: Value, dy: Value, geometry: Geometry, shape: Shape, dtype: str | None = None) -> Value:
    assert geometry.output_shape(x.shape, shape) == dy.shape
    return _or_zeros(CONV_FILTER(x, dy, geometry=geometry, shape=shape, dtype=dtype or product_type(x.dtype)))


def matmul(a: Value, b: Value, dtype: str | None = None) -> Value:
    """(..., M, K) by (..., K, N); the leading axes broadcast."""
    rank = max(a.ndim, b.ndim)
    return _or_zeros(MATMUL(with_rank(a, rank), with_rank(b, rank), dtype=dtype or product_type(a.dtype)))


def _alike(node: Node, dy: Value) -> tuple[Value, Value, Value]:
    """The two operands and the cotangent, in one dtype."""
    a, b = node.inputs
    dtype = product_type(a.dtype)
    return cast(a, dtype), cast(b, dtype), cast(dy, dtype)


@CONV.gradient
def _(node: Node, dy: Value) -> list[Value]:
    (x, w, dy), geometry = _alike(node, dy), node.params["geometry"]
    return [conv_backward_data(dy, w, geometry, x.shape), conv_backward_filter(x, dy, geometry, w.shape)]


@CONV_DATA.gradient
def _(node: Node, x: Value) -> list[Value]:
    (dy, w, x), geometry = _alike(node, x), node.params["geometry"]
    return [conv(x, w, geometry), conv_backward_filter(x, dy, geometry, w.shape)]


@CONV_FILTER.gradient
def _(node: Node, w: Value) -> list[Value]:
    (x, dy, w), geometry = _alike(node, w), node.params["geometry"]
    return [conv_backward_data(dy, w, geometry, x.shape), conv(x, w, geometry)]


@MATMUL.gradient
def _(node: Node, dy: Value) -> list[Value]:
    a, b, dy = _alike(node, dy)
    da = matmul(dy, transpose(b))
    if b.size != b.shape[-2] * b.shape[-1]:
        return [da, matmul(transpose(a), dy)]
    # One matrix serves the whole batch: a single product over all rows needs no sum afterwards.
    rows = a.size // a.shape[-1]
    db = matmul(transpose(reshape(dy, (rows, dy.shape[-1]))), reshape(a, (rows, a.shape[-1])))
    return [da, reshape(transpose(db), b.shape)]
