"""Copies and fills: by a fixed-function call where there is one, and otherwise by the generic kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnn_cy._compiler import fixed, generic, places
from cudnn_cy._compiler.calls import Call, FixedCall
from cudnn_cy._compiler.places import INDEX_LIMIT, Place
from cudnn_cy._core import dtypes, host
from cudnn_cy._runtime import tensor_steps
from cudnn_cy._runtime.steps import FixedStep

# cudnnTransformTensor moves rows with gaps at a fiftieth of the memory's speed. From this size on that is no route.
LARGE = 1 << 16


def copy(source: Place, target: Place) -> Call:
    """The two have one shape and dtype, except that a host number takes the dtype of the target."""
    order, width = target.order, dtypes.itemsize(target.dtype)

    def call(function: str, step: type[FixedStep], operands: Sequence[Place], **fields: Any) -> Call:
        return FixedCall(reads=[source], writes=[target], function=function, step=step, operands=operands, **fields)

    if target.is_dense(order):
        if source.is_dense(order):
            return call("cuMemcpyDtoD", tensor_steps.Memcpy, [target, source], integers=[target.size * width])
        if source.buffer.kind == "literal" and (word := _word(source.buffer.data, target.dtype)) is not None:
            count = target.size * max(width // 4, 1)
            return call("cuMemset", tensor_steps.Memset, [target], integers=[min(width, 4), word, count])
    sizes, (reading, writing) = places.collapse(target.shape, [source.strides, target.strides], order)
    forward = min([*reading, *writing], default=1) >= 0 and max(source.span, target.span) < INDEX_LIMIT
    has_gaps = any(not place.buffer.on_host and not place.compact().is_dense(place.order) for place in (source, target))
    if (
        target.dtype not in fixed.FLOATS
        or not forward
        or not target.descends(order)
        or (has_gaps and target.size >= LARGE)
    ):
        return generic.copy(source, target)
    is_double = target.dtype == "float64"
    if source.buffer.on_host:
        number = source._replace(dtype="float64" if is_double else "float32")
        descriptors = [fixed.walked(target.dtype, sizes, writing)]
        return call("cudnnSetTensor", tensor_steps.Set, [target, number], descriptors=descriptors, is_double=is_double)
    transposes = not source.descends(order)
    descriptors = [fixed.walked(target.dtype, sizes, steps, transposes) for steps in (writing, reading)]
    fields = {"descriptors": descriptors, "is_double": is_double}
    if all(reading) and source.descends(source.order):
        return call("cudnnTransformTensor", tensor_steps.Transform, [target, source], **fields)
    if len(sizes) <= 4 and not transposes:
        return call("cudnnAddTensor", tensor_steps.Spread, [target, source], **fields)
    return generic.copy(source, target)


def _word(number: float, dtype: str) -> int | None:
    """The bits of an element, if memory can be set to them in words of at most four bytes."""
    with np.errstate(over="ignore"):
        content = host.to_storage(np.array(number), dtype)[0].tobytes()
    return int.from_bytes(content[:4], "little") if content[4:] in (b"", content[:4]) else None
