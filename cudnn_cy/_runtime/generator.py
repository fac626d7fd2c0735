"""The state of our random numbers: a seed and a counter on each GPU, from which each call takes a key."""

from __future__ import annotations

import os
import struct
import threading

from cudnn_cy._core import driver, shapes
from cudnn_cy._runtime.building import Allocation, Workshop

_seed = int.from_bytes(os.urandom(8))
_states: dict[int, Allocation] = {}
_lock = threading.Lock()


def address(device: int) -> int:
    with _lock:
        if device not in _states:
            with Workshop(device) as workshop:
                state = Allocation(16)
                _reset(state, workshop)
            _states[device] = state
        return int(_states[device].ptr)


def manual_seed(seed: int) -> None:
    """Restarts the random numbers on every GPU, after waiting for the work that is queued there.

    Calls on PyTorch's tensors draw from PyTorch's generator instead, and follow `torch.manual_seed`.
    """
    global _seed
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise TypeError(f"manual_seed: seed must be an integer, not {type(seed).__name__}.")
    with _lock:
        _seed = shapes.integers("manual_seed: seed", seed)[0] % 2**64
        for device, state in _states.items():
            with Workshop(device) as workshop:
                driver.synchronize()
                _reset(state, workshop)


def _reset(state: Allocation, workshop: Workshop) -> None:
    workshop.upload(state.ptr, struct.pack("QQ", _seed, 0))
    workshop.finish()
