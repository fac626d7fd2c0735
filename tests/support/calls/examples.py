"""An example for a property test: a call to a public function, the arrays that it writes, and ways to run it."""

from dataclasses import dataclass, replace

import numpy as np
from support import interpreter
from support.calls import (
    random_elementwise,
    random_layers,  # noqa: F401
    random_shapes,
)
from support.calls.drawn_calls import CALLS, Call, recorder
from support.calls.guarded import Guarded, Placed
from support.cpu.executor import Executor, allocate
from support.running import FLOATS, Array

import cudnn_cy as dnn
from cudnn_cy._compiler.planning import Layout
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._tracing import nests
from cudnn_cy._tracing.recording import normal_strides
from cudnn_cy._tracing.trace import Trace

ELEMENTWISE = {name for name, family in CALLS.items() if family.__module__ == random_elementwise.__name__}
SHAPES = {name for name, family in CALLS.items() if family.__module__ == random_shapes.__name__}
_WITHOUT_OUT = ("chunk", "contiguous", "split", "unbind")


@dataclass
class Example:
    """With `cotangent`, the gradients by `varying` follow the result among `outs`."""

    name: str
    call: Call
    outs: list
    seed: int
    cotangent: Placed | None = None
    varying: tuple = ()

    def __repr__(self):
        gradients = f"\nand its gradients by {list(self.varying)} for {self.cotangent}" if self.cotangent else ""
        return f"{self.call}{gradients}\nwritten to {self.outs}, with values from the seed {self.seed}"

    @property
    def inputs(self):
        return list(dict.fromkeys(x for x in self.call.parts() if isinstance(x, Placed)))

    @property
    def arrays(self):
        return list(dict.fromkeys([*self.inputs, *filter(None, [self.cotangent]), *self.outs]))

    @property
    def written(self):
        """`outs`, and then running statistics."""
        return list(dict.fromkeys([*self.outs, *(x for x in self.inputs if x.is_written)]))

    def compute(self, arrays):
        """Eagerly with `out=` where that can be done, and otherwise as a fused function."""
        outs, call = [arrays[x] for x in self.outs], self.call
        if not self.cotangent and sum(isinstance(x, Call) for x in call.parts()) == 1 and call.name not in _WITHOUT_OUT:
            return call.apply(dnn, arrays, out=outs[0] if len(outs) == 1 else tuple(outs))

        def forward(*xs):
            return call.apply(dnn, dict(zip(self.inputs, xs, strict=True)))

        def results(dy, *xs):
            if dy is None:
                return list(nests.leaves(forward(*xs)))
            y, pullback = dnn.vjp(forward, *xs)
            gradients = dict(zip(self.inputs, pullback(dy), strict=True))
            return [y, *(gradients[x] for x in self.varying)]

        return dnn.fuse(results)(arrays.get(self.cotangent), *(arrays[x] for x in self.inputs), out=outs)

    def program(self):
        trace = Trace(self.name)
        with trace.active():
            self.compute({x: trace.input(x.shape, x.dtype, f"x{i}") for i, x in enumerate(self.arrays)})
            return trace.record(None, Policy()).program


def example(draw):
    call = CALLS[draw.name](draw, getattr(recorder, draw.name))
    bare = Example(draw.name, call, [], draw.seed)
    trace = Trace(draw.name)
    with trace.active():
        tensors = {x: trace.input(x.shape, x.dtype, "x") for x in bare.inputs}
        without_beta = replace(call, kwargs={key: x for key, x in call.kwargs.items() if key != "beta"})
        results = list(nests.leaves(without_beta.apply(dnn, tensors)))

    def out(like):
        if call.kwargs.get("beta"):
            return draw.stored(draw.rng.standard_normal(like.shape), like.dtype, is_written=True)
        return draw.stored(np.full(like.shape, np.nan if "float" in like.dtype else 77), like.dtype, is_written=True)

    first, y = bare.inputs[0], results[0]
    varying = [x for x in bare.inputs if x.dtype in FLOATS and draw.gradients]
    varying = [x for x in varying if draw.gradients is True or x in draw.gradients]
    if varying and len(results) == 1 and y.dtype in FLOATS and not call.kwargs.get("beta") and draw.rarely(5):
        cotangent = draw.array(y.shape, y.dtype)
        return replace(bare, outs=[*map(out, (y, *varying))], cotangent=cotangent, varying=tuple(varying))
    fits = (first.shape, first.dtype) == (y.shape, y.dtype) and all(first.strides) and len(results) == 1
    if fits and draw.rarely(8):
        first.is_written = True
        return replace(bare, outs=[first])
    return replace(bare, outs=[*map(out, results)])


# Each of these gives a function from the values of all arrays to a list with an Array for each array that is written.


def on_the_gpu(example):
    def run(contents):
        arrays = {x: Guarded(replace(x, values=values)) for x, values in contents.items()}
        example.compute(arrays)
        found = {x: guarded.fetch() for x, guarded in arrays.items()}
        return [found[x] for x in example.written]

    return run


def in_the_interpreter(example):
    program = example.program()
    stores = {example.arrays[slot]: value for slot, value in program.stores}

    def run(contents):
        bindings = dict(zip(program.inputs, map(contents.get, example.arrays), strict=True))
        results = interpreter.evaluate([stores[x] for x in example.written], bindings)
        return [Array(values, x.dtype) for values, x in zip(results, example.written, strict=True)]

    return run


def on_the_cpu(example):
    layouts = [Layout(normal_strides(x.shape, x.strides), x.alignment) for x in example.arrays]
    executor = Executor(example.program(), layouts)

    def run(contents):
        arrays = [replace(x, values=contents[x]) for x in example.arrays]
        before = [x.guarded_bytes() for x in arrays]
        memory = [allocate(block.size) for block in before]
        for block, content in zip(memory, before, strict=True):
            block[:] = content
        executor.run([x.elements(block) for x, block in zip(arrays, memory, strict=True)], memory)
        found = dict(zip(example.arrays, map(Placed.checked, arrays, before, memory), strict=True))
        return [found[x] for x in example.written]

    return run
