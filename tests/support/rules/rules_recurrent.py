"""The interpreter's rules for recurrent networks. The gradient comes from a tape of the forward pass."""

import numpy as np
from support.interpreter import rule
from support.reference import sigmoid


class Taped:
    """An array that remembers how to pass its gradient on: a function for each array that it was computed from."""

    def __init__(self, tape, value, *pullbacks):
        self.tape, self.value, self.pullbacks, self.gradient = tape, value, pullbacks, np.zeros(value.shape)
        tape.append(self)

    def __add__(self, other):
        return Taped(
            self.tape,
            self.value + other.value,
            (self, lambda dy: dy),
            (other, lambda dy: dy if other.value.ndim > 1 else dy.sum(0)),
        )

    def __mul__(self, other):
        return Taped(self.tape, self.value * other.value, (self, other.value.__mul__), (other, self.value.__mul__))

    def __getitem__(self, index):
        def scattered(dy):
            dx = np.zeros(self.value.shape)
            dx[index] = dy
            return dx

        return Taped(self.tape, self.value[index], (self, scattered))

    def linear(self, w):
        return Taped(
            self.tape, self.value @ w.value.T, (self, lambda dy: dy @ w.value), (w, lambda dy: dy.T @ self.value)
        )

    def apply(self, name):
        function, slope = _FUNCTIONS[name]
        y = function(self.value)
        return Taped(self.tape, y, (self, lambda dy: dy * slope(y)))

    def masked(self, mask):
        return Taped(self.tape, np.where(mask, self.value, 0), (self, lambda dy: np.where(mask, dy, 0)))


# Each with its slope, as a function of its result.
_FUNCTIONS = {
    "sigmoid": (sigmoid, lambda y: y * (1 - y)),
    "tanh": (np.tanh, lambda y: 1 - y * y),
    "relu": (lambda x: np.maximum(x, 0), lambda y: y > 0),
    "complement": (lambda x: 1 - x, lambda y: -1),
}


def _joined(parts, axis):
    """np.stack for axis 0, and np.concatenate of equal parts for axis 2."""
    value = (np.concatenate if axis else np.stack)([part.value for part in parts], axis)
    pieces = [
        (x, lambda dy, i=i, x=x: np.split(dy, len(parts), axis)[i].reshape(x.value.shape)) for i, x in enumerate(parts)
    ]
    return Taped(parts[0].tape, value, *pieces)


def _cell(network, x, states, weights):
    fed, back, n = x.linear(weights[0]), states[0].linear(weights[1]), network.hidden
    if network.bias:
        fed, back = fed + weights[2], back + weights[3]
    if network.mode == "lstm":
        i, f, g, o = ((fed + back)[:, gate * n : (gate + 1) * n] for gate in range(4))
        c = f.apply("sigmoid") * states[1] + i.apply("sigmoid") * g.apply("tanh")
        h = o.apply("sigmoid") * c.apply("tanh")
        return [h.linear(weights[-1]) if network.projection else h, c]
    if network.mode == "gru":
        r, z = ((fed + back)[:, gate * n : (gate + 1) * n].apply("sigmoid") for gate in range(2))
        return [z.apply("complement") * (fed[:, 2 * n :] + r * back[:, 2 * n :]).apply("tanh") + z * states[0]]
    return [(fed + back).apply(network.mode)]


def _forward(arrays, network):
    """The taped operands and results."""
    tape, count = [], 2 if network.mode == "lstm" else 1
    x, *rest = operands = [Taped(tape, array) for array in arrays]
    initial, weights, finals, (time, batch, _) = rest[:count], rest[count:], [], arrays[0].shape
    each, lengths = len(weights) // (network.layers * network.directions), np.array(network.lengths or [time] * batch)
    for layer in range(network.layers):
        sides = []
        for direction in range(network.directions):
            index, outputs = layer * network.directions + direction, {}
            states = [state[index] for state in initial]
            for t in range(time)[:: -1 if direction else 1]:
                new, is_active = _cell(network, x[t], states, weights[index * each :][:each]), (t < lengths)[:, None]
                states = [a.masked(is_active) + b.masked(~is_active) for a, b in zip(new, states, strict=True)]
                outputs[t] = new[0].masked(is_active)
            sides.append(_joined([outputs[t] for t in range(time)], 0))
            finals.append(states)
        x = _joined(sides, 2)
    return operands, [x, *(_joined(parts, 0) for parts in zip(*finals, strict=True))]


@rule("recurrent")
def _(*arrays, network, mode):
    return tuple(result.value for result in _forward(arrays, network)[1])


@rule("recurrent_backward")
def _(*arrays, network, mode):
    count = 3 if network.mode == "lstm" else 2
    operands, results = _forward(arrays[:-count], network)
    for result, cotangent in zip(results, arrays[-count:], strict=True):
        result.gradient += cotangent
    for taped in reversed(operands[0].tape):
        for source, pullback in taped.pullbacks:
            source.gradient += pullback(taped.gradient)
    return tuple(operand.gradient for operand in operands)
