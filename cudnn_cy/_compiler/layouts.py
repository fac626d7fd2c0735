"""Which axis order each value would have if every operation kept that of its operands. Results are returned so."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from cudnn_cy._compiler import places
from cudnn_cy._compiler.places import Order, Place
from cudnn_cy._ir import leaves, linear, views
from cudnn_cy._ir.graph import Node, Primitive, Value

# For primitives whose results are not laid out as their first operand is.
RULES: dict[Primitive, Callable[[Node, Sequence[Place]], Order]] = {}


def natural_orders(nodes: Sequence[Node], known: Mapping[Value, Place]) -> dict[Value, Order]:
    """`known` has the places of the leaves."""
    found = dict(known)
    for node in nodes:
        if node.op in leaves.LEAVES:
            continue
        operands = [found[value] for value in node.inputs]
        if node.op in views.VIEWS and (viewed := places.view(node, operands[0])):
            found[node.output] = viewed
            continue
        for value in node.outputs:
            order = RULES[node.op](node, operands) if node.op in RULES else leading_order(value.ndim, operands)
            found[value] = places.new_place(
                "temporary", value.shape, value.dtype, order if len(order) == value.ndim else None
            )
    return {value: place.order for value, place in found.items()}


def leading_order(rank: int, operands: Sequence[Place]) -> Order:
    """That of the first operand that moves along the most axes."""
    peers = [place for place in operands if len(place.shape) == rank]
    return max(peers, key=lambda place: len(place.moving_axes)).order if peers else places.row_major(rank)


def is_channels_last(place: Place) -> bool:
    """False where both layouts are the same memory."""
    moving = place.moving_axes
    spatial = [abs(place.strides[axis]) for axis in moving if axis > 1]
    return 1 in moving and bool(spatial) and abs(place.strides[1]) < min(spatial)


def image_order(*operands: Place) -> Order:
    """Channels last if any operand is, and otherwise channels first."""
    rank = len(operands[0].shape)
    return places.channels_last(rank) if any(map(is_channels_last, operands)) else places.row_major(rank)


RULES.update(dict.fromkeys(linear.CONVOLUTIONS, lambda node, operands: image_order(*operands)))
RULES.update(dict.fromkeys((linear.MATMUL, views.RESHAPE), lambda node, operands: places.row_major(node.output.ndim)))
RULES[views.ARRANGE] = lambda node, operands: tuple(node.params["order"])
