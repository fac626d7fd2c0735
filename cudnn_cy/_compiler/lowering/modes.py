"""Pointwise nodes as operations of a backend graph, alone or after a convolution or matmul.

Some of cuDNN's modes do not give what their name promises; those are composed of others here.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from cudnn_cy import bindings as b
from cudnn_cy._compiler.descriptions import Builder, Description, Refused, data_type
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
# cuDNN's time to finalize a graph triples with each operation that reads nothing computed, and doubles with each
# reader of one computed tensor. These many take some hundredths of a second.
MOST_SOURCES, MOST_READERS = 10, 16
_RESULTS = ("ydesc", "dxdesc", "cdesc", "y", "dx", "dw")


class TooWide(Refused):
    """Too much of the graph could run side by side."""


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
    writer = _Writer(builder, max(tensors.values(), key=lambda tensor: math.prod(_shape(tensor))), order)
    products = {value for value, tensor in tensors.items() if tensor.get("is_virtual")}
    for node in nodes:
        y = node.output
        inner = y.dtype if node.name == "cast" else "float32"  # only a cast asks for rounding
        term = _term(node, *(tensors[value] for value in node.inputs))
        if node.name == "cast" and node.inputs[0] in products:
            term = _t("MUL", *term.operands, 1)  # after an IDENTITY of a product, its other readers get zeros
        if y.dtype in _LARGEST and (y in results or node.name == "cast"):
            term = _saturated(term.operands[0] if node.name == "cast" else term, _LARGEST[y.dtype])
        tensors[y] = writer.add(term, {}, results.get(y, inner))
    _check_width(builder.operations)


def _check_width(operations: Sequence[Description]) -> None:
    readers: Counter[int] = Counter()
    sources = 0
    for operation in operations:
        uids = {name: x.get("unique_id") for name, x in operation.tensors.items()}
        computed = readers.keys() & uids.values()
        sources += not computed
        readers.update(computed)
        readers.update({uid: 0 for name, uid in uids.items() if name in _RESULTS})
    if sources > MOST_SOURCES or max(readers.values()) > MOST_READERS:
        raise TooWide("cuDNN would take very long over so many parallel branches in one step")


def _shape(tensor: Description) -> Shape:
    return tuple(tensor.get("dimensions"))


class _Writer:
    """The engines broadcast a row or a column rightly only as the second operand of plain arithmetic.

    Anywhere else it is first multiplied by ones of the full shape, which are made from `full`.
    """

    def __init__(self, builder: Builder, full: Description, order: Order) -> None:
        self.builder, self.full, self.order = builder, full, order
        self._ones: Description | None = None
        self._widened: dict[Description, Description] = {}

    def add(self, term: Any, done: dict[int, Description], result: Place | str = "float32") -> Description:
        if isinstance(term, int | float):
            return self.builder.number(term, len(self.order))
        if not isinstance(term, Term):
            return cast(Description, term)
        if id(term) not in done:
            xs = [self.add(operand, done) for operand in term.operands]
            is_full = [_shape(x) == _shape(self.full) for x in xs]
            if not (term.mode in ("ADD", "SUB", "MUL", "DIV") and is_full[0]):
                xs = [x if math.prod(_shape(x)) == 1 else self._widen(x) for x in xs]
            # Results are of the full shape, and a lone condition is refused between two full choices.
            if term.mode == "BINARY_SELECT" or (isinstance(result, Place) and not any(is_full)):
                xs[-1] = self._widen(xs[-1])
            shape, mode = max(map(_shape, xs), key=math.prod), term.mode
            dtype = result if isinstance(result, str) else result.dtype
            if mode == "IDENTITY" and xs[0].get("data_type") == data_type(dtype):
                # The fusion engines drop an IDENTITY that converts nothing, and may then read what nothing wrote.
                mode, xs = "MUL", [*xs, self.add(1, done)]
            if isinstance(result, str):
                y = self.builder.virtual(shape, result, self.order)
            else:
                y = self.builder.write(result, self.order)
            done[id(term)] = self.builder.pointwise(mode, y, *xs, **term.settings)
        return done[id(term)]

    def _widen(self, x: Description) -> Description:
        if _shape(x) == _shape(self.full):
            return x
        if x not in self._widened:
            zeros = _t("CMP_GT", self.full, self.full)  # whatever it holds, NaN too
            self._ones = self._ones or self.add(_t("CMP_EQ", zeros, 0), {})
            self._widened[x] = self.add(_t("MUL", self._ones, x), {})
        return self._widened[x]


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


def _softplus(node: Node, x: Any) -> Term | None:
    """The engine's overflows for a negative beta."""
    beta = node.params["factor"]
    return _t("NEG", _t("SOFTPLUS_FWD", _t("NEG", x), softplus_beta=-beta)) if beta < 0 else None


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
    "softplus": _softplus,
    "tanh": _tanh,
    "gelu_tanh": _gelu_tanh,
    **dict.fromkeys(("maximum", "minimum"), _extreme),
    **dict.fromkeys(("sin", "cos", "tan"), _periodic),
}
