"""Reading and writing along one dimension at the indices in an array. One out of range raises at a later call."""

from __future__ import annotations

from cudnn_cy._core.shapes import check_limits
from cudnn_cy._ir import scattering, views
from cudnn_cy._ir.graph import Operand, Value
from cudnn_cy._ir.pointwise import cast, pointwise, where, widen
from cudnn_cy._ir.views import broadcast_to, full, reshape, strided_slice, with_axis
from cudnn_cy._ops import checks
from cudnn_cy._ops.conversion import converted
from cudnn_cy._ops.positions import indices
from cudnn_cy._ops.reduction import vector_norm
from cudnn_cy._tracing import operation
from cudnn_cy._tracing.trace import update
from cudnn_cy.bindings import NotSupportedError

__all__ = ["embedding", "gather", "index_add", "index_copy", "index_select", "scatter", "scatter_add"]


def _at_least_1d(x: Value) -> Value:
    return views.with_rank(x, max(x.ndim, 1))


def _indexed(name: str, input: object, dim: object, index: object) -> tuple[Value, int, Value]:
    x = checks.array(name, "input", input)
    return _at_least_1d(x), checks.axis(name, "dim", dim, x.ndim), _at_least_1d(indices(name, "index", index))


def _check_within(name: str, index: Value, argument: str, x: Value, free_axis: int | None = None) -> None:
    if index.ndim != x.ndim:
        raise ValueError(f"{name}: index must have as many dimensions as {argument}, not {index.shape} and {x.shape}")
    for axis, (size, limit) in enumerate(zip(index.shape, x.shape, strict=True)):
        if size > limit and axis != free_axis:
            raise ValueError(f"{name}: index {index.shape} is larger than {argument} {x.shape} in dimension {axis}")


def _source(name: str, argument: str, source: object, x: Value) -> Value:
    value = checks.array(name, argument, source)
    if value.dtype != x.dtype:
        raise TypeError(f"{name}: {argument} must have the dtype of input, {x.dtype}, not {value.dtype}")
    return _at_least_1d(value)


def _along(name: str, index: Value, axis: int, rank: int) -> Value:
    if index.ndim > 1:
        raise ValueError(f"{name}: index must have at most one dimension, but has the shape {index.shape}")
    return reshape(index, with_axis((1,) * rank, axis, index.size))


@operation
def gather(input: Value, dim: int, index: Value, *, sparse_grad: bool = False, out: Value | None = None) -> Value:
    """An array shaped like `index`, whose elements say where along `dim` to read `input`. The gradient is dense."""
    x, axis, positions = _indexed("gather", input, dim, index)
    checks.flag("gather", "sparse_grad", sparse_grad)
    if not positions.size:
        return full(index.shape, 0, x.dtype)
    _check_within("gather", positions, "input", x, axis)
    part = strided_slice(x, (0,) * x.ndim, with_axis(positions.shape, axis, x.shape[axis]))
    return reshape(scattering.take(part, [positions], [axis], "gather"), index.shape)


@operation
def index_select(input: Value, dim: int, index: Value, *, out: Value | None = None) -> Value:
    """The slices of `input` along `dim` that the vector `index` names."""
    x, axis, positions = _indexed("index_select", input, dim, index)
    if not input.ndim and positions.size != 1:
        raise ValueError(f"index_select: an input of no dimensions takes one index, not {positions.size}")
    y = scattering.take(x, [_along("index_select", positions, axis, x.ndim)], [axis], "index_select")
    return y if input.ndim else reshape(y, ())


def _scattered(name: str, input: Value, dim: int, index: Value, src: object, adds: bool) -> Value:
    x, axis, positions = _indexed(name, input, dim, index)
    if name == "scatter" and (number := checks.operand(name, "src", src)).weak:
        source = broadcast_to(converted(number, x.dtype), positions.shape)
    else:
        source = _source(name, "src", src, x)
    if not positions.size:
        return input
    _check_within(name, positions, "input", x, axis)
    _check_within(name, positions, "src", source)
    source = strided_slice(source, (0,) * x.ndim, positions.shape)
    return reshape(scattering.put(x, source, [positions], [axis], name, adds=adds), input.shape)


@operation
def scatter(
    input: Value,
    dim: int,
    index: Value,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: str | None = None,
    out: Value | None = None,
) -> Value:
    """`input` with each element of `src`, or the number `value`, written along `dim` where `index` says.

    Of several writes to one element any may win, and with `deterministic=True` the last does.
    """
    if (src is None) == (value is None):
        raise TypeError("scatter: give either src or value")
    checks.choice("scatter", "reduce", reduce, (None, "add", "multiply"))
    if reduce == "multiply":
        raise NotSupportedError("scatter: reduce='multiply' is not supported")
    return _scattered("scatter", input, dim, index, value if src is None else src, reduce == "add")


