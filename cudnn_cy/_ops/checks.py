"""Checks of arguments. Each takes the operation's name first, for its message."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

from cudnn_cy._core import dtypes
from cudnn_cy._ir.graph import Shape, Value
from cudnn_cy._ir.leaves import as_value
from cudnn_cy._tracing import static


def describe(x: object) -> str:
    """An argument as its caller knows it."""
    if isinstance(x, Value):
        return "a number" if x.weak else f"a {x.dtype} array of shape {x.shape}"
    if isinstance(x, tuple | list):
        return f"({', '.join(map(describe, x))}{',' * (len(x) == 1)})"
    return repr(x)


def array(name: str, argument: str, x: object) -> Value:
    if not isinstance(x, Value) or x.weak:
        raise TypeError(f"{name}: {argument} must be an array, not {describe(x)}")
    return x


def floating(name: str, argument: str, x: object) -> Value:
    value = array(name, argument, x)
    if not dtypes.is_floating(value.dtype):
        raise TypeError(f"{name}: {argument} must be of a floating-point dtype, not {value.dtype}")
    return value


def operand(name: str, argument: str, x: object) -> Value:
    if not isinstance(x, Value | bool | int | float):
        raise TypeError(f"{name}: {argument} must be an array or a number, not {describe(x)}")
    return as_value(x)


def number(name: str, argument: str, x: object) -> float:
    """A number that the compiler must know, so that each new value compiles anew."""
    x = static(x) if isinstance(x, Value) and x.weak else x
    if not isinstance(x, int | float):
        raise TypeError(f"{name}: {argument} must be a number, not {describe(x)}")
    return x


def flag(name: str, argument: str, x: object) -> bool:
    """A truth value that the compiler must know. An array would otherwise count as True, whatever it holds."""
    if isinstance(x, Value) and not x.weak:
        raise TypeError(f"{name}: {argument} must be True or False, not {describe(x)}")
    return bool(static(x))


def integer(name: str, argument: str, x: Any) -> int:
    if isinstance(x, bool) or not hasattr(x, "__index__"):
        found = "a float" if isinstance(x, Value) and x.weak else describe(x)
        raise TypeError(f"{name}: {argument} takes integers, not {found}")
    return operator.index(x)


def integers(name: str, argument: str, x: object) -> Shape:
    """One integer or a sequence of them."""
    return tuple(integer(name, argument, each) for each in (x if isinstance(x, tuple | list) else [x]))


def per_axis(name: str, argument: str, x: object, count: int, least: int) -> Shape:
    """An integer for each of `count` spatial axes; a single one serves them all."""
    values = integers(name, argument, x)
    if len(values) not in (1, count):
        raise ValueError(f"{name}: {argument} must be one integer, or one for each of {count} axes, not {values}")
    if min(values) < least:
        raise ValueError(f"{name}: {argument} must be at least {least}, not {x}")
    return values * (count // len(values))


def axis(name: str, argument: str, dim: object, rank: int) -> int:
    """Counted from the front. As in PyTorch, an array of no dimensions accepts 0 and -1."""
    index, limit = integer(name, argument, dim), max(rank, 1)
    if not -limit <= index < limit:
        raise DimensionError(f"{name}: {argument} must be between {-limit} and {limit - 1}, not {index}")
    return index % limit


def axes(name: str, argument: str, dims: object, rank: int) -> Shape:
    found = tuple(axis(name, argument, dim, rank) for dim in integers(name, argument, dims))
    if len(set(found)) != len(found):
        raise ValueError(f"{name}: {argument} names a dimension twice: {dims}")
    return found if rank else ()


def dtype(name: str, argument: str, x: object) -> str:
    try:
        return dtypes.canonical(x)
    except TypeError as error:
        raise TypeError(f"{name}: {argument}: {error}") from None


def choice(name: str, argument: str, x: object, choices: Collection[object]) -> None:
    if x not in choices:
        raise ValueError(f"{name}: {argument} must be one of {', '.join(map(repr, choices))}, not {describe(x)}")


class DimensionError(ValueError, IndexError):
    """A dimension that the array lacks: an invalid call like any other, and the IndexError that PyTorch raises."""
