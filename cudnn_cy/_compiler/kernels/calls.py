"""Generated kernels as calls: their source, compiling it with NVRTC, and the arguments of a launch."""

from __future__ import annotations

import functools
import itertools
import re
import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple

from cudnn_cy._compiler import places
from cudnn_cy._compiler.caching import disk, process
from cudnn_cy._compiler.calls import Call, Locate
from cudnn_cy._compiler.kernels import index as ix
from cudnn_cy._compiler.kernels import schedules
from cudnn_cy._compiler.kernels.arithmetic import Arithmetic
from cudnn_cy._compiler.kernels.index import ZERO, Loop
from cudnn_cy._compiler.kernels.loops import Access, Kernel, Store, reachable
from cudnn_cy._compiler.kernels.render import render
from cudnn_cy._compiler.places import Buffer, Place
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import mailbox, nvrtc
from cudnn_cy._ir.graph import Node
from cudnn_cy._runtime import generator, steps

ARGUMENT_BYTES = 4096  # of a launch
MOST_JOBS = 64
_OPTIONS = ("--fmad=false",)


class Job(NamedTuple):
    arrays: Sequence[Place | None]
    numbers: bytes
    blocks: int


@dataclass(eq=False, kw_only=True)
class KernelCall(Call):
    kind = "generic"

    schedule: str
    body: str
    threads: tuple[int, int]
    jobs: list[Job]
    backwards: bool = False
    is_batchable: bool = True

    @property
    def operations(self) -> tuple[str, ...]:
        """An operation that was broken up is named once, and one that only moves data not at all."""
        names = [node.origin or node.name for node in self.nodes]
        origins = {node.origin for node in self.nodes}
        found = [name for number, name in enumerate(names) if name not in origins or name not in names[:number]]
        return tuple(found) or (("copy",) if self.reads else ("fill",))

    @property
    def engine_kind(self) -> str:
        return f"generated {self.schedule} kernel" + f" of {len(self.jobs)} jobs" * (len(self.jobs) > 1)

    @property
    def capacity(self) -> int:
        """How many jobs fit the arguments of one launch. It is a power of two."""
        size = 8 * len(self.jobs[0].arrays) + len(self.jobs[0].numbers) + 8
        return min(1 << max(ARGUMENT_BYTES // size, 1).bit_length() - 1, MOST_JOBS)

    @property
    def slots(self) -> int:
        return 1 if len(self.jobs) == 1 else self.capacity

    @property
    def name(self) -> str:
        """What profilers show."""
        return re.sub(r"\W", "_", "_".join([self.schedule, *list(dict.fromkeys(self.operations))[:3]]))

    @property
    def source(self) -> str:
        header, body = self.body.split("// BODY\n")
        library = text_of("prelude.cuh") + text_of("reductions.cuh") * (self.schedule in ("rows", "columns"))
        definitions = f"#define NAME {self.name}\n#define JOBS {self.slots}\n{header}"
        return definitions + library + text_of("frame.cuh").replace("// BODY", body)

    def arguments(self) -> tuple[list[Place | None], bytes, int]:
        """The arrays of the struct in frame.cuh, the rest of its bytes, and the blocks to launch."""
        unused, first = self.slots - len(self.jobs), self.jobs[0]
        *starts, blocks = itertools.accumulate((job.blocks for job in self.jobs), initial=0)
        numbers = b"".join(job.numbers for job in self.jobs) + bytes(len(first.numbers) * unused)
        numbers += struct.pack(f"{self.slots}I", *starts, *[2**32 - 1] * unused) + bytes(4 * (self.slots % 2))
        return [*(x for job in self.jobs for x in job.arrays), *[None] * len(first.arrays) * unused], numbers, blocks

    def compilation(self, target: Target) -> Hashable | None:
        key = self._key(target)
        return None if process.has(key) else key

    def build(self, target: Target) -> bool:
        self.cubin(target)
        return True

    def cubin(self, target: Target) -> bytes:
        return process.cached(self._key(target), lambda: self._compile(target), len)

    def _key(self, target: Target) -> Hashable:
        return self.body, self.name, self.slots, target.capability

    def _compile(self, target: Target) -> bytes:
        source = self.source
        key = ("kernel", source, target.identity)
        cubin = disk.load(key)
        if cubin is None:
            cubin = nvrtc.compile_cubin(source, target.capability, options=_OPTIONS)
            disk.store(key, "kernel", f"{' + '.join(self.operations)[:80]} on {target.name}", cubin)
        return cubin

    def link(self, locate: Locate, target: Target) -> steps.Launch:
        module = process.cached((self._key(target), target), lambda: steps.Module(self.cubin(target), self.name))
        arrays, numbers, blocks = self.arguments()
        addresses = [_of_runtime(x, target) if x and x.buffer.kind == "runtime" else locate(x) for x in arrays]
        return steps.KernelLaunch(module, blocks, self.threads, addresses, numbers)


def _of_runtime(place: Place, target: Target) -> tuple[int, int]:
    assert target.device is not None
    if place is places.GIVEN_KEY:
        return steps.BASE_KEY, 0
    return steps.BASE_ABSOLUTE, generator.address(target.device) if place is places.GENERATOR else mailbox.address()


@functools.cache
def text_of(name: str) -> str:
    return (files("cudnn_cy") / "_compiler" / "kernels" / name).read_text()


def calls_of(
    kernel: Kernel,
    target: Target,
    nodes: Sequence[Node] = (),
    *,
    split: bool = False,
    extent: int = 0,
    backwards: bool = False,
) -> list[KernelCall]:
    found = []
    for part, schedule in schedules.schedule(kernel, target.multiprocessors, split):
        body, arrays, numbers = render(part, schedule, extent, backwards)
        updated = [store.access.place for store in part.stores if store.condition]  # the rest of these stays
        call = KernelCall(
            reads=list(dict.fromkeys([*(load.detail.place for load in part.loads), *updated])),
            writes=[store.access.place for store in part.stores],
            nodes=nodes,
            in_place=set() if updated else _in_place(part),
            schedule=schedule.kind,
            body=body,
            threads=schedule.threads,
            jobs=[Job(arrays, numbers, schedule.blocks)],
            backwards=backwards,
        )
        found.append(call)
    for call in found[1:]:
        call.reasons.append("it combines the parts of a reduction that is split over the whole GPU")
    return found


def _in_place(kernel: Kernel) -> set[tuple[Buffer, Buffer]]:
    """A result may overwrite an operand of which each element is read only by the thread that then writes it."""
    reads: dict[Buffer, set[tuple[object, ...]]] = {}
    for access in (load.detail for load in kernel.loads):
        reads.setdefault(access.place.buffer, set()).add((access.address + access.place.offset, access.itemsize))
    # Idle threads check an index that no inner loop moves, too. They would report the result that has replaced it.
    for load in reachable(each.operands[1] for each in kernel.expressions if each.op == "report"):
        if load.op == "load" and load.loops.isdisjoint(kernel.reduced or kernel.kept):
            reads.pop(load.detail.place.buffer, None)
    per_element = list(filter(kernel.is_per_element, kernel.stores))
    return {
        (buffer, store.access.place.buffer)
        for store in per_element or kernel.stores
        for buffer, found in reads.items()
        if found == {(store.access.address + store.access.place.offset, store.access.itemsize)}
    }


def copy(source: Place, result: Place, target: Target, times: int = 1) -> KernelCall:
    """The two have one shape and dtype, unless the source is a number on the host, or integers that are multiplied."""
    at, math = [ix.of(Loop(size)) if size != 1 else ZERO for size in result.shape], Arithmetic()
    if source.buffer.kind == "literal":
        value = math.number(source.buffer.data, result.dtype)
    elif source.buffer.kind == "scalar":
        value = math.round(math.make("scalar", "float64", (), source._replace(dtype="float64")), result.dtype)
    else:
        value = math.make("load", source.dtype, (), Access(source, ix.weighted(at, source.strides)))
    if times != 1:
        value = math.make("mul", result.dtype, [math.convert(value, result.dtype), math.number(times, result.dtype)])
    store = Access(result, ix.weighted(at, result.strides))
    loops = [index.atom for index in at if isinstance(index.atom, Loop)]
    return calls_of(Kernel(loops, [], [Store(store, value)], store), target)[0]
