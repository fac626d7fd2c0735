"""The results of eager indexing, reshaping and transposing: views in the array's own library, with no launch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cudnn_cy._compiler import places
from cudnn_cy._compiler.places import Buffer, Place
from cudnn_cy._core import array as core
from cudnn_cy._core import dtypes, inspection
from cudnn_cy._ir import views
from cudnn_cy._ir.graph import Program


def viewer(program: Program, array: Any) -> Callable[[Any], list[Any]] | None:
    """What makes the program's results of any array like its one input. None if they need a copy."""
    seen, (source,) = inspection.describe(array), program.inputs
    is_shareable = seen["owner"] is array if seen["library"] == "numpy" else seen["device"] >= 0
    if seen["library"] == "jax" or not is_shareable or program.stores:
        return None
    found = {source: Place(Buffer("input"), source.shape, seen["strides"], source.dtype)}
    for node in program.nodes():
        if node.output is not source:
            place = (
                places.view(node, found[node.inputs[0]]) if node.op in views.VIEWS and node.inputs[0] in found else None
            )
            if place is None or not source.size:
                return None
            found[node.output] = place if place.size else place._replace(offset=0)
    view = {"torch": _of_torch, "cupy": _of_cupy, "numpy": _of_numpy}.get(seen["library"], _of_other)
    return lambda x: [view(x, found[y]) for y in program.outputs]


def extended(array: Any, axis: int, size: int) -> Any:
    """A view with that size along `axis`. None unless it lies within the GPU memory that `array` is a part of."""
    seen = inspection.describe(array)
    shape = views.with_axis(seen["shape"], axis % len(seen["shape"]), size)
    place = Place(Buffer("input"), shape, seen["strides"], seen["dtype"])
    if seen["device"] < 0 or min(place.strides) < 0:
        return None
    if seen["library"] == "torch":
        storage = array.untyped_storage()
        view, end = _of_torch, storage.data_ptr() + storage.nbytes()
    elif seen["library"] == "cupy":
        view, end = _of_cupy, array.data.mem.ptr + array.data.mem.size
    else:
        view, end = _of_other, core.end_of_memory(array) if isinstance(array, core.ArrayBase) else 0
    return view(array, place) if seen["ptr"] + place.span * dtypes.itemsize(place.dtype) <= end else None


def _of_torch(x: Any, place: Place) -> Any:
    return x.as_strided(place.shape, place.strides, x.storage_offset() + place.offset)


def _of_cupy(x: Any, place: Place) -> Any:
    strides = [stride * x.itemsize for stride in place.strides]
    return sys.modules["cupy"].ndarray(place.shape, x.dtype, x.data + place.byte_offset, strides)


def _of_numpy(x: Any, place: Place) -> Any:
    raw = x.view(f"u{x.itemsize}", np.ndarray)  # as_strided does not know the types of ml_dtypes
    first = as_strided(raw, (2,), (place.byte_offset,))[1:]
    return as_strided(first, place.shape, [stride * x.itemsize for stride in place.strides]).view(x.dtype)


def _of_other(x: Any, place: Place) -> Any:
    return core.view_of(core.wrap(x), place.shape, place.strides, place.offset)
