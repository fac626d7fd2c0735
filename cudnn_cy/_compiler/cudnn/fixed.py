"""Descriptors for the fixed-function calls."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_cy import bindings as b
from cudnn_cy._compiler.context import Refused
from cudnn_cy._compiler.cudnn.descriptions import data_type, tidy_strides
from cudnn_cy._compiler.places import INDEX_LIMIT, Order, row_major

FLOATS = ("float16", "bfloat16", "float32", "float64")
PROPAGATE_NAN = b.NanPropagation.PROPAGATE_NAN


def tensor(dtype: str, shape: Sequence[int], strides: Sequence[int], order: Order | None = None) -> b.TensorDescriptor:
    """Of at least four dimensions: with fewer, axes of size 1 are added at the end."""
    strides = tidy_strides(shape, strides, row_major(len(shape)) if order is None else order)
    if sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1 >= INDEX_LIMIT:
        raise Refused("its fixed-function call takes arrays of fewer than 2**31 elements")
    missing = max(4 - len(shape), 0)
    descriptor = b.TensorDescriptor()
    strides = (*(min(stride, INDEX_LIMIT - 1) for stride in strides), *(strides[-1:] or (1,)) * missing)
    descriptor.set_nd(data_type(dtype), (*shape, *(1,) * missing), strides)
    return descriptor
