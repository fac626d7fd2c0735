"""On a full GPU cuDNN cannot make a stream or load a kernel, and reports that as any other internal failure."""

import contextlib
from collections.abc import Iterator

from cudnn_cy import bindings as b
from cudnn_cy._core import foreign_pools, memory
from cudnn_cy._core.errors import DriverError
from cudnn_cy._runtime.building import Workshop

_SCARCE = 64 << 20  # bytes


def check(error: b.CudnnError, device: int | None) -> None:
    """Raises a MemoryError if that is what `error` comes to."""
    if isinstance(error, MemoryError) and not isinstance(error, b.ExecutionFailedError):  # a launch needs room made
        raise error
    if device is None or not isinstance(error, b.InternalError | b.ExecutionFailedError | b.NotInitializedError):
        return
    try:
        with Workshop(device):
            free, total = _make_room()
    except DriverError:  # an earlier fault has ruined the context, which `error` tells better
        return
    if free < _SCARCE:
        message = f"GPU {device} is out of memory, with {free >> 20} of {total >> 20:,} MiB free: {error}"
        raise b.InternalDeviceAllocationFailedError(message) from error
    if isinstance(error, MemoryError):  # another process has freed some since
        raise error


def _make_room() -> tuple[int, int]:
    """cuDNN cannot ask for memory that is only cached. Returns the capacity as it was."""
    free, total = memory.capacity()
    if free < _SCARCE:
        memory.release_cache()
        foreign_pools.release_those_of_others()
    return free, total


@contextlib.contextmanager
def told(device: int) -> Iterator[None]:
    """Around work in which cuDNN allocates. The GPU must be the current one."""
    _make_room()
    try:
        yield
    except b.CudnnError as error:
        check(error, device)
        raise