@operation
def scatter_add(input: Value, dim: int, index: Value, src: Value, *, out: Value | None = None) -> Value:
    """`input` with each element of `src` added along `dim` where `index` says; in a fixed order if `deterministic`."""
    return _scattered("scatter_add", input, dim, index, src, True)


def _slices(name: str, input: object, dim: object, index: object, source: object) -> tuple[Value, int, Value, Value]:
    x, axis, positions = _indexed(name, input, dim, index)
    positions, slices = _along(name, positions, axis, x.ndim), _source(name, "source", source, x)
    if slices.shape != (needed := with_axis(x.shape, axis, positions.size)):
        raise ValueError(
            f"{name}: source must have the shape {needed}, with a slice for each index, not {slices.shape}"
        )
    return x, axis, positions, slices


@operation
def index_add(
    input: Value, dim: int, index: Value, source: Value, *, alpha: Operand = 1, out: Value | None = None
) -> Value:
    """`input` with `alpha` times the slices of `source` along `dim` added to those that the vector `index` names."""
    x, axis, positions, slices = _slices("index_add", input, dim, index, source)
    factor = checks.operand("index_add", "alpha", alpha)
    if not factor.weak:
        raise TypeError(f"index_add: alpha must be a number, not {checks.describe(alpha)}")
    if alpha != 1:
        slices = cast(slices * converted(factor, widen(slices).dtype), x.dtype)
    return reshape(scattering.put(x, slices, [positions], [axis], "index_add", adds=True), input.shape)


@operation
def index_copy(input: Value, dim: int, index: Value, source: Value, *, out: Value | None = None) -> Value:
    """`input` with the slices of `source` along `dim` in place of those that the vector `index` names.

    With `out=input`, or as the method `index_copy_`, it touches only those slices.
    """
    x, axis, positions, slices = _slices("index_copy", input, dim, index, source)
    return reshape(scattering.put(x, slices, [positions], [axis], "index_copy"), input.shape)


def padding_row(name: str, padding_idx: object, rows: int) -> int | None:
    if padding_idx is None:
        return None
    row = checks.integer(name, "padding_idx", padding_idx)
    if not -rows <= row < rows:
        raise ValueError(f"{name}: padding_idx is {row}, but weight has {rows} rows")
    return row % rows


@operation
def embedding(
    input: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    out: Value | None = None,
) -> Value:
    """The row of `weight` for each index in `input`. The row `padding_idx` gets no gradient.

    With `max_norm`, the rows that are read and have a larger norm are first scaled down to it, in `weight` itself. The
    gradient is dense, whatever `sparse` says.
    """
    name = "embedding"
    tokens, table = indices(name, "input", input), checks.array(name, "weight", weight)
    if table.ndim != 2:
        raise ValueError(f"{name}: weight must have 2 dimensions, but has the shape {table.shape}")
    check_limits(name, shape := (*tokens.shape, table.shape[1]))
    checks.flag(name, "sparse", sparse)
    padding, rows = padding_row(name, padding_idx, table.shape[0]), reshape(tokens, (tokens.size, 1))
    if max_norm is not None and rows.size and table.size:
        table = _renormed(
            checks.floating(name, "weight", table), rows, checks.operand(name, "max_norm", max_norm), norm_type
        )
        update(weight, table)
    y = stand_in = scattering.take(table, [rows], [0], name)
    if checks.flag(name, "scale_grad_by_freq", scale_grad_by_freq) and y.size:
        zeros, ones = full((table.shape[0], 1), 0, "int64"), full(rows.shape, 1, "int64")
        counts = scattering.put(zeros, ones, [rows], [0], name, adds=True)
        stand_in = widen(stand_in) / scattering.take(counts, [rows], [0], name)
    if padding is not None:
        stand_in = where(pointwise("eq", cast(rows, "int64"), padding), 0, stand_in)
    return reshape(y if stand_in is y else scattering.SURROGATE(y, stand_in), shape)


def _renormed(table: Value, rows: Value, limit: Value, norm_type: float) -> Value:
    """The gradient passes as if the table had always been so."""
    old = widen(scattering.take(table, [rows], [0], "embedding"))
    norms = vector_norm(old, checks.number("embedding", "norm_type", norm_type), 1, True)
    new = cast(where(pointwise("gt", norms, limit), old * (limit / (norms + 1e-7)), old), table.dtype)
    return scattering.SURROGATE(scattering.put(table, new, [rows], [0], "embedding"), table)
