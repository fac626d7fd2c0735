"""Seeded random graphs, each written twice: with the public API, and in plain float64 NumPy.

They are well-conditioned. Every value stays of moderate size, domains are kept away from their edges, and what is
discontinuous is applied to inputs only, which both sides know exactly.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from support import reference
from support.interpreter import erf
from support.running import array, channels_last

import cudnn_cy as dnn

# Each operation may round, so these are a few times those for a single one.
TOLERANCES = {"bfloat16": 8e-2, "float16": 1e-2, "float32": 5e-5, "float64": 1e-11}
_ROUNDING = {"bfloat16": 2.0**-9, "float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-53}


@dataclass
class Step:
    text: str
    operands: list[int]
    traced: Callable | None  # None for an input
    plain: Callable | None


class RandomGraph:
    """`function(*inputs)` should give `expected`, to within `tolerance` of each output's size or of 1."""

    most_elements = 6000

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.seed = seed
        self.dtype = ("float16", "float32", "float64", "float16", "float32", "bfloat16", "float64")[seed % 7]
        self.tolerance = TOLERANCES[self.dtype]
        self.inputs, self.steps, self.values = [], [], []
        self.rounded = []  # each value as it would be if every step rounded more than it can
        self.last = self.input(self._first_shape())
        self._grow()
        used = {operand for step in self.steps for operand in step.operands}
        self.outputs = [index for index in self._computed() if index not in used or self.rng.random() < 0.1]
        self.expected = [self.values[index] for index in self.outputs]

    def function(self, *arrays):
        arrays, values = iter(arrays), []
        for step in self.steps:
            values.append(step.traced(*(values[index] for index in step.operands)) if step.traced else next(arrays))
        return tuple(values[index] for index in self.outputs)

    def __str__(self):
        lines = [
            f"  v{index} {value.shape} = {step.text} {' '.join(f'v{operand}' for operand in step.operands)}"
            for index, (step, value) in enumerate(zip(self.steps, self.values, strict=True))
        ]
        return "\n".join([f"graph {self.seed} in {self.dtype}, with outputs {self.outputs}:", *lines])

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def input(self, shape, scale=1.0):
        rank = len(shape)
        orders = [range(rank), range(rank), self.rng.permutation(rank).tolist()]
        order = list(self.pick(orders + [channels_last(rank)] * 2 * (rank > 2)))
        self.inputs.append(array(self.rng.standard_normal(shape) * scale, self.dtype, order))
        self.steps.append(Step(f"input in order {order}", [], None, None))
        self.values.append(self.inputs[-1].values)
        self.rounded.append(self.inputs[-1].values)
        return len(self.steps) - 1

    def broadcast_input(self, shape):
        """An input that broadcasts against `shape`."""
        if self.rng.random() < 0.35:
            return self.input(shape)
        sizes = [1 if self.rng.random() < 0.5 else self.pick([1, 1, 3]) if size == 1 else size for size in shape]
        return self.input(sizes[self.pick([0, 0, self.rng.integers(len(shape) + 1)]) :])

    def partner(self, index):
        """A second operand: an earlier value of the same shape, or a new input."""
        shape = self.values[index].shape
        earlier = [other for other in [0, *self._computed()] if other != index and self.values[other].shape == shape]
        return self.pick(earlier) if earlier and self.rng.random() < 0.5 else self.broadcast_input(shape)

    def width(self, usual):
        """Of a product's result."""
        return self.pick(usual)

    def _grow(self):
        length = self.rng.integers(2, 13)
        while len(self._computed()) < length:
            source = self.last if self.rng.random() < 0.8 else self.pick([0, *self._computed()])
            self._attempt(self.pick(_MAKERS), source)

    def _computed(self):
        return [index for index, step in enumerate(self.steps) if step.traced]

    def _first_shape(self):
        rank = self.pick([0, 1, 2, 2, 3, 3, 4, 4, 4, 4, 4, 5, 5, 6, 7, 8])
        sizes = [1, 2, 3, 5, 7, 8, 9, 13, 16] if rank <= 4 else [1, 2, 3, 4, 5, 7] if rank == 5 else [1, 2, 2, 3]
        shape = [self.pick(sizes) for _ in range(rank)]
        return shape if math.prod(shape) <= self.most_elements else self._first_shape()

    def _attempt(self, maker, source):
        """Adds the maker's step, unless it does not apply or its result is ill-conditioned."""
        steps, inputs = len(self.steps), len(self.inputs)
        step = maker(self, source, self.values[source].shape)
        if step is not None:
            with np.errstate(all="ignore"):
                value = np.asarray(step.plain(*(self.values[index] for index in step.operands)), np.float64)
                rounded = step.plain(*(self.rounded[index] for index in step.operands))
                rounded = rounded * (1 + self.rng.choice([-2, 2], value.shape) * _ROUNDING[self.dtype])
                size, error = np.abs(value).max(initial=1), np.abs(rounded - value).max(initial=0)
            if (
                0 < value.size <= self.most_elements
                and value.ndim <= 8
                and size < 100
                and error < self.tolerance * size / 3
            ):
                self.last = len(self.steps)
                self.steps.append(step)
                self.values.append(value)
                self.rounded.append(np.asarray(rounded))
                return
        del self.steps[steps:], self.values[steps:], self.rounded[steps:], self.inputs[inputs:]


