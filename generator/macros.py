"""Evaluates the macros that stand for numbers."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Number = int | float


def _shift_left(number: int, bits: int) -> int:
    if bits >= 64:
        raise OverflowError(bits)
    return number << bits


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: a / b if float in (type(a), type(b)) else int(a / b),
    ast.LShift: _shift_left,
    ast.RShift: operator.rshift,
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def evaluate(tokens: Sequence[str], known: Mapping[str, Number]) -> Number | None:
    """The value of a macro's body, or None if it is not arithmetic on numbers and `known` names."""
    try:
        value = _value(ast.parse(" ".join(map(_python_literal, tokens)), mode="eval").body, known)
        return value if math.isfinite(value) else None
    except (SyntaxError, KeyError, TypeError, ValueError, ArithmeticError):
        return None


def _python_literal(token: str) -> str:
    if not re.match(r"\.?\d", token):
        return token
    token = token.rstrip("uUlL" if token.lower().startswith("0x") else "uUlLfF")
    return f"0o{token}" if re.fullmatch(r"0\d+", token) else token


def _value(node: ast.expr, known: Mapping[str, Number]) -> Number:
    result: Number
    match node:
        case ast.Constant(value=int() | float() as number):
            result = number
        case ast.Name(id=name):
            result = known[name]
        case ast.BinOp(left=left, op=binary, right=right):
            result = _OPERATORS[type(binary)](_value(left, known), _value(right, known))
        case ast.UnaryOp(op=unary, operand=operand):
            result = _OPERATORS[type(unary)](_value(operand, known))
        case _:
            raise TypeError(node)
    return result
