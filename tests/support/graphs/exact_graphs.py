"""Seeded random programs of every dtype, with odd strides and alignment, run-time floats, constants and stores.

Values are small whole numbers or halves, and a result is used further only if its type holds it exactly. So no rounding
can tip a comparison or a cast, and the interpreter tells what any route must give.
"""

import math
import operator

import numpy as np
from support import interpreter
from support.cpu.executor import allocate
from support.cpu.libraries import numbers
from support.running import FLOATS, array

import cudnn_cy as dnn
from cudnn_cy._compiler.planning import Overlap
from cudnn_cy._core import dtypes, host
from cudnn_cy._ir import leaves
from cudnn_cy._ir.graph import Program, ancestors

DTYPES = (*FLOATS, "float16", "float32", "int8", "uint8", "int16", "int32", "int64", "bool", *interpreter.FLOAT8)
_UNARY = "relu relu abs neg sign floor ceil trunc square logical_not isnan relu6 leaky_relu exp tanh gelu elu sin clone"
_BINARY = "add add add mul mul sub maximum minimum eq ne gt le logical_and logical_or logical_xor div pow add_square"
_MOST_ELEMENTS = 600_000


class ExactGraph:
    def __init__(self, seed):
        self.rng, self.trace = np.random.default_rng(seed), dnn.Graph()._trace
        self.dtype = self.pick(DTYPES)
        self.known, self.inexact, self.arrays, self.memory, self.floats = {}, set(), [], [], []
        self.overlaps, self.stores, self.tensors, ends = [], {}, [], []
        with self.trace.active():
            self.tensors.append(self.input(self._first_shape(), self.dtype))
            for _ in range(self.rng.integers(2, 16)):
                x = self.tensors[-1] if self.chance(0.8) else self.pick(self.tensors)
                try:
                    y = self.pick(_MAKERS)(self, x)
                    self._evaluate(y.value)
                except (TypeError, ValueError, IndexError):  # an invalid call, or too large a one
                    continue
                (ends if y.value in self.inexact else self.tensors).append(y)
            ends += [self.tensors[-1], *(x for x in self.tensors if self.chance(0.15))]
            outputs = [y.value for y in ends if not (self.chance(0.3) and self._store(y.value))]
        inputs, scalars = tuple(self.trace.inputs), tuple(self.trace.scalars)
        self.program = Program(inputs, tuple(outputs), scalars, tuple(self.stores.items()))

    def __str__(self):
        lines = [
            f"{node.serial}: {node.output} = {node.op} {[x.node.serial for x in node.inputs]} {node.params}"
            for node in self.program.nodes()
        ]
        strides = [(x.strides, x.ctypes.data % 16) for x in self.arrays]
        return "\n".join([*lines, f"{[y.node.serial for y in self.program.results]} {self.stores} {strides}"])

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def input(self, shape, dtype, may_repeat=True):
        if math.prod(shape) > _MOST_ELEMENTS:
            raise ValueError("too large")
        width, strides, span = dtypes.itemsize(dtype), [0] * len(shape), 1
        is_odd, axes = self.chance(0.3), list(range(len(shape)))
        for axis in reversed(self.pick([axes, axes, axes[:1] + axes[2:] + axes[1:2], self.rng.permutation(axes)])):
            strides[axis] = span * (self.pick([1, 1, 1, 2, -1, 1 - may_repeat]) if is_odd else 1)
            span = max(span, abs(strides[axis]) * shape[axis] + is_odd * self.pick([0, 0, 0, 1, 8]))
        start = is_odd * self.pick([0, 1, 2]) + sum(
            max(n - 1, 0) * -min(s, 0) for n, s in zip(shape, strides, strict=True)
        )
        self.memory.append(allocate((span + 3) * width))
        self.memory[-1][:] = self._storage([span + 3], dtype).view(np.uint8)
        strides = [stride * width for stride in strides]
        return self._bind(np.ndarray(shape, host.storage_dtype(dtype), self.memory[-1], start * width, strides), dtype)

    def operand(self, shape, dtype):
        """An earlier value, a constant or a new input."""
        shape = tuple(shape)
        earlier = [x for x in self.tensors if (x.shape, x.dtype) == (shape, dtype)]
        if earlier and self.chance(0.5):
            return self.pick(earlier)
        if self.chance(0.2) and host.storage_dtype(dtype).name == dtype and math.prod(shape) <= _MOST_ELEMENTS:
            return dnn.constant(self._storage(shape, dtype))
        return self.input(shape, dtype)

    def partner(self, x, dtype=None):
        """A number, or an array that broadcasts against `x`."""
        if dtype is None and self.chance(0.15):
            return self.pick([0, 1, 2, -1, 0.5, 1.0, -2.0, True])
        if dtype is None and self.chance(0.12):
            self.floats.append(self.pick([0.0, 0.5, 2.0, -1.0]))
            self.trace.scalars.append(leaves.input_scalar())
            self.known[self.trace.scalars[-1]] = np.array(self.floats[-1])
            number = dnn.Tensor(self.trace.scalars[-1], self.trace)
            return self.pick([number, number, number * 2 - 1, number > 0, dnn.relu(number)])
        sizes = [1 if self.chance(0.5) else self.pick([1, 1, 3]) if size == 1 else size for size in x.shape]
        channels = [size if axis == 1 else 1 for axis, size in enumerate(x.shape)]
        shape = self.pick([x.shape, x.shape, x.shape, sizes, sizes[self.rng.integers(x.ndim + 1) :], channels])
        return self.operand(shape, dtype or (self.pick(DTYPES) if self.chance(0.15) else x.dtype))

    def _bind(self, view, dtype):
        tensor = self.trace.input(view.shape, dtype, "")
        self.arrays.append(view)
        self.known[tensor.value] = numbers(view, dtype)
        return tensor

    def _storage(self, shape, dtype):
        return host.convert(np.asarray(self.rng.integers(0 if dtype == "uint8" else -2, 3, shape)), None, dtype)

    def _first_shape(self):
        rank = self.pick([0, 1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5, 6, 8])
        sizes = [1, 2, 3, 3, 4, 5, 8, 16] if rank <= 4 else [1, 2, 3, 4] if rank == 5 else [1, 2, 2]
        shape = [self.pick(sizes) for _ in range(rank)]
        if rank and self.chance(0.2):
            unusual = self.pick([0, 0, 4104, 65536, 65537, 70000])
            shape = [min(size, self.pick([1, 2, 3])) for size in shape] if unusual else shape
            shape[self.rng.integers(rank)] = unusual
        return shape if math.prod(shape) <= _MOST_ELEMENTS else self._first_shape()

    def _evaluate(self, value):
        if value.size > _MOST_ELEMENTS:
            raise ValueError("too large")
        for node in ancestors([value], stop=self.known.__contains__):
            y = node.output
            [self.known[y]] = interpreter.evaluate_node(node, [self.known[x] for x in node.inputs])
            is_held = np.array_equal(array(self.known[y], y.dtype).values, self.known[y])
            is_simple = "float" not in y.dtype or (is_held and np.all(np.abs(self.known[y]) < 4096))
            if not is_simple or np.any(self.known[y] * 64.0 % 1) or self.inexact.intersection(node.inputs):
                self.inexact.add(y)

    def _store(self, value):
        """Into a new array, or one that is the memory of an input: as that lies, or backwards."""
        taken = {index for overlap in self.overlaps for index in overlap[:2]} | self.stores.keys()
        peers = [i for i, x in enumerate(self.trace.inputs) if (x.shape, x.dtype) == (value.shape, value.dtype)]
        peers = [i for i in peers if i not in taken and 0 not in self.arrays[i].strides and value.size]
        if not peers or self.chance(0.3):
            self.input(value.shape, value.dtype, may_repeat=False)
        elif self.chance(0.5):
            return self.stores.setdefault(self.pick(peers), value)
        else:
            other, is_same = self.pick(peers), self.chance(0.7) or not value.ndim
            self._bind(self.arrays[other] if is_same else self.arrays[other][::-1], value.dtype)
            self.overlaps.append(Overlap(len(self.arrays) - 1, other, is_same))
        return self.stores.setdefault(len(self.arrays) - 1, value)


