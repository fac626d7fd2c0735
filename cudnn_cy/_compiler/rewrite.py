"""Rewrites from program to program. Work that no result depends on is never part of a program to begin with."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from cudnn_cy._compiler.norm_fusion import fuse_norms
from cudnn_cy._ir import affine, leaves, linear, views
from cudnn_cy._ir.graph import Node, Program, Value
from cudnn_cy._ir.pointwise import POINTWISE, cast, pointwise, where, widen
from cudnn_cy._ir.reduction import REDUCE

UsedOnce = Callable[[Value], bool]
# Gives the values that replace a node's outputs, or None to keep it.
Rule = Callable[[Node, UsedOnce], Sequence[Value] | None]


def apply_rule(program: Program, rule: Rule) -> Program:
    """One sweep. The rule sees each node with its operands already rewritten."""
    nodes = program.nodes()
    old_uses = Counter([*program.results, *(value for node in nodes for value in node.inputs)])
    uses: Counter[Value] = Counter()
    new: dict[Value, Value] = {}
    for node in nodes:
        if node.op in (leaves.INPUT, leaves.SCALAR):
            new[node.output] = node.output
            continue
        # Always a copy, so that the nodes stay in the order in which they were written.
        copy = Node(node.op, tuple(new[value] for value in node.inputs), node.params)
        made = rule(copy, lambda value: uses[value] <= 1) or copy.outputs
        for old, value in zip(node.outputs, made, strict=True):
            new[old] = value
            uses[value] += old_uses[old]
    return program.with_results(new)


def merge_repeats(program: Program) -> Program:
    seen: dict[Hashable, Node] = {}

    def rule(node: Node, once: UsedOnce) -> Sequence[Value] | None:
        if node.op.effect:
            return None
        if node.op is leaves.CONSTANT:
            return seen.setdefault(id(node.params["data"].array), node).outputs
        # repr, because 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        params = tuple((k, repr(v) if isinstance(v, int | float) else v) for k, v in sorted(node.params.items()))
        return seen.setdefault((node.op, node.inputs, params), node).outputs

    return apply_rule(program, rule)


def drop_identities(node: Node, once: UsedOnce) -> Sequence[Value] | None:
    """x * 1, x / 1, x - 0, and views of views."""
    y = node.output
    if node.op is POINTWISE and node.name in ("mul", "div", "sub"):
        neutral = 0 if node.name == "sub" else 1
        for x, other in [node.inputs, node.inputs[::-1]] if node.name == "mul" else [node.inputs]:
            if leaves.literal_value(other) == neutral and (x.shape, x.dtype, x.weak) == (y.shape, y.dtype, y.weak):
                return [x]
    elif node.op is views.RESHAPE and node.inputs[0].op is views.RESHAPE:
        return [views.reshape(node.inputs[0].node.inputs[0], y.shape)]
    elif node.op is views.PERMUTE and (inner := node.inputs[0].node).op is views.PERMUTE:
        return [views.permute(inner.inputs[0], [inner.params["order"][axis] for axis in node.params["order"]])]
    return None


def sink_reshapes(node: Node, once: UsedOnce) -> Sequence[Value] | None:
    """f(reshape(x)) becomes reshape(f(x)), so that f can be fused with what computes x."""
    arrays = [value for value in node.inputs if value.ndim]
    if node.op is not POINTWISE or not arrays or not all(v.op is views.RESHAPE and once(v) for v in arrays):
        return None
    sources = {value: value.node.inputs[0] for value in arrays}
    if len({(value.shape, source.shape) for value, source in sources.items()}) > 1:
        return None
    if all(source.op in leaves.LEAVES or source.op in views.VIEWS for source in sources.values()):
        return None
    return [views.reshape(POINTWISE(*(sources.get(v, v) for v in node.inputs), **node.params), node.output.shape)]


def is_per_channel(value: Value, of: Value) -> bool:
    return value.shape == views.with_axis((1,) * of.ndim, 1, of.shape[1])


def _biased(value: Value, once: UsedOnce) -> tuple[Value, Value] | None:
    """(y, bias), if `value` is y + bias for a convolution y, perhaps scaled, that nothing else uses."""
    if value.op is POINTWISE and value.node.name == "add" and once(value):
        for y, bias in (value.node.inputs, value.node.inputs[::-1]):
            scaled = y.op is POINTWISE and y.node.name == "mul" and y.node.inputs[1].op is leaves.LITERAL
            source = y.node.inputs[0] if scaled else y
            if source.op is linear.CONV and once(y) and is_per_channel(bias, y) and y.dtype == value.dtype:
                return y, bias
    return None


def bias_last(node: Node, once: UsedOnce) -> Sequence[Value] | None:
    """conv + bias + skip becomes conv + skip + bias, which has precompiled engines in either layout."""
    if node.op is POINTWISE and node.name == "add":
        for total, skip in (node.inputs, node.inputs[::-1]):
            parts = _biased(total, once)
            alike = (skip.shape, skip.dtype) == (total.shape, total.dtype)
            if parts and alike and not is_per_channel(skip, total):
                return [parts[0] + skip + parts[1]]
    return None


def fold_affine(node: Node, once: UsedOnce) -> Sequence[Value] | None:
    """A constant scale and shift after a convolution with constant weights goes into its weights and bias."""
    if node.op is not affine.AFFINE:
        return None
    x, scale, shift = node.inputs
    y, bias = _biased(x, once) or (x, None)
    if y.op is linear.CONV and once(y) and y.node.inputs[1].dtype == y.dtype:
        source, w = y.node.inputs
        if all(value.node.constant for value in (w, scale, shift, bias or shift)):
            w = cast(widen(w) * views.transpose(scale, 0, 1), w.dtype)
            shift = shift if bias is None else widen(bias) * scale + shift
            return [linear.CONV(source, w, **y.node.params) + cast(shift, y.dtype)]
    return [affine.expanded(x, scale, shift)]


def keep_infinite_extremes(node: Node, once: UsedOnce) -> Sequence[Value] | None:
    """cuDNN starts a maximum from the lowest finite number, and so never finds -inf. Likewise a minimum.

    An operand of just that value is moved by one unit meanwhile, so that the two can be told apart.
    """
    if node.op is not REDUCE or node.name not in ("amax", "amin") or node.inputs[0].dtype not in ("float32", "float64"):
        return None
    (x,) = node.inputs
    start = np.finfo(x.dtype).min if node.name == "amax" else np.finfo(x.dtype).max
    edge, beside = float(start), float(np.nextafter(start, start.dtype.type(0)))
    y = REDUCE(where(pointwise("eq", x, edge), beside, x), **{**node.params, "dtype": x.dtype})
    y = where(pointwise("eq", y, edge), edge * math.inf, where(pointwise("eq", y, beside), edge, y))
    return [cast(y, node.output.dtype)]


def even_padding(node: Node, once: UsedOnce) -> Sequence[Value] | None:
    """Two engines for a filter's gradient accept uneven padding, ignore it, and read beyond their operands.

    So what one side has more than the other is added to the input instead.
    """
    if node.op is not linear.CONV_FILTER or (geometry := node.params["geometry"]).before == geometry.after:
        return None
    (x, dy), common = node.inputs, tuple(map(min, geometry.before, geometry.after))
    starts = (0, 0, *(before - both for before, both in zip(geometry.before, common, strict=True)))
    sides = zip(x.shape[2:], geometry.before, geometry.after, strict=True)
    shape = (*x.shape[:2], *(length + abs(before - after) for length, before, after in sides))
    params = {**node.params, "geometry": geometry._replace(before=common, after=common)}
    return [linear.CONV_FILTER(views.embed(x, shape, starts), dy, **params)]


# In the order of their sweeps.
RULES: list[Rule] = [drop_identities, sink_reshapes, fold_affine, bias_last, keep_infinite_extremes, even_padding]


def simplify(program: Program) -> Program:
    program = merge_repeats(program)
    for rule in RULES:
        program = apply_rule(program, rule)
    return fuse_norms(program)
