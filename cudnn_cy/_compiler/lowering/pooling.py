"""Pooling: cuDNN's fixed-function calls in either image layout. Dilated windows are first laid side by side."""

from __future__ import annotations

import math

from cudnn_cy import bindings as b
from cudnn_cy._compiler import fixed, layouts, places
from cudnn_cy._compiler.descriptions import Refused
from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.places import Order
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._ir import pooling
from cudnn_cy._ir.graph import Node, Shape
from cudnn_cy._ir.pointwise import cast, widen
from cudnn_cy._ir.pooling import POOL, POOL_BACKWARD
from cudnn_cy._runtime import layer_steps

_TYPES = ("float16", "float32", "float64")

layouts.RULES.update(dict.fromkeys((POOL, POOL_BACKWARD), lambda node, operands: layouts.image_order(*operands)))


@lowers(POOL, POOL_BACKWARD)
def _group(schedule: Schedule, group: Group) -> None:
    node = group.last
    y, windows = node.output, node.params["windows"]
    if max(windows.dilation) == 1:
        if y.dtype not in _TYPES:
            return schedule.replace(node, cast(node.op(*map(widen, node.inputs), **node.params), y.dtype))
        try:
            return _fixed(schedule, node)
        except Refused:
            pass
    elif node.name == "max_pool":
        elements = pooling.unfold(node.inputs[0], windows, -math.inf)
        return schedule.replace(node, pooling.max_pool(elements, windows.side_by_side()))
    compose = pooling.composed if node.op is POOL else pooling.composed_backward
    return schedule.replace(node, compose(*node.inputs, **node.params))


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
    y, forward = node.output, node.op is POOL
    sources = [schedule.places[value] for value in node.inputs]
    order = layouts.image_order(*sources)
    if node.name == "avg_pool_backward" and math.prod(sources[0].shape[2:]) == 1 and schedule.prefers_channels_last:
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
