"""The same elements in another dtype, in another order in memory, or without their gradient."""

from __future__ import annotations

from cudnn_cy._core import dtypes
from cudnn_cy._ir import pointwise as ir
from cudnn_cy._ir import promotion, views
from cudnn_cy._ir.graph import Operand, Value
from cudnn_cy._ir.views import arrange
from cudnn_cy._ops import checks
from cudnn_cy._tracing import operation, passing_operation, view_operation

__all__ = ["cast", "clone", "contiguous", "detach"]

_RANK_OF_FORMAT = {"channels_last": (3, 4, 5), "channels_last_3d": (5,)}


def converted(x: Value, dtype: str) -> Value:
    """As C and PyTorch convert: a float is truncated to an integer, and an integer keeps its low bits."""
    if promotion.category(dtype) != 1 or x.dtype in (dtype, "bool"):
        return ir.cast(x, dtype)
    if dtypes.is_floating(x.dtype):
        return ir.cast(ir.trunc(x), dtype)
    return ir.cast(x, dtype) if promotion.promote(x.dtype, dtype) == dtype else ir.wrap(x, dtype)


def arranged(name: str, x: Value, memory_format: object) -> Value:
    text = str(memory_format).removeprefix("torch.")
    checks.choice(name, "memory_format", text, ("contiguous_format", "contiguous", "preserve_format", *_RANK_OF_FORMAT))
    if text == "preserve_format":
        return x
    if text not in _RANK_OF_FORMAT:
        return arrange(x, range(x.ndim))
    if x.ndim not in _RANK_OF_FORMAT[text]:
        ranks = " or ".join(map(str, _RANK_OF_FORMAT[text]))
        raise ValueError(f"{name}: {text} needs {ranks} dimensions, but input has shape {x.shape}")
    return arrange(x, (0, *range(2, x.ndim), 1))


@operation
def cast(input: Operand, dtype: object, *, out: Value | None = None) -> Value:
    """Converts to the nearest value of `dtype`, ties to even. Integers and fp8 saturate, as quantization needs.

    The `to` method converts as PyTorch does instead: it truncates to integers, and wraps between them.
    """
    return ir.cast(checks.operand("cast", "input", input), checks.dtype("cast", "dtype", dtype))


@passing_operation
def to(input: Operand, dtype: object = None, *, memory_format: object = "preserve_format") -> Value:
    """The `to` method."""
    x = checks.operand("to", "input", input)
    return arranged("to", x if dtype is None else converted(x, checks.dtype("to", "dtype", dtype)), memory_format)


@operation
def contiguous(input: Value, memory_format: object = "contiguous_format") -> Value:
    """The same elements, stored densely in row-major order or as "channels_last"."""
    return arranged("contiguous", checks.array("contiguous", "input", input), memory_format)


@operation
def clone(input: Value, *, memory_format: object = "preserve_format", out: Value | None = None) -> Value:
    """A copy."""
    return arranged("clone", checks.array("clone", "input", input), memory_format)


@view_operation
def detach(input: Value, *, out: Value | None = None) -> Value:
    """The same elements, through which no gradient passes."""
    return views.detach(checks.array("detach", "input", input))
