"""Where values come from: arguments, Python numbers and constant arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from cudnn_cy._core import dtypes
from cudnn_cy._ir.graph import Operand, Primitive, Shape, Value

INPUT = Primitive("input", lambda shape, dtype, name: [(shape, dtype)])
SCALAR = Primitive("scalar", lambda name, weak: [((), "float64")])
LITERAL = Primitive("literal", lambda value, dtype, weak: [((), dtype)])
CONSTANT = Primitive("constant", lambda data: [(data.shape, data.dtype)])
LEAVES = (INPUT, SCALAR, LITERAL, CONSTANT)


class Data:
    """An array that never changes: a DeviceArray, or a C-contiguous NumPy array. It compares by identity."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.shape: Shape = tuple(array.shape)
        self.dtype = dtypes.canonical(array.dtype)


def input_array(shape: Shape, dtype: str, name: str = "") -> Value:
    return INPUT(shape=tuple(shape), dtype=dtype, name=name)


def input_scalar(name: str = "") -> Value:
    """A Python float whose value is known only when the program runs."""
    return SCALAR(name=name, weak=True)


def literal(value: bool | int | float, dtype: str | None = None) -> Value:
    """A number. Without `dtype` it is weak, like a Python number."""
    own = "bool" if isinstance(value, bool) else "int64" if isinstance(value, int) else "float64"
    if own == "int64" and not -(2**63) <= value < 2**63:
        raise OverflowError(f"the integer {value} does not fit 64 bits")
    return LITERAL(value=value, dtype=dtype or own, weak=dtype is None)


def constant(array: Any) -> Value:
    return CONSTANT(data=Data(np.array(array, order="C") if isinstance(array, np.ndarray) else array))


def as_value(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else literal(operand)


def literal_value(value: Value) -> bool | int | float | None:
    """The number, if `value` is a literal."""
    return value.node.params["value"] if value.op is LITERAL else None
