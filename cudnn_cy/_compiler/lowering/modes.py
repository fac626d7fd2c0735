"""Pointwise nodes as operations of a backend graph, alone or after a convolution or matmul.

Some of cuDNN's modes do not give what their name promises; those are composed of others here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudnn_cy import bindings as b
from cudnn_cy._compiler.descriptions import Builder, Description
from cudnn_cy._compiler.places import Order, Place
from cudnn_cy._ir import leaves, pointwise
from cudnn_cy._ir.graph import Node, Shape, Value

_MODES = {"fmod": "MOD", "cast": "IDENTITY", "relu_backward": "RELU_BWD", "silu": "SWISH_FWD"}
_MODES |= {"gelu_tanh": "GELU_APPROX_TANH_FWD", "ne": "CMP_NEQ"}
_MODES |= {name: f"{name.upper()}_FWD" for name in ("relu", "tanh", "sigmoid", "elu", "gelu", "softplus")}
_MODES |= {name: f"CMP_{name.upper()}" for name in ("eq", "gt", "ge", "lt", "le")}
# A truth value is the float 0 or 1, since cuDNN's own booleans are bits in memory.
_MODES |= {"logical_and": "MUL", "logical_or": "MAX"}
_FACTORS = {"elu": "elu_alpha", "softplus": "softplus_beta"}
_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}


class Term(NamedTuple):
    """An expression in cuDNN's modes. Its operands are terms, tensors or numbers."""

    mode: str
    operands: tuple[Any, ...]
    settings: Mapping[str, Any]


def _t(mode: str, *operands: Any, **settings: Any) -> Term:
    return Term(mode, operands, settings)


def _select(condition: Any, then: Any, otherwise: Any) -> Term:
    return _t("BINARY_SELECT", then, otherwise, condition)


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

    def emit(term: Any, done: dict[int, Description], result: Place | str = "float32") -> Description:
        if isinstance(term, int | float):
            return builder.number(term, len(order))
        if isinstance(term, Term) and id(term) not in done:
            operands = [emit(operand, done) for operand in term.operands]
            shape: Shape = tuple(map(max, zip(*(operand.get("dimensions") for operand in operands), strict=True)))
            if term.mode == "BINARY_SELECT" and [x.get("dimensions") == shape for x in operands] == [True, True, False]:
                # The engine broadcasts a condition only together with one of the choices.
                first, _, condition = operands
                spread = builder.virtual(shape, "float32", order)
                operands[2] = builder.pointwise(term.mode, spread, first, condition, builder.number(0, len(order)))
            y = builder.virtual(shape, result, order) if isinstance(result, str) else builder.write(result, order)
            done[id(term)] = builder.pointwise(term.mode, y, *operands, **term.settings)
        return done[id(term)] if isinstance(term, Term) else term

    for node in nodes:
        y = node.output
        inner = y.dtype if node.name == "cast" else "float32"  # only a cast asks for rounding
        term = _term(node, *(tensors[value] for value in node.inputs))
        if y.dtype in _LARGEST and (y in results or node.name == "cast"):
            term = _saturated(term.operands[0] if node.name == "cast" else term, _LARGEST[y.dtype])
        tensors[y] = emit(term, {}, results.get(y, inner))


def _term(node: Node, *xs: Any) -> Term:
    name = node.name
    if name in pointwise.LOGICAL or name == "where":
        tested = node.inputs[:1] if name == "where" else node.inputs
        truths = [x if value.dtype == "bool" else _t("CMP_NEQ", x, 0) for value, x in zip(tested, xs, strict=False)]
        xs = (*truths, *xs[len(truths) :])
    if name in _COMPOSED and (term := _COMPOSED[name](node, *xs)):
        return term
    if name == "relu":
        return _t("RELU_FWD", *xs, nan_propagation=b.NanPropagation.PROPAGATE_NAN)
    return _t(
        _MODES.get(name, name.upper()), *xs, **({_FACTORS[name]: node.params["factor"]} if name in _FACTORS else {})
    )


def _saturated(x: Any, largest: float) -> Term:
    """The engine turns what is too large for fp8 into NaN or infinity."""
    return _select(_t("CMP_GT", x, largest), largest, _select(_t("CMP_LT", x, -largest), -largest, x))


def _extreme(node: Node, x: Any, y: Any) -> Term:
    """MAX and MIN drop a NaN."""
    loses = "CMP_LT" if node.name == "maximum" else "CMP_GT"
    for number, other, value in ((y, x, node.inputs[1]), (x, y, node.inputs[0])):
        literal = leaves.literal_value(value)
        if literal is not None and not math.isnan(literal):
            return _select(_t(loses, other, number), number, other)
    return _select(_t("MAX", _t(loses, x, y), _t("CMP_NEQ", y, y)), y, x)


def _leaky_relu(node: Node, x: Any) -> Term:
    """The engine takes max(x, slope * x), which is wrong for a slope above 1."""
    slope = node.params["factor"]
    if 0 < slope <= 1:
        return _t("RELU_FWD", x, relu_lower_clip_slope=slope, nan_propagation=b.NanPropagation.PROPAGATE_NAN)
    return _select(_t("CMP_GT", x, 0), x, _t("MUL", x, slope))


def _periodic(node: Node, x: Any) -> Term:
    """The engine's error grows with the argument, so that is first brought into one period. MOD is exact."""
    period = float(np.float32(2 * math.pi))
    rest = _t("MOD", x, period)
    return _t(node.name.upper(), _t("ADD", rest, _t("MUL", _t("SUB", x, rest), 1 - 2 * math.pi / period)))


def _tanh(node: Node, x: Any) -> Term | None:
    """The engine's has five digits: enough for the half types only."""
    if node.output.dtype != "float32":
        return None
    square = _t("MUL", x, x)
    series: Any = -17 / 315
    for coefficient in (2 / 15, -1 / 3, 1):
        series = _t("ADD", _t("MUL", square, series), coefficient)
    far = _t("SUB", _t("MUL", _t("SIGMOID_FWD", _t("MUL", x, 2)), 2), 1)
    return _select(_t("CMP_LT", square, 0.04), _t("MUL", x, series), far)


def _gelu_tanh(node: Node, x: Any) -> Term | None:
    if node.output.dtype != "float32":
        return None
    scale = 2 * math.sqrt(2 / math.pi)
    inner = _t("MUL", _t("ADD", _t("MUL", _t("MUL", x, x), 0.044715 * scale), scale), x)
    return _t("MUL", x, _t("SIGMOID_FWD", inner))


# Each gives None where the plain mode will do.
_COMPOSED: dict[str, Callable[..., Term | None]] = {
    "add": lambda node, x, y: _t("MAX", x, y) if node.params["compute"] == "bool" else None,
    "logical_not": lambda node, x: _t("CMP_EQ", x, 0),
    "where": lambda node, condition, x, y: _select(condition, x, y),
    "leaky_relu": _leaky_relu,
    "tanh": _tanh,
    "gelu_tanh": _gelu_tanh,
    **dict.fromkeys(("maximum", "minimum"), _extreme),
    **dict.fromkeys(("sin", "cos", "tan"), _periodic),
}
