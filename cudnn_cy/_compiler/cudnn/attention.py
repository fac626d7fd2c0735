"""Attention on the fused engines, where they are known to be right."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from cudnn_cy import bindings as b
from cudnn_cy._compiler import places, versions
from cudnn_cy._compiler.context import Refused
from cudnn_cy._compiler.cudnn import engines
from cudnn_cy._compiler.cudnn.attention_graphs import FIXED_SCALES, AttentionBuilder, Inputs
from cudnn_cy._compiler.cudnn.calls import add_backend
from cudnn_cy._compiler.cudnn.faults import attention as faults
from cudnn_cy._compiler.lowering import Lowering
from cudnn_cy._compiler.places import FULL_ALIGNMENT, Kind, Place
from cudnn_cy._core import dtypes
from cudnn_cy._ir import attention as ir
from cudnn_cy._ir.graph import Node, Shape, Value
from cudnn_cy._ir.leaves import constant

VECTOR = 8  # half-precision elements in the 16 bytes that the kernels load at once
MOST_FEATURES = 256
BY_TOKEN = (0, 2, 1, 3)  # the order of packed arrays


def _check_limits(lowering: Lowering, x: ir.Operands, settings: ir.Settings, backward: bool) -> None:
    """Refuses what is beyond the fused engines, although cuDNN may accept it."""
    version, major = b.get_version(), lowering.target.capability[0]
    batch, heads, queries, keys = x.scores_shape
    features = (x.q.shape[3], x.v.shape[3])
    widest = MOST_FEATURES if major == 9 or (not backward and version >= 91002) else 128
    needs_check = settings.modifier or (settings.has_lengths and not settings.has_clean_padding)
    limits = {
        "with dropout it is too large to be checked": needs_check
        and x.draw
        and math.prod(x.scores_shape) > ir.MOST_KEPT,
        "the fused engines need an Ampere GPU or later": major < 8,
        f"the fused engines take multiples of 8 features up to {widest}": any(n % 8 or n > widest for n in features),
        "the fused engines take at most 65535 batch entries and heads": max(batch, heads) > 65535,
        "the fused engines need more than one key": keys == 1,
        "the fused engines take no window with more queries than keys": (
            settings.left is not None and queries > keys and not settings.has_lengths
        ),
        "the fused engines take no mask or dropout with lengths that are aligned at the bottom right": (
            settings.is_bottom_right and bool(x.bias or x.draw)
        ),
        "the fused engines take pages from cuDNN 9.5 on": settings.is_paged and not versions.has(versions.PAGED_CACHE),
        "the fused engines take pages whose size is a power of two": settings.is_paged and x.k.shape[2].bit_count() > 1,
        "the fused engines take sinks from cuDNN 9.13 on, and not with one query": (
            x.sinks and not backward and (queries == 1 or not versions.has(versions.SINKS))
        ),
        "the fused engines take fp8 on Hopper or later, in multiples of 16 features": (
            settings.has_scales and (major < 9 or any(n % 16 for n in features))
        ),
        "the fused engines take fp8 aligned at the bottom right only on Blackwell": (
            settings.has_scales and major < 10 and (settings.is_bottom_right or bool(settings.right))
        ),
        "the fused engines take packed sequences on Hopper and B200": settings.longest and major not in (9, 10),
        "the errata for one query go by the shapes of a padded batch": settings.longest and queries == 1,
        "a window's positions are counted in float32": settings.left is not None and queries + keys > 2**24,
    }
    limits |= {fault.symptom: fault.applies(x, settings) for fault in faults.OF_STEPS}
    for reason, applies in limits.items():
        if applies:
            raise Refused(reason)


def is_readable(place: Place) -> bool:
    """Nothing in cuDNN checks that every row starts on a multiple of 16 bytes."""
    outer = [place.strides[axis] for axis in place.moving_axes if axis != 3]
    aligned = place.alignment == FULL_ALIGNMENT and not any(
        n * dtypes.itemsize(place.dtype) % FULL_ALIGNMENT for n in outer
    )
    plain = not place.buffer.on_host and not place.is_broadcast and place.descends(place.order)
    return aligned and plain and place.strides[3] == 1


def _readable(lowering: Lowering, value: Value, is_packed: bool) -> Place:
    place = lowering.places[value]
    if is_packed and not (is_readable(place) and (place.strides[1] < place.strides[2] or 1 in place.shape[1:3])):
        return lowering.dense(place, BY_TOKEN)
    return place if is_readable(place) else lowering.dense(place)


def _bias(lowering: Lowering, bias: Value, rows: int, keys: int) -> Place:
    """With at least `rows` rows, which are aligned, and otherwise without the broadcasting that its strides hold."""
    place = lowering.places[bias].compact()
    shape = (*place.shape[:2], max(place.shape[2], rows), keys)
    if is_readable(place := place.broadcast(shape)):
        return place
    kind: Kind = "constant" if place.buffer.constant else "temporary"
    padded = places.new_place(kind, (*shape[:3], keys + -keys % VECTOR), bias.dtype)
    lowering.copy(places.number(0, bias.dtype), padded.slice((0, 0, 0, keys), (*shape[:3], -keys % VECTOR), (1,) * 4))
    lowering.copy(place, inside := padded.slice((0,) * 4, shape, (1,) * 4))
    return inside


def _extra(lowering: Lowering, extra: Value, bias_rows: int) -> Place:
    if extra.shape[3] > 1:
        return _bias(lowering, extra, bias_rows, extra.shape[3])
    return lowering.dense(lowering.places[extra].compact())


def _inputs(lowering: Lowering, node: Node, as_packed: bool, bias_rows: int = 1) -> Inputs:
    x = ir.Operands.of(node.inputs, node.params["settings"])
    q, k, v = (_readable(lowering, value, bool(x.edges)) for value in (x.q, x.k, x.v))
    bias = _bias(lowering, x.bias, bias_rows, x.scores_shape[3]) if x.bias else None
    draw, queries, keys, table, sinks = (
        lowering.dense(lowering.places[each]) if each else None
        for each in (x.draw, x.query_lengths, x.key_lengths, x.page_table, x.sinks)
    )
    extras = [_extra(lowering, each, bias_rows) for each in x.extras]
    scales = [lowering.dense(lowering.places[each]) for each in x.scales]
    if scales:
        scales += (lowering.dense(places.number(n, "float32").broadcast((1,) * 4)) for n in FIXED_SCALES)
    lengths = [queries, keys] if queries and keys else []
    arrays = [lowering.places[each] for each in (*node.inputs, *node.outputs)]
    dtype = "int64" if 2 * max(max(each.span, each.size) for each in arrays) >= places.INDEX_LIMIT else "int32"
    offsets = functools.cache(functools.partial(_offsets, lowering, x, dtype)) if as_packed else None
    return Inputs(x.scores_shape, q, k, v, bias, draw, lengths, table, extras, sinks, scales, offsets)


def _offsets(lowering: Lowering, x: ir.Operands, dtype: str, side: int, strides: Shape) -> Place:
    """Where each sequence of queries (side 0) or keys (side 1) begins in an array, in elements."""
    if not x.edges:
        starts = np.arange(x.q.shape[0] + 1).reshape(-1, 1, 1, 1) * strides[0]
        return places.of_leaf(constant(starts.astype(dtype)).node)
    offsets = places.new_place("temporary", x.edges[side].shape, dtype)
    lowering.copy(lowering.places[x.edges[side]], offsets, times=strides[2])
    return offsets


def lower(lowering: Lowering, node: Node) -> None:
    settings = node.params["settings"]
    x, backward = ir.Operands.of(node.inputs, settings), node.op is ir.ATTENTION_BACKWARD
    _check_limits(lowering, x, settings, backward)
    lowering.check_errata([node])
    if x.draw is not None:  # an unfused step in the other direction must be able to get the same mask
        kept = places.new_place("temporary", x.scores_shape, "float32")
        _mask_builder(lowering, lowering.places[x.draw], kept, settings.dropout)
    describe = _backward if backward else _forward
    # The kernel for one query keeps the padding out by itself, and splits a long cache over the GPU.
    is_padded = settings.has_lengths and not (settings.has_clean_padding or x.edges or x.page_table or x.draw)
    if is_padded and x.q.shape[2] > 1 and faults.LEAKY_PADDING.applies(target=lowering.target):
        with suppress(Refused):
            return describe(lowering, node, as_packed=True)
    return describe(lowering, node, as_packed=bool(x.edges))


def _forward(lowering: Lowering, node: Node, as_packed: bool) -> None:
    settings, (y, log_sum_exp) = node.params["settings"], node.outputs
    inputs = _inputs(lowering, node, as_packed)
    results = {value: lowering.places[value] for value in node.outputs if value is y or value in lowering.needed}
    builder = AttentionBuilder(inputs, settings)
    builder.forward(results[y], results.get(log_sum_exp))
    add_backend(lowering, [node], builder, results)


def _backward(lowering: Lowering, node: Node, as_packed: bool) -> None:
    settings, (y, log_sum_exp, dy) = node.params["settings"], node.inputs[-3:]
    x = ir.Operands.of(node.inputs, settings)
    inputs = _inputs(lowering, node, as_packed, bias_rows=x.scores_shape[2] if faults.SHARED_MASK_ROW.applies() else 1)
    results = {y: lowering.places[y] for number, y in enumerate(node.outputs) if number < 3 or y in lowering.needed}
    if len(results) > 3 and x.k.shape[2] % VECTOR:
        raise Refused("the rows of the mask's gradient would not be aligned")
    saved = [_readable(lowering, each, bool(x.edges)) for each in (y, dy)]
    saved.insert(1, lowering.dense(lowering.places[log_sum_exp]))
    if faults.STRIDES_OF_RESULT.applies(saved[0], saved[2]):
        saved[0], saved[2] = (lowering.dense(place, saved[0].order) for place in saved[::2])
    builder = AttentionBuilder(
        inputs._replace(sinks=None, lengths=inputs.lengths or _lengths(x.scores_shape)), settings
    )
    builder.backward(saved, list(results.values()), lowering.policy.deterministic)
    add_backend(lowering, [node], builder, results)
    lowering.calls[-1].reads += [lowering.places[x.sinks]] if x.sinks else []  # for the reference of `verify`


def _lengths(scores: Shape) -> Sequence[Place]:
    batch, _, queries, keys = scores
    if not faults.PADDED_KEYS.applies(keys):
        return []
    return [places.of_leaf(constant(np.full((batch, 1, 1, 1), size, np.int32)).node) for size in (queries, keys)]


def _mask_builder(lowering: Lowering, draw: Place, kept: Place, dropout: float) -> AttentionBuilder:
    """Attention on zeros, which also writes its dropout mask. The mask depends only on the draw and the shape."""
    shape, settings = kept.shape, ir.Settings(1.0, dropout=dropout)
    if lowering.target.capability[0] < 8 or b.get_version() < 91002 or faults.BROKEN_DROPOUT.applies(None, settings):
        raise Refused("cuDNN does not tell its dropout mask here")
    if max(shape[:2]) > 65535 or shape[3] == 1:
        raise Refused("the fused engines do not take this shape")
    q, k = (lowering.dense(places.number(0, "float16").broadcast((*shape[:2], size, 64))) for size in shape[2:])
    builder = AttentionBuilder(Inputs(shape, q, k, k, None, lowering.dense(draw)), settings)
    builder.forward(places.new_place(kept.buffer.kind, q.shape, q.dtype), kept=kept)
    engines.choose(builder.graph, lowering.policy, lowering.target)
    return builder


def lower_kept(lowering: Lowering, node: Node) -> None:
    kept = lowering.places[node.output]
    builder = _mask_builder(lowering, lowering.places[node.inputs[0]], kept, node.params["dropout"])
    add_backend(lowering, [node], builder, {node.output: kept})