def _unary(graph, x):
    return getattr(dnn, graph.pick(_UNARY.split()))(x)


def _binary(graph, x):
    if graph.chance(0.08):
        return graph.pick([dnn.fmod, dnn.remainder, dnn.floor_divide])(x, graph.pick([2, 3, -2]))
    return getattr(dnn, graph.pick(_BINARY.split()))(*[x, graph.partner(x)][:: graph.pick([1, 1, -1])])


def _where(graph, x):
    condition = x if x.dtype == "bool" else graph.partner(x, "bool")
    return dnn.where(condition, *[graph.pick([x, x, 1.0]), graph.partner(x)][:: graph.pick([1, -1])])


def _cast(graph, x):
    dtype = graph.pick([graph.dtype, graph.pick(DTYPES)])
    return dnn.cast(x, dtype) if graph.chance(0.7) else x.to(dtype)


def _reduction(graph, x):
    axes = tuple(graph.rng.permutation(x.ndim)[: graph.pick([1, 1, 2, 8])].tolist())
    return graph.pick([dnn.sum, dnn.sum, dnn.mean, dnn.amax, dnn.amin])(x, axes, graph.chance(0.6))


def _finished(graph, y):
    """With some of what the precompiled engines take after a product."""
    if graph.chance(0.3):
        y = y + graph.operand(y.shape, y.dtype) * graph.pick([1, 1, 2, -0.5])
    return dnn.relu(y) if graph.chance(0.3) else y


