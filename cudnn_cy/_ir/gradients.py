"""Reverse-mode differentiation: the backward graph is made of the same primitives as any other."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cudnn_cy._core import dtypes
from cudnn_cy._ir.graph import Node, Value, ancestors
from cudnn_cy._ir.pointwise import cast
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import RESHAPE, broadcast_to, full, reshape, with_rank


def backward(outputs: Sequence[Value], cotangents: Sequence[Value | None], wrt: Sequence[Value]) -> list[Value]:
    """The gradient of each of `wrt`, which are taken as independent: what they were computed from is not visited."""
    sources = set(wrt)
    nodes = ancestors(outputs, stop=sources.__contains__)
    varying = {value for value in wrt if dtypes.is_floating(value.dtype)}
    for node in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(value for value in node.outputs if dtypes.is_floating(value.dtype))
    totals: dict[Value, Value] = {}

    def add(value: Value, gradient: Value | None) -> None:
        if gradient is not None and value in varying:
            gradient = _fitted(gradient, value)
            totals[value] = totals[value] + gradient if value in totals else gradient

    for output, cotangent in zip(outputs, cotangents, strict=True):
        add(output, cotangent)
    for node in reversed(nodes):
        arriving = [None if value in sources else totals.get(value) for value in node.outputs]
        if any(gradient is not None for gradient in arriving):
            if node.op.gradient_rule is None:
                raise NotImplementedError(f"{node.name} has no gradient")
            for value, gradient in zip(node.inputs, node.op.gradient_rule(node, *arriving), strict=True):
                add(value, gradient)
    return [totals[value] if value in totals else full(value.shape, 0, value.dtype) for value in wrt]


def backward_apart(
    composed: Callable[..., Sequence[Value]], node: Node, cotangents: Sequence[Value | None]
) -> list[Value]:
    """A gradient rule for a node whose results are `composed(*operands, **parameters)`."""
    apart = [RESHAPE(value, shape=value.shape) for value in node.inputs]  # one value may be two of the operands
    return backward(composed(*apart, **node.params), cotangents, apart)


def _fitted(gradient: Value, value: Value) -> Value:
    """`gradient` in the shape and dtype of `value`: summed where that was broadcast, and spread where reduced."""
    rank = max(gradient.ndim, value.ndim)
    gradient, shape = with_rank(gradient, rank), (1,) * (rank - value.ndim) + value.shape
    summed = reduce("sum", gradient, [axis for axis in range(rank) if shape[axis] == 1])
    return reshape(broadcast_to(cast(summed, value.dtype), shape), value.shape)
