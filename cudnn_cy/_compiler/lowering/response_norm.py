"""Local response normalization: cuDNN's fixed-function calls, or else pointwise work on shifted views."""

from __future__ import annotations

import math

from cudnn_cy import bindings as b
from cudnn_cy._compiler import fixed, places
from cudnn_cy._compiler.descriptions import Refused
from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._ir import response_norm
from cudnn_cy._ir.graph import Node
from cudnn_cy._ir.pointwise import cast, widen
from cudnn_cy._ir.response_norm import LRN, LRN_BACKWARD
from cudnn_cy._runtime import normalization_steps

_GRID_LIMIT = 65535


@lowers(LRN, LRN_BACKWARD)
def _group(schedule: Schedule, group: Group) -> None:
    node = group.last
    if node.output.dtype not in ("float16", "float32", "float64"):
        return schedule.replace(node, cast(node.op(*map(widen, node.inputs), **node.params), node.output.dtype))
    try:
        return _fixed(schedule, node)
    except Refused:
        compose = response_norm.composed if node.op is LRN else response_norm.composed_backward
        return schedule.replace(node, *compose(*node.inputs, **node.params))


def _fixed(schedule: Schedule, node: Node) -> None:
    y, size = node.output, node.params["size"]
    shape = (*y.shape[:2], math.prod(y.shape[2:-1]), y.shape[-1])
    if size % 2 == 0:
        raise Refused("its window of even size leans the other way")
    if size > y.shape[1] or max(shape) > _GRID_LIMIT:
        raise Refused("the shape is beyond its kernels")
    operation = b.LRNDescriptor()
    try:
        operation.set(size, node.params["alpha"], node.params["beta"], node.params["k"])
    except b.CudnnError as error:
        raise Refused(str(error)) from None
    result = schedule.allocate(y)
    schedule.fixed(
        [node],
        {y: result},
        function="cudnnLRNCrossChannelForward" if node.op is LRN else "cudnnLRNCrossChannelBackward",
        step=normalization_steps.ResponseNorm if node.op is LRN else normalization_steps.ResponseNormBackward,
        operands=[result, *(schedule.dense(schedule.places[value]) for value in node.inputs)],
        descriptors=[fixed.tensor(y.dtype, shape, places.dense_strides(shape)), operation],
        is_double=y.dtype == "float64",
    )
