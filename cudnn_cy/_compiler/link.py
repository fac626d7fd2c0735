"""Builds the calls for a GPU of this machine, computes the constants, and makes the executable."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudnn_cy._compiler.calls import Call
from cudnn_cy._compiler.passes import branches, memory
from cudnn_cy._compiler.passes.scalars import Derive
from cudnn_cy._compiler.places import Buffer, Place, rounded
from cudnn_cy._compiler.planning import Planned
from cudnn_cy._compiler.target import Target
from cudnn_cy._ir.graph import Program
from cudnn_cy._runtime import steps
from cudnn_cy._runtime.building import Allocation, Workshop
from cudnn_cy._runtime.executable import Executable


def build_all(calls: Sequence[Call], target: Target) -> bool:
    """Compiles side by side what takes long. False if cuDNN refused something that it had offered."""

    def build(call: Call) -> bool:
        assert target.device is not None
        with Workshop(target.device):
            return call.build(target)

    slow = {work: call for call in calls if (work := call.compilation(target)) is not None}
    if len(slow) > 1:
        with ThreadPoolExecutor(min(len(slow), len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(build, slow.values()))
    return all([call.build(target) for call in calls])


def literal_storage(place: Place) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        return np.array([place.buffer.data] * 4).astype(place.dtype)


def locate_scalar(index: int, dtype: str) -> tuple[int, int]:
    return steps.BASE_SCALARS, 16 * index + (0 if dtype == "float64" else 8)


class Linker:
    def __init__(self, program: Program, planned: Planned) -> None:
        calls, homes = planned.calls, planned.homes
        self.program, self.homes, self.shared = program, homes, planned.shared
        self.setup = [call for call in calls if call.is_setup]
        self.calls = [call for call in calls if not call.is_setup]
        temporaries = {place.buffer for call in self.calls for place in call.writes if place.buffer.kind == "temporary"}
        self.offsets, self.arena = memory.assign_offsets(self.calls, temporaries - homes.keys(), homes)
        self.addresses: dict[Buffer, int] = {}
        self.keep: list[Any] = []

    def executable(
        self, target: Target, workshop: Workshop, scalar_count: int, derive: Derive | None, arena: int | None = None
    ) -> Executable:
        """`arena` is an address for the temporaries. Without one, each run takes them from the pool."""
        assert target.device is not None
        if arena is not None:
            self.addresses |= {buffer: arena + offset for buffer, offset in self.offsets.items()}
        self._make_constants(target, workshop)
        linked = [call.link(self.locate, target) for call in self.calls]
        arrays = len(self.program.inputs) + len(self.program.outputs)
        size = self.arena if arena is None else 0
        return Executable(target.device, linked, size, arrays, scalar_count, derive, self.keep, self.waits())

    def waits(self) -> list[list[int]] | None:
        return branches.predecessors(self.calls, self.offsets, self.homes, self.shared)

    def locate(self, place: Place | None) -> tuple[int, int]:
        if place is None:
            return steps.BASE_ABSOLUTE, 0
        buffer = self.homes.get(place.buffer, place.buffer)
        if buffer.kind == "literal":
            self.keep.append(literal_storage(place))
            return steps.BASE_ABSOLUTE, self.keep[-1].ctypes.data
        if buffer.kind == "scalar":
            return locate_scalar(buffer.index, place.dtype)
        if buffer.kind in ("input", "output"):
            skipped = len(self.program.inputs) if buffer.kind == "output" else 0
            return steps.BASE_FIRST_ARRAY + skipped + buffer.index, place.byte_offset
        if buffer in self.addresses:
            return steps.BASE_ABSOLUTE, self.addresses[buffer] + place.byte_offset
        return steps.BASE_ARENA, self.offsets[buffer] + place.byte_offset

    def _make_constants(self, target: Target, workshop: Workshop) -> None:
        def constants(calls: Sequence[Call]) -> list[Buffer]:
            return list({p.buffer: None for call in calls for p in call.reads if p.buffer.kind == "constant"})

        lasting = constants(self.calls)
        passing = [buffer for buffer in constants(self.setup) if buffer.data is not None and buffer not in lasting]
        self.keep += self._allocate(lasting, workshop)
        sources = self._allocate(passing, workshop)
        if self.setup:
            assert target.device is not None
            inner = {place.buffer for call in self.setup for place in call.writes} - self.addresses.keys()
            offsets, size = memory.assign_offsets(self.setup, inner, {})
            self.offsets |= offsets
            linked = [call.link(self.locate, target) for call in self.setup]
            setup = Executable(target.device, linked, size, 0, 0)
            setup.run([], (), workshop.stream)
        workshop.finish()
        del sources

    def _allocate(self, buffers: Sequence[Buffer], workshop: Workshop) -> list[Any]:
        """Gives constants their addresses, and returns what owns those."""
        owners: list[Any] = [buffer.data for buffer in buffers if hasattr(buffer.data, "ptr")]
        block = Allocation(sum(rounded(b.size) for b in buffers if not hasattr(b.data, "ptr")))
        address = block.ptr
        for buffer in buffers:
            if hasattr(buffer.data, "ptr"):
                workshop.wait_for(buffer.data)
                self.addresses[buffer] = buffer.data.ptr
                continue
            self.addresses[buffer] = address
            if buffer.data is not None:
                workshop.upload(address, buffer.data.tobytes())
            address += rounded(buffer.size)
        return [block, *owners]
