"""Recurrent networks on cudnnRNNForward and its two backward calls, or unrolled where those refuse."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from cudnn_cy import bindings as b
from cudnn_cy._compiler import places
from cudnn_cy._compiler.context import Refused
from cudnn_cy._compiler.cudnn.calls import add_fixed
from cudnn_cy._compiler.cudnn.descriptions import data_type
from cudnn_cy._compiler.lowering import Lowering
from cudnn_cy._compiler.places import INDEX_LIMIT, Buffer, Kind, Place
from cudnn_cy._core import dtypes
from cudnn_cy._ir import promotion
from cudnn_cy._ir import recurrent as ir
from cudnn_cy._ir.graph import Node, Shape, Value
from cudnn_cy._ir.leaves import constant
from cudnn_cy._runtime import recurrent_steps

_CELLS = {"lstm": "LSTM", "gru": "GRU", "tanh": "RNN_TANH", "relu": "RNN_RELU"}
_ORIGIN = 1 << 20  # cuDNN tells where a weight lies only as an address in a weight space, which it does not read


def most_steps(network: ir.Network, shape: Shape) -> int:
    """Of one call, for sequences with the batch and the features of `shape`."""
    widest = max(shape[2], network.directions * ir.GATES[network.mode] * network.hidden)
    return min(65535, (INDEX_LIMIT - 1) // max(shape[1] * widest, 1))


class _Setup:
    """The descriptors and operands that both directions share."""

    def __init__(self, lowering: Lowering, network: ir.Network, operands: Sequence[Value]) -> None:
        self.network, self.handle = network, lowering.target.graph_attributes().get("handle")
        x, states, self.weights = network.split(operands)
        (time, batch, features), self.dtype = x.shape, x.dtype
        if x.dtype == "bfloat16" and lowering.target.capability < (8, 0):
            raise Refused("bfloat16 needs an Ampere GPU or later")
        if time > most_steps(network, x.shape):
            raise Refused("its fixed-function call takes at most 65535 steps and fewer than 2**31 elements")
        lengths = network.lengths or (time,) * batch
        self.rnn = self._network(features, lowering.policy.allow_tf32)
        self.sequences = [b.RNNDataDescriptor(), b.RNNDataDescriptor()]
        for descriptor, size in zip(self.sequences, (features, network.directions * network.width), strict=True):
            layout = b.RNNDataLayout.SEQ_MAJOR_UNPACKED
            b.set_rnn_data_descriptor(descriptor, data_type(x.dtype), layout, time, size, lengths, 0.0)
        state_descriptors = [b.TensorDescriptor() for _ in states]
        for descriptor_of_state, state in zip(state_descriptors, states, strict=True):
            descriptor_of_state.set_nd(data_type(x.dtype), state.shape, places.dense_strides(state.shape))
        self.descriptors = [self.rnn, *self.sequences, state_descriptors[0], state_descriptors[-1]]
        self.offsets, self.size = self._weight_layout()

        space, parts = self.weight_space("constant" if all(w.node.constant for w in self.weights) else "temporary")
        for weight, part in zip(self.weights, parts, strict=True):
            lowering.copy(lowering.places[weight], part)
        self.operands = [
            places.of_leaf(constant(np.array(lengths, np.int32)).node),
            space,
            *_dense(lowering, [x, *states]),
        ]

    def _network(self, features: int, allow_tf32: bool) -> b.RNNDescriptor:
        network, descriptor = self.network, b.RNNDescriptor()
        float32 = b.MathType.DEFAULT_MATH if allow_tf32 else b.MathType.FMA_MATH
        b.set_rnn_descriptor_v8(
            descriptor,
            b.RNNAlgo.STANDARD,
            b.RNNMode[_CELLS[network.mode]],
            b.RNNBiasMode.DOUBLE_BIAS if network.bias else b.RNNBiasMode.NO_BIAS,
            b.DirectionMode.BIDIRECTIONAL if network.directions == 2 else b.DirectionMode.UNIDIRECTIONAL,
            b.RNNInputMode.LINEAR_INPUT,
            data_type(self.dtype),
            data_type(promotion.accumulator(self.dtype)),
            {"float32": float32, "float64": b.MathType.DEFAULT_MATH}.get(self.dtype, b.MathType.TENSOR_OP_MATH),
            features,
            network.hidden,
            network.width,
            network.layers,
            None,
            b.RNN_PADDED_IO_ENABLED,
        )
        return descriptor

    def _weight_layout(self) -> tuple[list[int], int]:
        """The offset of each weight in elements, and the size of the weight space in bytes."""
        itemsize, kinds = dtypes.itemsize(self.dtype), self.network.kinds
        if self.handle is None:  # only a handle can tell, and such a plan never runs
            *offsets, end = itertools.accumulate((weight.size for weight in self.weights), initial=0)
            return offsets, end * itemsize
        size, gates, offsets = b.get_rnn_weight_space_size(self.handle, self.rnn), ir.GATES[self.network.mode], []
        unread = b.TensorDescriptor(), b.TensorDescriptor()
        for index, weight in enumerate(self.weights):
            cell, kind = index // len(kinds), kinds[index % len(kinds)]
            first, count = {"ih": (0, gates), "hh": (gates, gates), "hr": (2 * gates, 1)}[kind[-2:]]
            found = [
                b.get_rnn_weight_params(self.handle, self.rnn, cell, size, _ORIGIN, gate, *unread)["bias" in kind]
                for gate in range(first, first + count)
            ]
            if found != [found[0] + gate * weight.size // count * itemsize for gate in range(count)]:
                raise Refused("the gates of a weight are not adjacent in cuDNN's weight space")
            offsets.append((found[0] - _ORIGIN) // itemsize)
        return offsets, size

    def weight_space(self, kind: Kind) -> tuple[Place, list[Place]]:
        """A new weight space, and each weight's place in it."""
        buffer = Buffer(kind, self.size)
        pairs = zip(self.weights, self.offsets, strict=True)
        parts = [Place(buffer, w.shape, places.dense_strides(w.shape), self.dtype, offset) for w, offset in pairs]
        return Place(buffer, (self.size // dtypes.itemsize(self.dtype),), (1,), self.dtype), parts

    def spaces(self, mode: b.ForwardMode) -> list[int]:
        """The sizes of the workspace and of the reserve space."""
        sizes = b.get_rnn_temp_space_sizes(self.handle, self.rnn, mode, self.sequences[0]) if self.handle else (0, 0)
        return [places.rounded(size) for size in sizes]


def _three(found: Sequence[Place]) -> list[Place | None]:
    """A sequence and two states: only an LSTM has the second."""
    return [*found, None][:3]


def _dense(lowering: Lowering, values: Sequence[Value]) -> list[Place | None]:
    return _three([lowering.dense(lowering.places[value]) for value in values])


def lower(lowering: Lowering, node: Node) -> None:
    try:
        return _forward(lowering, node) if node.op is ir.RECURRENT else _backward(lowering, node)
    except (b.NotSupportedError, b.BadParamError) as refusal:
        raise Refused(str(refusal)) from None


def _forward(lowering: Lowering, node: Node) -> None:
    setup = _Setup(lowering, node.params["network"], node.inputs)
    results = {value: lowering.places[value] for value in node.outputs}
    add_fixed(
        lowering,
        node,
        results,
        setup.spaces(b.ForwardMode.INFERENCE)[0],
        function="cudnnRNNForward",
        launch=recurrent_steps.Forward,
        operands=[*setup.operands, *_three(list(results.values()))],
        descriptors=setup.descriptors,
        integers=[setup.size],
    )


def _backward(lowering: Lowering, node: Node) -> None:
    """The step repeats the forward pass into its own workspace.

    The backward calls overwrite the reserve space, so one that the forward call had kept would serve a pullback once.
    """
    network = node.params["network"]
    operands, cotangents = network.split_backward(node.inputs)
    setup = _Setup(lowering, network, operands)
    dx, dstates, dweights = network.split(node.outputs)
    results = {value: lowering.places[value] for value in (dx, *dstates)}
    gradients, space = _three(list(results.values())), None
    if not set(dweights).isdisjoint(lowering.needed):
        space, parts = setup.weight_space(results[dx].buffer.kind)
        results.update(zip(dweights, parts, strict=True))
    sizes = [*setup.spaces(b.ForwardMode.TRAINING), cotangents[0].size * dtypes.itemsize(dx.dtype)]
    add_fixed(
        lowering,
        node,
        results,
        sum(sizes),
        function="cudnnRNNBackwardData_v8" + " and cudnnRNNBackwardWeights_v8" * bool(space),
        launch=recurrent_steps.Backward,
        operands=[*setup.operands, *_dense(lowering, cotangents), *gradients, space],
        descriptors=setup.descriptors,
        integers=[setup.size, *sizes[:2]],
    )
    for value in dweights if space else ():
        lowering.copy(results[value], lowering.places[value])
