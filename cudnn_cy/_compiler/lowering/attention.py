"""Attention: on the fused engines where they are known to be right, and otherwise from simpler primitives."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from cudnn_cy import bindings as b
from cudnn_cy._compiler import engines, layouts, places
from cudnn_cy._compiler.descriptions import Refused
from cudnn_cy._compiler.lowering.attention_graphs import AttentionBuilder, Inputs
from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.places import FULL_ALIGNMENT, Order, Place
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._ir import attention as ir
from cudnn_cy._ir import views
from cudnn_cy._ir.graph import Node, Shape, Value
from cudnn_cy._ir.leaves import constant
from cudnn_cy._ir.pointwise import pointwise, where

VECTOR = 8  # half-precision elements in the 16 bytes that the kernels load at once
ROW_MAJOR = places.row_major(4)


def _order(order: Order | None) -> Order:
    """The engines take any order of the axes that has the features last."""
    return order if order and order[-1] == 3 else ROW_MAJOR


layouts.RULES.update(dict.fromkeys((ir.ATTENTION, ir.ATTENTION_BACKWARD), lambda node, xs: _order(xs[0].order)))
layouts.RULES[ir.KEPT] = lambda node, xs: ROW_MAJOR


def _check_limits(schedule: Schedule, x: ir.Operands, settings: ir.Settings, backward: bool) -> None:
    """Refuses what is beyond the fused engines, although cuDNN may accept it."""
    version, major = b.get_version(), schedule.target.capability[0]
    batch, heads, queries, keys = x.scores_shape
    features = (x.q.shape[3], x.v.shape[3])
    widest = 256 if major == 9 or (not backward and version >= 91002) else 128
    is_plain = settings.left is None and not settings.right and x.bias is None and not settings.dropout
    limits = {
        "the fused engines need an Ampere GPU or later": major < 8,
        f"the fused engines take multiples of 8 features up to {widest}": any(n % 8 or n > widest for n in features),
        "the fused engines take at most 65535 batch entries and heads": max(batch, heads) > 65535,
        "the fused engines give NaN unless the scale is positive": not settings.scale >= 2.0**-100,
        "the fused engines need more than one key": keys == 1,
        "the fused engines take no window with more queries than keys": settings.left is not None and queries > keys,
        "a window's positions are counted in float32": settings.left is not None and queries + keys > 2**24,
        "the fused engines take no causal mask on a single query with grouped heads": queries == 1
        and settings.right is not None
        and min(x.k.shape[1], x.v.shape[1]) < heads,
        "before cuDNN 9.10.2 only plain and causal attention on whole tiles is reliable": version < 91002
        and (not is_plain or queries % 64 or keys % 128),
    }
    for reason, applies in limits.items():
        if applies:
            raise Refused(reason)


def _is_readable(place: Place) -> bool:
    """Nothing in cuDNN checks that every row starts on a multiple of 16 bytes."""
    outer = [place.strides[axis] for axis in place.moving_axes if axis != 3]
    aligned = place.alignment == FULL_ALIGNMENT and not any(stride % VECTOR for stride in outer)
    plain = not place.buffer.on_host and not place.is_broadcast and place.descends(place.order)
    return aligned and plain and place.strides[3] == 1


def _readable(schedule: Schedule, value: Value) -> Place:
    place = schedule.places[value]
    return place if _is_readable(place) else schedule.dense(place, _order(place.order))


def _computed(schedule: Schedule, value: Value) -> Place:
    schedule.compute([value])
    return schedule.places[value]


def _bias(schedule: Schedule, bias: Value, rows: int, keys: int) -> Place:
    """With at least `rows` rows, which are aligned, and otherwise without the broadcasting that its strides hold."""
    own = schedule.places[bias].compact().shape
    shape = (*own[:2], max(own[2], rows), keys)
    bias = views.broadcast_to(views.strided_slice(bias, (0,) * 4, own), shape)
    if _is_readable(place := _computed(schedule, bias)):
        return place
    padded = views.embed(bias, (*shape[:3], keys + -keys % VECTOR), (0,) * 4)
    return schedule.dense(_computed(schedule, padded)).slice((0,) * 4, bias.shape, (1,) * 4)


def _inputs(schedule: Schedule, x: ir.Operands, bias_rows: int = 1) -> Inputs:
    q, k, v = (_readable(schedule, value) for value in (x.q, x.k, x.v))
    bias = _bias(schedule, x.bias, bias_rows, x.k.shape[2]) if x.bias else None
    return Inputs(q, k, v, bias, schedule.dense(schedule.places[x.draw]) if x.draw else None)


def _allocate(schedule: Schedule, value: Value, like: Place) -> Place:
    return schedule.allocate(value, _order(schedule.wanted.get(value, like.order)))


@lowers(ir.ATTENTION, ir.ATTENTION_BACKWARD)
def _group(schedule: Schedule, group: Group) -> None:
    node, settings = group.last, group.last.params["settings"]
    x, backward = ir.Operands.of(node.inputs, settings), node.op is ir.ATTENTION_BACKWARD
    try:
        _check_limits(schedule, x, settings, backward)
        schedule.check_errata([node])
        if x.draw is not None:  # an unfused step in the other direction must be able to get the same mask
            _mask_builder(schedule, schedule.places[x.draw], x.scores_shape, settings.dropout)
        return _backward(schedule, node) if backward else _forward(schedule, node)
    except Refused as refusal:
        group.reasons.insert(0, f"{node.name} is not one step: {refusal}")
    if backward:
        return schedule.replace(node, *ir.composed_backward(node.inputs, settings))
    return schedule.replace(node, ir.composed(x, settings), ir.log_sum_exp(x, settings))


def _forward(schedule: Schedule, node: Node) -> None:
    settings, (y, log_sum_exp) = node.params["settings"], node.outputs
    inputs = _inputs(schedule, ir.Operands.of(node.inputs, settings))
    results = {y: _allocate(schedule, y, inputs.q)}
    if log_sum_exp in schedule.uses.escaping([node]):
        results[log_sum_exp] = schedule.allocate(log_sum_exp)
    builder = AttentionBuilder(inputs, settings)
    builder.forward(results[y], results.get(log_sum_exp))
    schedule.backend([node], builder, results, specialized=True)


def _backward(schedule: Schedule, node: Node) -> None:
    settings, (y, log_sum_exp, dy) = node.params["settings"], node.inputs[-3:]
    x = ir.Operands.of(node.inputs, settings)
    inputs = _inputs(schedule, x, bias_rows=x.q.shape[2])  # the gradient misreads one row that serves all queries
    results = {
        value: _allocate(schedule, value, like) for value, like in zip(node.outputs, inputs[:3], strict=False) if like
    }
    dscores = next((value for value in node.outputs[3:] if value in schedule.uses.escaping([node])), None)
    if dscores is not None:
        if x.k.shape[2] % VECTOR:
            raise Refused("the rows of the mask's gradient would not be aligned")
        results[dscores] = schedule.allocate(dscores)
    if x.bias is not None:  # for a row that sees no key, the kernel would subtract -inf from -inf
        log_sum_exp = where(pointwise("eq", log_sum_exp, -math.inf), 0, log_sum_exp)
    saved = [_readable(schedule, y), schedule.dense(_computed(schedule, log_sum_exp)), _readable(schedule, dy)]
    if b.get_version() < 91900 and saved[0].strides != saved[2].strides:  # some releases read dy with the strides of y
        saved[0], saved[2] = (schedule.dense(place, _order(saved[0].order)) for place in saved[::2])
    builder = AttentionBuilder(inputs, settings)
    builder.backward(saved, list(results.values()), _lengths(schedule, x.scores_shape), schedule.policy.deterministic)
    schedule.backend([node], builder, results, specialized=True)
    # The tiles that a band skips are never written.
    if dscores is not None and (seen := ir.band(dscores.shape[2], dscores.shape[3], settings)):
        schedule.places[dscores] = _computed(schedule, where(seen, dscores, 0))


def _lengths(schedule: Schedule, scores: Shape) -> Sequence[Place]:
    """The gradient may count the keys that fill up its last tile, and give NaN. Stating the lengths prevents that."""
    batch, _, queries, keys = scores
    if keys % 128 == 0 or (keys % 64 and b.get_version() > 91500):
        return []
    return [_computed(schedule, constant(np.full((batch, 1, 1, 1), size, np.int32))) for size in (queries, keys)]


def _mask_builder(schedule: Schedule, draw: Place, shape: Shape, dropout: float) -> tuple[AttentionBuilder, Place]:
    """Attention on zeros, which also writes its dropout mask. The mask depends only on the draw and the shape."""
    if schedule.target.capability[0] not in (8, 9) or b.get_version() < 91002:
        raise Refused("cuDNN does not tell its dropout mask here")
    if max(shape[:2]) > 65535 or shape[3] == 1:
        raise Refused("the fused engines do not take this shape")
    q, k = (schedule.dense(_computed(schedule, views.full((*shape[:2], size, 64), 0, "float16"))) for size in shape[2:])
    builder = AttentionBuilder(Inputs(q, k, k, None, schedule.dense(draw)), ir.Settings(1.0, dropout=dropout))
    kept = places.new_place("constant" if draw.buffer.constant else "temporary", shape, "float32")
    builder.forward(places.new_place(kept.buffer.kind, q.shape, q.dtype), kept=kept)
    engines.choose(builder.graph, schedule.policy, schedule.target)
    return builder, kept


@lowers(ir.KEPT)
def _kept(schedule: Schedule, group: Group) -> None:
    node = group.last
    (draw,), shape, dropout = node.inputs, node.params["shape"], node.params["dropout"]
    try:
        builder, kept = _mask_builder(schedule, schedule.places[draw], shape, dropout)
    except Refused:
        return schedule.replace(node, ir.hashed_mask(draw, shape, dropout))
    return schedule.backend([node], builder, {node.output: kept}, specialized=True)
