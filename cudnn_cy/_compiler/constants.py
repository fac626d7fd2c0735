"""The values of a constant, for a pass whose choice depends on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudnn_cy._core import host
from cudnn_cy._ir import leaves, views
from cudnn_cy._ir.graph import Node, Value, ancestors
from cudnn_cy._runtime.building import Workshop

_MODES: dict[str, Callable[..., Any]] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_MODES |= {"sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5, "exp": np.exp, "cast": lambda x: x}


def vector(value: Value) -> NDArray[np.float64] | None:
    """The elements of a constant that has one long axis, in float64. None unless it is plain arithmetic on such."""
    found: dict[Value, Any] = {}
    for node in ancestors([value]):
        y, operands = node.output, [found[x] for x in node.inputs]
        if y.size != max(y.shape, default=1):
            return None
        if node.op in leaves.LEAVES:
            found[y] = _numbers_of(node) if node.op is leaves.CONSTANT else np.float64(node.params["value"])
        elif node.op in (views.RESHAPE, views.PERMUTE, views.BROADCAST):
            found[y] = operands[0]
        elif node.name in _MODES:
            with np.errstate(all="ignore"):
                found[y] = _MODES[node.name](*operands)
        else:
            return None
    return np.atleast_1d(found[value])


def _numbers_of(constant: Node) -> NDArray[np.float64]:
    """In the order of its memory. It does not disturb a capture that is under way."""
    array, dtype = constant.params["data"].array, constant.output.dtype
    if isinstance(array, np.ndarray):
        content = array.tobytes()
    else:
        with Workshop(array.device) as workshop:
            workshop.wait_for(array)
            content = bytes(workshop.download(array.ptr, array.nbytes))
    return host.convert(np.frombuffer(content, host.storage_dtype(dtype)), dtype, "float64")
