"""Batch norm in training, perhaps an addition, and a ReLU as one primitive; and their gradient as another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cudnn_cy._ir import leaves, views
from cudnn_cy._ir.gradients import backward_apart
from cudnn_cy._ir.graph import Node, Primitive, Shape, Value
from cudnn_cy._ir.normalization import NORM, NORM_BACKWARD, Types
from cudnn_cy._ir.pointwise import GRADIENTS, POINTWISE, cast, pointwise
from cudnn_cy._ir.reduction import reduce

# One bit for each element, set where it is positive: in channels-last order, and from the lowest bit of each byte up.
SIGN_BITS = Primitive("sign_bits", lambda y: [((y.size // 8,), "uint8")], saved=True)


def _forward_types(*inputs: Value, mode: str, **params: Any) -> Types:
    operands, _ = split(inputs, mode)
    return [*NORM.shape_rule(*operands, **params), *SIGN_BITS.shape_rule(inputs[0])]


# The operands of NORM, then the addend if `mode` is batch_norm_add_relu -> the results of NORM, then SIGN_BITS of y.
# Only the compiler makes it, after every gradient has been taken.
NORM_RELU = Primitive("norm_relu", _forward_types)
# (dy, y, its SIGN_BITS, x, scale, mean, 1 / deviation) -> the gradient before the ReLU, then those of NORM_BACKWARD.
NORM_RELU_BACKWARD = Primitive(
    "norm_relu_backward",
    lambda dy, y, bits, *others, mode, axes: [(y.shape, y.dtype), *NORM_BACKWARD.shape_rule(dy, *others)],
)


class Chain(NamedTuple):
    norm: Node
    add: Node | None
    addend: Value | None


def chains_to(value: Value) -> list[Chain]:
    """The ways in which `value` is a batch norm, or one plus an array like it. The latest norm comes first."""
    node = value.node
    found: list[tuple[Value, Node | None, Value | None]] = [(value, None, None)]
    if node.op is POINTWISE and node.name == "add":
        a, b = sorted(node.inputs, key=lambda operand: -operand.node.serial)
        found = [(a, node, b), (b, node, a)] if (a.shape, a.dtype) == (b.shape, b.dtype) and a is not b else []
    return [Chain(y.node, add, other) for y, add, other in found if _is_fusible(y)]


def _is_fusible(y: Value) -> bool:
    """cuDNN's engine takes channels sixteen bytes at a time, and the bits fill whole bytes."""
    if y.op is not NORM or y.node.name != "batch_norm" or y is not y.node.output:
        return False
    return y.dtype in ("float16", "bfloat16", "float32") and y.shape[1] % 8 == 0


def split(inputs: Sequence[Value], mode: str) -> tuple[Sequence[Value], Value | None]:
    """The operands of a NORM_RELU as those of its norm, and its addend."""
    return (inputs[:-1], inputs[-1]) if mode == "batch_norm_add_relu" else (inputs, None)


def composed(*inputs: Value, mode: str, **params: Any) -> list[Value]:
    """The results of NORM_RELU."""
    operands, addend = split(inputs, mode)
    y, *statistics = NORM.apply(*operands, mode="batch_norm", **params)
    y = pointwise("relu", y if addend is None else y + addend)
    return [y, *statistics, SIGN_BITS(y)]


def composed_backward(dy: Value, y: Value, bits: Value, *others: Value, mode: str, axes: Shape) -> list[Value]:
    """The results of NORM_RELU_BACKWARD."""
    passed = pointwise("relu_backward", y, dy)
    return [passed, *NORM_BACKWARD.apply(passed, *others, mode="batch_norm_backward", axes=axes)]


def composed_bits(y: Value) -> Value:
    """The result of SIGN_BITS."""
    rows = views.reshape(views.permute(y, (0, *range(2, y.ndim), 1)), (y.size // 8, 8))
    weights = leaves.constant(2 ** np.arange(8, dtype=np.float32))
    return views.reshape(cast(reduce("sum", pointwise("gt", rows, 0) * weights, [1]), "uint8"), (y.size // 8,))


_plain_relu_gradient = GRADIENTS["relu"]


def _relu_gradient(x: Value, dy: Value, y: Value, **others: Any) -> Sequence[Value | None]:
    """It is fused here, not by a rewrite: the forward program must be told to keep the bits, and may be compiled apart.

    The norm's rule takes its gradients from this node, if no other gradient has joined on the way.
    """
    for norm, _, _ in chains_to(x):
        operands = (dy, y, SIGN_BITS(y), *norm.inputs[:2], *norm.outputs[1:3])
        return [NORM_RELU_BACKWARD(*operands, mode="relu_batch_norm_backward", axes=norm.params["axes"])]
    return _plain_relu_gradient(x, dy=dy, y=y, **others)


GRADIENTS["relu"] = _relu_gradient
NORM_RELU_BACKWARD.gradient(lambda node, *cotangents: backward_apart(composed_backward, node, cotangents))
