"""Random masks: cuDNN's dropout, or for a seed a hash of each position, since cuDNN's generator cannot be rewound."""

from __future__ import annotations

import functools
import hashlib
import os

import numpy as np

from cudnn_cy import bindings as b
from cudnn_cy._compiler import fixed, places
from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.places import Order
from cudnn_cy._compiler.schedule import Schedule, leaf_place, lowers
from cudnn_cy._ir import leaves, tables, views
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.pointwise import pointwise
from cudnn_cy._ir.random import DRAW, SEEDED_DRAW
from cudnn_cy._runtime import layer_steps
from cudnn_cy._runtime.building import Allocation, Workshop
from cudnn_cy._runtime.handles import current_handle

_PIECE = 2**30  # elements of one call
_PRIME = 2**31 - 1
_ROW = 4096


@functools.cache
def _generator(device: int) -> tuple[Allocation, int]:
    """The state that every draw on a GPU advances, and its size."""
    with Workshop(device) as workshop:
        handle = b.Handle()  # the thread's own may be on a stream that is being captured
        b.set_stream(handle, workshop.stream)
        size = b.dropout_get_states_size(handle)
        state = Allocation(size)
        b.DropoutDescriptor().set(handle, 0.5, state.ptr, size, int.from_bytes(os.urandom(8), "little"))
        workshop.finish()
        handle.close()
    return state, size


def _order_of_use(schedule: Schedule, mask: Value) -> Order:
    """Any layout is as random as another, so the mask takes that of the array which it will meet."""
    tests = schedule.uses.readers[mask]
    for reader in (reader for test in tests for reader in schedule.uses.readers[test.output]):
        for value in reader.inputs:
            if value.shape == mask.shape and value in schedule.places:
                return schedule.places[value].order
    is_image = schedule.strategy.channels_last and mask.ndim >= 4
    return places.channels_last(mask.ndim) if is_image else places.row_major(mask.ndim)


@lowers(DRAW)
def _draw(schedule: Schedule, group: Group) -> None:
    node = group.last
    y, p = node.output, node.params["p"]
    if y.size > _PIECE:
        pieces = [DRAW(shape=(min(_PIECE, y.size - start),), p=p) for start in range(0, y.size, _PIECE)]
        return schedule.replace(node, views.reshape(views.cat(pieces, 0), y.shape))
    dropout, flat = b.DropoutDescriptor(), fixed.tensor(y.dtype, (1, 1, 1, y.size), (1, 1, 1, 1))
    if (device := schedule.target.device) is not None:
        state, size = _generator(device)
        dropout.restore(current_handle(device), p, state.ptr, size, 0)
    result = schedule.allocate(y, _order_of_use(schedule, y))
    return schedule.fixed(
        [node],
        {y: result},
        b.dropout_get_reserve_space_size(flat),
        function="cudnnDropoutForward",
        step=layer_steps.Draw,
        operands=[result],
        descriptors=[flat, dropout],
    )


def hashed(rows: Value, columns: Value, p: float) -> Value:
    """Mixes two int64 keys into a truth value. Each round squares modulo a prime, so that nothing overflows."""
    x = rows + columns
    for key in (rows, columns):
        x = pointwise("fmod", x, _PRIME)
        x = x * x + key
    return pointwise("ge", pointwise("fmod", x, _PRIME), round(p * _PRIME))


def keys(seed: int, size: int) -> tuple[Value, Value]:
    """For the rows and the columns of a matrix of at least `size` elements."""

    def stream(name: str, count: int) -> np.ndarray[tuple[int, ...], np.dtype[np.uint32]]:
        return np.frombuffer(hashlib.shake_128(f"{name} {seed}".encode()).digest(4 * count), "<u4")

    rows, columns = stream("rows", -(-size // _ROW)), stream("columns", min(size, _ROW))
    return tables.along(rows, 0, 2, "int64"), tables.along(columns, 1, 2, "int64")


@lowers(SEEDED_DRAW)
def _seeded(schedule: Schedule, group: Group) -> None:
    node = group.last
    y = node.output
    rows, columns = keys(node.params["seed"], y.size)
    # As an input, since a mask made of constants would stay in memory for as long as the plan.
    varying = leaves.input_array(rows.shape, rows.dtype)
    schedule.places[varying] = leaf_place(rows.node)
    matrix = hashed(varying, columns, node.params["p"])
    schedule.replace(node, views.reshape(views.narrow(views.reshape(matrix, (matrix.size,)), 0, 0, y.size), y.shape))
