"""Attention in blocks where no fused engine takes it, and masks that the fused engines can work with."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cudnn_cy._compiler.cudnn.attention import MOST_FEATURES
from cudnn_cy._compiler.cudnn.faults.attention import ABSORBING, HIDDEN, HUGE_MASK, LEAKY_PADDING
from cudnn_cy._compiler.passes import costs, random
from cudnn_cy._compiler.passes.sweep import Sweep
from cudnn_cy._compiler.primitives import COPY, WRITE
from cudnn_cy._ir import attention as ir
from cudnn_cy._ir import leaves, promotion, scaled_attention, views
from cudnn_cy._ir.attention import Operands, Settings
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._ir.pointwise import cast, pointwise, where, widen
from cudnn_cy._ir.reduction import reduce

MOST_BLOCKS = 512
_COARSE = 2.0**10  # from this size on, a mask costs float32 scores digits
_LARGEST_RESULT = 256.0  # of fp8, with room for the rounding of the weights
_LEAST_SCALE = 2.0**-60  # a scale of 0 would make NaN of a mask

# Takes the operands, their settings, and arrays with a row for each query: the dropout mask, and perhaps a cotangent.
_Compute = Callable[[Operands, Settings, Sequence[Value | None]], list[Value]]


def on_clean_copies(node: Node, sweep: Sweep) -> Sequence[Value] | None:
    """For an engine that takes no pages, or lets the padding into its results."""
    settings = node.params["settings"]
    x = Operands.of(node.inputs, settings)
    if not settings.has_lengths or settings.has_clean_padding:
        return None
    live = ir.live_queries(x, settings)
    saved = [ir.only(live, each) for each in node.inputs[len(x.present) :]]
    x, settings = ir.with_clean_padding(x, settings)
    return node.op.apply(*x.present, *saved, settings=settings)


def scaled(node: Node, sweep: Sweep) -> Value:
    """The engines give fp8 only. For a wider result it spans the values' range, since an average is far smaller."""
    q, k, v, of_q, of_k, of_v, of_y, *lengths = node.inputs
    settings, is_fp8, context = node.params["settings"], node.output.dtype == q.dtype, sweep.context
    values = widen(ir.only(ir.live_keys(Operands.of([q, k, v, *lengths], settings)), v))
    largest = reduce("abs_max", where(pointwise("eq", values, values), values, 0), range(4))
    boost = of_v / of_y if is_fp8 else _LARGEST_RESULT / pointwise("maximum", largest, _LEAST_SCALE)
    scales = pointwise("maximum", of_q * of_k, _LEAST_SCALE), boost
    operands = q, k, v, *lengths, *(views.reshape(each, (1,) * 4) for each in scales)
    y = ir.ATTENTION(*operands, settings=settings._replace(has_scales=True))
    if refusal := context.refusal(y.node):
        context.detours[node.name] = f"attention runs in bfloat16: {refusal}"
    if refusal or context.is_reference:
        return scaled_attention.composed(*node.inputs, **node.params)
    return y if is_fp8 else cast(widen(y) * (of_v / of_y / boost), node.output.dtype)


def through_padding(node: Node, sweep: Sweep) -> Sequence[Value] | None:
    settings = node.params["settings"]
    return ir.through_padding(node.op, node.inputs, settings) if settings.longest else None


def unpaged(node: Node, sweep: Sweep) -> Sequence[Value] | None:
    x = Operands.of(node.inputs, node.params["settings"])
    is_leaky = LEAKY_PADDING.applies(target=sweep.context.target)
    if not (x.page_table and is_leaky and costs.is_worth_unpaging(x.scores_shape, x.k.shape[1])):
        return None
    x, settings = ir.without_pages(x, node.params["settings"])
    return node.op.apply(*x.present, settings=settings)


