"""The connectionist temporal classification loss."""

from __future__ import annotations

import math

import numpy as np

from cudnn_cy._ir import sampling, tables
from cudnn_cy._ir.graph import Node, Primitive, Value
from cudnn_cy._ir.linear import matmul
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import broadcast_to, cat, embed, narrow, permute, reshape

# Log probabilities (T, N, C), labels (N, S), and the lengths of the inputs and of the labels as (N, 1): all of one
# dtype, float32 or float64, and in range. It gives the losses (N, 1) and their gradient as PyTorch defines it, which
# has a meaning only within an input's length and where the loss is finite.
CTC = Primitive("ctc_loss", lambda x, *_, blank, zero_infinity: [((x.shape[1], 1), x.dtype), (x.shape, x.dtype)])
# cuDNN's form: a softmax of the scores comes first, the blank is 0, and labels are concatenated and, like the lengths,
# int32. Each has at most `longest`.
PACKED_CTC = Primitive("packed_ctc_loss", lambda x, *_, longest: [((x.shape[1], 1), x.dtype), (x.shape, x.dtype)])

_LOWEST = -1e30  # a shift for a sum of exponentials that never makes inf - inf


def columns(count: int, dtype: str) -> Value:
    return tables.along(np.arange(count), 1, 2, dtype)


def is_within(x: Value, lengths: Value) -> Value:
    """(T, N, 1): whether a frame belongs to its input."""
    return pointwise("lt", tables.along(np.arange(x.shape[0]), 0, 3, x.dtype), lengths)


def shifted(x: Value, by: int, fill: float = -math.inf) -> Value:
    """A matrix moved to the right."""
    kept = max(x.shape[1] - abs(by), 0)
    return embed(narrow(x, 1, max(-by, 0), kept), x.shape, (0, max(by, 0)), fill=fill)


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


def log_sum_exp(x: Value, axis: int) -> Value:
    top = pointwise("maximum", reduce("amax", x, [axis]), _LOWEST)
    return pointwise("log", reduce("sum", pointwise("exp", x - top), [axis])) + top


def _log_add(a: Value, b: Value, c: Value) -> Value:
    top = pointwise("maximum", pointwise("maximum", a, b), pointwise("maximum", c, _LOWEST))
    return pointwise("log", pointwise("exp", a - top) + pointwise("exp", b - top) + pointwise("exp", c - top)) + top


def composed(x: Value, labels: Value, input_lengths: Value, label_lengths: Value, blank: int) -> tuple[Value, Value]:
    """The forward-backward algorithm, a frame at a time, over the labels with a blank before and after each."""
    (frames, batch, classes), states = x.shape, 2 * labels.shape[1] + 1
    symbols, state = embed(labels, (batch, states), (0, 1), (1, 2), fill=blank), columns(states, x.dtype)
    emissions, within = sampling.gather(permute(x, (1, 0, 2)), symbols), is_within(x, input_lengths)

    def allowed(condition: Value) -> Value:
        return cast(where(condition, 0.0, -math.inf), x.dtype)

    def frame(t: int) -> tuple[Value, Value]:
        return reshape(narrow(emissions, 1, t, 1), symbols.shape), reshape(narrow(within, 0, t, 1), (batch, 1))

    skip = allowed(pointwise("ne", symbols, shifted(symbols, 2, blank)))
    alphas = [broadcast_to(allowed(pointwise("eq", state, 0)), symbols.shape)]
    for t in range(frames):
        (emission, active), alpha = frame(t), alphas[-1]
        alphas.append(where(active, _log_add(alpha, shifted(alpha, 1), shifted(alpha, 2) + skip) + emission, alpha))
    betas = [allowed(pointwise("lt", pointwise("abs", state + 0.5 - 2 * label_lengths), 1))]  # the last two states
    for t in range(frames - 1, 0, -1):
        emission, active = frame(t)
        ahead = betas[-1] + emission
        betas.append(where(active, _log_add(ahead, shifted(ahead, -1), shifted(ahead + skip, -2)), betas[-1]))
    loss = -log_sum_exp(alphas[-1] + betas[0], 1)

    alpha, beta = (cat([reshape(row, (batch, 1, states)) for row in rows], 1) for rows in (alphas[1:], betas[::-1]))
    occupancy = pointwise("exp", alpha + beta + reshape(loss, (batch, 1, 1)))
    is_class = pointwise("eq", reshape(symbols, (batch, states, 1)), columns(classes, x.dtype))
    return loss, pointwise("exp", x) - permute(matmul(occupancy, cast(is_class, x.dtype)), (1, 0, 2))


@CTC.gradient
def _(node: Node, dloss: Value | None, dgradient: Value | None) -> list[Value | None]:
    if dgradient is not None or dloss is None:
        raise NotImplementedError("ctc_loss has no second derivative")
    (x, _, input_lengths, _), (loss, gradient) = node.inputs, node.outputs
    dx = where(pointwise("eq", loss, math.inf), 0.0 if node.params["zero_infinity"] else math.nan, gradient * dloss)
    return [where(is_within(x, input_lengths), dx, 0), None, None, None]
