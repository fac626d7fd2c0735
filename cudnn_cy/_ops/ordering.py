"""Running sums, sorting, and drawing indices."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from cudnn_cy._core import dtypes
from cudnn_cy._ir import indexing, random, scattering, sorting
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.pointwise import cast, pointwise
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import arrange, narrow, reshape, with_rank
from cudnn_cy._ops import checks
from cudnn_cy._ops.conversion import converted
from cudnn_cy._tracing import operation
from cudnn_cy.bindings import NotSupportedError

__all__ = ["argsort", "cumsum", "multinomial", "sort", "topk"]


class Sorted(NamedTuple):
    """Elements, and where they were."""

    values: Any
    indices: Any


@operation
def cumsum(input: Value, dim: int, *, dtype: object = None, out: Value | None = None) -> Value:
    """Running sums along `dim`, in a fixed order. Integers and booleans give int64, and half types add in float32."""
    x = checks.array("cumsum", "input", input)
    axis = checks.axis("cumsum", "dim", dim, x.ndim)
    if dtype is not None:
        x = converted(x, checks.dtype("cumsum", "dtype", dtype))
    y = sorting.cumsum(with_rank(x, max(x.ndim, 1)), axis, x.dtype if dtypes.is_floating(x.dtype) else "int64")
    return reshape(y if dtype is None else converted(y, x.dtype), x.shape)


def _sorted(name: str, input: object, dim: object, descending: bool, count: int | None = None) -> Sorted:
    given = checks.array(name, "input", input)
    x, axis = with_rank(given, max(given.ndim, 1)), checks.axis(name, "dim", dim, given.ndim)
    count = x.shape[axis] if count is None else count
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"{name}: k must be between 0 and {x.shape[axis]}, the size of dimension {axis}, not {count}")
    order = sorting.order(x, axis, count, descending)
    values = scattering.take(x, [order], [axis], name)
    order = order if order.op is sorting.SORT else arrange(order, range(x.ndim))
    return Sorted(values, order) if given.ndim else Sorted(given, reshape(sorting.order(x, 0, 1), ()))


@operation
def sort(
    input: Value,
    dim: int = -1,
    descending: bool = False,
    stable: bool = False,
    *,
    out: tuple[Value, Value] | None = None,
) -> Sorted:
    """The `values` in order along `dim`, and their int64 `indices`. It is always stable, and NaN is the largest."""
    checks.flag("sort", "stable", stable)
    return _sorted("sort", input, dim, checks.flag("sort", "descending", descending))


@operation
def argsort(
    input: Value, dim: int = -1, descending: bool = False, stable: bool = False, *, out: Value | None = None
) -> Value:
    """The `indices` of `sort`."""
    checks.flag("argsort", "stable", stable)
    indices: Value = _sorted("argsort", input, dim, checks.flag("argsort", "descending", descending)).indices
    return indices


@operation
def topk(
    input: Value,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: tuple[Value, Value] | None = None,
) -> Sorted:
    """The `values` and `indices` of the `k` largest or smallest elements along `dim`: the first `k` of `sort`."""
    checks.flag("topk", "sorted", sorted)
    return _sorted("topk", input, dim, checks.flag("topk", "largest", largest), checks.integer("topk", "k", k))


@operation
def multinomial(
    input: Value, num_samples: int, replacement: bool = False, *, generator: None = None, out: Value | None = None
) -> Value:
    """`num_samples` int64 indices for each row, drawn in proportion to its weights, which need not sum to 1.

    Each call, and each replay of a CUDA graph, draws anew. PyTorch's tensors follow `torch.manual_seed`, and others
    `manual_seed`. A weight that is negative or not finite, or a row of zeros, raises IndexError at a later call.
    """
    name = "multinomial"
    x, count = checks.floating(name, "input", input), checks.integer(name, "num_samples", num_samples)
    repeats = checks.flag(name, "replacement", replacement)
    if generator is not None:
        raise NotSupportedError(f"{name}: it takes no generator. Use manual_seed, or torch.manual_seed")
    if x.ndim not in (1, 2) or not x.shape[-1]:
        raise ValueError(f"{name}: input must have 1 or 2 dimensions and some weights, but has the shape {x.shape}")
    if count < 1:
        raise ValueError(f"{name}: num_samples must be positive, not {count}")
    if count > x.shape[-1] and not repeats:
        raise ValueError(f"{name}: {count} samples cannot be drawn from {x.shape[-1]} weights without replacement")
    axis = x.ndim - 1
    least, most = (cast(reduce(mode, x, [axis]), "float64") for mode in ("amin", "amax"))
    if repeats and count > 1:
        drawn = _drawn_independently(cast(x, "float64") / most, count)
    else:  # each index waits for an exponential time at the rate of its weight, and the first to arrive are drawn
        speeds = cast(x, "float64") / -pointwise("log", random.uniform(x.shape, "float64"))
        drawn = reduce("argmax", speeds, [axis], "int64") if count == 1 else sorting.order(speeds, axis, count, True)
    is_valid = pointwise("logical_and", pointwise("gt", most, 0), pointwise("lt", most, math.inf))
    is_valid = pointwise("logical_and", is_valid, pointwise("ge", least, 0))
    return indexing.checked(drawn, pointwise("logical_not", is_valid), name)


def _drawn_independently(weights: Value, count: int) -> Value:
    """The largest weight is 1. They are summed as integers, exactly, so that no rounding gives a zero a chance."""
    axis, length = weights.ndim - 1, weights.shape[-1]
    ends = sorting.cumsum(cast(weights * 2.0 ** (62 - length.bit_length()), "int64"), axis, "int64")
    total = narrow(ends, axis, length - 1, 1)
    points = cast(random.uniform((*weights.shape[:-1], count), "float64") * total, "int64")
    return sorting.SEARCH(ends, pointwise("minimum", points, total - 1))
