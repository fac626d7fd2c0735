"""Times executables on memory of its own, so that no array of the caller's is touched."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudnn_cy import bindings as b
from cudnn_cy._compiler.places import Place, rounded
from cudnn_cy._core import dtypes, host
from cudnn_cy._core.shapes import reach_back
from cudnn_cy._runtime.building import Allocation, Workshop
from cudnn_cy._runtime.executable import Executable

QUIET_SECONDS = 1.0
ROUNDS = 3
MARGIN = 0.98  # a later candidate must win by more than noise
COMPARED_BYTES = 1 << 20  # at each end of a result


class Progress:
    """One line on a terminal, and only once the work has taken a while."""

    def __init__(self) -> None:
        self.start = time.monotonic()
        self.shown = False

    def show(self, text: str) -> None:
        if sys.stderr is not None and sys.stderr.isatty() and time.monotonic() - self.start >= QUIET_SECONDS:
            self.shown = True
            print(f"\r\x1b[Kcudnn-cy: tuning {text}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self.shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


class Scratch:
    """Stand-ins for arrays, with their layout and alignment. Floats and int8 are random, since zeros run faster."""

    def __init__(self, workshop: Workshop, places: Sequence[Place]) -> None:
        sizes = [rounded(place.span * dtypes.itemsize(place.dtype) + 16) for place in places]
        self._memory = Allocation(sum(sizes))
        self._numbers = [_number(place) if place.buffer.on_host else None for place in places]
        self._workshop, self._regions = workshop, []
        self.addresses = []
        start = self._memory.ptr
        for place, size, number in zip(places, sizes, self._numbers, strict=True):
            address = start + reach_back(place.shape, place.strides) * dtypes.itemsize(place.dtype)
            self.addresses.append(address + (place.alignment - address) % 16 if number is None else number.ctypes.data)
            workshop.tile(start, size, _sample(place.dtype))
            self._regions.append((place, start, size))
            start += size

    def results(self, executable: Executable, written: Sequence[Place]) -> list[tuple[str, NDArray[np.float64]]]:
        """The dtype and both ends of each array in `written`, after a run. Whatever it leaves out holds zeros."""
        buffers = {place.buffer for place in written}
        regions = [region for region in self._regions if region[0].buffer in buffers]
        for _, start, size in regions:
            self._workshop.tile(start, size, bytes(1 << 16))
        executable.run([], [], self._workshop.stream)
        found = []
        for place, start, size in regions:
            length = min(size, COMPARED_BYTES)
            content = b"".join(self._workshop.download(end, length) for end in sorted({start, start + size - length}))
            elements = np.frombuffer(content, host.storage_dtype(place.dtype))
            found.append((place.dtype, host.convert(elements, place.dtype, "float64")))
        return found


def _number(place: Place) -> NDArray[Any]:
    """A literal keeps its value: an engine may take the -inf of a mask for granted."""
    with np.errstate(over="ignore"):
        return np.full(4, place.buffer.data if place.buffer.kind == "literal" else 1, place.dtype)


@functools.cache
def _sample(dtype: str) -> bytes:
    values = np.random.default_rng(0).standard_normal(4096) * (
        1 / 8 if dtypes.is_floating(dtype) else 2 * (dtype == "int8")
    )
    return host.to_storage(values, dtype)[0].tobytes()


def fastest(workshop: Workshop, executables: Sequence[Executable], addresses: Sequence[int], scalars: int = 0) -> int:
    """The index of the one that takes the least GPU time. They take turns, so that drift falls on all alike."""
    times = [float("inf")] * len(executables)
    for _ in range(ROUNDS):
        for index, executable in enumerate(executables):
            try:
                times[index] = min(times[index], workshop.time(executable, addresses, [1.0] * scalars))
            except (MemoryError, b.NotSupportedError):
                continue
    best = 0
    for index, seconds in enumerate(times):
        best = index if seconds < times[best] * MARGIN else best
    return best
