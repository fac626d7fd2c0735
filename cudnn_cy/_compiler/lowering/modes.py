"""Pointwise nodes as operations of a backend graph, alone or after a convolution or matmul."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cudnn_cy import bindings as b
from cudnn_cy._compiler.descriptions import Builder, Description
from cudnn_cy._compiler.places import Order, Place
from cudnn_cy._ir import pointwise
from cudnn_cy._ir.graph import Node, Shape, Value

_MODES = {"maximum": "MAX", "minimum": "MIN", "fmod": "MOD", "cast": "IDENTITY", "relu_backward": "RELU_BWD"}
_MODES |= {"relu": "RELU_FWD", "leaky_relu": "RELU_FWD", "tanh": "TANH_FWD", "sigmoid": "SIGMOID_FWD"}
_MODES |= {"elu": "ELU_FWD", "gelu": "GELU_FWD", "gelu_tanh": "GELU_APPROX_TANH_FWD", "softplus": "SOFTPLUS_FWD"}
_MODES |= {"silu": "SWISH_FWD", "eq": "CMP_EQ", "ne": "CMP_NEQ", "gt": "CMP_GT", "ge": "CMP_GE", "lt": "CMP_LT"}
# A truth value is the float 0 or 1, since cuDNN's booleans are bits in memory.
_MODES |= {"le": "CMP_LE", "logical_and": "MUL", "logical_or": "MAX", "where": "BINARY_SELECT"}
_FACTORS = {"leaky_relu": "relu_lower_clip_slope", "elu": "elu_alpha", "softplus": "softplus_beta"}


def operands_of(nodes: Sequence[Node]) -> list[Value]:
    """What the nodes read from outside."""
    inside = {node.output for node in nodes}
    return list(dict.fromkeys(value for node in nodes for value in node.inputs if value not in inside))


def as_float(place: Place) -> Place:
    """A host number is passed as a float."""
    return place._replace(dtype="float32") if place.buffer.on_host else place


def add_nodes(
    builder: Builder,
    nodes: Sequence[Node],
    tensors: dict[Value, Description],
    results: Mapping[Value, Place],
    order: Order,
) -> None:
    """`tensors` has the operands and gains the nodes' values. `results` are in the shape that cuDNN is shown."""
    for node in nodes:
        operands = [tensors[value] for value in node.inputs]
        shape: Shape = tuple(map(max, zip(*(operand.get("dimensions") for operand in operands), strict=True)))

        def apply(mode: str, *xs: Description, shape: Shape = shape, **settings: Any) -> Description:
            return builder.pointwise(mode, builder.virtual(shape, "float32", order), *xs, **settings)

        mode, operands, settings = _operation(node, operands, apply, lambda value: builder.number(value, len(order)))
        y = node.output
        if y in results:
            tensors[y] = builder.write(results[y], order)
        else:  # only a cast asks for rounding
            tensors[y] = builder.virtual(shape, y.dtype if node.name == "cast" else "float32", order)
        builder.pointwise(mode, tensors[y], *operands, **settings)


def _operation(
    node: Node, operands: list[Description], apply: Callable[..., Description], number: Callable[[float], Description]
) -> tuple[str, list[Description], dict[str, Any]]:
    """The last operation that computes a node. `apply` adds those before it."""
    name = node.name
    settings: dict[str, Any] = {_FACTORS[name]: node.params["factor"]} if name in _FACTORS else {}
    if name in pointwise.LOGICAL or name == "where":
        for index, value in enumerate(node.inputs[:1] if name == "where" else node.inputs):
            if value.dtype != "bool":
                operands[index] = apply("CMP_NEQ", operands[index], number(0))
    if name == "logical_not":
        return "CMP_EQ", [operands[0], number(0)], {}
    if name == "where":
        return "BINARY_SELECT", [*operands[1:], operands[0]], {}
    if name == "add" and node.params["compute"] == "bool":
        return "MAX", operands, {}
    if name in ("relu", "maximum", "minimum"):
        settings["nan_propagation"] = b.NanPropagation.PROPAGATE_NAN
    return _MODES.get(name, name.upper()), operands, settings
