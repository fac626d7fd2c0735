"""Small arrays that are computed on the host while tracing."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.leaves import constant
from cudnn_cy._ir.views import with_axis


def table(values: ArrayLike, dtype: str) -> Value:
    """`dtype` is one that NumPy has."""
    return constant(np.asarray(values).astype(dtype))


def along(values: ArrayLike, axis: int, rank: int, dtype: str) -> Value:
    """A vector that lies along one of `rank` axes."""
    return table(np.reshape(values, with_axis((1,) * rank, axis, np.size(values))), dtype)


def counting_type(limit: int) -> str:
    """The narrowest type that cuDNN computes in, and that holds every integer up to `limit`."""
    return "float32" if limit <= 2**24 else "float64"


def index_type(limit: int) -> str:
    return "int32" if limit < 2**31 else "int64"
