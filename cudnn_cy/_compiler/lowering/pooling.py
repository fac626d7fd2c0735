"""Pooling: cuDNN's fixed-function calls in either image layout. Dilated windows are first laid side by side."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

from cudnn_cy import bindings as b
from cudnn_cy._compiler import fixed, layouts, places
from cudnn_cy._compiler.descriptions import Refused
from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.places import Order
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._ir import pooling, views
from cudnn_cy._ir.graph import Node, Shape, Value
from cudnn_cy._ir.pointwise import cast, pointwise, where, widen
from cudnn_cy._ir.pooling import FINITE_MAX_POOL, POOL, POOL_BACKWARD
from cudnn_cy._runtime import layer_steps

# The lowest finite number of each type, and the next.
_LOWEST = {
    dtype: (-math.ldexp(2 - 2.0**-bits, exponent), -math.ldexp(2 - 2.0 ** (1 - bits), exponent))
    for dtype, (bits, exponent) in zip(fixed.FLOATS, ((10, 15), (7, 127), (23, 127), (52, 1023)), strict=True)
}
_NEVER_MINUS_INFINITY = ("relu", "abs", "exp", "sigmoid", "tanh", "softmax")

layouts.RULES.update(dict.fromkeys((POOL, POOL_BACKWARD), lambda node, operands: layouts.image_order(*operands)))


@lowers(POOL, FINITE_MAX_POOL, POOL_BACKWARD)
def _group(schedule: Schedule, group: Group) -> None:
    node = group.last
    x, y, windows = node.inputs[0], node.output, node.params["windows"]
    if y.dtype not in fixed.FLOATS:
        return schedule.replace(node, cast(node.op(*map(widen, node.inputs), **node.params), y.dtype))
    if node.op is POOL and node.name == "max_pool" and _may_hold_minus_infinity(x):
        return schedule.replace(node, _with_infinite_maxima(x, windows))
    if max(windows.dilation) == 1:
        with suppress(Refused):
            return _fixed(schedule, node)
    elif node.name == "max_pool":
        elements = pooling.unfold(x, windows, -math.inf)
        return schedule.replace(node, pooling.finite_max_pool(elements, windows.side_by_side()))
    compose: Callable[..., Value] = pooling.composed_backward if node.op is POOL_BACKWARD else pooling.composed
    return schedule.replace(node, compose(*node.inputs, **node.params))


def _may_hold_minus_infinity(x: Value) -> bool:
    while x.op in (*views.VIEWS, views.ARRANGE) or x.node.name in ("cast", "max_pool"):
        x = x.node.inputs[0]
    return x.node.name not in _NEVER_MINUS_INFINITY


def _with_infinite_maxima(x: Value, windows: pooling.Windows) -> Value:
    """cuDNN starts each window from the lowest finite number, so an element of just that value is moved meanwhile."""
    lowest, beside = _LOWEST[x.dtype]
    y = pooling.finite_max_pool(where(pointwise("eq", x, lowest), beside, x), windows)
    return where(pointwise("eq", y, lowest), -math.inf, where(pointwise("eq", y, beside), lowest, y))


def _image(dtype: str, shape: Shape, order: Order) -> b.TensorDescriptor:
    """One spatial axis gets a second after it."""
    if len(shape) == 3:
        shape, order = (*shape, 1), (0, 1, 2, 3) if order[1] == 1 else places.channels_last(4)
    return fixed.tensor(dtype, shape, places.dense_strides(shape, order), order)


def _descriptor(node: Node) -> b.PoolingDescriptor:
    windows = node.params["windows"]
    if node.name.startswith("max"):
        mode = b.PoolingMode.MAX_DETERMINISTIC
    elif node.params["padded"]:
        mode = b.PoolingMode.AVERAGE_COUNT_INCLUDE_PADDING
    else:
        mode = b.PoolingMode.AVERAGE_COUNT_EXCLUDE_PADDING
    extra = int(len(windows.size) == 1)
    size, padding, stride = windows.size + (1,) * extra, windows.padding + (0,) * extra, windows.stride + (1,) * extra
    descriptor = b.PoolingDescriptor()
    descriptor.set_nd(mode, fixed.PROPAGATE_NAN, size, padding, stride)
    return descriptor


def _fixed(schedule: Schedule, node: Node) -> None:
    y, forward = node.output, node.op is not POOL_BACKWARD
    sources = [schedule.places[value] for value in node.inputs]
    order = layouts.image_order(*sources)
    if node.name == "avg_pool_backward" and math.prod(sources[0].shape[2:]) == 1 and schedule.strategy.channels_last:
        order = places.channels_last(y.ndim)  # the gradient of a global average shows no layout of its own
    whole, pooled = (sources[0].shape, y.shape) if forward else (y.shape, sources[0].shape)
    descriptors = [_image(y.dtype, whole, order), _image(y.dtype, pooled, order), _descriptor(node)]
    result = schedule.allocate(y, order)
    operands = [result, *(schedule.dense(source, order) for source in sources)]
    if node.name == "avg_pool_backward":  # cuDNN wants addresses for x and y, and reads neither
        operands += operands
    schedule.fixed(
        [node],
        {y: result},
        function="cudnnPoolingForward" if forward else "cudnnPoolingBackward",
        step=layer_steps.Pool if forward else layer_steps.PoolBackward,
        operands=operands,
        descriptors=descriptors,
        is_double=y.dtype == "float64",
    )
