"""The results of eager indexing, reshaping and transposing: views in the array's own library, with no launch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cudnn_cy._compiler import places
from cudnn_cy._compiler.places import Buffer, Place
from cudnn_cy._core import array as core
from cudnn_cy._core import dtypes, inspection
from cudnn_cy._core.shapes import reach_back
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
    if view is _of_torch and any(node.op is views.DETACH for node in program.nodes()):
        return lambda x: [view(x.detach(), found[y]) for y in program.outputs]
    return lambda x: [view(x, found[y]) for y in program.outputs]


def memory_of(array: Any) -> range:
    """The addresses of the allocation that it is a part of. They are none if its library does not tell."""
    library = inspection.describe(array)["library"]
    if library == "torch":
        start, size = array.untyped_storage().data_ptr(), array.untyped_storage().nbytes()
    elif library == "cupy":
        start, size = array.data.mem.ptr, array.data.mem.size
    else:
        return core.memory_of(array) if isinstance(array, core.ArrayBase) else range(0)
    return range(start, start + size)


def overlap(one: Any, other: Any) -> bool:
    """Whether the spans of memory from their first to their last elements meet."""
    a, b = _span(one), _span(other)
    return max(a.start, b.start) < min(a.stop, b.stop)


def overlapping(arrays: Mapping[int, Any]) -> Iterator[tuple[int, int]]:
    """The keys of each two that `overlap`, in both orders. It reads each array once."""
    spans = {key: span for key, array in arrays.items() if (span := _span(array))}
    unfinished: list[int] = []
    for key in sorted(spans, key=lambda key: spans[key].start):
        unfinished = [other for other in unfinished if spans[other].stop > spans[key].start]
        for other in unfinished:
            yield from ((key, other), (other, key))
        unfinished.append(key)


def _span(array: Any) -> range:
    try:
        view = inspection.describe(array)
    except (AttributeError, TypeError, ValueError):  # it only looks like an array, or its dtype is none of ours
        return range(0)
    width = dtypes.itemsize(view["dtype"])
    below, above = (reach_back(view["shape"], [sign * stride for stride in view["strides"]]) for sign in (1, -1))
    return range(0) if 0 in view["shape"] else range(view["ptr"] - below * width, view["ptr"] + (above + 1) * width)


def extended(array: Any, axis: int, size: int) -> Any:
    """A view with that size along `axis`. None unless it lies within the GPU memory that `array` is a part of."""
    seen = inspection.describe(array)
    shape = views.with_axis(seen["shape"], axis % len(seen["shape"]), size)
    place = Place(Buffer("input"), shape, seen["strides"], seen["dtype"])
    last = seen["ptr"] + (place.span - 1) * dtypes.itemsize(place.dtype)
    if seen["device"] < 0 or min(place.strides) < 0 or last not in memory_of(array):
        return None
    return {"torch": _of_torch, "cupy": _of_cupy}.get(seen["library"], _of_other)(array, place)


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
