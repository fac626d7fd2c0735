"""A `score_mod` and its derivative as pointwise operations within a graph of attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cudnn_cy import bindings as b
from cudnn_cy._compiler.context import Refused
from cudnn_cy._compiler.cudnn.descriptions import Builder, Description, describe
from cudnn_cy._compiler.places import Place
from cudnn_cy._ir import leaves, modifiers
from cudnn_cy._ir.gradients import backward
from cudnn_cy._ir.graph import Node, Value, ancestors
from cudnn_cy._ir.pointwise import COMPARISONS, LOGICAL, POINTWISE

_BIT = b.DataType.BOOLEAN
_MODES = {name: name.upper() for name in ("add", "sub", "mul", "div", "neg", "abs", "exp", "log", "sqrt", *LOGICAL)}
_MODES |= {"tanh": "TANH_FWD", "sigmoid": "SIGMOID_FWD", "maximum": "MAX", "minimum": "MIN", "cast": "IDENTITY"}
_MODES |= {name: f"CMP_{name.upper()}" for name in COMPARISONS} | {"ne": "CMP_NEQ"}
# What gives the same with the operands exchanged. The engines need a first operand that is not in memory.
_MIRRORED = {name: name for name in ("add", "mul", "maximum", "minimum", "eq", "ne", "logical_and", "logical_or")}
_MIRRORED |= {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_READABLE = ("float32", "float16", "bfloat16", "int32")
_ABSORBING = 2.0**28


class Translation:
    """The modifier is applied to single numbers, each of which stands for a tensor of the graph."""

    def __init__(
        self,
        builder: Builder,
        modifier: modifiers.Modifier,
        extras: Sequence[Place],
        read: Callable[[Place], Description],
    ) -> None:
        self.builder, self.read = builder, read
        self.score = leaves.input_array((), "float32")
        self.places = {leaves.input_array((), place.dtype): place for place in extras}
        self.axes: dict[Value, int] = {}
        self.result = modifiers.apply(modifier, self.score, list(self.places), self._position)
        self.tensors: dict[Value, Description] = {}
        if unreadable := {place.dtype for place in extras} - set(_READABLE):
            raise Refused(f"the fused engines take no score_mod that reads {min(unreadable)}")
        if self.score.node not in ancestors([self.result]):
            raise Refused("the fused engines take no score_mod that ignores the score")

    def forward(self, scores: Description) -> Description:
        self.tensors[self.score] = scores
        return self._translated(self.result)

    def backward(self, dscores: Description) -> Description:
        cotangent = leaves.input_array((), "float32")
        self.tensors[cotangent] = dscores
        return self._translated(backward([self.result], [cotangent], [self.score])[0])

    def _position(self, axis: int, start: int) -> Value:
        assert start == 0
        self.axes[value := leaves.input_array((), "int32")] = axis
        return value

    def _translated(self, result: Value) -> Description:
        for node in ancestors([result], stop=self.tensors.__contains__):
            if node.output in self.axes:
                self.tensors[node.output] = self._index(self.axes[node.output])
            elif node.op is POINTWISE:
                self.tensors[node.output] = self._pointwise(node)
        return self._computed(result, "float32")

    def _apply(self, mode: str, dtype: str, *operands: Description, **settings: int) -> Description:
        y = self.builder.virtual(self.tensors[self.score].get("dimensions"), _BIT if dtype == "bool" else dtype)
        if dtype != "bool":
            return self.builder.pointwise(mode, y, *operands, precision=dtype, **settings)
        inner = describe("Pointwise", mode=b.PointwiseMode[mode], math_prec=_BIT)
        named = dict(zip(("xdesc", "bdesc"), operands, strict=False))
        self.builder.add("OperationPointwise", pw_descriptor=inner, ydesc=y, **named)
        return y

    def _index(self, axis: int) -> Description:
        return self._apply("GEN_INDEX", "int32", self.tensors[self.score], axis=axis)

    def _operand(self, x: Value, dtype: str) -> Description:
        if x in self.places:
            return self.read(self.places[x])
        if x in self.tensors:
            if x.dtype == "bool":
                raise Refused("the fused engines take no score_mod with arithmetic on booleans")
            return self.tensors[x]
        number = leaves.literal_value(x)
        if number is None or _ABSORBING <= abs(number) < float("inf"):
            raise Refused("the fused engines can lose a row that score_mod hides with a finite number in place of -inf")
        return self.builder.number(number, 4, dtype)

    def _computed(self, x: Value, dtype: str) -> Description:
        """As a virtual tensor of `dtype`."""
        if dtype == "bool":
            return self.tensors[x] if x in self.tensors and x.dtype == "bool" else self._is_nonzero(x)
        operand = self._operand(x, dtype)
        if x in self.tensors:
            return operand if x.dtype == dtype else self._apply("IDENTITY", dtype, operand)
        zero = self._apply("MUL", dtype, self._index(3), self.builder.number(0, 4, "int32"))
        return self._apply("ADD", dtype, zero, operand)

    def _is_nonzero(self, x: Value) -> Description:
        return self._apply("CMP_NEQ", "bool", self._computed(x, "float32"), self.builder.number(0, 4))

    def _pointwise(self, node: Node) -> Description:
        name, compute, operands = node.name, node.params["compute"], list(node.inputs)
        dtype = node.output.dtype
        if name in LOGICAL:
            return self._apply(_MODES[name], "bool", *(self._computed(x, "bool") for x in operands))
        compute = dtype if name == "cast" else compute
        if name not in (*_MODES, "where") or compute not in ("float32", "int32") or (name, dtype) == ("cast", "int32"):
            raise Refused(f"the fused engines take no score_mod with {name} in {compute}")
        if name == "cast":
            return self._computed(operands[0], dtype)
        if name == "where":
            condition = self._computed(operands.pop(0), "bool")
            if operands[0] not in self.tensors and operands[1] in self.tensors:
                condition, operands = self._apply("LOGICAL_NOT", "bool", condition), operands[::-1]
            first, second = self._computed(operands[0], compute), self._operand(operands[1], compute)
            return self._apply("BINARY_SELECT", dtype, first, second, condition)
        if operands[0] not in self.tensors and operands[-1] in self.tensors:
            if name == "sub":
                negated = self._apply("NEG", compute, self._computed(operands[1], compute))
                return self._apply("ADD", compute, negated, self._operand(operands[0], compute))
            if name in _MIRRORED:
                name, operands = _MIRRORED[name], operands[::-1]
        others = [self._computed(x, compute) if x in self.tensors else self._operand(x, compute) for x in operands[1:]]
        return self._apply(_MODES[name], dtype, self._computed(operands[0], compute), *others)
