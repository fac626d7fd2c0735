"""Recurrent networks on sequences of (time, batch, features), and the same unrolled into simpler primitives."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cudnn_cy._ir.gradients import backward, backward_apart
from cudnn_cy._ir.graph import Node, Primitive, Shape, Value
from cudnn_cy._ir.leaves import constant
from cudnn_cy._ir.linear import matmul
from cudnn_cy._ir.pointwise import cast, pointwise, where, widen
from cudnn_cy._ir.views import RESHAPE, cat, full, narrow, transpose

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


class Network(NamedTuple):
    mode: str  # a key of GATES
    hidden: int
    layers: int = 1
    directions: int = 1
    bias: bool = True
    projection: int = 0
    lengths: Shape | None = None  # of each sequence; the output past its end is zero

    @property
    def width(self) -> int:
        """Of one direction's output."""
        return self.projection or self.hidden

    @property
    def state_widths(self) -> Shape:
        return (self.width, self.hidden) if self.mode == "lstm" else (self.width,)

    @property
    def kinds(self) -> tuple[str, ...]:
        """The weights of one direction of one layer, in PyTorch's names and order."""
        return ("weight_ih", "weight_hh", *("bias_ih", "bias_hh") * self.bias, *("weight_hr",) * bool(self.projection))

    def weight_shapes(self, features: int) -> dict[str, Shape]:
        rows = GATES[self.mode] * self.hidden
        found: dict[str, Shape] = {}
        for layer in range(self.layers):
            shapes = {
                "weight_ih": (rows, self.directions * self.width if layer else features),
                "weight_hh": (rows, self.width),
                "weight_hr": (self.width, self.hidden),
            }
            for suffix in ("", "_reverse")[: self.directions]:
                found |= {f"{kind}_l{layer}{suffix}": shapes.get(kind, (rows,)) for kind in self.kinds}
        return found

    def split(self, values: Sequence[Value]) -> tuple[Value, Sequence[Value], Sequence[Value]]:
        """The sequence, the states, and what follows them."""
        end = 1 + len(self.state_widths)
        return values[0], values[1:end], values[end:]

    def split_backward(self, values: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        """The operands of RECURRENT, and the cotangents of its results."""
        count = 1 + len(self.state_widths)
        return values[:-count], values[-count:]


def _forward_shapes(*values: Value, network: Network, mode: str) -> list[tuple[Shape, str]]:
    x, states, _ = network.split(values)
    return [((*x.shape[:2], network.directions * network.width), x.dtype), *((s.shape, s.dtype) for s in states)]


# x, the states (layers * directions, batch, width), the weights -> y, the final states. `mode` only names the node.
RECURRENT = Primitive("recurrent", _forward_shapes)
# Those operands, then a cotangent for each result -> the gradient of each operand.
RECURRENT_BACKWARD = Primitive(
    "recurrent_backward", lambda *values, network, mode: [(v.shape, v.dtype) for v in network.split_backward(values)[0]]
)


def recurrent(operands: Sequence[Value], network: Network) -> Sequence[Value]:
    return RECURRENT.apply(*operands, network=network, mode=network.mode if network.mode in ("lstm", "gru") else "rnn")


def within(time: int, lengths: Shape) -> Value:
    """(time, batch, 1): whether each step belongs to its sequence."""
    return constant((np.arange(time)[:, None] < lengths)[..., None])


def _linear(x: Value, weights: dict[str, Value], kind: str) -> Value:
    y = matmul(x, transpose(weights[f"weight_{kind}"]))
    return y + weights[f"bias_{kind}"] if f"bias_{kind}" in weights else y


def _step(network: Network, fed: Value, states: Sequence[Value], weights: dict[str, Value]) -> list[Value]:
    """The next states. `fed` is the input's share of the gates."""

    def gates(x: Value) -> list[Value]:
        return [narrow(x, 2, start, network.hidden) for start in range(0, x.shape[2], network.hidden)]

    back = _linear(states[0], weights, "hh")
    if network.mode == "lstm":
        admit, forget, candidate, emit = gates(fed + back)
        c = pointwise("sigmoid", forget) * states[1] + pointwise("sigmoid", admit) * pointwise("tanh", candidate)
        h = pointwise("sigmoid", emit) * pointwise("tanh", c)
        return [_linear(h, weights, "hr") if network.projection else h, c]
    if network.mode == "gru":
        reset, update, _ = gates(pointwise("sigmoid", fed + back))
        candidate = pointwise("tanh", gates(fed)[2] + reset * gates(back)[2])
        return [candidate + update * (states[0] - candidate)]
    return [pointwise(network.mode, fed + back)]


def unrolled(operands: Sequence[Value], network: Network, valid: Value | None = None) -> list[Value]:
    """The results of RECURRENT. `valid` is as from `within`, for lengths that are known only at run time."""
    x, initial, weights = network.split([widen(value) for value in operands])
    time, count, finals = x.shape[0], len(network.kinds), []
    valid = valid if network.lengths is None else within(time, network.lengths)
    for layer in range(network.layers):
        sides = []
        for direction in range(network.directions):
            index = layer * network.directions + direction
            own = dict(zip(network.kinds, weights[index * count : (index + 1) * count], strict=True))
            fed, states, outputs = _linear(x, own, "ih"), [narrow(state, 0, index, 1) for state in initial], []
            order = -1 if direction else 1
            for step in range(time)[::order]:
                new = _step(network, narrow(fed, 0, step, 1), states, own)
                if valid is not None:
                    new = [where(narrow(valid, 0, step, 1), *pair) for pair in zip(new, states, strict=True)]
                states = new
                outputs.append(states[0])
            sides.append(cat(outputs[::order], 0))
            finals.append(states)
        x = cat(sides, 2)
    results = [x if valid is None else where(valid, x, 0), *(cat(parts, 0) for parts in zip(*finals, strict=True))]
    return [cast(result, operands[0].dtype) for result in results]


def in_pieces(operands: Sequence[Value], network: Network, most: int) -> list[Value]:
    """The results of RECURRENT, from one layer and direction at a time over at most `most` steps.

    A piece also ends wherever a sequence does, so each sequence is wholly within it or wholly past its end.
    """
    x, initial, weights = network.split(operands)
    (time, batch, _), count, finals = x.shape, len(network.kinds), []
    lengths, single = (
        np.array(network.lengths or (time,) * batch),
        network._replace(layers=1, directions=1, lengths=None),
    )
    pieces = list(itertools.pairwise(sorted({*range(0, time, most), *lengths.tolist(), time})))
    for layer in range(network.layers):
        sides = []
        for direction, order in enumerate((1, -1)[: network.directions]):
            index = layer * network.directions + direction
            states, outputs = [narrow(state, 0, index, 1) for state in initial], []
            for start, end in pieces[::order]:
                active = None if lengths.min() >= end else constant((lengths >= end)[None, :, None])
                fed = narrow(x, 0, end - 1 if direction else start, end - start, order)
                fed = where(active, fed, 0) if active else fed
                y, *new = recurrent([fed, *states, *weights[index * count : (index + 1) * count]], single)
                y = narrow(y, 0, end - start - 1, end - start, -1) if direction else y
                states = [where(active, *pair) for pair in zip(new, states, strict=True)] if active else new
                outputs.append(where(active, y, 0) if active else y)
            sides.append(cat(outputs[::order], 0))
            finals.append(states)
        x = cat(sides, 2)
    return [x, *(cat(parts, 0) for parts in zip(*finals, strict=True))]


def backward_of(
    forward: Callable[[list[Value]], list[Value]], values: Sequence[Value], network: Network
) -> list[Value]:
    """The results of RECURRENT_BACKWARD, from another way to compute RECURRENT."""
    operands, cotangents = network.split_backward(values)
    apart = [RESHAPE(value, shape=value.shape) for value in operands]  # one value may be both of the states
    return backward(forward(apart), cotangents, apart)


def unrolled_backward(*values: Value, network: Network, mode: str) -> list[Value]:
    return backward_of(lambda operands: unrolled(operands, network), values, network)


@RECURRENT.gradient
def _(node: Node, *cotangents: Value | None) -> Sequence[Value]:
    given = [dy or full(y.shape, 0, y.dtype) for dy, y in zip(cotangents, node.outputs, strict=True)]
    return RECURRENT_BACKWARD.apply(*node.inputs, *given, network=node.params["network"], mode=f"{node.name}_backward")


RECURRENT_BACKWARD.gradient(lambda node, *cotangents: backward_apart(unrolled_backward, node, cotangents))
