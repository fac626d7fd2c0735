"""max and min, which may also tell where the extreme lies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cudnn_cy._ir import indexing
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.pointwise import cast, pointwise
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import full, reshape
from cudnn_cy._ops import checks
from cudnn_cy._ops.elementwise import operands, published
from cudnn_cy._ops.ordering import Sorted

__all__ = ["max", "min"]


def _along(name: str, x: Value, dim: object, keepdim: bool) -> Sorted:
    axis = checks.axis(name, "dim", dim, x.ndim)
    if not x.ndim:
        return Sorted(x, full((), 0, "int64"))
    if not x.shape[axis]:
        raise checks.DimensionError(f"{name}: dimension {axis} of shape {x.shape} has no elements")
    positions = reduce(f"arg{name}", cast(x, "uint8") if x.dtype == "bool" else x, [axis], "int64")
    shape = positions.shape if keepdim else x.shape[:axis] + x.shape[axis + 1 :]
    return Sorted(reshape(indexing.pick(x, axis, positions), shape), reshape(positions, shape))


def _extreme(name: str, word: str) -> Callable[..., Any]:
    def extreme(
        input: Value,
        dim: int | Value | None = None,
        keepdim: bool = False,
        *,
        other: Value | None = None,
        out: Any = None,
    ) -> Any:
        x, keepdim = checks.array(name, "input", input), checks.flag(name, "keepdim", keepdim)
        if isinstance(dim, Value) and not dim.weak and other is None:
            dim, other = None, dim
        if (keepdim and dim is None) or (dim is not None and other is not None):
            raise TypeError(
                f"{name}: the forms are {name}(input), {name}(input, dim, keepdim) and {name}(input, other)"
            )
        if other is not None:
            return pointwise(f"{name}imum", *operands(name, input=x, other=other))
        if dim is not None:
            return _along(name, x, dim, keepdim)
        if not x.size:
            raise ValueError(f"{name}: input has no elements; its shape is {x.shape}")
        return reshape(reduce(f"a{name}", x, range(x.ndim)), ())

    doc = f"""The {word} element; NaN if any is. With a second array, it is `{name}imum`.

    With `dim`, the result is `(values, indices)`. The index is that of the first of equals, which gets the gradient.
    """
    return published(extreme, name, doc)


max, min = _extreme("max", "largest"), _extreme("min", "smallest")
