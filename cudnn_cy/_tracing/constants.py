"""Snapshots of arrays, which the compiler may fold and rearrange."""

from typing import Any

import numpy as np

from cudnn_cy._core import array as core
from cudnn_cy._core import host, inspection
from cudnn_cy._ir import leaves
from cudnn_cy._runtime.building import Workshop
from cudnn_cy._tracing import dynamo
from cudnn_cy._tracing.trace import Traced, active_trace, new_tensor


@dynamo.untraced
def constant(array: object) -> Any:
    """A snapshot of an array, for use as an operand anywhere. Later changes to `array` are not seen.

    Work on constants alone is done once, when a graph is compiled, and a constant is stored in the layout that suits
    its engine.
    """
    if isinstance(array, Traced):
        if array.value.op is leaves.CONSTANT:
            return array
        raise TypeError("constant: a traced tensor has no elements yet. Pass an array that the function closes over.")
    if trace := active_trace():
        trace.snapshotted.add(id(array))
    shared = core.wrap(array) if inspection.is_array(array) and not isinstance(array, np.ndarray) else None
    if shared is not None:
        with Workshop(shared.device):  # this may be inside a capture
            copy = core.from_host(core.to_host(shared), shared.dtype, shared.device)
        return new_tensor(leaves.constant(copy), None)
    storage, dtype = host.to_storage(array)
    numbers = host.from_storage(storage, dtype)
    return new_tensor(leaves.constant(numbers if numbers.dtype.name == dtype else core.from_host(storage, dtype)), None)
