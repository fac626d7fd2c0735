"""Runs a function of the public API on the GPU, on the CPU or in the interpreter, so that one test serves all."""

from dataclasses import dataclass

import numpy as np
from support import interpreter
from support.cpu.executor import Executor, allocate, layout_of
from support.cpu.libraries import rounded
from support.tolerance import TOLERANCES

import cudnn_cy as dnn
from cudnn_cy._compiler.planning import Layout
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._core import host
from cudnn_cy._ir.graph import Program
from cudnn_cy._tracing import nests
from cudnn_cy._tracing.signature import SETTINGS

FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass
class Array:
    """Values that `dtype` holds exactly, as float64 if it is a float type. Their order in memory is kept on the GPU."""

    values: np.ndarray
    dtype: str

    @property
    def shape(self):
        return self.values.shape

    def on_gpu(self):
        return dnn.asarray(self.values, self.dtype)

    def spec(self):
        return dnn.Spec(self.shape, self.dtype, strides=tuple(s // self.values.itemsize for s in self.values.strides))


def array(values, dtype, order=None):
    """`values` rounded to `dtype`, and stored with the axes in `order` from the slowest to the fastest."""
    values = np.asarray(values)
    with np.errstate(over="ignore"):
        if dtype == "bfloat16" or dtype in interpreter.FLOAT8:
            rounded = host.decode(host.encode(values.astype(np.float64), dtype), dtype)
        else:
            rounded = values.astype(dtype)
    order = list(range(values.ndim) if order is None else order)
    stored = np.array(rounded.transpose(order), interpreter.carrier(dtype), order="C")
    return Array(stored.transpose([order.index(axis) for axis in range(values.ndim)]), dtype)


def channels_last(rank):
    return (0, *range(2, rank), 1)


def normal(rng, shape, dtype="float64", layout="contiguous", scale=1.0):
    order = channels_last(len(shape)) if layout == "channels_last" else None
    return array(rng.standard_normal(shape) * scale, dtype, order)


def _each(function, results):
    if isinstance(results, dict):
        return {name: _each(function, result) for name, result in results.items()}
    if isinstance(results, tuple | list):
        return [_each(function, result) for result in results]
    return function(results)


def trace(function, arrays):
    """The IR's inputs for `arrays`, and what `function` makes of them."""
    graph = dnn.Graph()
    tensors = [graph.input(f"x{index}", x.shape, x.dtype) for index, x in enumerate(arrays)]
    inputs = [tensor.value for tensor in tensors]
    with graph._trace.active():  # so that a function without operands, such as arange, joins the graph
        return inputs, _each(lambda tensor: tensor.value, function(*tensors))


def interpret(function, *arrays):
    """What `function` returns, with an Array for each array. Floats are rounded once, at the end."""
    inputs, results = trace(function, arrays)
    bindings = {value: x.values for value, x in zip(inputs, arrays, strict=True)}
    return _each(lambda value: array(interpreter.evaluate([value], bindings)[0], value.dtype), results)


def fetch(result):
    dtype = interpreter.carrier(result.dtype)
    return Array(np.array(result.tolist(), dtype).reshape(result.shape), result.dtype)


def execute(function, *arrays):
    """As `interpret`, on the GPU."""
    return _each(fetch, dnn.fuse(function)(*(x.on_gpu() for x in arrays)))


def _program(function, arrays):
    inputs, results = trace(function, arrays)
    return Program(tuple(inputs), tuple(nests.leaves(results))), results


def on_the_cpu(function, *arrays, strategy=None, target="h100"):
    """As `execute`, with the plan for an H100 run by the CPU executor."""
    program, results = _program(function, arrays)
    stored = [rounded(x.values, x.dtype) for x in arrays]
    memory, views = [allocate(x.nbytes) for x in stored], []
    for block, x, given in zip(memory, stored, arrays, strict=True):
        order = sorted(range(x.ndim), key=lambda axis: -abs(given.values.strides[axis]))
        views.append(block.view(x.dtype).reshape(x.transpose(order).shape).transpose(np.argsort(order)))
        views[-1][...] = x
    executor = Executor(program, list(map(layout_of, views)), SETTINGS.get().policy, strategy=strategy, target=target)
    outputs = iter(executor.run(views, memory))
    return _each(lambda y: Array(next(outputs), y.dtype), results)


def calls_of(function, arrays, target="h100", strategy=None, **options):
    layouts = [Layout(x.spec().strides) for x in arrays]
    return Executor(_program(function, arrays)[0], layouts, Policy(**options), strategy=strategy, target=target).calls


def plan(function, *arrays):
    """For an H100, whether or not there is one."""
    return dnn.fuse(function).compile(*(x.spec() for x in arrays), target="h100")


def mismatch(actual, expected, dtype, *, tolerance=None, floor=None):
    """How the Array `actual` differs from `expected`, or None. NaNs and infinities must be the same.

    An error counts against the largest finite expected value; with `floor`, against that plus the element's own size.
    """
    expected = np.asarray(expected)
    if (actual.dtype, actual.shape) != (dtype, expected.shape):
        return f"{actual.dtype} {actual.shape} instead of {dtype} {expected.shape}"
    with np.errstate(all="ignore"):
        wrong = actual.values != expected
        if tolerance or (tolerance is None and dtype in TOLERANCES):
            expected = expected.astype(np.float64)
            size = np.where(np.isfinite(expected), np.abs(expected), 0)
            limit = (tolerance or TOLERANCES[dtype]) * (size.max(initial=0) if floor is None else size + floor)
            wrong = ~(np.abs(actual.values - expected) <= limit) & (actual.values != array(expected, dtype).values)
        wrong &= ~(np.isnan(actual.values) & np.isnan(expected))
        if not wrong.any():
            return None
        error = np.abs(actual.values[wrong].astype(np.float64) - expected[wrong]).max()
    places = [tuple(map(int, index)) for index in np.argwhere(wrong)[:4]]
    examples = "; ".join(f"{index}: {actual.values[index]} for {expected[index]}" for index in places)
    return f"{wrong.sum()} of {wrong.size} are wrong, by up to {error:.3g}: {examples}"


def check(actual, expected, dtype, **limits):
    """Compares one result, or a dict or list of them. `dtype` is one for all, or a dict or list like the results."""

    def named(x):
        return x if isinstance(x, dict) else dict(enumerate(x if isinstance(x, list | tuple) else [x]))

    actual, expected = named(actual), named(expected)
    assert actual.keys() == expected.keys()
    dtypes = dict.fromkeys(actual, dtype) if isinstance(dtype, str) else named(dtype)
    found = {name: mismatch(actual[name], expected[name], dtypes[name], **limits) for name in actual}
    failures = [f"output {name}: {text}" for name, text in found.items() if text]
    assert not failures, "\n".join(failures)