class ProductGraph(RandomGraph):
    """A convolution or matmul in sizes that the fusion engines take, and pointwise work that branches and joins."""

    most_elements = 100_000

    def width(self, usual):
        return self.pick([1, 4, 8, 16, 24, 32, 64, 72, 128])

    def _first_shape(self):
        self.product = self.pick([_convolution, _product])
        batch, channels = self.pick([1, 2, 3]), self.width(None)
        if self.product is _product:
            return [batch, self.pick([1, 1, 7, 16, 33, 64, 130]), channels][self.pick([0, 1]) :]
        sizes = self.pick([[1, 3, 4, 7, 8], [1, 3, 4, 7, 8], [1, 1, 1, 2]])
        return [batch, channels, *(self.pick(sizes) for _ in range(self.pick([1, 2, 2, 2, 3])))]

    def _grow(self):
        while not self._computed():
            self._attempt(self.product, 0)
        length = self.rng.integers(2, 6)
        while len(self._computed()) < length:
            source = self.pick([self.last, self.pick(self._computed())])
            self._attempt(self.pick([_unary] * 3 + [_binary] * 6 + [_where, _reduction]), source)


_UNARY = {
    "relu": (dnn.relu, reference.relu),
    "sigmoid": (dnn.sigmoid, reference.sigmoid),
    "tanh": (dnn.tanh, np.tanh),
    "gelu": (dnn.gelu, lambda x: x * (1 + erf(x / math.sqrt(2))) / 2),
    "silu": (dnn.silu, lambda x: x * reference.sigmoid(x)),
    "elu": (dnn.elu, reference.elu),
    "leaky_relu": (lambda x: dnn.leaky_relu(x, 0.25), lambda x: np.where(x > 0, x, x / 4)),
    "softplus": (dnn.softplus, lambda x: np.where(x > 20, x, np.logaddexp(0, x))),
    "clamp": (lambda x: dnn.clamp(x, -0.5, 1.25), lambda x: np.clip(x, -0.5, 1.25)),
    "abs": (abs, abs),
    "neg": (lambda x: -x, lambda x: -x),
    "exp": (dnn.exp, np.exp),
    "sin": (dnn.sin, np.sin),
    "cos": (dnn.cos, np.cos),
    "erf": (dnn.erf, erf),
    "square": (lambda x: x**2, np.square),
    "affine": (lambda x: 1 - x * 0.75, lambda x: 1 - x * 0.75),
    "log(abs + 1)": (lambda x: dnn.log(abs(x) + 1), lambda x: np.log(abs(x) + 1)),
    "rsqrt(abs + 1)": (lambda x: dnn.rsqrt(abs(x) + 1), lambda x: (abs(x) + 1) ** -0.5),
}
_BINARY = {
    "add": (dnn.add, np.add),
    "sub": (dnn.sub, np.subtract),
    "mul": (dnn.mul, np.multiply),
    "maximum": (dnn.maximum, np.maximum),
    "minimum": (dnn.minimum, np.minimum),
    "div(abs + 1)": (lambda a, b: a / (abs(b) + 1), lambda a, b: a / (abs(b) + 1)),
}
_REDUCTIONS = {
    "sum": (dnn.sum, np.sum),
    "mean": (dnn.mean, np.mean),
    "amax": (dnn.amax, np.max),
    "amin": (dnn.amin, np.min),
    "prod": (dnn.prod, np.prod),
    "norm": (
        lambda x, dim, keepdim: dnn.norm(x, 2, dim, keepdim),
        lambda x, axis, keepdims: np.sqrt(np.sum(x * x, axis, keepdims=keepdims)),
    ),
}


def _unary(graph, x, shape):
    name = graph.pick(["relu", "relu", *_UNARY])
    return Step(name, [x], *_UNARY[name])


def _binary(graph, x, shape):
    name = graph.pick(["add", "add", "mul", *_BINARY])
    return Step(name, [x, graph.partner(x)][:: graph.pick([1, 1, -1])], *_BINARY[name])


def _where(graph, x, shape):
    operands = [graph.broadcast_input(shape), x, graph.input(shape)]
    return Step("where(> 0)", operands, lambda c, a, b: dnn.where(c > 0, a, b), lambda c, a, b: np.where(c > 0, a, b))


