"""Runs the compiler's calls in NumPy, on memory laid out as the plan says, to check all that is not cuDNN's doing."""

import numpy as np
from support import interpreter
from support.running import trace

from cudnn_cy._compiler import link, pipeline, rewrite, scalars
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import dtypes
from cudnn_cy._ir.graph import Program


def schedule(program, layouts, policy, overlaps=(), target="h100"):
    """The program as the compiler rewrites it, and its schedule."""
    program = rewrite.simplify(scalars.hoist_scalars(program)[0])
    return program, pipeline.schedule_program(program, layouts, policy, Target.resolve(target), overlaps)


def calls_of(function, arrays, target="h100", **options):
    inputs, results = trace(function, arrays)
    program = Program(tuple(inputs), tuple(results) if isinstance(results, list) else (results,))
    layouts = [pipeline.Layout(x.spec().strides) for x in arrays]
    return schedule(program, layouts, Policy(**options), target=target)[1].calls


class Machine:
    """A byte address holds one float64. What nothing has written, and all that a step's workspace covers, is NaN."""

    def __init__(self, program, arrays, overlaps=(), policy=None):
        layouts = [pipeline.Layout(tuple(s // x.itemsize for s in x.strides)) for x in arrays]
        program, self.scheduled = schedule(program, layouts, policy or Policy(), overlaps)
        self.linker = link.Linker(program, self.scheduled.calls, self.scheduled.homes)
        self.arena = np.full(self.linker.arena, np.nan)
        self.same_as = {other: written for written, other, _ in overlaps}
        self.arrays = [np.asarray(x, np.float64) for x in arrays]
        self.memory = {}

    def run(self):
        """The outputs. Temporaries are also kept apart, to see that the arena holds them intact when they are read."""
        for call in self.linker.setup + self.linker.calls:
            for place in call.reads:
                assert np.array_equal(self.view(place), self.view(place, apart=True), equal_nan=True), call.operations
            if call.nodes:
                made = {value for node in call.nodes for value in node.outputs}
                given = {v: self.view(place, apart=True).copy() for v, place in call.values.items() if v not in made}
                wanted = [value for value in call.values if value in made]
                results = zip(map(call.values.get, wanted), interpreter.evaluate(wanted, given), strict=True)
            else:
                results = [(call.writes[0], self.view(call.reads[0]).copy())]
            for place, result in results:
                self.view(place)[...] = self.view(place, apart=True)[...] = result
            if call.workspace and not call.is_setup:
                start = self.linker.offsets[call.scratch]
                self.arena[start : start + call.scratch.size] = np.nan
        return [self.view(place).copy() for place in self.scheduled.outputs]

    def view(self, place, apart=False):
        buffer, width = self.scheduled.homes.get(place.buffer, place.buffer), dtypes.itemsize(place.dtype)
        if buffer.kind == "literal":
            return np.full(place.shape, buffer.data, np.float64)
        if buffer.kind == "input" or buffer.data is not None:
            if buffer.kind == "input":
                whole = self.arrays[self.same_as.get(buffer.index, buffer.index)]
            else:
                whole = self.memory.setdefault(buffer, np.array(buffer.data, np.float64))
            first = np.lib.stride_tricks.as_strided(whole, (2,), (8 * place.offset,))[1:]
            return np.lib.stride_tricks.as_strided(first, place.shape, [8 * s for s in place.strides])
        if buffer.kind == "temporary" and not apart:
            cells = self.arena[self.linker.offsets[buffer] :][: buffer.size]
        else:
            cells = self.memory.setdefault(buffer, np.full(buffer.size, np.nan))
        strides = [8 * width * stride for stride in place.strides]
        return np.ndarray(place.shape, np.float64, cells, 8 * place.byte_offset, strides)  # checks the bounds
