"""The CTC loss: cuDNN's call for float32 and short labels, and otherwise the recursion, unrolled."""

from __future__ import annotations

import math

import numpy as np

from cudnn_cy import bindings as b
from cudnn_cy._compiler import places
from cudnn_cy._compiler.context import Context, Refused
from cudnn_cy._compiler.cudnn import fixed
from cudnn_cy._compiler.cudnn.calls import add_fixed
from cudnn_cy._compiler.lowering import Lowering
from cudnn_cy._ir import ctc, tables
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import cat, narrow, reshape
from cudnn_cy._runtime import layer_steps

_LONGEST = 255  # labels of one sequence, for the deterministic algorithm
_LEAST_DECLARED = 8  # told of fewer than five labels, cuDNN writes beyond the shared memory that it takes
_FLOOR = -80.0  # of a log probability: cuDNN takes its exponential, and gives inf and NaN if that underflows


def _concatenated(labels: Value, lengths: Value) -> Value:
    starts, slot = ctc.starts_of(lengths), ctc.columns(labels.size, labels.dtype)
    # A slot lies behind the padding of every sequence that has ended before it.
    skipped = reduce("sum", where(pointwise("ge", slot, starts + lengths), labels.shape[1] - lengths, 0), [0])
    return ctc.pick(labels, slot + skipped)


def through_packed(
    x: Value, labels: Value, input_lengths: Value, label_lengths: Value, blank: int, context: Context
) -> tuple[Value, Value] | None:
    """The results of CTC from cuDNN's call, or None where that cannot run.

    It undoes cuDNN's softmax, and mends the 0 that cuDNN gives for no labels and for more than fit the input.
    """
    classes, longest = x.shape[2], labels.shape[1]
    if x.dtype != "float32" or longest > _LONGEST or classes == 1:
        return None

    def rotated(scores: Value, by: int) -> Value:
        return cat([narrow(scores, 2, by, classes - by), narrow(scores, 2, 0, by)], 2)

    repeats = pointwise("eq", labels, ctc.shifted(labels, 1))
    needed = where(pointwise("lt", ctc.columns(longest, x.dtype), label_lengths), cast(repeats, x.dtype) + 1, 0)
    fits = pointwise("le", reduce("sum", needed, [1]), input_lengths)
    labels = where(pointwise("lt", labels, blank), labels + (classes - blank), labels - blank) if blank else labels
    sizes = [label_lengths, pointwise("maximum", input_lengths, 1)]
    integers = [cast(value, "int32") for value in (_concatenated(labels, label_lengths), *sizes)]
    total = ctc.log_sum_exp(x, 2)
    scores = pointwise("maximum", x - total, _FLOOR)
    loss, gradient = ctc.PACKED_CTC.apply(rotated(scores, blank), *integers, longest=longest)
    if context.refusal(loss.node):
        return None

    is_empty = pointwise("eq", label_lengths, 0)
    rest = where(ctc.is_within(x, input_lengths), where(is_empty, narrow(x, 2, blank, 1), total), 0)
    loss = where(is_empty, 0, loss) - reshape(reduce("sum", rest, [0]), loss.shape)
    is_blank = tables.along(np.arange(classes) == blank, 2, 3, x.dtype)
    occupancy = where(is_empty, is_blank, pointwise("exp", x - total) - rotated(gradient, classes - blank))
    return where(fits, loss, math.inf), pointwise("exp", x) - occupancy


def lower(lowering: Lowering, node: Node) -> None:
    shape, algorithm = node.inputs[0].shape, b.CTCLossAlgo.DETERMINISTIC
    if node.inputs[0].size >= places.INDEX_LIMIT:
        raise Refused("its fixed-function call takes arrays of fewer than 2**31 elements")
    scores, loss = b.TensorDescriptor(), b.CTCLossDescriptor()
    scores.set_nd(b.DataType.FLOAT, shape, places.dense_strides(shape))
    longest = max(node.params["longest"], _LEAST_DECLARED)
    loss.set_v8(b.DataType.FLOAT, b.LossNormalizationMode.SOFTMAX, fixed.PROPAGATE_NAN, longest)
    workspace = 0  # only a handle can tell
    if handle := lowering.target.graph_attributes().get("handle"):
        try:
            workspace = b.get_ctc_loss_workspace_size_v8(handle, algorithm, loss, scores, scores)
        except b.CudnnError as error:
            raise Refused(str(error)) from None
    results = {value: lowering.places[value] for value in node.outputs}
    add_fixed(
        lowering,
        node,
        results,
        workspace,
        function="cudnnCTCLoss_v8",
        launch=layer_steps.CTCLoss,
        operands=[*results.values(), *(lowering.dense(lowering.places[value]) for value in node.inputs)],
        descriptors=[scores, loss],
        integers=[algorithm],
    )
