"""Softmax: cuDNN's fixed-function calls, on any dense layout seen as (outer, axis, inner)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cudnn_cy import bindings as b
from cudnn_cy._compiler import fixed, places
from cudnn_cy._compiler.descriptions import Refused
from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._ir import softmax, views
from cudnn_cy._ir.graph import Node, Shape, Value
from cudnn_cy._ir.pointwise import cast, widen
from cudnn_cy._runtime import layer_steps

# cuDNN fills a shorter row up to a power of two, with the lowest float32 instead of -inf.
SHORT_ROW = 512


@lowers(softmax.SOFTMAX, softmax.SOFTMAX_BACKWARD)
def _group(schedule: Schedule, group: Group) -> None:
    node = group.last
    y, forward = node.output, node.op is softmax.SOFTMAX
    if y.dtype not in fixed.FLOATS:
        return schedule.replace(node, cast(node.op(*map(widen, node.inputs), **node.params), y.dtype))
    _, length, inner, _ = _seen_shape(node, schedule.places[node.inputs[0]].order)
    if node.name == "softmax" and y.dtype != "float64" and inner == 1 and length < SHORT_ROW and length.bit_count() > 1:
        axis = node.params["axis"]
        shape = views.with_axis(y.shape, axis, 1 << length.bit_length())
        filled = views.embed(node.inputs[0], shape, (0,) * y.ndim, fill=-math.inf)
        return schedule.replace(node, views.narrow(softmax.softmax(filled, axis), axis, 0, length))
    try:
        _fixed(schedule, node, [schedule.places[x] for x in node.inputs])
    except Refused:
        compose: Callable[..., Value] = softmax.composed if forward else softmax.composed_backward
        return schedule.replace(node, compose(*node.inputs, **node.params))
    if node.name == "log_softmax" and y.dtype != "float16":
        # cuDNN rounds max + log(sum) before it subtracts them. A second pass takes out what that adds to a row.
        _fixed(schedule, node, [schedule.places[y]])
    return None


def _seen_shape(node: Node, order: places.Order) -> Shape:
    sizes, position = [node.output.shape[axis] for axis in order], order.index(node.params["axis"])
    return math.prod(sizes[:position]), sizes[position], math.prod(sizes[position + 1 :]), 1


def _fixed(schedule: Schedule, node: Node, operands: Sequence[places.Place]) -> None:
    y, forward, order = node.output, node.op is softmax.SOFTMAX, operands[0].order
    shape, result = _seen_shape(node, order), schedule.allocate(y, order)
    schedule.fixed(
        [node],
        {y: result},
        function="cudnnSoftmaxForward" if forward else "cudnnSoftmaxBackward",
        step=layer_steps.Softmax if forward else layer_steps.SoftmaxBackward,
        operands=[result, *(schedule.dense(x, order) for x in operands)],
        descriptors=[fixed.tensor(y.dtype, shape, places.dense_strides(shape))],
        integers=[
            b.SoftmaxAlgorithm.LOG if node.name.startswith("log") else b.SoftmaxAlgorithm.ACCURATE,
            b.SoftmaxMode.INSTANCE if shape[2] == 1 else b.SoftmaxMode.CHANNEL,
        ],
        is_double=y.dtype == "float64",
    )
