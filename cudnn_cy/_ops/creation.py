"""New arrays. Called eagerly, the `_like` functions give an array of their operand's library, and the others ours."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudnn_cy._core import dtypes
from cudnn_cy._core.shapes import check_limits
from cudnn_cy._ir import indexing, promotion, random, views
from cudnn_cy._ir.graph import Operand, Shape, Value
from cudnn_cy._ir.leaves import literal, literal_value
from cudnn_cy._ir.pointwise import cast
from cudnn_cy._ir.sampling import LAID_OUT_LIKE
from cudnn_cy._ops import checks
from cudnn_cy._ops.conversion import arranged, converted
from cudnn_cy._ops.elementwise import published
from cudnn_cy._tracing import operation
from cudnn_cy.bindings import NotSupportedError

__all__ = [
    "arange", "full", "full_like", "ones", "ones_like", "rand", "rand_like", "randn", "randn_like", "zeros",
    "zeros_like",
]  # fmt: skip

_Maker = Callable[[str, Shape, str], Value]  # of the function's name, a shape and a dtype


def _dtype(name: str, dtype: object, device: object, out: Value | None, default: str) -> str:
    if device is not None and str(device) != "cuda":
        raise NotSupportedError(f"{name}: device must be None or 'cuda', the current GPU, not {device!r}")
    if dtype is not None:
        return checks.dtype(name, "dtype", dtype)
    return default if out is None else out.dtype


def _shape(name: str, size: object) -> Shape:
    shape = checks.integers(name, "size", size)
    if min(shape, default=0) < 0:
        raise ValueError(f"{name}: a size must not be negative, but the sizes are {shape}")
    check_limits(name, shape)
    return shape


def _like(name: str, x: Value, y: Value, memory_format: object) -> Value:
    made = arranged(name, y, memory_format)
    return LAID_OUT_LIKE(x, y) if made is y and x.ndim > 2 else made


def _filled(name: str, shape: Shape, fill_value: object, dtype: str) -> Value:
    fill = checks.operand(name, "fill_value", fill_value)
    if fill.ndim:
        raise ValueError(f"{name}: fill_value must be a single number, not {checks.describe(fill)}")
    known = literal_value(fill)
    if known is not None and promotion.category(dtype) == 1:
        limits = np.iinfo(dtype)
        if not (limits.min or -limits.max) <= known <= limits.max:  # PyTorch lets an unsigned type wrap once
            raise ValueError(f"{name}: fill_value {known} does not fit {dtype}")
    return views.broadcast_to(converted(fill, dtype), shape)


def _drawing(draw: Callable[[Shape, str], Value]) -> _Maker:
    def make(name: str, shape: Shape, dtype: str) -> Value:
        if not dtypes.is_floating(dtype):
            raise TypeError(f"{name}: dtype must be floating-point, not {dtype}")
        return draw(shape, dtype)

    return make


def _pair(name: str, doc: str, make: _Maker) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The public functions `name` and `name_like`."""

    def sized(
        *sizes: int | Sequence[int],
        size: Sequence[int] | None = None,
        dtype: object = None,
        device: object = None,
        out: Value | None = None,
    ) -> Value:
        if bool(sizes) == (size is not None):
            raise TypeError(f"{name}: give the size once, as in {name}(2, 3) or {name}((2, 3))")
        shape = _shape(name, sizes[0] if len(sizes) == 1 else sizes or size)
        return make(name, shape, _dtype(name, dtype, device, out, promotion.DEFAULT_FLOAT))

    def like(
        input: Value,
        *,
        dtype: object = None,
        device: object = None,
        memory_format: object = "preserve_format",
        out: Value | None = None,
    ) -> Value:
        own = f"{name}_like"
        x = checks.array(own, "input", input)
        return _like(own, x, make(own, x.shape, _dtype(own, dtype, device, None, x.dtype)), memory_format)

    like_doc = f"`{name}` with the shape and dtype of `input`, and channels last if that is."
    return published(sized, name, doc), published(like, f"{name}_like", like_doc)


_DRAWS = """Each call, and each replay of a CUDA graph, draws anew. A call on PyTorch's tensors follows
`torch.manual_seed`, and any other `manual_seed`."""

zeros, zeros_like = _pair("zeros", "Zeros, float32 by default.", lambda _, shape, dtype: views.full(shape, 0, dtype))
ones, ones_like = _pair("ones", "Ones, float32 by default.", lambda _, shape, dtype: views.full(shape, 1, dtype))
rand, rand_like = _pair("rand", f"Uniform random numbers in [0, 1).\n\n{_DRAWS}", _drawing(random.uniform))
randn, randn_like = _pair("randn", f"Standard normal random numbers.\n\n{_DRAWS}", _drawing(random.normal))


@operation
def full(
    size: Sequence[int], fill_value: Operand, *, dtype: object = None, device: object = None, out: Value | None = None
) -> Value:
    """An array of `fill_value`. By default a float gives float32, an int int64 and a bool bool."""
    fill = checks.operand("full", "fill_value", fill_value)
    default = promotion.DEFAULT_FLOAT if fill.weak and fill.dtype == "float64" else fill.dtype
    return _filled("full", _shape("full", size), fill, _dtype("full", dtype, device, out, default))


@operation
def full_like(
    input: Value,
    fill_value: Operand,
    *,
    dtype: object = None,
    device: object = None,
    memory_format: object = "preserve_format",
    out: Value | None = None,
) -> Value:
    """`full` with the shape and dtype of `input`, and channels last if that is."""
    x = checks.array("full_like", "input", input)
    y = _filled("full_like", x.shape, fill_value, _dtype("full_like", dtype, device, None, x.dtype))
    return _like("full_like", x, y, memory_format)


@operation
def arange(
    start: float | None = None,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: object = None,
    device: object = None,
    out: Value | None = None,
) -> Value:
    """`start`, `start + step` and so on, up to but not including `end`. `arange(n)` starts at 0.

    By default integers give int64, and otherwise the result is float32.
    """
    if start is None and end is None:
        raise TypeError("arange: end is missing")
    given = {"start": 0 if start is None or end is None else start, "end": start if end is None else end, "step": step}
    first, last, stride = numbers = [checks.number("arange", argument, x) for argument, x in given.items()]
    if not all(map(math.isfinite, numbers)) or stride == 0 or (last - first) * stride < 0:
        raise ValueError(f"arange: steps of {stride} do not lead from {first} to {last}")
    is_whole = all(isinstance(number, int) for number in numbers)
    result = _dtype("arange", dtype, device, out, "int64" if is_whole else promotion.DEFAULT_FLOAT)
    if result == "bool":
        raise TypeError("arange: dtype must be a type of numbers, not bool")
    shape = _shape("arange", int(-((first - last) // stride)) if is_whole else math.ceil((last - first) / stride))
    wide, kind = ("float64", float) if dtypes.is_floating(result) and not is_whole else ("int64", int)
    return converted(cast(indexing.iota(shape), wide) * literal(kind(stride)) + literal(kind(first)), result)
