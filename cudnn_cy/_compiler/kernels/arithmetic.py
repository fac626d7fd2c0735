"""Pointwise nodes and reductions as expressions of the loop IR. Half and fp8 types compute in float32."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from cudnn_cy._compiler.kernels.index import Loop, Mask
from cudnn_cy._compiler.kernels.loops import Expression, field_type, steps_of
from cudnn_cy._core import dtypes
from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Node
from cudnn_cy._ir.pointwise import COMPARISONS
from cudnn_cy._ir.promotion import accumulator

# mode of a reduction -> its accumulator in reductions.cuh, and the function that combines two terms
ACCUMULATORS = dict.fromkeys(("sum", "mean", "norm1", "norm2"), ("Sum", "add"))
ACCUMULATORS |= {"prod": ("Product", "mul"), "amin": ("Minimum", "minimum")}
ACCUMULATORS |= dict.fromkeys(("amax", "abs_max"), ("Maximum", "maximum"))
ACCUMULATORS |= {"argmax": ("Argmax", ""), "argmin": ("Argmin", "")}


class Arithmetic:
    """Makes expressions, each of them once."""

    def __init__(self) -> None:
        self.made: dict[Hashable, Expression] = {}

    def make(self, op: str, dtype: str, operands: Sequence[Expression] = (), detail: Any = None) -> Expression:
        key = (op, dtype, *operands, repr(detail) if op == "number" else detail)
        if key not in self.made:
            self.made[key] = Expression(op, dtype, operands, detail)
        return self.made[key]

    def number(self, value: float, dtype: str) -> Expression:
        return self.make("number", dtype, (), value)

    def convert(self, x: Expression, dtype: str) -> Expression:
        if x.dtype == dtype:
            return x
        if x.op == "number" and x.dtype in ("float64", "int64", "bool"):
            return self.number(x.detail, dtype)
        if x.op == "scalar" and dtype == "float32":  # the call has it in both widths
            return self.make("scalar", dtype, (), x.detail._replace(dtype=dtype))
        return self.make("convert", dtype, [x])

    def round(self, x: Expression, dtype: str) -> Expression:
        if x.dtype == dtype or dtype in ("float32", "float64", "bool"):
            return self.convert(x, dtype)
        return self.make("round", dtype, [self.convert(x, "float32") if dtypes.is_floating(dtype) else x])

    def select(self, mask: Mask, then: Expression, otherwise: Expression) -> Expression:
        if not mask:
            return then
        if then.dtype == otherwise.dtype == "bool" and then.op == otherwise.op == "number":  # so it folds into the mask
            then, otherwise = (self.make("constant", "bool", (), int(bool(x.detail))) for x in (then, otherwise))
        dtype = then.dtype if then.dtype == otherwise.dtype else accumulator(then.dtype)
        return self.make("select", dtype, [self.convert(then, dtype), self.convert(otherwise, dtype)], mask)

    def pointwise(self, node: Node, operands: Sequence[Expression]) -> Expression:
        mode, dtype, compute = node.name, node.output.dtype, accumulator(node.params["compute"])
        if mode == "cast":
            return operands[0] if node.params.get("is_deferred") else self.round(operands[0], dtype)
        if mode == "wrap":
            return self.convert(operands[0], dtype)
        if mode in COMPARISONS and node.params["compute"] in (*promotion.HALVES, *promotion.FLOAT8):
            operands = [self.round(x, node.params["compute"]) for x in operands]  # as if each had been stored
        xs = [self.convert(x, "bool" if mode == "where" and i == 0 else compute) for i, x in enumerate(operands)]
        if "factor" in node.params:
            xs.append(self.number(node.params["factor"], compute))
        if mode in ("div", "fmod") and xs[1].op == "number" and promotion.category(compute) == 1:
            xs[1] = self.make("constant", compute, (), int(xs[1].detail))  # dividing by a variable is far slower
        return self.make(mode, accumulator(dtype), xs, dtype in promotion.HALVES or node.params.get("is_rough", False))

    def term(self, node: Node, x: Expression) -> Expression:
        """What a reduction adds for the element `x`."""
        own = x.dtype if node.name.startswith("arg") else promotion.promote(node.inputs[0].dtype, node.output.dtype)
        x = self.convert(x, accumulator(own))
        if node.name == "norm2":
            return self.make("mul", x.dtype, [x, x])
        return self.make("abs", x.dtype, [x]) if node.name in ("abs_max", "norm1") else x

    def finish(self, node: Node, total: Expression) -> Expression:
        if node.name == "mean":
            count = self.number(node.inputs[0].size // node.output.size, total.dtype)
            return self.make("div", total.dtype, [total, count])
        return self.make("sqrt", total.dtype, [total]) if node.name == "norm2" else total

    def field(self, name: str, terms: Sequence[Expression], over: frozenset[Loop], field: str = "value") -> Expression:
        """A result of the accumulator `name`."""
        reduction = self.make("reduce", terms[0].dtype, terms, (name, over))
        return self.make("field", field_type(reduction, field), [reduction], field)

    def moments(self, x: Expression, over: frozenset[Loop], in_two_passes: bool) -> list[Expression]:
        if not in_two_passes:
            return [self.field("Moments", [x], over, name) for name in ("value", "squares")]
        mean = self.make("div", x.dtype, [self.field("Sum", [x], over), self.number(steps_of(over), x.dtype)])
        deviation = self.make("sub", x.dtype, [x, mean], False)
        return [mean, self.field("Sum", [self.make("mul", x.dtype, [deviation, deviation])], over)]

    def powers(self, x: Expression, over: frozenset[Loop], in_two_passes: bool, is_rough: bool) -> list[Expression]:
        if in_two_passes:
            top = self.field("Maximum", [x], over)
            power = self.make("exp", x.dtype, [self.make("sub", x.dtype, [x, top], False)], is_rough)
            return [top, self.field("Sum", [power], over)]
        top, total = (self.field("Rough" * is_rough + "Powers", [x], over, name) for name in ("value", "total"))
        spoiled = self.make("sub", x.dtype, [top, top])  # NaN if the maximum is infinite, as in two passes
        return [top, self.make("add", x.dtype, [total, spoiled])]

    def add(self, node: Node, operands: Sequence[Expression], product: int) -> Expression:
        """A sum or difference, of which the operand `product` is a multiplication that is not rounded by itself."""
        dtype = operands[product].dtype
        (a, b), c = operands[product].operands, self.convert(operands[1 - product], dtype)
        if node.name == "sub":
            a, c = (self.make("neg", dtype, [a]), c) if product else (a, self.make("neg", dtype, [c]))
        return self.make("fma", dtype, [a, b, c])