def with_wide_sinks(node: Node, sweep: Sweep) -> Sequence[Value] | None:
    x = Operands.of(node.inputs, node.params["settings"])
    if not x.sinks or x.sinks.dtype == "float32":
        return None
    saved = node.inputs[len(x.present) :]
    return node.op.apply(*x._replace(sinks=cast(x.sinks, "float32")).present, *saved, **node.params)


def sinks_apart(node: Node, sweep: Sweep) -> Sequence[Value] | None:
    """A sink only scales a row of the result. The gradient then needs no more than the log-sum-exp that includes it."""
    settings = node.params["settings"]
    x = Operands.of(node.inputs, settings)
    if node.op is not ir.ATTENTION or not x.sinks:
        return None
    y, own = node.op.apply(*x._replace(sinks=None).present, settings=settings._replace(has_sinks=False))
    sinks = pointwise("maximum", cast(x.sinks, own.dtype), HIDDEN)  # a row may have a log-sum-exp of -inf too
    total = pointwise("maximum", own, sinks) + pointwise("softplus", -pointwise("abs", own - sinks), factor=1)
    return [cast(widen(y) * pointwise("sigmoid", own - sinks), y.dtype), total]


def unfused(node: Node, sweep: Sweep) -> Sequence[Value]:
    settings = node.params["settings"]
    x, keep = Operands.of(node.inputs, settings), None
    if x.draw is not None:  # a fused step in the other direction must have the same mask
        may_be_fused = x.q.dtype in promotion.HALVES and max(x.q.shape[3], x.v.shape[3]) <= MOST_FEATURES
        mask = ir.KEPT if may_be_fused else random.kept_by_draw
        keep = mask(x.draw, shape=x.scores_shape, dropout=settings.dropout) * (1 / (1 - settings.dropout))
    most = max(ir.BLOCK, math.prod(x.scores_shape) // MOST_BLOCKS)
    x, settings = x._replace(draw=None), settings._replace(dropout=0.0)
    if node.op is ir.ATTENTION:
        return _in_blocks(_forward, x, settings, [keep], most, ())
    # Other blocks than the forward pass has, so that its weights are computed again instead of being kept.
    most = most if math.prod(x.scores_shape) <= most else most // 2
    return _in_blocks(_backward, x, settings, [keep, node.inputs[-1]], most, (1, 2))


def _forward(x: Operands, settings: Settings, rows: Sequence[Value | None]) -> list[Value]:
    mask = tamed(x, settings)[0]
    statistics = ir.log_sum_exp(x._replace(bias=mask), settings)
    return [ir.composed(x, settings, rows[0]), cast(statistics, ir.statistics_dtype(x.q, settings))]


def _backward(x: Operands, settings: Settings, rows: Sequence[Value | None]) -> list[Value]:
    keep, dy = rows
    assert dy is not None
    return ir.composed_backward([*x.present, dy], settings, keep=keep)


def _in_blocks(
    compute: _Compute, x: Operands, settings: Settings, rows: Sequence[Value | None], most: int, per_key: Sequence[int]
) -> list[Value]:
    """Splits the batch, then the heads, then the queries. The results `per_key` are sums over the queries."""
    shape = x.scores_shape
    count = -(-math.prod(shape) // most)
    axis, unit = next(((a, n) for a, n in enumerate((1, x.group, 1)) if shape[a] > n), (None, 0))
    if count == 1 or axis is None:
        return compute(x, settings, rows)
    step = (1 << max(shape[axis] // unit // count, 1).bit_length() - 1) * unit
    parts: list[list[Value]] = []
    totals: dict[int, Value] = {}
    for start in range(0, shape[axis], step):
        size = min(step, shape[axis] - start)
        own = [each and views.narrow(each, axis, start, size) for each in rows]
        parts.append(_in_blocks(compute, *ir.part(x, settings, axis, start, size), own, most, per_key))
        for number in per_key if axis == 2 else ():  # at once, so that the block's own share is not kept
            term = widen(parts[-1][number])
            totals[number] = COPY(totals[number] + term) if number in totals else term
    return [
        cast(totals[number], pieces[0].dtype) if number in totals else views.cat(pieces, axis)
        for number, pieces in enumerate(zip(*parts, strict=True))
    ]


def _is_boolean(mask: Value) -> bool:
    while mask.op in views.VIEWS or mask.node.name == "cast":
        mask = mask.node.inputs[0]
    return mask.node.name == "where" and {*map(leaves.literal_value, mask.node.inputs[1:])} == {0, -math.inf}


def tamed(x: Operands, settings: Settings) -> tuple[Value | None, Value | None]:
    """A mask with the same softmax, and for each row that absorbs its scores the number of keys that share the weight.

    The second is 0 for other rows, and None if the mask is left as it is.
    """
    if x.bias is None or x.bias.dtype == "float16" or _is_boolean(x.bias) or not HUGE_MASK.applies():
        return x.bias, None
    mask = ir.only(ir.seen_by(x, settings), widen(x.bias), -math.inf)
    top = reduce("amax", mask, [3])
    size, is_top = (
        where(pointwise("eq", pointwise("abs", top), math.inf), 0, pointwise("abs", top)),
        pointwise("eq", mask, top),
    )
    absorbs, shifted = pointwise("ge", size, ABSORBING), mask - where(pointwise("gt", size, _COARSE), top, 0)
    ties = reduce("sum", cast(is_top, "float32"), [3]) * (x.scores_shape[3] // mask.shape[3])
    return cast(where(absorbs, where(is_top, HIDDEN, -math.inf), shifted), x.bias.dtype), where(absorbs, ties, 0)


def around_masks(node: Node, sweep: Sweep) -> Sequence[Value] | None:
    """The engines leave the results past a length undefined, and never write a tile of the scores that they skip.

    The gradient also subtracts -inf from -inf in a row that sees no key.
    """
    settings = node.params["settings"]
    if not (settings.has_bias or settings.has_lengths or settings.modifier or settings.has_sinks):
        return None
    x = Operands.of(node.inputs, settings)
    band = (x.scores_shape[2:], settings.left, settings.right, settings.is_bottom_right)
    if (key := (x.bias, band, x.query_lengths, x.key_lengths)) not in sweep.shared:
        sweep.shared[key], sweep.shared[key, "ties"] = tamed(x, settings)
    sinks = x.sinks and pointwise("maximum", x.sinks, HIDDEN)
    operands, ties = x._replace(bias=sweep.shared[key], sinks=sinks).present, sweep.shared[key, "ties"]
    defined = ir.defined(x, settings, node.op)
    if node.op is ir.ATTENTION:
        y, log_sum_exp = node.op.apply(*operands, **node.params)
        sweep.context.pass_back(y.node, node)
        return [_cleared(defined[0], y), ir.only(defined[1], log_sum_exp)] if ties or defined[0] or sinks else None
    y, log_sum_exp, dy = node.inputs[-3:]
    log_sum_exp = where(pointwise("eq", log_sum_exp, -math.inf), 0, log_sum_exp)
    if ties:  # the log of their number is absorbed too, so each of those keys gets a weight of 1
        log_sum_exp = where(pointwise("gt", ties, 0), HIDDEN, log_sum_exp)
        dy = cast(widen(dy) / pointwise("maximum", ties, 1), dy.dtype)
    gradients = node.op.apply(*operands, y, log_sum_exp, dy, **node.params)
    sweep.context.pass_back(gradients[0].node, node)
    return [_cleared(*pair) for pair in zip(defined, gradients, strict=False)]


def _cleared(is_kept: Value | None, y: Value) -> Value:
    if is_kept is None or not costs.is_worth_clearing_in_place(y):
        return ir.only(is_kept, y)
    whole = {"axes": (), "starts": (0,) * 4, "steps": (1,) * 4, "adds": False, "operation": "attention"}
    return WRITE(y, views.full(y.shape, 0, y.dtype), COPY(pointwise("logical_not", is_kept)), **whole)
