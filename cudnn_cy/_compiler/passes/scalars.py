"""Arithmetic on Python numbers alone stays on the host: at compile time if it can, else before each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cudnn_cy._ir import leaves
from cudnn_cy._ir.graph import Node, Program, Value, substitute
from cudnn_cy._ir.pointwise import POINTWISE, cast

Derive = Callable[[Sequence[float]], list[float]]

_NUMPY_NAMES = {"sub": "subtract", "mul": "multiply", "div": "true_divide", "neg": "negative", "pow": "power"}
_NUMPY_NAMES |= {"eq": "equal", "ne": "not_equal", "gt": "greater", "ge": "greater_equal"}
_NUMPY_NAMES |= {"lt": "less", "le": "less_equal", "atan2": "arctan2"}


def _function(node: Node) -> Any:
    if node.op is not POINTWISE or not node.params["weak"]:
        return None
    if node.name == "rsqrt":
        return lambda x: 1 / np.sqrt(x)
    return getattr(np, _NUMPY_NAMES.get(node.name, node.name), None)


def _evaluate(node: Node, operands: Sequence[Any]) -> Any:
    with np.errstate(all="ignore"):
        return (
            _function(node)(*(np.array(x, node.params["compute"]) for x in operands)).astype(node.output.dtype).item()
        )


def hoist_scalars(program: Program) -> tuple[Program, Derive | None]:
    """The program with further scalars, and the function that computes them from its own."""
    formulas: dict[Value, Node] = {}
    numbers: dict[Value, Value] = {}
    for node in program.nodes():
        operands = tuple(numbers.get(x, x) for x in node.inputs)
        if _function(node) is None or any(x.op not in (leaves.LITERAL, leaves.SCALAR) for x in operands):
            continue
        if all(x.op is leaves.LITERAL for x in operands):
            numbers[node.output] = leaves.literal(_evaluate(node, [leaves.literal_value(x) for x in operands]))
        else:
            scalar = leaves.input_scalar()
            formulas[scalar] = Node(node.op, operands, node.params)
            numbers[node.output] = scalar if node.output.dtype == "float64" else cast(scalar, node.output.dtype)
    given, results = program.scalars, program.results
    if numbers:
        program = program.with_results(substitute(results, numbers))

    def derive(floats: Sequence[float]) -> list[float]:
        known = dict(zip(given, floats, strict=True))
        for scalar, node in formulas.items():
            known[scalar] = float(_evaluate(node, [known.get(x, leaves.literal_value(x)) for x in node.inputs]))
        return [known[scalar] for scalar in formulas]

    return replace(program, scalars=(*given, *formulas)), derive if formulas else None
