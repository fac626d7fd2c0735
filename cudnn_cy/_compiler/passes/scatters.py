"""How a scatter deals with positions that repeat: by atomics, or by sorting them so that one thread writes each."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_cy._compiler.passes.sweep import Sweep
from cudnn_cy._compiler.primitives import WRITE
from cudnn_cy._core import dtypes
from cudnn_cy._ir import promotion, scattering, sorting, views
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._ir.leaves import literal
from cudnn_cy._ir.pointwise import cast, pointwise, wrap

_ATOMIC = ("float32", "float64", "int32", "int64")  # atomics on a half type would round after every term
MOST_WIDENED = 2  # an array of another type is converted for atomics if it is at most this many times the source's size


def put(node: Node, sweep: Sweep) -> Value:
    x, source, *positions = node.inputs
    adds, everywhere = node.params["adds"], literal(True, "bool")
    if source.shape[node.params["axes"][0]] == 1:
        return _written(node, positions, _plus_old(node, positions, source) if adds else source, everywhere)
    if sweep.context.policy.deterministic:
        return _sorted(node)
    if not adds or x.dtype in _ATOMIC:
        return WRITE(x, source, everywhere, *positions, **node.params)
    if x.size > MOST_WIDENED * source.size:
        return _sorted(node)
    wide = _sum_type(x.dtype)
    return _narrowed(WRITE(cast(x, wide), cast(source, wide), everywhere, *positions, **node.params), x.dtype)


def _sorted(node: Node) -> Value:
    """Equal positions become a run, in their own order. Its last element is written: the run's sum, if it adds."""
    (x, source, *positions), axes = node.inputs, node.params["axes"]
    axis, count = axes[0], source.shape[axes[0]]
    key = positions[0]
    for other, each in zip(axes[1:], positions[1:], strict=True):
        key = cast(key, "int64") * x.shape[other] + cast(each, "int64")
    order = sorting.order(key, axis, count)

    def in_order(value: Value) -> Value:
        return scattering.take(value, [order], [axis], node.params["operation"]) if value.shape[axis] > 1 else value

    key, source, positions = in_order(key), in_order(source), list(map(in_order, positions))
    changes = pointwise("ne", *(views.narrow(key, axis, start, count - 1) for start in (0, 1)))
    is_last, is_first = (
        views.embed(changes, key.shape, views.with_axis((0,) * x.ndim, axis, start), fill=True) for start in (0, 1)
    )
    if node.params["adds"]:
        sums = sorting.SCAN(source, views.broadcast_to(is_first, source.shape), axis=axis, dtype=_sum_type(x.dtype))
        source = _plus_old(node, positions, sums)
    return _written(node, positions, source, is_last)


def _written(node: Node, positions: Sequence[Value], source: Value, where: Value) -> Value:
    return WRITE(node.inputs[0], source, where, *positions, **{**node.params, "adds": False})


def _plus_old(node: Node, positions: Sequence[Value], terms: Value) -> Value:
    x = node.inputs[0]
    wide = _sum_type(x.dtype)
    return _narrowed(cast(scattering.taken_like(node, x, positions), wide) + cast(terms, wide), x.dtype)


def _sum_type(dtype: str) -> str:
    return promotion.accumulator(dtype) if dtypes.is_floating(dtype) else "int64"


def _narrowed(total: Value, dtype: str) -> Value:
    return wrap(total, dtype) if promotion.category(dtype) == 1 and dtype != total.dtype else cast(total, dtype)
