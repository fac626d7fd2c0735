"""A convolution by the fixed-function algorithm that `options(engine=)` names."""

from __future__ import annotations

from cudnn_cy import bindings as b
from cudnn_cy._compiler.context import Refused
from cudnn_cy._compiler.cudnn import fixed
from cudnn_cy._compiler.cudnn.calls import add_fixed
from cudnn_cy._compiler.cudnn.descriptions import data_type
from cudnn_cy._compiler.lowering import Lowering
from cudnn_cy._compiler.places import Order, Place, channels_last, row_major
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._ir import linear, promotion
from cudnn_cy._ir.graph import Node
from cudnn_cy._runtime import convolution_steps

# The enum, the C function, the step, the query for workspace, and which of (operand, operand, result) is the filter.
_DIRECTIONS = {
    linear.CONV: (b.ConvolutionFwdAlgo, "Forward", convolution_steps.Forward, "forward", 1),
    linear.CONV_DATA: (b.ConvolutionBwdDataAlgo, "BackwardData", convolution_steps.BackwardData, "backward_data", 1),
    linear.CONV_FILTER: (
        b.ConvolutionBwdFilterAlgo,
        "BackwardFilter",
        convolution_steps.BackwardFilter,
        "backward_filter",
        2,
    ),
}
_ATOMIC = (b.ConvolutionBwdDataAlgo.ALGO_0, b.ConvolutionBwdFilterAlgo.ALGO_0, b.ConvolutionBwdFilterAlgo.ALGO_3)


def is_forced(node: Node, policy: Policy) -> bool:
    """An algorithm of another direction says nothing about this one."""
    return node.op in _DIRECTIONS and isinstance(policy.engine, _DIRECTIONS[node.op][0])


def lower(lowering: Lowering, node: Node, order: Order) -> None:
    _, function, step, query, filter_index = _DIRECTIONS[node.op]
    algorithm, geometry, dtype = lowering.policy.engine, node.params["geometry"], node.inputs[0].dtype
    assert algorithm is not None
    if geometry.before != geometry.after or dtype not in fixed.FLOATS or node.output.dtype != dtype:
        raise Refused(f"{algorithm!r} takes even padding and one float type throughout")
    if lowering.policy.deterministic and any(algorithm is each for each in _ATOMIC):
        raise Refused(f"{algorithm!r} is not deterministic")
    operands = [
        *(lowering.dense(lowering.places[x], order) for x in node.inputs),
        lowering.places[node.output],
    ]
    extra = (1,) * (node.output.ndim == 3)
    is_last = order[1] != 1

    def descriptor(index: int, place: Place) -> b.Descriptor:
        shape, strides = place.shape + extra, place.strides + extra
        if index != filter_index:
            return fixed.tensor(dtype, shape, strides, (channels_last if is_last else row_major)(len(shape)))
        made = b.FilterDescriptor()
        made.set_nd(data_type(dtype), b.TensorFormat.NHWC if is_last else b.TensorFormat.NCHW, shape)
        return made

    try:
        first, second, result = (descriptor(index, place) for index, place in enumerate(operands))
        convolution = b.ConvolutionDescriptor()
        mode = b.ConvolutionMode.CONVOLUTION if geometry.flip else b.ConvolutionMode.CROSS_CORRELATION
        sizes = geometry.before + (0,) * len(extra), geometry.stride + extra, geometry.dilation + extra
        convolution.set_nd(*sizes, mode, data_type(promotion.accumulator(dtype)))
        convolution.set_group_count(geometry.groups)
        exact = dtype == "float32" and not lowering.policy.allow_tf32
        convolution.set_math_type(b.MathType.FMA_MATH if exact else b.MathType.TENSOR_OP_MATH)
        workspace = 0  # only a handle can tell
        if handle := lowering.target.graph_attributes().get("handle"):
            pair = (second, first) if node.op is linear.CONV_DATA else (first, second)
            workspace = getattr(b, f"get_convolution_{query}_workspace_size")(
                handle, *pair, convolution, result, algorithm
            )
    except b.CudnnError as error:
        raise Refused(f"{algorithm!r} refuses it: {error}") from None
    add_fixed(
        lowering,
        node,
        {node.output: operands[2]},
        workspace,
        function=f"cudnnConvolution{function} {getattr(algorithm, 'name', algorithm)}",
        launch=step,
        operands=operands,
        descriptors=[first, second, result, convolution],
        integers=[algorithm],
        is_double=dtype == "float64",
    )
