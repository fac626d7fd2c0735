"""Breaks operations up into what generated kernels and the libraries run, as a table of a primitive and a rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from cudnn_cy import bindings as b
from cudnn_cy._compiler import primitives
from cudnn_cy._compiler.cudnn import recurrent as cudnn_recurrent
from cudnn_cy._compiler.passes import attention as blocks
from cudnn_cy._compiler.passes import costs, experts, norms, products, quantized, random, rewrites, scatters, windows
from cudnn_cy._compiler.passes.sweep import Rule, Sweep, Table, parts_of
from cudnn_cy._core import dtypes
from cudnn_cy._ir import (
    affine,
    attention,
    indexing,
    linear,
    normalization,
    pooling,
    promotion,
    recurrent,
    response_norm,
    sampling,
    scaled_attention,
    scattering,
    segments,
    softmax,
    views,
)
from cudnn_cy._ir import random as draws
from cudnn_cy._ir.graph import Node, Value, next_serial
from cudnn_cy._ir.pointwise import cast, widen
from cudnn_cy._ir.quantized import DEQUANTIZE
from cudnn_cy._ir.reduction import reduce


def _by(formula: Callable[..., Any]) -> Rule:
    """A formula that takes a node's operands and parameters."""
    return lambda node, sweep: formula(*node.inputs, **node.params)


def _if_refused(rule: Rule) -> Rule:
    def fallback(node: Node, sweep: Sweep) -> Sequence[Value] | Value | None:
        if (refusal := sweep.context.refusal(node)) is None:
            return None
        sweep.context.detours[node.origin or node.name] = f"{node.name} is not one step: {refusal}"
        return rule(node, sweep)

    return fallback


def _named(rule: Rule) -> Rule:
    """The parts remember the operation, so that `explain()` can name it."""

    def named(node: Node, sweep: Sweep) -> Sequence[Value] | Value | None:
        since = next_serial()
        made = rule(node, sweep)
        for part in parts_of(made, since):
            part.origin = node.origin or node.name
        return made

    return named


def _attention(node: Node, sweep: Sweep) -> Sequence[Value] | Value | None:
    """Each refusal takes away one thing that the engines may lack."""

    def simpler(node: Node, sweep: Sweep) -> Sequence[Value] | None:
        routes = blocks.through_padding, blocks.sinks_apart, blocks.on_clean_copies, blocks.unfused
        return next(filter(None, (route(node, sweep) for route in routes)))

    if node.output.dtype in (*promotion.HALVES, *promotion.FLOAT8) and not sweep.context.is_reference:
        return blocks.with_wide_sinks(node, sweep) or blocks.unpaged(node, sweep) or _if_refused(simpler)(node, sweep)
    return blocks.through_padding(node, sweep) or blocks.unfused(node, sweep)


def _long_sequence(node: Node, sweep: Sweep) -> Sequence[Value] | None:
    network = node.params["network"]
    most = cudnn_recurrent.most_steps(network, node.inputs[0].shape)
    if not 1 < most < node.inputs[0].shape[0]:
        return None
    if node.op is recurrent.RECURRENT:
        return recurrent.in_pieces(node.inputs, network, most)
    return recurrent.backward_of(lambda xs: recurrent.in_pieces(xs, network, most), node.inputs, network)


def _sample_backward(node: Node, sweep: Sweep) -> Sequence[Value] | None:
    """cuDNN's sampler adds in no fixed order."""
    is_ruled_out = sweep.context.policy.deterministic or sweep.context.refusal(node)
    return sampling.composed_backward(*node.inputs) if is_ruled_out else None


def _depthwise(node: Node, sweep: Sweep) -> Value | None:
    filters, is_last = products.shapes_of(node)[1], sweep.orders[node.inputs[0]].is_channels_last
    return windows.depthwise(node, is_last) if costs.is_faster_generated(node, filters, sweep.context) else None


