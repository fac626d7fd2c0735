"""What the families of elementwise functions share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Operand, Value
from cudnn_cy._ir.leaves import literal_value
from cudnn_cy._ir.pointwise import broadcast_shapes, cast, pointwise
from cudnn_cy._ops import checks
from cudnn_cy._ops.conversion import converted
from cudnn_cy._tracing import operation


def operands(name: str, **arguments: object) -> list[Value]:
    """Arrays and numbers that broadcast together."""
    values = [checks.operand(name, argument, x) for argument, x in arguments.items()]
    broadcast_shapes([value.shape for value in values], name)
    return values


def composed(formula: Callable[..., Value], *values: Value) -> Value:
    """A formula of several primitives that rounds once, as a single one does."""
    if all(value.weak for value in values):
        return formula(*values)
    dtype = promotion.result_type(values)
    wide = promotion.accumulator(dtype)
    return cast(
        formula(*(value if _stays_a_number(value, wide) else converted(value, wide) for value in values)), dtype
    )


def _stays_a_number(x: Value, dtype: str) -> bool:
    """An integer that may not fit `dtype` does not, or only parts of a formula would see it wrapped."""
    if not x.weak or promotion.category(dtype) != 1 or dtype == "int64":
        return x.weak
    known = literal_value(x)
    return known is not None and np.iinfo(dtype).min <= known <= np.iinfo(dtype).max


def published(function: Callable[..., Value], name: str, doc: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return operation(function)


def unary(name: str, doc: str, rule: Callable[[Value], Value] | None = None) -> Callable[..., Any]:
    """The public function `name`, which is the pointwise mode of that name unless there is a `rule`."""

    def function(input: Operand, *, out: Value | None = None) -> Value:
        x = checks.operand(name, "input", input)
        return rule(x) if rule else pointwise(name, x)

    return published(function, name, doc)


def binary(name: str, doc: str, rule: Callable[[Value, Value], Value] | None = None) -> Callable[..., Any]:
    """As `unary`, of two operands that broadcast."""

    def function(input: Operand, other: Operand, *, out: Value | None = None) -> Value:
        a, b = operands(name, input=input, other=other)
        return rule(a, b) if rule else pointwise(name, a, b)

    return published(function, name, doc)
