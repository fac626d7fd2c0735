"""Runs torch.compile on the GPU, or on CPU tensors with its graphs in the interpreter or CPU executor."""

import copy
import logging

import numpy as np
import torch
from support import interpreter
from support.cpu.executor import Executor, allocate, layout_of
from support.cpu.libraries import numbers, rounded
from torch import nn

from cudnn_cy._compiler.target import Target
from cudnn_cy._tracing import nests
from cudnn_cy._tracing.dispatch import Ref
from cudnn_cy._tracing.recording import Recording
from cudnn_cy._tracing.staged import Staged
from cudnn_cy.interop.torch import _backend, _calls, _segment

Graph = _segment.Graph


def _values(x):
    return (x.detach().double() if x.is_floating_point() else x).numpy()


def _strides(x):
    return [stride // x.itemsize for stride in x.strides]


def _tensor(values, dtype, order):
    y = torch.empty_permuted(values.shape, order, dtype=getattr(torch, dtype))
    return y.copy_(torch.from_numpy(np.array(values)))


def interpreted(recording, arrays, floats):
    """The outputs and the stores. Outputs of any layout get the least likely one."""
    program = recording.program
    bindings = dict(zip((*program.inputs, *program.scalars), (*arrays, *floats), strict=True))
    values = interpreter.evaluate([*program.outputs, *(value for _, value in program.stores)], bindings)
    natural = _segment.natural_orders(program, [_strides(x) for x in arrays])
    orders = [
        range(y.ndim)[::-1] if i in program.any_layout else natural[y].order for i, y in enumerate(program.outputs)
    ]
    return values[: len(orders)], orders, values[len(orders) :]


def executed(recording, arrays, floats):
    """As `interpreted`, by the plan for an H100."""
    program, memory, views = recording.program, [], []
    for x, value in zip(arrays, program.inputs, strict=True):
        stored, order = rounded(x, value.dtype), sorted(range(x.ndim), key=lambda axis: -x.strides[axis])
        memory.append(allocate(stored.nbytes))
        views.append(memory[-1].view(stored.dtype).reshape(x.transpose(order).shape).transpose(np.argsort(order)))
        views[-1][...] = stored
    executor = Executor(program, list(map(layout_of, views)), recording.policy)
    outputs = executor.run(views, memory, floats)
    stores = [numbers(views[slot], value.dtype) for slot, value in program.stores]
    return outputs, [y.order for y in executor.planned.outputs], stores


class Bench(logging.Handler):
    """What a test compiles with. `calls` has each graph that ran without a GPU, with its arguments."""

    def __init__(self, device, monkeypatch):
        super().__init__()
        self.device, self.evaluate, self.calls, self.messages = device, interpreted, [], []
        if device == "cpu":
            monkeypatch.setattr(_backend, "DEVICE_TYPE", "cpu")
            monkeypatch.setattr(_segment, "Graph", lambda *parts: lambda *args: self._run(Graph(*parts), args))

    def emit(self, record):
        self.messages.append(self.format(record))

    def compile(self, function, **keywords):
        return torch.compile(function, backend=_backend.backend, **keywords)

    def run_our_calls(self, monkeypatch):
        """Lets our functions take CPU tensors that autograd or a tracer follows."""
        if self.device == "cpu":
            monkeypatch.setattr(_calls, "DEVICE_TYPE", "cpu")
            monkeypatch.setattr(Recording, "check", lambda *_: None)
            monkeypatch.setattr(Staged, "__call__", lambda staged, *args: self._run(staged, args))

    def plans(self):
        return [plan(graph._record(args, {}), args) for graph, args in self.calls]

    def _run(self, graph, args):
        self.calls.append((graph, args))
        recording, tensors = graph._record(args, {}), [x for x in args if torch.is_tensor(x)]
        floats = [x for x in args if isinstance(x, float)]
        try:
            outputs, orders, stores = self.evaluate(recording, list(map(_values, tensors)), floats)
        except (TypeError, ValueError) as error:  # the backend would fall back
            raise AssertionError(error) from error
        program = recording.program
        arrays = [*tensors, *map(_tensor, outputs, (y.dtype for y in program.outputs), map(list, orders))]
        for (slot, _), values in [(store, np.array(x)) for store, x in zip(program.stores, stores, strict=True)]:
            tensors[slot].copy_(torch.from_numpy(values))
        return nests.map_leaves(lambda x: arrays[x.index] if isinstance(x, Ref) else x, recording.result)


def plan(recording, args):
    layouts = recording.layouts([(x.stride(), 16) for x in args if torch.is_tensor(x)])
    return recording.compile(layouts, Target.resolve("h100"))


def tensors_of(result):
    return [x for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x)]


def assert_close(actual, expected, tolerance=1e-9, floor=0.0):
    """Dicts or nests of tensors. An error counts against the largest expected value, or `floor`."""
    if not isinstance(expected, dict):
        actual, expected = (dict(enumerate(tensors_of(each))) for each in (actual, expected))
    assert actual.keys() == expected.keys()
    failures = []
    for name, y in expected.items():
        x = actual[name]
        assert (x.shape, x.dtype) == (y.shape, y.dtype), name
        x, y = (each.detach().cpu().double() for each in (x, y))
        if y.numel():
            error, size = torch.where(x == y, 0, x - y).abs().max(), y.nan_to_num(0, 0, 0).abs().max()
            if not error <= tolerance * max(size, floor):
                failures.append(f"{name} {tuple(y.shape)}: off by {error:.3g}, of {size:.3g}")
    assert not failures, f"{len(failures)} of {len(expected)} differ: " + "; ".join(failures[:12])


def step(model, run, inputs):
    """The results of `run`, which calls `model`; the gradients; and the buffers."""
    inputs = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
    results = tensors_of(run(*inputs))
    generator = torch.Generator().manual_seed(1)
    varying = [y for y in results if y.requires_grad]
    cotangents = [torch.randn(y.shape, generator=generator).to(y) for y in varying]
    model.zero_grad()
    if varying:
        torch.autograd.backward(varying, cotangents)
    named = {**dict(model.named_parameters()), **{f"input {index}": x for index, x in enumerate(inputs)}}
    return results, {name: x.grad for name, x in named.items() if x.grad is not None}, dict(model.named_buffers())


def assert_like_eager(bench, model, *batches, tolerance=1e-9, fallbacks=(), eager=None, **keywords):
    """Runs a step on each tuple of inputs. `fallbacks` are to run in PyTorch; `eager` is the reference's device."""
    model = model.to(bench.device)
    twin, compiled = copy.deepcopy(model).to(eager or bench.device), bench.compile(model, **keywords)
    for inputs in batches:
        inputs = [x.to(bench.device) for x in inputs]
        ours, theirs = step(model, compiled, inputs), step(twin, twin, [x.to(eager or bench.device) for x in inputs])
        theirs = torch.utils._pytree.tree_map(lambda x: x.to(bench.device), theirs)
        assert {text.split()[0] for text in bench.messages} == set(fallbacks), "\n".join(bench.messages)
        assert_close(ours[0], theirs[0], tolerance)
        # Some gradients, such as that of a bias before a norm, are nothing but rounding errors.
        assert_close(ours[1], theirs[1], tolerance, max((x.abs().max() for x in theirs[1].values()), default=0) / 100)
        assert_close(ours[2], theirs[2], tolerance)
    return compiled


class Lambda(nn.Module):
    """`function(*inputs)`, or with layers `function(layers, *inputs)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers).double()

    def forward(self, *inputs):
        return self.function(self.layers, *inputs) if self.layers else self.function(*inputs)


def network():
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4)).double()


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)