def _product(node: Node, sweep: Sweep) -> Value:
    """Wider types have more engines, and hold every value exactly. Sums of int8 products need more than float32."""
    dtype, context = node.inputs[0].dtype, sweep.context
    is_forced = context.policy.engine is not None and (
        node.op is not linear.MATMUL or type(context.policy.engine) is int
    )
    if not is_forced and (dtypes.itemsize(dtype) == 1 or (dtype != "float64" and node.op is not linear.MATMUL)):
        wide = "float64" if dtype in ("int8", "float32") else "float32"
        return cast(node.op(*(cast(x, wide) for x in node.inputs), **{**node.params, "dtype": wide}), node.output.dtype)
    if not is_forced and node.op is linear.MATMUL:
        return _sum_of_products(node)
    where = f"cuDNN {b.get_version()} on {context.target.name}"
    operands = " and ".join(map(repr, node.inputs))
    raise b.NotSupportedError(f"{node.name} of {operands} cannot run with {where}: {context.refusal(node)}")


def _sum_of_products(node: Node) -> Value:
    y = node.output
    batch, (rows, columns), depth = y.shape[:-2], y.shape[-2:], node.inputs[0].shape[-1]
    a, c = (views.broadcast_to(widen(x), batch + x.shape[-2:]) for x in node.inputs)
    terms = views.reshape(a, (math.prod(batch), rows, depth, 1)) * views.reshape(
        c, (math.prod(batch), 1, depth, columns)
    )
    return cast(views.reshape(reduce("sum", terms, [2]), y.shape), y.dtype)


_RULES: Table = [
    ([affine.AFFINE], _by(affine.expanded)),
    ([normalization.NORM], norms.norm),
    ([normalization.NORM_BACKWARD], norms.norm_backward),
    ([softmax.SOFTMAX], norms.softmax),
    ([softmax.SOFTMAX_BACKWARD], _by(softmax.composed_backward)),
    ([response_norm.LRN], _by(response_norm.composed)),
    ([response_norm.LRN_BACKWARD], _by(response_norm.composed_backward)),
    ([pooling.POOL], windows.pool),
    ([pooling.POOL_BACKWARD], windows.pool_backward),
    ([pooling.MAX_POSITIONS], windows.max_positions),
    ([indexing.RESAMPLE], windows.resample),
    ([sampling.SAMPLE], windows.sample),
    ([sampling.LAID_OUT_LIKE], lambda node, sweep: node.inputs[1]),
    ([scattering.PUT], scatters.put),
    ([scattering.SURROGATE], lambda node, sweep: node.inputs[0]),
    ([draws.DRAW], random.draw),
    ([draws.UNIFORM], random.uniform),
    ([draws.SEEDED_DRAW], random.seeded_draw),
    (linear.CONVOLUTIONS, _depthwise),
    ([DEQUANTIZE], quantized.dequantize),
    ([segments.GROUPED], experts.grouped),
    ([segments.GROUPED_OUTER], experts.outer),
    # What a library runs, unless it has refused.
    ([sampling.SAMPLE_BACKWARD], _sample_backward),
    (primitives.PRODUCTS, _if_refused(_product)),
    ([primitives.QUANTIZED_MATMUL], quantized.unfused),
    ([primitives.EXPERT_MATMUL], experts.expert_matmul),
    ([scaled_attention.SCALED_ATTENTION], blocks.scaled),
    (primitives.ATTENTIONS, _attention),
    ([attention.KEPT], _if_refused(_by(random.kept_by_draw))),
    (primitives.RECURRENTS, _long_sequence),
    ([recurrent.RECURRENT], _if_refused(lambda node, sweep: recurrent.unrolled(node.inputs, node.params["network"]))),
    ([recurrent.RECURRENT_BACKWARD], _if_refused(_by(recurrent.unrolled_backward))),
]
DECOMPOSITIONS: Table = [(None, rewrites.empty), *((operations, _named(rule)) for operations, rule in _RULES)]
