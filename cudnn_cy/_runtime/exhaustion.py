"""On a full GPU cuDNN cannot make a stream or load a kernel, and reports that as any other internal failure."""

import contextlib
from collections.abc import Iterator

from cudnn_cy import bindings as b
from cudnn_cy._core import memory
from cudnn_cy._core.errors import DriverError
from cudnn_cy._runtime.building import Workshop

_SCARCE = 64 << 20  # bytes


def check(error: b.CudnnError, device: int | None) -> None:
    """Raises a MemoryError if that is what `error` comes to."""
    if isinstance(error, MemoryError):
        raise error
    if device is None or not isinstance(error, b.InternalError | b.ExecutionFailedError | b.NotInitializedError):
        return
    try:
        with Workshop(device):
            free, total = memory.capacity()
    except DriverError:  # an earlier fault has ruined the context, which `error` tells better
        return
    if free < _SCARCE:
        message = f"GPU {device} is out of memory, with {free >> 20} of {total >> 20:,} MiB free: {error}"
        raise b.InternalDeviceAllocationFailedError(message) from error


@contextlib.contextmanager
def told(device: int) -> Iterator[None]:
    try:
        yield
    except b.CudnnError as error:
        check(error, device)
        raise
