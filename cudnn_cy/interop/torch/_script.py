"""A graph of ATen's operators as plain data, which is traced for any sizes and without PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cudnn_cy._core import dtypes
from cudnn_cy._ops.conversion import clone
from cudnn_cy._tracing import Traced, nests
from cudnn_cy._tracing.dispatch import Ref
from cudnn_cy.interop.torch._table import RULES


class Instruction(NamedTuple):
    """A Ref among the arguments counts the script's inputs, and then the results of its instructions."""

    name: str  # a key of RULES
    args: Sequence[Any]
    kwargs: dict[str, Any]
    dtype: Any  # of the result, or a list for several; None for what is no tensor


def resolve(nest: Any, values: Sequence[Any]) -> Any:
    return nests.map_leaves(lambda leaf: values[leaf.index] if isinstance(leaf, Ref) else leaf, nest)


def _typed(result: Any, dtype: Any) -> Any:
    """Rules compute in float32 where PyTorch's kernels do, and the result is rounded here."""
    if isinstance(dtype, list):
        return [_typed(*pair) for pair in zip(result, dtype, strict=True)]
    if not isinstance(result, Traced) or dtype in (None, result.dtype):
        return result
    if not dtypes.is_floating(dtype) or not dtypes.is_floating(result.dtype) or dtype == "float64":
        raise TypeError(f"the result would be {result.dtype}, not {dtype}")
    return result.to(dtype)  # type: ignore[attr-defined]


def run(instructions: Sequence[Instruction], inputs: Sequence[Any]) -> list[Any]:
    """Adds the instructions to the active trace, and gives the value of each Ref."""
    values = list(inputs)
    for name, args, kwargs, dtype in instructions:
        values.append(_typed(RULES[name](*resolve(args, values), **resolve(kwargs, values)), dtype))
    return values


def store(pairs: Sequence[tuple[Any, Any]]) -> None:
    """Overwrites each tensor with its new value, which may be another of them."""
    for target, new in [(target, clone(new.to(target.dtype).expand(target.shape))) for target, new in pairs]:
        clone(new, out=target)
