"""A chain of pointwise nodes after a product, for cuDNN's engines that compile at run time.

Those engines accept more than they compute rightly, so this keeps to the modes and operands that have been checked.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from cudnn_cy import bindings as b
from cudnn_cy._compiler.cudnn.descriptions import Builder, Description, data_type
from cudnn_cy._compiler.cudnn.faults import fusion
from cudnn_cy._compiler.places import Order, Place
from cudnn_cy._ir import leaves, promotion
from cudnn_cy._ir.graph import Node, Value

_ARITHMETIC = {"add": "ADD", "sub": "SUB", "mul": "MUL", "div": "DIV"}
_ACTIVATIONS = {"sigmoid": "SIGMOID_FWD", "silu": "SWISH_FWD", "gelu": "GELU_FWD"}
_LIMITS = {"maximum": ("MAX", "CMP_LT"), "minimum": ("MIN", "CMP_GT")}
_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
_TYPES = ("float32", *promotion.HALVES, *promotion.FLOAT8)


def longest_chain(product: Node, chain: Sequence[Node], places: Mapping[Value, Place]) -> int:
    """How many of the nodes an engine can take."""
    if product.output.dtype == "float64" or any(fault.applies(product) for fault in fusion.OF_PRODUCTS):
        return 0

    def is_taken(pair: tuple[Node, Node]) -> bool:
        previous, node = pair
        others = [x for x in node.inputs if x is not previous.output]
        if node.name == "cast":
            return node.output.dtype in (*_TYPES, "int8")
        if node.params["compute"] not in _TYPES or node.output.dtype not in _TYPES:
            return False
        if node.name in _LIMITS:
            return (limit := leaves.literal_value(others[0])) is not None and not math.isnan(limit)
        if node.name in _ARITHMETIC:  # an operand that is broadcast is read rightly only as the second
            is_first = node.name in ("add", "mul") or node.inputs[0] is previous.output
            is_readable = others[0].weak or (
                others[0].dtype in (*_TYPES, "int32") and not places[others[0]].is_broadcast
            )
            return is_first and is_readable and not fusion.ODD_BROADCAST.applies(product, others[0].shape)
        return node.name in (*_ACTIVATIONS, "relu", "leaky_relu")

    return len(list(itertools.takewhile(is_taken, itertools.pairwise([product, *chain]))))


def add_chain(
    builder: Builder,
    nodes: Sequence[Node],
    product: Description,
    result: Place,
    order: Order,
    read: Callable[[Value], Description],
) -> None:
    """`nodes` start with the product, and `result` is in the shape that cuDNN is shown."""

    def apply(mode: str, *operands: Description | float, dtype: str = "float32", **settings: object) -> Description:
        xs = [x if isinstance(x, Description) else builder.number(x, len(order)) for x in operands]
        return builder.pointwise(mode, builder.virtual(result.shape, dtype, order), *xs, **settings)  # type: ignore[arg-type]

    def limited(mode: str, x: Description, limit: float) -> Description:
        own, comparison = _LIMITS[mode]
        if fusion.DROPPED_NAN.applies():
            return apply("BINARY_SELECT", limit, x, apply(comparison, x, limit))
        return apply(own, x, limit)

    x = product
    for previous, node in itertools.pairwise(nodes):
        other, dtype = next((v for v in node.inputs if v is not previous.output), None), node.output.dtype
        if node.name == "relu":
            x = apply("RELU_FWD", x, nan_propagation=b.NanPropagation.PROPAGATE_NAN)
        elif node.name == "leaky_relu" and not fusion.STEEP_LEAKY_RELU.applies():
            x = apply("RELU_FWD", x, relu_lower_clip_slope=node.params["factor"])
        elif node.name == "leaky_relu":
            x = apply("BINARY_SELECT", x, apply("MUL", x, node.params["factor"]), apply("CMP_GT", x, 0))
        elif node.name in _ACTIVATIONS:
            x = apply(_ACTIVATIONS[node.name], x)
        elif other is not None:
            limit = leaves.literal_value(other) or 0
            x = limited(node.name, x, limit) if node.name in _LIMITS else apply(_ARITHMETIC[node.name], x, read(other))
        if dtype in _LARGEST and (node.name == "cast" or node is nodes[-1]) and fusion.UNSATURATED_FLOAT8.applies():
            x = limited("maximum", limited("minimum", x, _LARGEST[dtype]), -_LARGEST[dtype])
            x = x if node is nodes[-1] else apply("MUL", x, 1, dtype=dtype)
        elif node.name == "cast":
            is_dropped = fusion.DROPPED_CAST.applies(x is product, x.get("data_type") != data_type(dtype))
            x = apply("MUL", x, 1, dtype=dtype) if is_dropped else apply("IDENTITY", x, dtype=dtype)
    builder.redirect(result, order)
