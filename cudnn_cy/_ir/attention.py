"""Attention on arrays of (batch, heads, positions, features), and the same from simpler primitives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudnn_cy._ir import indexing, promotion
from cudnn_cy._ir.gradients import backward
from cudnn_cy._ir.graph import Node, Primitive, Shape, Value
from cudnn_cy._ir.leaves import constant
from cudnn_cy._ir.linear import matmul
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ir.random import keep_mask
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.softmax import softmax
from cudnn_cy._ir.views import RESHAPE, broadcast_to, narrow, reshape, transpose

BLOCK = 1 << 24  # scores that unfused attention holds at a time


class Settings(NamedTuple):
    """Query i sees the keys from i - left to i + right. None is no limit."""

    scale: float
    left: int | None = None
    right: int | None = None
    has_bias: bool = False
    dropout: float = 0.0


class Operands(NamedTuple):
    """The heads of `k`, and those of `v`, divide those of `q`. `bias` has rank 4, and broadcasts to the scores."""

    q: Value
    k: Value
    v: Value
    bias: Value | None = None
    draw: Value | None = None  # from new_draw

    @staticmethod
    def of(values: Sequence[Value], settings: Settings) -> Operands:
        """From the first inputs of a node."""
        bias = values[3] if settings.has_bias else None
        return Operands(
            values[0], values[1], values[2], bias, values[3 + settings.has_bias] if settings.dropout else None
        )

    @property
    def present(self) -> list[Value]:
        return [value for value in self if value is not None]

    @property
    def differentiable(self) -> list[Value]:
        return self._replace(draw=None).present

    @property
    def scores_shape(self) -> Shape:
        return (*self.q.shape[:3], self.k.shape[2])

    @property
    def group(self) -> int:
        """The fewest heads of `q` that share no key or value with the others."""
        return self.q.shape[1] // math.gcd(self.k.shape[1], self.v.shape[1])


def share(x: Value, axis: int, start: int, size: int, whole: int) -> Value:
    """What of `x` belongs to a run of the `whole` positions along `axis`. It may have fewer, or be broadcast."""
    return narrow(x, axis, start * x.shape[axis] // whole, max(size * x.shape[axis] // whole, 1))


def part(x: Operands, settings: Settings, axis: int, start: int, size: int) -> tuple[Operands, Settings]:
    """Attention for a run of one axis of the scores. A run of heads must consist of whole groups."""
    whole = x.scores_shape[axis]
    q = share(x.q, axis, start, size, whole) if axis < 3 else x.q
    k, v = (each if axis == 2 else share(each, min(axis, 2), start, size, whole) for each in (x.k, x.v))
    shift, (left, right) = {2: start, 3: -start}.get(axis, 0), settings[1:3]
    settings = settings._replace(
        left=left if left is None else left - shift, right=right if right is None else right + shift
    )
    return Operands(q, k, v, x.bias and share(x.bias, axis, start, size, whole), x.draw), settings


def _forward_shapes(q: Value, k: Value, v: Value, *_: Value, settings: Settings) -> list[tuple[Shape, str]]:
    return [((*q.shape[:3], v.shape[3]), q.dtype), ((*q.shape[:3], 1), "float32")]


def _backward_shapes(*values: Value, settings: Settings) -> list[tuple[Shape, str]]:
    x = Operands.of(values, settings)
    return [(each.shape, each.dtype) for each in x[:3] if each] + [(x.scores_shape, x.q.dtype)] * settings.has_bias


# Operands -> the result, and each row's log-sum-exp, which only ATTENTION_BACKWARD reads.
ATTENTION = Primitive("attention", _forward_shapes)
# Operands, both results and the first one's cotangent -> the gradients of q, k, v and, with a bias, of the scores.
ATTENTION_BACKWARD = Primitive("attention_backward", _backward_shapes)
# draw -> 1 for each weight that ATTENTION keeps with that draw, and 0 for each that it drops.
KEPT = Primitive("attention_kept", lambda draw, shape, dropout: [(shape, "float32")])


def new_draw(seed: int | None) -> Value:
    """Two random integers, (2, 1), that decide a whole dropout mask. So the mask itself need never be in memory."""
    powers = constant(np.exp2(np.arange(1, 25, dtype=np.float32))[None])
    return cast(reduce("sum", keep_mask((2, 24), 0.5, "float32", seed) * powers, [1]), "int64")


def band(queries: int, keys: int, settings: Settings) -> Value | None:
    """True where a query sees a key. None if all see all."""
    if settings.left is None and settings.right is None:
        return None
    left = queries if settings.left is None else settings.left
    right = keys if settings.right is None else settings.right
    ahead = indexing.iota((1, keys)) - indexing.iota((queries, 1))
    return reshape(
        pointwise("logical_and", pointwise("ge", ahead, -left), pointwise("le", ahead, right)), (1, 1, queries, keys)
    )


def _grouped_product(a: Value, b: Value, dtype: str) -> Value:
    """The heads of `a` that share one of `b` are just more rows."""
    batch, heads, rows, depth = a.shape
    stacked = reshape(a, (batch, b.shape[1], heads // b.shape[1] * rows, depth))
    return reshape(matmul(stacked, b, dtype), (batch, heads, rows, b.shape[3]))


def _scores(x: Operands, settings: Settings) -> tuple[Value, Value | None]:
    """The masked scores, and whether each row sees any key (None if all do). A row that sees none is left unmasked."""
    wide, (_, _, queries, keys) = promotion.accumulator(x.q.dtype), x.scores_shape
    scores = _grouped_product(x.q, transpose(x.k), wide) * settings.scale
    seen = band(queries, keys, settings)
    if x.bias is None and (settings.left is None or queries <= keys + settings.left):
        return scores if seen is None else where(seen, scores, -math.inf), None
    bias = cast(0 if x.bias is None else x.bias, wide)
    bias = bias if seen is None else where(seen, bias, -math.inf)
    alive = pointwise("gt", reduce("sum", cast(pointwise("ne", bias, -math.inf), "float32"), [3]), 0)
    return scores + where(alive, bias, 0), alive


def composed(x: Operands, settings: Settings, keep: Value | None = None) -> Value:
    """Attention with its weights in memory. `keep` multiplies those; by default it follows from the draw."""
    scores, alive = _scores(x, settings)
    weights = softmax(scores, 3)
    if x.draw is not None:
        keep = KEPT(x.draw, shape=scores.shape, dropout=settings.dropout) * (1 / (1 - settings.dropout))
    weights = weights if keep is None else weights * keep
    weights = weights if alive is None else weights * cast(alive, weights.dtype)
    return _grouped_product(cast(weights, x.v.dtype), x.v, x.v.dtype)


def log_sum_exp(x: Operands, settings: Settings) -> Value:
    scores, _ = _scores(x, settings)
    top = reduce("amax", scores, [3])
    return top + pointwise("log", reduce("sum", pointwise("exp", scores - top), [3]))


def _separate(values: Sequence[Value]) -> list[Value]:
    """A value that serves twice, as in self-attention, has a gradient in each place."""
    return [RESHAPE(value, shape=value.shape) for value in values]


def composed_backward(
    inputs: Sequence[Value], settings: Settings, reads_result: bool = False, keep: Value | None = None
) -> list[Value]:
    """The results of ATTENTION_BACKWARD, from its operands and its cotangent alone.

    With `reads_result` it inherits the rounding of the forward result, as the fused engines do.
    """
    x = Operands.of(_separate(inputs), settings)
    if x.bias is not None:
        x = x._replace(bias=_separate([broadcast_to(x.bias, x.scores_shape)])[0])
    results, cotangents = [composed(x, settings, keep)], [inputs[-1]]
    if reads_result:
        results.append(_scores(x, settings)[0])
        cotangents.append(softmax(results[1], 3) * reduce("sum", inputs[-1] * (results[0] - inputs[-3]), [3]))
    return [cast(each, x.q.dtype) for each in backward(results, cotangents, x.differentiable)]


def gradients_by_statistics(x: Operands, settings: Settings, keep: Value | None, *saved: Value | None) -> list[Value]:
    """As ATTENTION_BACKWARD computes them, whatever the result and the log-sum-exp among the `saved` are.

    So the gradients of some queries or keys need no others.
    """
    y, statistics, dy = (cast(each, "float32") for each in saved if each)
    x, weights_seen = Operands(*_separate(x.differentiable)), band(x.q.shape[2], x.k.shape[2], settings)
    scores = _grouped_product(x.q, transpose(x.k), "float32") * settings.scale
    weights = pointwise("exp", (scores + x.bias if x.bias else scores) - statistics)
    weights = where(weights_seen, weights, 0) if weights_seen else weights
    dweights = _grouped_product(cast(dy, x.v.dtype), transpose(x.v), "float32")
    dscores = weights * ((dweights * keep if keep else dweights) - reduce("sum", dy * y, [3]))
    values = _grouped_product(cast(weights * keep if keep else weights, x.v.dtype), x.v, x.v.dtype)
    return [*backward([scores], [dscores], [x.q, x.k]), *backward([values], [cast(dy, x.v.dtype)], [x.v]), dscores]


@ATTENTION.gradient
def _(node: Node, dy: Value, _: None) -> list[Value | None]:
    settings = node.params["settings"]
    gradients = ATTENTION_BACKWARD.apply(*node.inputs, *node.outputs, dy, settings=settings)
    return [*gradients, *[None] * bool(settings.dropout)]


@ATTENTION_BACKWARD.gradient
def _(node: Node, *cotangents: Value | None) -> list[Value | None]:
    inputs = _separate(node.inputs)
    *operands, _, _, dy = backward(composed_backward(inputs, node.params["settings"]), cotangents, inputs)
    return [*operands, None, None, dy]
