"""A `score_mod` and its derivative as pointwise operations within a graph of attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cudnn_cy import bindings as b
from cudnn_cy._compiler.context import Refused
from cudnn_cy._compiler.cudnn.descriptions import Builder, Description
from cudnn_cy._compiler.cudnn.faults.attention import ABSORBING
from cudnn_cy._compiler.places import Place
from cudnn_cy._ir import leaves, modifiers
from cudnn_cy._ir.gradients import backward
from cudnn_cy._ir.graph import Node, Value, ancestors
from cudnn_cy._ir.pointwise import COMPARISONS, LOGICAL, POINTWISE

_MODES = {name: name.upper() for name in ("add", "sub", "mul", "div", "neg", "abs", "exp", "log", "sqrt")}
_MODES |= {"tanh": "TANH_FWD", "sigmoid": "SIGMOID_FWD", "maximum": "MAX", "minimum": "MIN"}
_MODES |= {name: f"CMP_{name.upper()}" for name in COMPARISONS} | {"ne": "CMP_NEQ"}
# What gives the same with the operands exchanged. The engines need a first operand that is not in memory.
_MIRRORED = {name: name for name in ("add", "mul", "maximum", "minimum", "eq", "ne")}
_MIRRORED |= {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
_COMPUTED = ("float32", "int32")
_READABLE = (*_COMPUTED, "float16", "bfloat16")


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
        nodes = ancestors([self.result])
        terms = (x for node in nodes if node.name not in ("mul", "div") for x in node.inputs if x in self.places)
        if any(x.dtype in ("float32", "bfloat16") for x in terms):  # float16 holds no number that absorbs a score
            raise Refused("the fused engines can lose a row that score_mod hides with an array of float32 or bfloat16")
        if self.score.node not in nodes:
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
            elif node.op is POINTWISE and node.output.dtype != "bool":
                self.tensors[node.output] = self._pointwise(node)
        return self._computed(result, "float32")

    def _apply(self, mode: str, dtype: str, *operands: Description, **settings: int) -> Description:
        shape = self.tensors[self.score].get("dimensions")
        if dtype == "bool":
            return self.builder.test(mode, shape, *operands)
        return self.builder.pointwise(mode, self.builder.virtual(shape, dtype), *operands, precision=dtype, **settings)

    def _index(self, axis: int) -> Description:
        return self._apply("GEN_INDEX", "int32", self.tensors[self.score], axis=axis)

    def _operand(self, x: Value, dtype: str) -> Description:
        if x in self.places:
            return self.read(self.places[x])
        if x in self.tensors:
            return self._computed(x, dtype)
        number = leaves.literal_value(x)
        if number is None:
            raise Refused("the fused engines take no score_mod with arithmetic on booleans")
        if ABSORBING <= abs(number) < math.inf:
            raise Refused("the fused engines can lose a row that score_mod hides with a finite number in place of -inf")
        return self.builder.number(number, 4, dtype)

    def _computed(self, x: Value, dtype: str) -> Description:
        """As a virtual tensor of `dtype`."""
        if x in self.tensors:
            return self.tensors[x] if x.dtype == dtype else self._apply("IDENTITY", dtype, self.tensors[x])
        zero = self._apply("MUL", dtype, self._index(3), self.builder.number(0, 4, "int32"))
        return self._apply("ADD", dtype, zero, self._operand(x, dtype))

    def _selected(self, condition: Value, x: Description, other: Value, keeps: bool = True) -> Description:
        """`x` where the condition equals `keeps`. The engines take no logical operation, so those become selects."""
        name, operands, dtype = condition.node.name, condition.node.inputs, "int32" if _is_integer(x) else "float32"
        if name == "logical_not":
            return self._selected(operands[0], x, other, not keeps)
        if name in LOGICAL and (name == "logical_and") == keeps:
            return self._selected(operands[1], self._selected(operands[0], x, other, keeps), other, keeps)
        if name in LOGICAL:
            rest = leaves.input_array((), dtype)
            self.tensors[rest] = self._selected(operands[1], x, other, keeps)
            return self._selected(operands[0], x, rest, keeps)
        if name not in COMPARISONS:
            name, operands, compute = "ne", (condition, leaves.literal(0)), condition.dtype
        else:
            compute = condition.node.params["compute"]
        if not keeps and compute != "int32":  # a NaN fails the opposite comparison too
            return self._apply(
                "BINARY_SELECT", dtype, self._computed(other, dtype), x, self._arithmetic(name, compute, operands)
            )
        test = self._arithmetic(name if keeps else _OPPOSITE[name], compute, operands)
        return self._apply("BINARY_SELECT", dtype, x, self._operand(other, dtype), test)

    def _pointwise(self, node: Node) -> Description:
        name, dtype = node.name, node.output.dtype
        if name == "cast" and dtype == "float32":
            return self._computed(node.inputs[0], dtype)
        if name == "where" and dtype in _COMPUTED:
            condition, *choices = node.inputs
            keeps = choices[0] in self.tensors or choices[1] not in self.tensors
            first, second = choices if keeps else choices[::-1]
            return self._selected(condition, self._computed(first, dtype), second, keeps)
        return self._arithmetic(name, node.params["compute"], node.inputs)

    def _arithmetic(self, name: str, compute: str, operands: Sequence[Value]) -> Description:
        if name not in _MODES or compute not in _COMPUTED:
            raise Refused(f"the fused engines take no score_mod with {name} in {compute}")
        if operands[0] not in self.tensors and operands[-1] in self.tensors:
            if name == "sub":
                negated = self._apply("NEG", compute, self._computed(operands[1], compute))
                return self._apply("ADD", compute, negated, self._operand(operands[0], compute))
            if name in _MIRRORED:
                name, operands = _MIRRORED[name], operands[::-1]
        tensors = self._computed(operands[0], compute), *(self._operand(x, compute) for x in operands[1:])
        return self._apply(_MODES[name], "bool" if name in COMPARISONS else compute, *tensors)


def _is_integer(tensor: Description) -> bool:
    return bool(tensor.get("data_type") == b.DataType.INT32)
