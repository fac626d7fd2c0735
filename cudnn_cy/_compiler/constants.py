"""The values of a constant, for a pass whose choice depends on them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from cudnn_cy._core import host
from cudnn_cy._ir.graph import Node
from cudnn_cy._runtime.building import Workshop


def numbers_of(constant: Node) -> NDArray[np.float64]:
    """In the order of its memory. It does not disturb a capture that is under way."""
    array, dtype = constant.params["data"].array, constant.output.dtype
    if isinstance(array, np.ndarray):
        content = array.tobytes()
    else:
        with Workshop(array.device) as workshop:
            workshop.wait_for(array)
            content = bytes(workshop.download(array.ptr, array.nbytes))
    return host.convert(np.frombuffer(content, host.storage_dtype(dtype)), dtype, "float64")
