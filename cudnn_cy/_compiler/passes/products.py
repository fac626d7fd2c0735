"""Rewrites of convolutions and matmuls. rewrites.py has them in its tables."""

from __future__ import annotations

import functools
import math

import numpy as np

from cudnn_cy._compiler import constants, primitives
from cudnn_cy._compiler.cudnn.faults.products import MISSED_TAPS, UNEVEN_FILTER_PADDING
from cudnn_cy._compiler.passes import costs
from cudnn_cy._compiler.passes.sweep import Sweep, Uses
from cudnn_cy._compiler.places import channels_last
from cudnn_cy._core import dtypes
from cudnn_cy._ir import indexing, linear, promotion, tables, views
from cudnn_cy._ir.graph import Node, Shape, Value
from cudnn_cy._ir.pointwise import POINTWISE, cast, pointwise, where, widen
from cudnn_cy._ir.pooling import Windows

LONGEST_EPILOGUE = 4
SAFE_SCALES = 2.0**-7, 2.0**12  # the least median and greatest element of a vector that folds into float16 weights


def follows_product(value: Value, sweep: Sweep, steps: int = LONGEST_EPILOGUE) -> bool:
    """Whether it is a product, or comes from one by a few pointwise steps, with no other reader on the way."""
    if not sweep.once(value) or value.op in primitives.PRODUCTS:
        return sweep.once(value)
    operands = [x for x in value.node.inputs if x.shape == value.shape] if steps and value.op is POINTWISE else []
    return any(follows_product(x, sweep, steps - 1) for x in operands)


def _is_per_output(vector: Value, product: Value) -> bool:
    """Whether it has one element for each filter of a convolution, or each column of a matmul."""
    axis = product.ndim - 1 if product.op is linear.MATMUL else 1
    return vector.shape == views.with_axis((1,) * product.ndim, axis, product.shape[axis])


def _folded(x: Value, scale: Value, shift: Value | None, sweep: Sweep) -> Value | None:
    """x * scale + shift, where x is a product with constant weights, perhaps plus a constant bias."""
    choices: list[tuple[Value, Value | None]] = [(x, None)]
    choices += zip(x.node.inputs, x.node.inputs[::-1], strict=True) if x.node.name == "add" else []
    for y, bias in choices:
        if y.op not in (linear.CONV, linear.MATMUL) or not (sweep.once(y) and sweep.once(x)):
            continue
        (source, w), vectors = y.node.inputs, [value for value in (scale, shift, bias) if value]
        is_known = w.node.constant and all(value.node.constant and _is_per_output(value, y) for value in vectors)
        if is_known and w.dtype == y.dtype == x.dtype and _is_foldable(scale, w.dtype):
            factor = widen(scale) if y.op is linear.MATMUL else views.transpose(widen(scale), 0, 1)
            y = y.op(source, cast(widen(w) * factor, w.dtype), **y.node.params)
            if bias:
                shift = widen(bias) * scale + shift if shift else widen(bias) * scale
            return y + cast(shift, y.dtype) if shift else y
    return None


def fold_affine(node: Node, sweep: Sweep) -> Value | None:
    """Batch norm in inference goes into the weights and the bias before it."""
    return _folded(node.inputs[0], node.inputs[1], node.inputs[2], sweep)


def fold_scale(node: Node, sweep: Sweep) -> Value | None:
    """So does a constant vector of scales."""
    if node.name != "mul" or node.constant:
        return None
    for x, scale in (node.inputs, node.inputs[::-1]):
        if scale.node.constant and x.dtype == node.output.dtype and (made := _folded(x, scale, None, sweep)):
            return made
    return None


def _is_foldable(scale: Value, dtype: str) -> bool:
    """The weights must stay finite, and in float16 keep their digits."""
    if dtypes.itemsize(dtype) == 1 or (numbers := constants.vector(scale)) is None or not np.isfinite(numbers).all():
        return False
    sizes = np.abs(numbers[numbers != 0])
    return dtype != "float16" or not sizes.size or SAFE_SCALES[0] <= np.median(sizes) <= sizes.max() <= SAFE_SCALES[1]


