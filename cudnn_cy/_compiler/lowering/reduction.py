"""Reductions: cudnnReduceTensor for floats, and for the rest a tree of pointwise steps."""

from __future__ import annotations

from cudnn_cy import bindings as b
from cudnn_cy._compiler import fixed, places
from cudnn_cy._compiler.descriptions import Refused, data_type
from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._core import dtypes
from cudnn_cy._ir import promotion, views
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._ir.pointwise import cast, pointwise
from cudnn_cy._ir.reduction import REDUCE, reduce
from cudnn_cy._runtime import tensor_steps

_OPERATORS = {"sum": "ADD", "mean": "AVG", "prod": "MUL", "amax": "MAX", "amin": "MIN", "abs_max": "AMAX"}
_OPERATORS |= {"norm1": "NORM1", "norm2": "NORM2"}
_PAIRWISE = {"prod": "mul", "amax": "maximum", "abs_max": "maximum", "amin": "minimum"}


@lowers(REDUCE)
def _group(schedule: Schedule, group: Group) -> None:
    node = group.last
    (x,), y = node.inputs, node.output
    wide = promotion.promote(x.dtype, y.dtype)
    if dtypes.is_floating(wide) and (x.dtype != y.dtype or wide not in ("float16", "float32", "float64")):
        wide = promotion.accumulator(wide)
        return schedule.replace(node, cast(reduce(node.name, cast(x, wide), node.params["axes"]), y.dtype))
    if dtypes.is_floating(wide):
        try:
            return _fixed(schedule, node)
        except Refused:
            pass
    return schedule.replace(node, _tree(node))


def _fixed(schedule: Schedule, node: Node) -> None:
    source = schedule.places[node.inputs[0]]
    order = source.order
    x, y = schedule.dense(source, order), schedule.allocate(node.output, order)
    sizes, (reading, writing) = places.collapse(x.shape, [x.strides, y.broadcast(x.shape).strides], order)
    descriptors = [fixed.walked(x.dtype, sizes, reading), fixed.walked(y.dtype, sizes, writing)]
    operation = b.ReduceTensorDescriptor()
    operator, compute = b.ReduceTensorOp[_OPERATORS[node.name]], data_type(promotion.accumulator(x.dtype))
    operation.set(operator, compute, fixed.PROPAGATE_NAN, b.ReduceTensorIndices.NO_INDICES, b.IndicesType(0))
    workspace = 0  # only a handle can tell
    if handle := schedule.target.graph_attributes().get("handle"):
        try:
            workspace = b.get_reduction_workspace_size(handle, operation, *descriptors)
        except b.CudnnError as error:
            raise Refused(str(error)) from None
    schedule.fixed(
        [node],
        {node.output: y},
        workspace,
        function="cudnnReduceTensor",
        step=tensor_steps.Reduce,
        operands=[x, y],
        descriptors=[*descriptors, operation],
        is_double=x.dtype == "float64",
    )


def _tree(node: Node) -> Value:
    """Combines the two halves of each axis until one element is left. It is exact for integers of any size."""
    x, y, mode = node.inputs[0], node.output, node.name
    count, combine = x.size // y.size, _PAIRWISE.get(mode, "add")
    if combine in ("add", "mul"):
        x = cast(x, promotion.accumulator(y.dtype))
    if mode in ("abs_max", "norm1", "norm2"):
        x = x * x if mode == "norm2" else pointwise("abs", x)
    for axis in node.params["axes"]:
        odd = []
        while (size := x.shape[axis]) > 1:
            odd += [views.narrow(x, axis, size - 1, 1)] * (size % 2)
            x = pointwise(combine, views.narrow(x, axis, 0, size // 2), views.narrow(x, axis, size // 2, size // 2))
        for part in odd:
            x = pointwise(combine, x, part)
    return cast(pointwise("sqrt", x) if mode == "norm2" else x / count if mode == "mean" else x, y.dtype)
