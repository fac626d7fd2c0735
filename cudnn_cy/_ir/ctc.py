"""The connectionist temporal classification loss."""

from __future__ import annotations

import math

import numpy as np

from cudnn_cy._ir import sampling, tables
from cudnn_cy._ir.graph import Node, Primitive, Value
from cudnn_cy._ir.pointwise import pointwise, where
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import reshape

# Log probabilities (T, N, C), labels (N, S), and the lengths of the inputs and of the labels as (N, 1): all of one
# dtype, float32 or float64, and in range. It gives the losses (N, 1) and their gradient as PyTorch defines it, which
# has a meaning only within an input's length and where the loss is finite.
CTC = Primitive("ctc_loss", lambda x, *_, blank, zero_infinity: [((x.shape[1], 1), x.dtype), (x.shape, x.dtype)])


def columns(count: int, dtype: str) -> Value:
    return tables.along(np.arange(count), 1, 2, dtype)


def is_within(x: Value, lengths: Value) -> Value:
    """(T, N, 1): whether a frame belongs to its input."""
    return pointwise("lt", tables.along(np.arange(x.shape[0]), 0, 3, x.dtype), lengths)


def starts_of(lengths: Value) -> Value:
    """Where each sequence begins when they are concatenated, as (N, 1)."""
    batch = lengths.shape[0]
    order = columns(batch, lengths.dtype)
    earlier = pointwise("lt", order, reshape(order, (batch, 1)))
    return reduce("sum", where(earlier, reshape(lengths, (1, batch)), 0), [1])


def pick(x: Value, positions: Value) -> Value:
    """Elements of the flattened `x`, and 0 for positions outside it."""
    picked = sampling.gather(reshape(x, (1, 1, x.size)), reshape(positions, (1, positions.size)))
    return reshape(picked, positions.shape)


@CTC.gradient
def _(node: Node, dloss: Value | None, dgradient: Value | None) -> list[Value | None]:
    if dgradient is not None or dloss is None:
        raise NotImplementedError("ctc_loss has no second derivative")
    (x, _, input_lengths, _), (loss, gradient) = node.inputs, node.outputs
    dx = where(pointwise("eq", loss, math.inf), 0.0 if node.params["zero_infinity"] else math.nan, gradient * dloss)
    return [where(is_within(x, input_lengths), dx, 0), None, None, None]
