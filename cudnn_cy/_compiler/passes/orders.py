"""The order of axes that each value has in memory if every operation keeps that of its operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from cudnn_cy._compiler import places, primitives
from cudnn_cy._compiler.context import Context
from cudnn_cy._compiler.places import Order, Place
from cudnn_cy._core import dtypes
from cudnn_cy._ir import (
    attention,
    ctc,
    indexing,
    leaves,
    linear,
    normalization,
    pooling,
    promotion,
    sampling,
    scattering,
    views,
)
from cudnn_cy._ir.graph import Node, Primitive, Value, ancestors
from cudnn_cy._ir.pointwise import POINTWISE
from cudnn_cy._ir.scaled_attention import SCALED_ATTENTION
from cudnn_cy._ir.segments import GROUPED, GROUPED_OUTER


def image_order(*operands: Place) -> Order:
    """Channels last if any operand is, and otherwise channels first."""
    rank = len(operands[0].shape)
    return places.channels_last(rank) if any(x.is_channels_last for x in operands) else places.row_major(rank)


def features_last(order: Order | None) -> Order:
    """The attention engines take any order of the axes that has the features last."""
    return order if order and order[-1] == 3 else places.row_major(4)


def _unfolded(node: Node, operands: Sequence[Place]) -> Order:
    """The positions within a window come first."""
    return (*range(2, node.output.ndim, 2), *(axis if axis < 2 else 2 * axis - 1 for axis in operands[0].order))


def _row_major(node: Node, operands: Sequence[Place]) -> Order:
    return places.row_major(node.output.ndim)


# For primitives whose results are not laid out as their leading operand is.
RULES: dict[Primitive, Callable[[Node, Sequence[Place]], Order]] = {
    **dict.fromkeys((*linear.CONVOLUTIONS, pooling.POOL, pooling.POOL_BACKWARD), lambda node, xs: image_order(*xs)),
    **dict.fromkeys((linear.MATMUL, views.RESHAPE, attention.KEPT, *primitives.RECURRENTS), _row_major),
    **dict.fromkeys((*primitives.ATTENTIONS, SCALED_ATTENTION), lambda node, xs: features_last(xs[0].order)),
    **dict.fromkeys((sampling.SAMPLE_BACKWARD, ctc.CTC), _row_major),
    **dict.fromkeys((GROUPED, GROUPED_OUTER, *primitives.SPECIAL_MATMULS), _row_major),
    sampling.LAID_OUT_LIKE: lambda node, xs: image_order(xs[0]),
    normalization.NORM_BACKWARD: lambda node, xs: xs[1].order,
    views.ARRANGE: lambda node, xs: tuple(node.params["order"]),
    indexing.GATHER: lambda node, xs: xs[0].order,
    **dict.fromkeys((scattering.TAKE, *primitives.ORDERINGS), _row_major),
    **dict.fromkeys((scattering.PUT, scattering.SURROGATE, primitives.WRITE), lambda node, xs: xs[0].order),
    primitives.UNFOLD: _unfolded,
}


class Orders:
    """Gives each value a place when it is asked for. A view shares the buffer of its operand if strides can say so.

    With no context, the orders are those that PyTorch would give, in which results are returned.
    """

    def __init__(
        self,
        inputs: Mapping[Value, Place],
        context: Context | None = None,
        preferred: Mapping[Value, Order] | None = None,
    ) -> None:
        self.places, self.context, self.preferred = dict(inputs), context, preferred or {}
        self._spread: set[Value] = set()  # computed from smaller arrays alone, so that any order serves as well

    def __getitem__(self, value: Value) -> Place:
        if value not in self.places:
            for node in ancestors([value], stop=self.places.__contains__):
                self.add(node)
        return self.places[value]

    def add(self, node: Node, order: Order | None = None) -> None:
        operands = [self.places[value] for value in node.inputs]
        if node.op in leaves.LEAVES:
            self.places[node.output] = self.places.get(node.output) or places.of_leaf(node)
            return
        if node.op in (POINTWISE, indexing.IOTA, *views.VIEWS) and not self._solid(node):
            self._spread.add(node.output)
        if node.op in views.VIEWS and (viewed := places.view(node, operands[0])):
            self.places[node.output] = viewed
            return
        order = order or self.order(node, operands)
        for value in node.outputs:
            self.places[value] = places.allocated(value, order if len(order) == value.ndim else None)

    def order(self, node: Node, operands: Sequence[Place]) -> Order:
        y = node.output
        if node.op in linear.CONVOLUTIONS and self.context and wants_channels_last(node, self.context):
            return places.channels_last(y.ndim)
        if node.op in RULES:
            return RULES[node.op](node, operands)
        solid, preferred = [self.places[x] for x in self._solid(node) if x.ndim == y.ndim], self.preferred.get(y)
        peers = solid or [place for place in operands if len(place.shape) == y.ndim]
        most = max((len(place.moving_axes) for place in peers), default=0)
        peers = [place for place in peers if len(place.moving_axes) == most]
        if preferred and (not solid or any(place.descends(preferred) for place in peers)):
            return preferred
        return peers[0].order if peers else places.row_major(y.ndim)

    def _solid(self, node: Node) -> list[Value]:
        """The operands whose layout is worth following."""
        found = [x for x in node.inputs if x not in self._spread and not self.places[x].is_broadcast]
        return [x for x in found if x.size == node.output.size] if node.op in (POINTWISE, views.BROADCAST) else found


def on_tensor_cores(node: Node, context: Context) -> bool:
    dtype = node.inputs[0].dtype
    return dtype in promotion.HALVES or (dtype == "float32" and context.policy.allow_tf32)


def wants_channels_last(node: Node, context: Context) -> bool:
    """Whatever the layout of the convolution's operands."""
    is_bytes, is_network = dtypes.itemsize(node.inputs[0].dtype) == 1, context.strategy.channels_last
    # With the channels first, depthwise kernels take 2 to 5 times as long, which is more than two changes of layout.
    filters = node.output if node.op is linear.CONV_FILTER else node.inputs[1]
    is_depthwise = (
        filters.ndim == 4 and filters.shape[1] == 1 and filters.shape[0] == node.params["geometry"].groups > 1
    )
    is_worth_it = is_network or (node.op is not linear.CONV and context.policy.engine is None)
    return (
        is_bytes
        or (is_network and on_tensor_cores(node, context))
        or (is_depthwise and filters.dtype != "float64" and is_worth_it)
    )