def _with_bias(product: Node, uses: Uses) -> tuple[Value, Value | None]:
    """The product plus its constant bias, and that bias."""
    y, add = product.output, uses.only_reader(product.output)
    if add and add.name == "add" and add.output.dtype == y.dtype:
        bias = add.inputs[add.inputs[0] is y]
        if bias.node.constant and bias.dtype == y.dtype and _is_per_output(bias, y):
            return add.output, bias
    return y, None


def merge_siblings(node: Node, sweep: Sweep) -> Value | None:
    """Linear layers with constant weights that read one input, as queries, keys and values do, become one."""
    old, uses = sweep.original, sweep.uses
    assert old is not None
    pairs = zip(old.inputs, node.inputs, strict=True)
    own, product = (
        next(((a.node, b.node) for a, b in pairs if a.op is linear.MATMUL), (old, node))
        if old.name == "add"
        else (old, node)
    )
    if own.op is not linear.MATMUL or product.op is not linear.MATMUL or _with_bias(own, uses)[0] is not old.output:
        return None
    x, has_bias = own.inputs[0], own is not old

    def is_alike(other: Node) -> bool:
        w = other.inputs[-1]
        if other.op is not linear.MATMUL or other.params != own.params or other.constant or not w.node.constant:
            return False
        is_plain = w.size == math.prod(w.shape[-2:]) and w.shape[-1] % 8 == 0 and dtypes.itemsize(w.dtype) > 1
        return is_plain and (_with_bias(other, uses)[1] is not None) == has_bias

    if own not in sweep.shared and is_alike(own):
        family, axis, start = list(filter(is_alike, uses.readers[x])), x.ndim - 1, 0
        weights = [each.inputs[1] for each in family]
        sweep.shared |= dict.fromkeys(family)
        if len(family) > 1 and costs.is_worth_merging(weights):
            merged = linear.MATMUL(product.inputs[0], views.cat(weights, axis), **own.params)
            if sweep.context.refusal(merged.node):
                return None
            biases = [bias for each in family if (bias := _with_bias(each, uses)[1])]
            merged = merged + views.cat(biases, axis) if has_bias else merged
            for each, w in zip(family, weights, strict=True):
                sweep.shared[each] = views.narrow(merged, axis, start, w.shape[-1])
                start += w.shape[-1]
    return sweep.shared.get(own)


def stack_shared(node: Node, sweep: Sweep) -> Value | None:
    """Matrices that meet the same right operand, as grouped queries do, are stacked, so that it is not repeated."""
    (a, b), y = node.inputs, node.output
    own = max((axis + 1 for axis, size in enumerate(b.shape[:-2]) if size != 1), default=0)
    if not own or math.prod(a.shape[own:-2]) == 1:
        return None
    stacked = views.reshape(a, (*a.shape[:own], math.prod(a.shape[own:-1]), a.shape[-1]))
    return views.reshape(node.op(stacked, views.reshape(b, b.shape[:own] + b.shape[-2:]), **node.params), y.shape)


def even_padding(node: Node, sweep: Sweep) -> Value | None:
    """For a filter's gradient, the padding that one side has more than the other is added to the input instead."""
    if not UNEVEN_FILTER_PADDING.applies(geometry := node.params["geometry"]):
        return None
    (x, dy), common = node.inputs, tuple(map(min, geometry.before, geometry.after))
    starts = (0, 0, *(before - both for before, both in zip(geometry.before, common, strict=True)))
    sides = zip(x.shape[2:], geometry.before, geometry.after, strict=True)
    shape = (*x.shape[:2], *(length + abs(before - after) for length, before, after in sides))
    params = {**node.params, "geometry": geometry._replace(before=common, after=common)}
    return linear.CONV_FILTER(views.embed(x, shape, starts), dy, **params)


