"""Reading an array at positions: those in another array, or in a table that is known while tracing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudnn_cy._ir.graph import Node, Primitive, Shape, Value
from cudnn_cy._ir.pointwise import POINTWISE, broadcast_shapes, cast, pointwise, where
from cudnn_cy._ir.views import full, with_axis


def _gathered_shape(x: Value, positions: Value, axis: int) -> list[tuple[Shape, str]]:
    return [(broadcast_shapes([with_axis(x.shape, axis, 1), positions.shape], "gather"), x.dtype)]


# Each element's position in row-major order.
IOTA = Primitive("iota", lambda shape, dtype: [(shape, dtype)])
# The elements of x at integer positions along `axis`; the other axes broadcast. One out of range gives some element.
GATHER = Primitive("gather", _gathered_shape)
# Along `axis`, element j of the result is the sum over i of x[positions[i][j]] * weights[i][j]. A position of -1 adds
# nothing, and with no weights all are 1.
RESAMPLE = Primitive(
    "resample", lambda x, axis, positions, weights: [(with_axis(x.shape, axis, len(positions[0])), x.dtype)]
)


def iota(shape: Sequence[int]) -> Value:
    return IOTA(shape=tuple(shape), dtype="int32" if np.prod(shape) < 2**31 else "int64")


def checked(x: Value, is_wrong: Value, operation: str) -> Value:
    """`x`. Where `is_wrong` holds when it is computed, a later call raises an IndexError that names the operation."""
    return POINTWISE(x, is_wrong, mode="checked", dtype=x.dtype, compute=x.dtype, weak=False, operation=operation)


def is_outside(positions: Value, length: int) -> Value:
    wide = cast(positions, "int64")
    return pointwise("logical_or", pointwise("lt", wide, 0), pointwise("ge", wide, length))


def is_at(positions: Value, axis: int, length: int) -> Value:
    """Booleans that are true at `positions`, whose `axis` grows from 1 to `length`."""
    return pointwise("eq", positions, iota(with_axis((1,) * positions.ndim, axis, length)))


def pick(x: Value, axis: int, positions: Value) -> Value:
    """One element of each row along `axis`, on which `positions` has size 1."""
    assert positions.shape[axis] == 1
    y = GATHER(x, positions, axis=axis)
    return y if x.size else full(y.shape, 0, x.dtype)


def resample(x: Value, axis: int, positions: NDArray[np.int64], weights: NDArray[np.float64] | None = None) -> Value:
    return RESAMPLE(x, axis=axis, positions=_rows(positions), weights=None if weights is None else _rows(weights))


def _rows(table: NDArray[Any]) -> tuple[tuple[Any, ...], ...]:
    return tuple(map(tuple, table.tolist()))


def readers(positions: NDArray[np.int64], length: int) -> NDArray[np.int64]:
    """Column p lists the flat indices at which `positions` holds p, and is filled up with -1."""
    flat = positions.ravel()
    entries = np.flatnonzero(flat >= 0)
    entries = entries[np.argsort(flat[entries], kind="stable")]
    ranks = np.arange(entries.size) - np.searchsorted(flat[entries], flat[entries])
    table = np.full((ranks.max(initial=0) + 1, length), -1)
    table[ranks, flat[entries]] = entries
    return table


def resample_back(
    dy: Value, axis: int, length: int, positions: NDArray[np.int64], weights: NDArray[np.float64] | None = None
) -> Value:
    """The transpose of `resample`, which is another: it needs no scatter, and sums in a fixed order."""
    entries = readers(positions, length)
    results = np.where(entries < 0, -1, entries % positions.shape[1])
    return resample(dy, axis, results, None if weights is None else weights.ravel()[entries])


@GATHER.gradient
def _(node: Node, dy: Value) -> list[Value | None]:
    """Of `pick`. Other gathers are made by the compiler, after every gradient has been taken."""
    (x, positions), axis = node.inputs, node.params["axis"]
    return [where(is_at(positions, axis, x.shape[axis]), dy, 0), None]


@RESAMPLE.gradient
def _(node: Node, dy: Value) -> list[Value]:
    axis, positions, weights = (node.params[name] for name in ("axis", "positions", "weights"))
    return [resample_back(dy, axis, node.inputs[0].shape[axis], np.array(positions), weights and np.array(weights))]
