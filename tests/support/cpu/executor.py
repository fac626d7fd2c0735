"""Runs a plan on memory that is laid out as the plan says, from what the GPU would be told."""

import random
import struct

import numpy as np
from support import interpreter
from support.cpu import kernels, libraries
from support.cpu.libraries import numbers

from cudnn_cy._compiler import link, places, planning
from cudnn_cy._compiler.compile import usual_strategy
from cudnn_cy._compiler.context import Context
from cudnn_cy._compiler.cudnn import faults
from cudnn_cy._compiler.passes import scalars
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import dtypes, host, mailbox
from cudnn_cy._runtime import steps
from cudnn_cy._tracing.recording import normal_strides


def allocate(size):
    """Bytes at a multiple of 256, which read as NaN or -1 until they are written."""
    memory = np.full(size + 256, 0xFF, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:size]


def layout_of(view):
    strides = normal_strides(view.shape, [stride // view.itemsize for stride in view.strides])
    return planning.Layout(strides, int(np.gcd(view.ctypes.data, 16)))


class Executor:
    def __init__(self, program, layouts, policy=None, overlaps=(), strategy=None, target="h100"):
        self.program, self.derive = scalars.hoist_scalars(program)
        target = Target.resolve(target)
        context = Context(policy or Policy(), target, strategy or usual_strategy(program), faults.errata_for(target))
        self.planned = planning.plan(planning.Request(self.program, layouts, overlaps), context)
        self.calls = self.planned.calls
        self.runtime = {places.GENERATOR: np.array([random.getrandbits(63), 0]), places.MAILBOX: np.zeros(1, np.int64)}

    def run(self, arrays, memory, floats=()):
        """The outputs, as numbers. `arrays` are views, in their storage types, on the bytes in `memory`."""
        self.linker, self.memory = link.Linker(self.program, self.planned), list(memory)
        floats = [*floats, *(self.derive(floats) if self.derive else ())]
        self.bases = {steps.BASE_ABSOLUTE: 0, steps.BASE_ARENA: self._new(self.linker.arena)}
        self.bases[steps.BASE_SCALARS] = self._new(b"".join(struct.pack("df4x", x, x) for x in floats))
        addresses = [x.ctypes.data for x in arrays] + [self._new(y.buffer.size) for y in self.planned.outputs]
        self.bases.update(enumerate(addresses, steps.BASE_FIRST_ARRAY))
        for buffer in {place.buffer for call in self.calls for place in call.reads + call.writes}:
            if buffer.kind == "constant":
                self.linker.addresses[buffer] = self._new(buffer.size if buffer.data is None else _bytes(buffer.data))
        # A library's call is evaluated from its operands, whose memory is free once it has its own copy of one.
        self.copied = {}
        uncopied = [x for call in self.calls for x in call.values.values() if call.kind != "generic"]
        for call in self.linker.setup + self._shuffled():
            sources = {x.buffer for x in call.reads} if not call.nodes else ()
            self.copied |= {x: self.view(x).copy() for x in uncopied if x.buffer in sources}
            with np.errstate(all="ignore"):
                self._kernel(call) if call.kind == "generic" else libraries.run(call, self)
            if call.workspace and not call.is_setup:
                self.view(call.workspace, "uint8", [call.scratch.size], [1])[...] = 0xFF
        if code := self.runtime[places.MAILBOX][0]:
            raise IndexError(f"{mailbox.OPERATIONS[code - 1]}: out of range")
        return [numbers(self.view(y), y.dtype) for y in self.planned.outputs]

    def address(self, place):
        base, offset = self.linker.locate(place)
        return self.bases[base] + offset

    def view(self, place, dtype=None, shape=None, strides=None):
        """With a dtype, it takes only the address of `place`. NumPy checks the bounds."""
        dtype, shape, strides = (dtype, shape, strides) if dtype else (place.dtype, place.shape, place.strides)
        if 0 in shape:
            return np.empty(shape, host.storage_dtype(dtype))
        address = self.address(place)
        [block] = [x for x in self.memory + self.linker.keep if 0 <= address - x.ctypes.data < x.nbytes]
        strides = [stride * dtypes.itemsize(dtype) for stride in strides]
        return np.ndarray(shape, host.storage_dtype(dtype), block, address - block.ctypes.data, strides)

    def operand(self, place):
        return self.copied[place] if place in self.copied else self.view(place)

    def _shuffled(self):
        """In an order that a CUDA graph of the plan might take. It favours late steps, to show a missing wait."""
        calls, waits, rng = self.linker.calls, self.linker.waits(), random.Random(0)
        if waits is None:
            return calls
        followers, missing = [[] for _ in calls], [len(each) for each in waits]
        for index, before in enumerate(waits):
            for other in before:
                followers[other].append(index)
        order, ready = [], [index for index, count in enumerate(missing) if not count]
        while ready:
            order.append(ready.pop(-1 if rng.random() < 0.7 else rng.randrange(len(ready))))
            for index in followers[order[-1]]:
                missing[index] -= 1
                ready += [index] * (not missing[index])
        return [calls[index] for index in order]

    def _new(self, content):
        self.memory.append(allocate(content if isinstance(content, int) else len(content)))
        if isinstance(content, bytes):
            self.memory[-1][:] = np.frombuffer(content, np.uint8)
        return self.memory[-1].ctypes.data

    def _kernel(self, call):
        arrays, rest, blocks = call.arguments()
        words = []
        for place in arrays:
            if place and place.buffer.kind == "runtime":
                words.append(struct.pack("P", self.runtime[place].ctypes.data if place in self.runtime else 0))
            elif place and place.buffer.on_host:
                words.append(self.view(place, "uint8", [8], [1]).tobytes())
            else:
                words.append(struct.pack("P", self.view(place).ctypes.data if place else 0))
        kernels.launch(call.source, b"".join(words) + rest, blocks, call.threads)


def _bytes(constant):
    """Where there is a GPU, a constant may be on it."""
    if isinstance(constant, np.ndarray):
        return constant.tobytes()
    values = np.array(constant.tolist(), interpreter.carrier(constant.dtype)).reshape(constant.shape)
    order = sorted(range(values.ndim), key=lambda axis: -constant.strides[axis])
    return host.convert(values, None, constant.dtype).transpose(order).tobytes()