def without_idle_taps(node: Node, sweep: Sweep) -> Value | None:
    """A data gradient gets zeros for the taps that reach no pixel, since the repair could not find a NaN in those."""
    if "is_masked" in node.params or not MISSED_TAPS.applies(node):
        return None
    (dy, w), geometry = node.inputs, node.params["geometry"]
    axes = [list(map(bool, taps)) for taps in geometry.reached(node.output.shape, w.shape)]
    if all(map(all, axes)):
        return None
    is_used = tables.table(functools.reduce(np.logical_and.outer, axes, np.ones((1, 1), bool)), "bool")
    return node.op(dy, where(is_used, w, 0), **node.params, is_masked=True)


def shapes_of(node: Node) -> tuple[Shape, Shape, Shape]:
    """Those of the forward convolution's input, filters and result."""
    a, b, y = (value.shape for value in (*node.inputs, node.output))
    return (a, b, y) if node.op is linear.CONV else (y, b, a) if node.op is linear.CONV_DATA else (a, y, b)


def _channels_last(x: Value) -> Value:
    return views.permute(x, (0, *range(2, x.ndim), 1))


def _channels_first(x: Value) -> Value:
    return views.permute(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def _lengthened(x: Value, axis: int, length: int) -> Value:
    """With zeros at the end of an axis."""
    return views.embed(x, views.with_axis(x.shape, axis, length), (0,) * x.ndim)


def patches_as_pixels(node: Node, sweep: Sweep) -> Value | None:
    """A convolution of few channels becomes a matmul of its windows, each of which is copied into one pixel."""
    geometry, (image, filters, result) = node.params["geometry"], shapes_of(node)
    if geometry.groups > 1 or geometry.flip or not costs.is_worth_gathering_patches(node, filters, sweep.context):
        return None
    kernel, rank, depth = filters[2:], len(image), math.prod(filters[1:])
    ones, zeros, padded = (1,) * len(kernel), (0,) * len(kernel), depth + -depth % 8
    windows = Windows(kernel, geometry.stride, geometry.before, geometry.dilation, result[2:])
    x = primitives.UNFOLD(node.inputs[0], windows=windows, fill=0)
    x = views.permute(x, (0, *range(3, x.ndim, 2), *range(2, x.ndim, 2), 1))
    x = _channels_first(_lengthened(views.reshape(x, (image[0], *result[2:], depth)), rank - 1, padded))
    params = {**node.params, "geometry": linear.Geometry(ones, zeros, zeros, ones)}
    x = (
        views.arrange(x, channels_last(rank))
        if sweep.context.strategy.channels_last or sweep.orders[node.inputs[0]].is_channels_last
        else views.arrange(x, range(rank))
    )
    if node.op is linear.CONV:
        w = _lengthened(views.reshape(_channels_last(node.inputs[1]), (filters[0], depth, *ones)), 1, padded)
        return linear.CONV(x, w, **params)
    flat = linear.CONV_FILTER(x, node.inputs[1], **{**params, "shape": (filters[0], padded, *ones)})
    return _channels_first(views.reshape(views.narrow(flat, 1, 0, depth), (filters[0], *kernel, filters[1])))


def round_groups(node: Node, sweep: Sweep) -> Value | None:
    """Packs the groups of a convolution into wider ones, of a width that cuDNN has fast kernels for.

    The filters become block-diagonal, and each new group is filled up with channels of zeros.
    """
    geometry, (image, filters, _) = node.params["geometry"], shapes_of(node)
    groups, kernel, last = geometry.groups, filters[2:], len(image) - 1
    inputs, outputs = filters[1], filters[0] // groups
    if (packing := costs.packed_groups(node, inputs, outputs, sweep.context)) is None:
        return None
    each, wide_inputs, wide_outputs = packing
    count = -(-groups // each)
    is_own = pointwise("eq", indexing.iota((1, each, 1, 1, 1, 1)), indexing.iota((1, 1, 1, each, 1, 1)))

    def packed(x: Value, own: int, wide: int) -> Value:
        x = _lengthened(_channels_last(x), last, count * each * own)
        x = _lengthened(views.reshape(x, (*x.shape[:-1], count, each * own)), last + 1, wide)
        return views.arrange(_channels_first(views.reshape(x, (*x.shape[:-2], count * wide))), channels_last(last + 1))

    def unpacked(x: Value, own: int, wide: int) -> Value:
        x = _channels_last(x)
        x = views.narrow(views.reshape(x, (*x.shape[:-1], count, wide)), last + 1, 0, each * own)
        return _channels_first(
            views.narrow(views.reshape(x, (*x.shape[:-2], count * each * own)), last, 0, groups * own)
        )

    def diagonal(w: Value) -> Value:
        w = views.reshape(
            _lengthened(w, 0, count * each * outputs), (count, each, outputs, 1, inputs, math.prod(kernel))
        )
        w = views.reshape(where(is_own, w, 0), (count, each * outputs, each * inputs, *kernel))
        return views.reshape(_lengthened(_lengthened(w, 1, wide_outputs), 2, wide_inputs), wide_filters)

    (a, b), params = node.inputs, {**node.params, "geometry": geometry._replace(groups=count)}
    wide_filters = (count * wide_outputs, wide_inputs, *kernel)
    if each > 1 and node.op is not linear.CONV_FILTER:
        params["packing"] = each, inputs, outputs
    if node.op is linear.CONV:
        return unpacked(node.op(packed(a, inputs, wide_inputs), diagonal(b), **params), outputs, wide_outputs)
    if node.op is linear.CONV_DATA:
        params["shape"] = views.with_axis(image, 1, count * wide_inputs)
        return unpacked(node.op(packed(a, outputs, wide_outputs), diagonal(b), **params), inputs, wide_inputs)
    dw = node.op(packed(a, inputs, wide_inputs), packed(b, outputs, wide_outputs), **{**params, "shape": wide_filters})
    dw = views.reshape(dw, (count, wide_outputs, wide_inputs, math.prod(kernel)))
    dw = views.strided_slice(dw, (0,) * 4, (count, each * outputs, each * inputs, dw.shape[-1]))
    dw = views.reshape(dw, (count, each, outputs, each, inputs, dw.shape[-1]))
    dw = indexing.GATHER(dw, indexing.iota((1, each, 1, 1, 1, 1)), axis=3)
    return views.narrow(views.reshape(dw, (count * each * outputs, *filters[1:])), 0, 0, filters[0])


def round_channels(node: Node, sweep: Sweep) -> Value | None:
    """Tensor cores load 16 bytes of channels at once. For other counts cuDNN takes slow kernels, or pads by itself."""
    (_, (filters, channels, *kernel), _), context = shapes_of(node), sweep.context
    is_dense = node.params["geometry"].groups == 1 and node.inputs[0].dtype in promotion.HALVES
    if not (is_dense and context.strategy.padded_channels and context.strategy.channels_last):
        return None
    k, c = filters + -filters % 8, 4 if channels in (3, 4) and node.op is linear.CONV else channels + -channels % 8
    if (k, c) == (filters, channels) or not costs.is_worth_padding(node, (filters, channels, *kernel)):
        return None

    def padded(x: Value, first: int, second: int) -> Value:
        return views.embed(x, (first, second, *x.shape[2:]), (0,) * x.ndim)

    (a, b), y = node.inputs, node.output
    batch = a.shape[0]
    if node.op is linear.CONV:
        made = node.op(padded(a, batch, c), padded(b, k, c), **node.params)
    elif node.op is linear.CONV_DATA:
        made = node.op(padded(a, batch, k), padded(b, k, c), **{**node.params, "shape": (batch, c, *y.shape[2:])})
    else:
        made = node.op(padded(a, batch, c), padded(b, batch, k), **{**node.params, "shape": (k, c, *kernel)})
    return views.strided_slice(made, (0,) * y.ndim, y.shape)