def _convolution(graph, x):
    axes, channels = x.ndim - 2, x.shape[1]
    if axes not in (1, 2, 3) or channels > 64:
        raise ValueError("no image")
    groups, width = graph.pick([1, 1, 1, channels or 1]), graph.pick([1, 3, 4, 8, channels or 1])
    kernel = [graph.pick([1, 1, 2, 3]) for _ in range(axes)]
    window = {"stride": graph.pick([1, 1, 2]), "groups": groups, "dilation": graph.pick([1, 1, 2])}
    window["padding"] = [graph.pick([(0, 0), (1, 1), (1, 1), (0, 1)]) for _ in range(axes)]
    window["mode"] = graph.pick(["cross_correlation"] * 3 + ["convolution"])
    shape = (width * groups, channels // groups, *kernel)
    bias = graph.operand(shape[:1], x.dtype) if graph.chance(0.5) else None
    if graph.chance(0.2):
        w = graph.operand((channels, width, *kernel), x.dtype)
        return _finished(graph, getattr(dnn, f"conv_transpose{axes}d")(x, w, bias, **window))
    w, alpha = graph.operand(shape, x.dtype), graph.pick([1, 1, 1, 2])
    y = getattr(dnn, f"conv{axes}d")(x, w, bias, alpha=alpha, **window)
    if graph.chance(0.15):
        return dnn.conv_backward_filter(x, shape, graph.operand(y.shape, x.dtype), **window)
    return _finished(graph, y)


def _product(graph, x):
    width, depth = graph.pick([1, 3, 8, 16, min(x.shape[-1], 16)]), x.shape[-1]
    if graph.chance(0.4):
        w, bias = graph.operand((width, depth), x.dtype), graph.operand((width,), x.dtype)
        return _finished(graph, dnn.linear(x, w, bias))
    batch = graph.pick([(), x.shape[:-2], tuple(graph.pick([1, size]) for size in x.shape[:-2])])
    if graph.chance(0.7):
        return _finished(graph, x @ graph.operand((*batch, depth, width), x.dtype))
    return _finished(graph, graph.operand((*batch, width, x.shape[-2]), x.dtype) @ x)


def _view(graph, x):
    options = [np.s_[:], np.s_[:], np.s_[:], np.s_[1:], np.s_[:-1], np.s_[::2], np.s_[::-1], np.s_[-2::-2], -1]
    form = graph.pick(["permute", "slice", "reshape", "broadcast"])
    if form == "permute":
        return dnn.permute(x, graph.rng.permutation(x.ndim).tolist())
    if form == "slice":
        return operator.getitem(x, tuple(graph.pick(options) for _ in x.shape))
    if form == "broadcast":
        return dnn.broadcast_to(x, [2] * graph.chance(0.3) + [graph.pick([1, 3]) if n == 1 else n for n in x.shape])
    return x.reshape(*(graph.pick([1, 2, 2, 3, 4]) for _ in range(graph.rng.integers(4))), -1)


def _join(graph, x):
    if graph.chance(0.4):
        return dnn.pad(x, [graph.pick([0, 1, 2, -1]) for _ in range(graph.pick([2, 4]))], value=graph.pick([0, 1, 2]))
    axis = int(graph.rng.integers(x.ndim))
    other = graph.operand((*x.shape[:axis], graph.pick([0, 1, 2]), *x.shape[axis + 1 :]), x.dtype)
    return dnn.cat([x, other, x][: graph.pick([2, 3])], axis)


_MAKERS = [_binary] * 5 + [_unary, _convolution, _view] * 3 + [_product, _cast] * 2 + [_where, _reduction, _join]