def _reduction(graph, x, shape):
    if not shape:
        return None
    name, keep = graph.pick(["sum", *_REDUCTIONS]), graph.pick([True, True, False])
    axes = tuple(graph.rng.permutation(len(shape))[: graph.pick([1, 1, 2, 3])].tolist())
    traced, plain = _REDUCTIONS[name]
    return Step(f"{name} over {axes}", [x], lambda x: traced(x, axes, keep), lambda x: plain(x, axes, keepdims=keep))


def _convolution(graph, x, shape):
    if len(shape) not in (3, 4, 5):
        return None
    axes, channels = len(shape) - 2, shape[1]
    groups = graph.pick([1, 1, 1, graph.pick([count for count in range(1, channels + 1) if channels % count == 0])])
    width = graph.width([1, 3, 5, 8, 16]) if groups == 1 else graph.pick([1, 2])
    kernel, stride, dilation = (
        tuple(graph.pick(options) for _ in range(axes)) for options in ([1, 2, 3, 3], [1, 1, 2], [1, 1, 1, 2])
    )
    padding = tuple(graph.pick([(0, 0), (1, 1), (1, 1), (2, 2), (0, 1)]) for _ in range(axes))
    lost = [d * (k - 1) + 1 - sum(p) for k, p, d in zip(kernel, padding, dilation, strict=True)]
    transposed = graph.rng.random() < 0.25
    sizes = [
        (n - 1) * s + k if transposed else (n - k) // s + 1 for n, s, k in zip(shape[2:], stride, lost, strict=True)
    ]
    if min(sizes) < 1:
        return None
    result = (shape[0], width * groups, *sizes)
    w_shape = (channels, width, *kernel) if transposed else (width * groups, channels // groups, *kernel)
    operands = [x, graph.input(w_shape, (channels // groups * math.prod(kernel)) ** -0.5)]
    if graph.rng.random() < 0.6:
        operands.append(graph.input(result[1:2]))
    name = f"conv{'_transpose' * transposed}{axes}d"
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}

    def plain(x, w, bias=0):
        y = reference.conv_backward_data(result, w, x, **window) if transposed else reference.conv(x, w, **window)
        return y + np.reshape(bias, (-1,) + (1,) * axes)

    return Step(f"{name} {window}", operands, lambda *arrays: getattr(dnn, name)(*arrays, **window), plain)


def _product(graph, x, shape):
    if not shape:
        return None
    width, form = graph.width([1, 3, 7, 8, 16, 17]), graph.pick(["linear", "right", "right", "left"])
    if form == "linear":
        operands = [x, graph.input((width, shape[-1]), shape[-1] ** -0.5), graph.input((width,))]
        return Step("linear", operands, dnn.linear, lambda x, w, bias: x @ w.T + bias)
    batch = graph.pick([(), shape[:-2], tuple(graph.pick([1, size]) for size in shape[:-2])])
    if form == "right":
        return Step("matmul", [x, graph.input((*batch, shape[-1], width), shape[-1] ** -0.5)], dnn.matmul, np.matmul)
    inner = shape[-min(len(shape), 2)]
    return Step("matmul", [graph.input((*batch, width, inner), inner**-0.5), x], dnn.matmul, np.matmul)


def _permute(graph, x, shape):
    order = graph.rng.permutation(len(shape)).tolist()
    return Step(f"permute {order}", [x], lambda x: x.permute(order), lambda x: x.transpose(order)) if shape else None


def _reshape(graph, x, shape):
    sizes, left = [], math.prod(shape)
    for _ in range(graph.pick([0, 1, 2, 3, 3, 3, 4, 7])):
        sizes.append(graph.pick([size for size in range(1, 17) if left % size == 0]))
        left //= sizes[-1]
    return Step("reshape", [x], *[lambda x: x.reshape(*sizes, -1)] * 2)


def _slice(graph, x, shape):
    options = [np.s_[:], np.s_[:], np.s_[:], np.s_[1:], np.s_[:-1], np.s_[::2], np.s_[::-1], np.s_[-2::-2], -1]
    index = tuple(graph.pick(options if size > 1 else [np.s_[:], np.s_[:], 0]) for size in shape)
    index += (None,) * (graph.rng.random() < 0.15)
    return Step(f"index {index}", [x], *[lambda x: x[index]] * 2)


def _cat(graph, x, shape):
    if not shape:
        return None
    axis = int(graph.rng.integers(len(shape)))
    operands = [x, graph.input((*shape[:axis], graph.pick([1, 2, 5]), *shape[axis + 1 :])), x][: graph.pick([2, 2, 3])]
    return Step(f"cat along {axis}", operands, lambda *xs: dnn.cat(xs, axis), lambda *xs: np.concatenate(xs, axis))


_MAKERS = [_unary] * 5 + [_binary] * 5 + [_convolution] * 5 + [_product, _reduction] * 2
_MAKERS += [_where, _permute, _reshape, _slice, _cat]
