"""Softmax: cuDNN's fixed-function calls, on any dense layout seen as (outer, axis, inner)."""

from __future__ import annotations

import math

from cudnn_cy import bindings as b
from cudnn_cy._compiler import fixed, places
from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._ir import softmax
from cudnn_cy._ir.pointwise import cast, widen
from cudnn_cy._runtime import layer_steps

_TYPES = ("float16", "float32", "float64")


@lowers(softmax.SOFTMAX, softmax.SOFTMAX_BACKWARD)
def _group(schedule: Schedule, group: Group) -> None:
    node = group.last
    y, forward = node.output, node.op is softmax.SOFTMAX
    if y.size >= places.INDEX_LIMIT:
        compose = softmax.composed if forward else softmax.composed_backward
        return schedule.replace(node, compose(*node.inputs, **node.params))
    if y.dtype not in _TYPES:
        return schedule.replace(node, cast(node.op(*map(widen, node.inputs), **node.params), y.dtype))
    order = schedule.places[node.inputs[0]].order
    sizes, position = [y.shape[axis] for axis in order], order.index(node.params["axis"])
    shape = (math.prod(sizes[:position]), sizes[position], math.prod(sizes[position + 1 :]), 1)
    result = schedule.allocate(y, order)
    return schedule.fixed(
        [node],
        {y: result},
        function="cudnnSoftmaxForward" if forward else "cudnnSoftmaxBackward",
        step=layer_steps.Softmax if forward else layer_steps.SoftmaxBackward,
        operands=[result, *(schedule.dense(schedule.places[x], order) for x in node.inputs)],
        descriptors=[fixed.tensor(y.dtype, shape, places.dense_strides(shape))],
        integers=[
            b.SoftmaxAlgorithm.LOG if node.name.startswith("log") else b.SoftmaxAlgorithm.ACCURATE,
            b.SoftmaxMode.INSTANCE if shape[2] == 1 else b.SoftmaxMode.CHANNEL,
        ],
        is_double=y.dtype == "float64",
    )
