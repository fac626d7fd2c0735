"""Attention on arrays of (batch, heads, positions, features), and the same from simpler primitives."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cudnn_cy._core import dtypes
from cudnn_cy._ir import indexing, modifiers, packing, promotion
from cudnn_cy._ir.gradients import backward
from cudnn_cy._ir.graph import Node, Primitive, Shape, Value
from cudnn_cy._ir.leaves import constant
from cudnn_cy._ir.linear import matmul
from cudnn_cy._ir.pointwise import cast, pointwise, where, widen
from cudnn_cy._ir.random import keep_mask
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.scattering import take
from cudnn_cy._ir.softmax import softmax
from cudnn_cy._ir.views import RESHAPE, broadcast_to, cat, full, narrow, permute, reshape, transpose, with_axis

BLOCK = 1 << 24  # scores that unfused attention holds at a time
MOST_KEPT = 1 << 24  # elements of a dropout mask that a check holds; cuDNN tells it only as a whole


class Settings(NamedTuple):
    """Query i sees the keys from i - left to i + right. None is no limit."""

    scale: float
    left: int | None = None
    right: int | None = None
    has_bias: bool = False
    dropout: float = 0.0
    has_lengths: bool = False
    is_bottom_right: bool = False  # the band moves right by each sequence's keys minus its queries
    is_paged: bool = False
    has_sinks: bool = False
    modifier: modifiers.Modifier = ()  # it excludes a bias
    has_clean_padding: bool = False  # the operands are finite past the lengths too
    longest: tuple[int, int] | None = None  # the most queries and keys of a packed sequence; it needs lengths
    has_scales: bool = False  # only the compiler sets it

    @property
    def gives_scores(self) -> bool:
        """Whether the gradient of the scores is needed for that of an operand."""
        return self.has_bias or modifiers.count_of_extras(self.modifier) > 0


class Operands(NamedTuple):
    """All but `draw` have rank 4. The heads of `k`, and those of `v`, divide those of `q`."""

    q: Value
    k: Value  # with a page table, it and `v` are (pages, heads, page size, features)
    v: Value
    bias: Value | None = None  # it broadcasts to the scores
    draw: Value | None = None  # from new_draw
    query_lengths: Value | None = None  # int32, (batch, 1, 1, 1)
    key_lengths: Value | None = None
    page_table: Value | None = None  # int32, (batch, 1, pages of a sequence, 1), all in range
    sinks: Value | None = None  # (1, heads, 1, 1)
    extras: tuple[Value, ...] = ()  # what the modifier reads; they broadcast to the scores
    # For packed sequences, where those of the queries and of the keys lie: see packing.py. The log-sum-exp is padded.
    edges: tuple[Value, ...] = ()
    scales: tuple[Value, ...] = ()  # for fp8: single numbers that multiply the scores and the result
    longest: tuple[int, int] | None = None

    @staticmethod
    def of(values: Sequence[Value], settings: Settings) -> Operands:
        """From the first inputs of a node."""
        rest, lengths = iter(values[3:]), settings.has_lengths
        flags = settings.has_bias, settings.dropout, lengths, lengths, settings.is_paged, settings.has_sinks
        optional: list[Any] = [next(rest) if is_there else None for is_there in flags]
        counts = modifiers.count_of_extras(settings.modifier), 2 * bool(settings.longest), 2 * settings.has_scales
        optional += [*(tuple(itertools.islice(rest, count)) for count in counts), settings.longest]
        return Operands(values[0], values[1], values[2], *optional)

    @property
    def present(self) -> list[Value]:
        return [value for value in (*self[:-4], *self.extras, *self.edges, *self.scales) if value is not None]

    @property
    def scores_shape(self) -> Shape:
        if self.longest:
            return self.edges[0].size - 1, self.q.shape[1], *self.longest
        return (*self.q.shape[:3], self.k.shape[2] * (self.page_table.shape[2] if self.page_table else 1))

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

    def own(value: Value, along: int = axis) -> Value:
        return share(value, along, start, size, whole)

    def remaining(lengths: Value | None, along: int) -> Value | None:
        return lengths and (lengths - start if axis == along else own(lengths))

    k, v = (each if axis == 2 or (axis == 0 and x.page_table) else own(each, min(axis, 2)) for each in (x.k, x.v))
    shift, (left, right) = 0 if settings.is_bottom_right else {2: start, 3: -start}.get(axis, 0), settings[1:3]
    settings = settings._replace(
        left=left if left is None else left - shift,
        right=right if right is None else right + shift,
        modifier=modifiers.shifted(settings.modifier, axis, start),
    )
    return x._replace(
        q=own(x.q) if axis < 3 else x.q,
        k=k,
        v=v,
        bias=x.bias and own(x.bias),
        query_lengths=remaining(x.query_lengths, 2),
        key_lengths=remaining(x.key_lengths, 3),
        page_table=own(x.page_table) if x.page_table and axis == 0 else x.page_table,
        sinks=x.sinks and own(x.sinks),
        extras=tuple(map(own, x.extras)),
    ), settings


def _forward_shapes(*values: Value, settings: Settings) -> list[tuple[Shape, str]]:
    q, v, rows = values[0], values[2], Operands.of(values, settings).scores_shape[:3]
    return [((*q.shape[:3], v.shape[3]), q.dtype), ((*rows, 1), statistics_dtype(q, settings))]


def statistics_dtype(q: Value, settings: Settings) -> str:
    """The gradient of the sinks is computed from the log-sum-exp."""
    return promotion.accumulator(q.dtype) if settings.has_sinks else "float32"


def _backward_shapes(*values: Value, settings: Settings) -> list[tuple[Shape, str]]:
    x = Operands.of(values, settings)
    return [(each.shape, each.dtype) for each in values[:3]] + [(x.scores_shape, x.q.dtype)] * settings.gives_scores


# Operands -> the result, and each row's log-sum-exp, which only its gradient reads.
ATTENTION = Primitive("attention", _forward_shapes)
# Operands, both results and the first one's cotangent -> the gradients of q, k, v and perhaps of the modified scores.
# It takes no page table.
ATTENTION_BACKWARD = Primitive("attention_backward", _backward_shapes)
# draw -> 1 for each weight that ATTENTION keeps with that draw, and 0 for each that it drops.
KEPT = Primitive("attention_kept", lambda draw, shape, dropout: [(shape, "float32")])


def new_draw(seed: int | None) -> Value:
    """Two random integers, (2, 1), that decide a whole dropout mask. So the mask itself need never be in memory."""
    powers = constant(np.exp2(np.arange(1, 25, dtype=np.float32))[None])
    return cast(reduce("sum", keep_mask((2, 24), 0.5, "float32", seed) * powers, [1]), "int64")


def positions(axis: int, count: int) -> Value:
    return indexing.iota(with_axis((1, 1, 1, 1), axis, count))


def _all(conditions: Sequence[Value]) -> Value | None:
    return functools.reduce(functools.partial(pointwise, "logical_and"), conditions) if conditions else None


def _diagonal(x: Operands, settings: Settings) -> Value:
    """For each query, the key that its band is counted from."""
    rows = positions(2, x.scores_shape[2])
    return (
        rows + (x.key_lengths - x.query_lengths)
        if x.key_lengths and x.query_lengths and settings.is_bottom_right
        else rows
    )


def seen_by(x: Operands, settings: Settings) -> Value | None:
    """True where the band and the lengths let a query see a key. None if all see all."""
    rows, columns = (positions(axis, x.scores_shape[axis]) for axis in (2, 3))
    ahead = columns - _diagonal(x, settings)
    limits = [("ge", ahead, settings.left and -settings.left), ("le", ahead, settings.right)]
    lengths = [("lt", rows, x.query_lengths), ("lt", columns, x.key_lengths)]
    return _all([pointwise(mode, value, limit) for mode, value, limit in (*limits, *lengths) if limit is not None])


def live_queries(x: Operands, settings: Settings) -> Value | None:
    """With lengths, True for each query that they and the band leave a key."""
    if not (x.query_lengths and x.key_lengths):
        return None
    diagonal = _diagonal(x, settings)
    conditions = [pointwise("lt", positions(2, x.scores_shape[2]), x.query_lengths), pointwise("gt", x.key_lengths, 0)]
    conditions += [] if settings.left is None else [pointwise("lt", diagonal - settings.left, x.key_lengths)]
    return _all(conditions + ([] if settings.right is None else [pointwise("ge", diagonal + settings.right, 0)]))


def live_keys(x: Operands) -> Value | None:
    """With lengths, True for each key within them that has a query. The keys are along axis 2."""
    if not (x.query_lengths and x.key_lengths):
        return None
    return _all([pointwise("lt", positions(2, x.scores_shape[3]), x.key_lengths), pointwise("gt", x.query_lengths, 0)])


def defined(x: Operands, settings: Settings, op: Primitive) -> list[Value | None]:
    """For each result, True where a fused engine writes it. None stands for everywhere."""
    queries, keys = live_queries(x, settings), live_keys(x)
    masks = [queries, queries] if op is ATTENTION else [queries, keys, keys, seen_by(x, settings)]
    return _repacked(x, op, masks) if x.longest else masks


def padded_like(x: Operands, value: Value, side: int) -> Value:
    """A packed array that has a row for each query (side 0) or key (side 1)."""
    return packing.padded(value, x.edges[side], x.scores_shape[2 + side])


def sides_of(op: Primitive) -> tuple[int, ...]:
    """Of the results that are packed, which come first."""
    return (0,) if op is ATTENTION else (0, 1, 1)


def _repacked(x: Operands, op: Primitive, results: Sequence[Any]) -> list[Any]:
    pairs = zip(results, sides_of(op), strict=False)
    made = [packing.packed(y, x.edges[side], x[side].shape[2], x.scores_shape[2 + side]) for y, side in pairs]  # type: ignore[union-attr]
    return [*made, *results[len(made) :]]


def unpacked(inputs: Sequence[Value], settings: Settings) -> tuple[list[Value], Settings]:
    """The operands of the same step on a padded batch."""
    x = Operands.of(inputs, settings)
    plain = x._replace(q=padded_like(x, x.q, 0), k=padded_like(x, x.k, 1), v=padded_like(x, x.v, 1), edges=())
    saved = [each if role == 1 else padded_like(x, each, 0) for role, each in enumerate(inputs[len(x.present) :])]
    return [*plain.present, *saved], settings._replace(longest=None)


def through_padding(op: Primitive, inputs: Sequence[Value], settings: Settings) -> list[Value]:
    """The results of a step on packed sequences."""
    operands, plain = unpacked(inputs, settings)
    return _repacked(Operands.of(inputs, settings), op, op.apply(*operands, settings=plain))


def without_scales(inputs: Sequence[Value], settings: Settings) -> tuple[list[Value], Settings]:
    """The operands of the same step in a wide type."""
    x = Operands.of(inputs, settings)
    q, k, v = map(widen, inputs[:3])
    return x._replace(q=q * x.scales[0], k=k, v=v * x.scales[1], scales=()).present, settings._replace(has_scales=False)


def only(is_kept: Value | None, x: Value, otherwise: float = 0) -> Value:
    return where(is_kept, x, otherwise) if is_kept else x


def _unpaged(pages: Value, table: Value) -> Value:
    (batch, _, count, _), (_, heads, size, features) = table.shape, pages.shape
    taken = take(pages, [reshape(table, (batch * count, 1, 1, 1))], [0], "scaled_dot_product_attention")
    by_head = permute(reshape(taken, (batch, count, heads, size, features)), (0, 2, 1, 3, 4))
    return reshape(by_head, (batch, heads, count * size, features))


def without_pages(x: Operands, settings: Settings) -> tuple[Operands, Settings]:
    if x.page_table:
        x = x._replace(k=_unpaged(x.k, x.page_table), v=_unpaged(x.v, x.page_table), page_table=None)
    return x, settings._replace(is_paged=False)


def with_clean_padding(x: Operands, settings: Settings) -> tuple[Operands, Settings]:
    """The same attention without pages, and with zeros past the lengths: a weight of 0 does not hide a NaN."""
    x, settings = without_pages(x, settings)
    if not settings.has_lengths or settings.has_clean_padding:
        return x, settings
    keys = live_keys(x)
    clean = x._replace(q=only(live_queries(x, settings), x.q), k=only(keys, x.k), v=only(keys, x.v))
    return clean, settings._replace(has_clean_padding=True)


def _grouped_product(a: Value, b: Value, dtype: str) -> Value:
    """The heads of `a` that share one of `b` are just more rows."""
    batch, heads, rows, depth = a.shape
    stacked = reshape(a, (batch, b.shape[1], heads // b.shape[1] * rows, depth))
    return reshape(matmul(stacked, b, dtype), (batch, heads, rows, b.shape[3]))


def _modified(x: Operands, settings: Settings, scores: Value) -> Value:
    def position(axis: int, start: int) -> Value:
        return positions(axis, scores.shape[axis]) + start

    if not settings.modifier:
        return scores
    # Where nothing is seen, a modifier may read padding or divide by zero. Its derivative would spread that.
    seen = seen_by(x, settings)
    extras = [only(seen, each) if dtypes.is_floating(each.dtype) else each for each in x.extras]
    return broadcast_to(modifiers.apply(settings.modifier, only(seen, scores), extras, position), scores.shape)


def _products(x: Operands, settings: Settings) -> Value:
    return _grouped_product(x.q, transpose(x.k), promotion.accumulator(x.q.dtype)) * settings.scale


def _scores(x: Operands, settings: Settings) -> tuple[Value, Value | None]:
    """The masked scores, and whether each row sees any key (None if all do). A row that sees none is left finite."""
    scores, seen, (_, _, queries, keys) = _products(x, settings), seen_by(x, settings), x.scores_shape
    if settings.modifier or settings.has_lengths:
        scores = _modified(x, settings, scores)
        scores = only(seen, scores + x.bias if x.bias else scores, -math.inf)
        alive = pointwise("ne", reduce("amax", scores, [3]), -math.inf)
        return where(alive, scores, 0), alive
    if x.bias is None and (settings.left is None or queries <= keys + settings.left):
        return only(seen, scores, -math.inf), None
    bias = only(seen, cast(0 if x.bias is None else x.bias, scores.dtype), -math.inf)
    alive = pointwise("gt", reduce("sum", cast(pointwise("ne", bias, -math.inf), "float32"), [3]), 0)
    return scores + where(alive, bias, 0), alive


def _with_sinks(x: Operands, scores: Value) -> Value:
    return cat([scores, broadcast_to(cast(x.sinks, scores.dtype), (*scores.shape[:3], 1))], 3) if x.sinks else scores


def composed(x: Operands, settings: Settings, keep: Value | None = None) -> Value:
    """Attention with its weights in memory. `keep` multiplies those; by default it follows from the draw."""
    x, settings = with_clean_padding(x, settings)
    scores, alive = _scores(x, settings)
    weights = narrow(softmax(_with_sinks(x, scores), 3), 3, 0, scores.shape[3])
    if x.draw is not None:
        keep = KEPT(x.draw, shape=scores.shape, dropout=settings.dropout) * (1 / (1 - settings.dropout))
    weights = weights if keep is None else weights * keep
    weights = weights if alive is None else weights * cast(alive, weights.dtype)
    y = _grouped_product(cast(weights, x.v.dtype), x.v, x.v.dtype)
    return only(live_queries(x, settings), y)


def log_sum_exp(x: Operands, settings: Settings) -> Value:
    """Any finite number serves for a row that sees no key."""
    x, settings = with_clean_padding(x, settings)
    scores = _with_sinks(x, _scores(x, settings)[0])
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
    wanted = [x.q, x.k, x.v]
    if settings.gives_scores:
        wanted += _separate([broadcast_to(x.bias or full((), 0, x.q.dtype), x.scores_shape)])
        x = x._replace(bias=wanted[3])
    results, cotangents = [composed(x, settings, keep)], [inputs[-1]]
    if reads_result:
        results.append(_scores(*with_clean_padding(x, settings))[0])
        weights = narrow(softmax(_with_sinks(x, results[1]), 3), 3, 0, x.scores_shape[3])
        excess = reduce("sum", inputs[-1] * (results[0] - inputs[-3]), [3])
        cotangents.append(weights * only(live_queries(x, settings), excess))
    return [cast(each, x.q.dtype) for each in backward(results, cotangents, wanted)]


def gradients_by_statistics(x: Operands, settings: Settings, keep: Value | None, *saved: Value | None) -> list[Value]:
    """As ATTENTION_BACKWARD computes them, whatever the result and the log-sum-exp among the `saved` are.

    So the gradients of some queries or keys need no others.
    """
    y, statistics, dy = (only(live_queries(x, settings), cast(each, "float32")) for each in saved if each)
    q, k, v = _separate([x.q, x.k, x.v])
    x, settings = with_clean_padding(x._replace(q=q, k=k, v=v), settings)
    scores = _modified(x, settings, _products(x, settings))
    weights = only(seen_by(x, settings), pointwise("exp", (scores + x.bias if x.bias else scores) - statistics))
    dweights = _grouped_product(cast(dy, v.dtype), transpose(x.v), "float32")
    dscores = weights * ((dweights * keep if keep else dweights) - reduce("sum", dy * y, [3]))
    values = _grouped_product(cast(weights * keep if keep else weights, v.dtype), x.v, v.dtype)
    return [*backward([scores], [dscores], [q, k]), *backward([values], [cast(dy, v.dtype)], [v]), dscores]


@ATTENTION.gradient
def _(node: Node, dy: Value | None, dstatistics: Value | None) -> list[Value | None]:
    settings, (y, statistics) = node.params["settings"], node.outputs
    apart = _separate(node.inputs)
    x = Operands.of(apart, settings)
    results, cotangents = [], []
    if dy:
        dense, plain = without_pages(x if x.page_table else Operands.of(node.inputs, settings), settings)
        gradients = ATTENTION_BACKWARD.apply(*dense.present, y, statistics, dy, settings=plain)
        results, cotangents = [x.q, *(dense if x.page_table else x)[1:3]], [*gradients]
        if settings.gives_scores:
            fixed = with_clean_padding(Operands.of(node.inputs, settings), settings)[0]._replace(extras=x.extras)
            results.append(x.bias or _modified(fixed, settings, _products(fixed, settings)))
        if x.sinks:  # a sink is a key whose value is zero
            row_sums = only(live_queries(x, settings), reduce("sum", widen(dy) * y, [3]))
            results.append(x.sinks)
            cotangents.append(-pointwise("exp", x.sinks - statistics) * row_sums)
    if dstatistics:  # in a second derivative, since the gradient of the sinks reads it
        results.append(log_sum_exp(x, settings))
        cotangents.append(dstatistics)
    totals = backward(results, cotangents, apart)
    return [gradient if dtypes.is_floating(each.dtype) else None for each, gradient in zip(apart, totals, strict=True)]


@ATTENTION_BACKWARD.gradient
def _(node: Node, *cotangents: Value | None) -> list[Value | None]:
    inputs = _separate(node.inputs)
    compute = functools.partial(through_padding, node.op) if node.params["settings"].longest else composed_backward
    *operands, _, _, dy = backward(compute(inputs, node.params["settings"]), cotangents, inputs)
    return [*operands, None, None, dy]
