"""Normalization: cuDNN's norm operations, alone or with a ReLU, or else reductions and pointwise work."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from cudnn_cy import bindings as b
from cudnn_cy._compiler import layouts, places
from cudnn_cy._compiler.descriptions import Builder, Description, Refused
from cudnn_cy._compiler.lowering import batch_norm, modes
from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.places import INDEX_LIMIT, Order, Place
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._ir import norm_relu, normalization, promotion, views
from cudnn_cy._ir.graph import Node, Shape, Value
from cudnn_cy._ir.norm_relu import NORM_RELU, NORM_RELU_BACKWARD, SIGN_BITS
from cudnn_cy._ir.normalization import NORM, NORM_BACKWARD
from cudnn_cy._ir.pointwise import cast, pointwise
from cudnn_cy._ir.reduction import reduce

Mode = b.BackendNormMode
RANK = 4
_MODES = {"batch": Mode.BATCH_NORM, "instance": Mode.INSTANCE_NORM, "layer": Mode.LAYER_NORM, "rms": Mode.RMS_NORM}
_CHANNELS_LAST = places.channels_last(RANK)
_ENGINE_TYPES = ("float16", "bfloat16", "float32")
# From this many elements on, a faster kernel is worth further steps.
LARGE = 2**22

for _primitive in (NORM_BACKWARD, NORM_RELU_BACKWARD):
    layouts.RULES[_primitive] = lambda node, operands: operands[-4].order  # that of x


class _Graph:
    """A backend graph around one norm. It shows cuDNN every array with four axes."""

    def __init__(self, schedule: Schedule, node: Node, x: Value) -> None:
        kind = node.name.removeprefix("relu_").split("_")[0]
        if x.dtype not in _ENGINE_TYPES or x.size >= INDEX_LIMIT or kind not in _MODES:
            raise Refused("no norm engine takes it")
        self.schedule, self.node, self.builder = schedule, node, Builder()
        self.mode = _MODES[kind]
        self.needed = set(schedule.uses.escaping([node]))
        self.results: dict[Value, Place] = {}
        self.is_channels_last = self.mode == Mode.BATCH_NORM and _is_channels_last(schedule.places[x])
        self.order = places.channels_last(x.ndim) if self.is_channels_last else places.row_major(x.ndim)
        self.seen_order: Order = _CHANNELS_LAST if self.is_channels_last else places.row_major(RANK)
        self.shape = self._seen_shape(x.shape)

    @property
    def is_by_rows(self) -> bool:
        return self.mode in (Mode.LAYER_NORM, Mode.RMS_NORM)

    def _seen_shape(self, shape: Shape) -> Shape:
        if self.is_by_rows:
            first = self.node.params["axes"][0]
            return math.prod(shape[:first]), math.prod(shape[first:]), 1, 1
        return *shape[:2], math.prod(shape[2:-1]), math.prod(shape[2:][-1:])

    def _seen(self, place: Place) -> Place:
        seen = place.reshape(self._seen_shape(place.shape))
        assert seen is not None
        return seen

    def read(self, value: Value) -> Description:
        place = self.schedule.dense(self.schedule.places[value], self.order)
        return self.builder.read(self._seen(place), self.seen_order)

    def write(self, value: Value) -> Description:
        self.results[value] = self.schedule.allocate(value, self.order)
        return self.builder.write(self._seen(self.results[value]), self.seen_order)

    def virtual(self, dtype: str = "float32") -> Description:
        return self.builder.virtual(self.shape, dtype, self.seen_order)

    def add(self, replaced: Sequence[tuple[Value, Value]] = ()) -> None:
        """`replaced` pairs operands with the results that may be written over them."""
        pairs = [
            (self._seen(self.schedule.places[old]), self.results[new].buffer)
            for old, new in replaced
            if batch_norm.replaceable(self.schedule, self.node, old)
        ]
        self.schedule.backend([self.node], self.builder, self.results, specialized=True, replaced=pairs)


def _is_channels_last(place: Place) -> bool:
    return layouts.is_channels_last(place) or math.prod(place.shape[2:]) == 1


def _is_zero(place: Place) -> bool:
    return place.buffer.kind == "literal" and place.buffer.data == 0


def _add_forward(graph: _Graph, operands: Sequence[Value], y: Description) -> list[tuple[Value, Value]]:
    """Returns the old and the new value of each running statistic."""
    (x, scale, bias, *running), (_, mean, inverse, *new) = operands, graph.node.outputs
    is_rms, known = graph.mode == Mode.RMS_NORM, graph.schedule.places
    attributes = {}
    is_training = graph.mode == Mode.BATCH_NORM or not graph.needed.isdisjoint((mean, inverse))
    if is_training:
        attributes["inv_variance_desc"] = graph.write(inverse)
        if not is_rms:
            attributes["mean_desc"] = graph.write(mean)
    if is_rms:
        known[mean] = Place(places.Buffer("literal", data=0), (), (), mean.dtype).broadcast(mean.shape)
    if not (is_rms and _is_zero(known[bias])):
        attributes["bias_desc"] = graph.read(bias)
    if running:
        attributes |= {
            "exp_avg_factor_desc": graph.builder.read(modes.as_float(known[running[2]]).broadcast((1,) * RANK)),
            "input_running_mean_desc": graph.read(running[0]),
            "input_running_var_desc": graph.read(running[1]),
            "output_running_mean_desc": graph.write(new[0]),
            "output_running_var_desc": graph.write(new[1]),
        }
    graph.builder.add(
        "OperationNormForward",
        mode=graph.mode,
        phase=b.BackendNormFwdPhase.TRAINING if is_training else b.BackendNormFwdPhase.INFERENCE,
        xdesc=graph.read(x),
        scale_desc=graph.read(scale),
        epsilon_desc=graph.builder.number(graph.node.params["eps"], RANK),
        ydesc=y,
        **attributes,
    )
    return list(zip(running[:2], new, strict=False))


def _add_backward(graph: _Graph, dy: Description) -> None:
    (x, scale, mean, inverse), (dx, dscale, dbias) = graph.node.inputs[-4:], graph.node.outputs[-3:]
    is_rms = graph.mode == Mode.RMS_NORM
    graph.builder.add(
        "OperationNormBackward",
        mode=graph.mode,
        xdesc=graph.read(x),
        mean_desc=None if is_rms else graph.read(mean),
        inv_variance_desc=graph.read(inverse),
        dydesc=dy,
        scale_desc=graph.read(scale),
        dscale_desc=graph.write(dscale),
        dbias_desc=None if is_rms and dbias not in graph.needed else graph.write(dbias),
        dxdesc=graph.write(dx),
    )


def _with_running_apart(schedule: Schedule, node: Node, operands: Sequence[Value]) -> bool:
    """cuDNN moves only float32 statistics, by a number on the host. Others follow from the batch's, afterwards."""
    x, _, _, *running = operands
    if not running or x.dtype not in _ENGINE_TYPES:
        return False
    old_mean, old_variance, momentum = running
    if old_mean.dtype == old_variance.dtype == "float32" and schedule.places[momentum].buffer.on_host:
        return False
    y, mean, inverse, *bits = node.op.apply(*node.inputs[:3], *node.inputs[len(operands) :], **node.params)
    variance = pointwise("relu", pointwise("reciprocal", inverse * inverse) - node.params["eps"])
    variance = normalization.unbiased(variance, x.size // mean.size)
    new = normalization.moved(old_mean, mean, momentum), normalization.moved(old_variance, variance, momentum)
    schedule.replace(node, y, mean, inverse, *new, *bits)
    return True


def _by_row_statistics(schedule: Schedule, node: Node) -> None:
    """A group or instance norm: a layer norm finds the statistics, and one pointwise step applies them."""
    (x, scale, bias), axes, eps = node.inputs, node.params["axes"], node.params["eps"]
    row = (1,) * axes[0] + x.shape[axes[0] :]
    ones, zeros = views.full(row, 1, x.dtype), views.full(row, 0, x.dtype)
    _, mean, inverse = normalization.norm("layer_norm", x, ones, zeros, axes, eps)
    factor = inverse * scale
    shift = bias - mean * factor
    # Computed first, so that they are not fused with the large step, which could not broadcast their operands.
    schedule.compute([mean, inverse, factor, shift])
    schedule.replace(node, cast(x * factor + shift, x.dtype), mean, inverse)


def _by_channel_sums(schedule: Schedule, node: Node) -> None:
    """A group norm's gradient: that of an instance norm finds the sums over each channel of each sample."""
    dy, x, scale, mean, inverse = node.inputs
    channels = (*x.shape[:-1], 1)
    count, ones = math.prod(channels), views.full(channels, 1, mean.dtype)
    operands = [dy, x, *(views.broadcast_to(value, channels) for value in (ones, mean, inverse))]
    flat = [views.reshape(value, (1, count, value.shape[-1])) for value in operands]
    _, *sums = NORM_BACKWARD.apply(*flat, mode="instance_norm_backward", axes=(2,))
    sums = [views.reshape(value, channels) for value in sums]
    along, across = (reduce("mean", value * scale, [2]) * inverse / x.shape[-1] for value in sums)
    factors = [inverse * scale, along * inverse, along * inverse * mean - across]
    factors = [views.arrange(views.broadcast_to(value, channels), range(x.ndim)) for value in factors]
    schedule.compute([*sums, *factors])
    dx = cast(dy * factors[0] - x * factors[1] + factors[2], x.dtype)
    schedule.replace(node, dx, *(cast(reduce("sum", value, [0]), scale.dtype) for value in sums))


def _by_first_route(schedule: Schedule, node: Node, x: Value, scale: Value, engine: Callable[[_Graph], None]) -> bool:
    """False if cuDNN has no single call for it."""
    routes: list[Callable[[], None]] = [lambda: engine(_Graph(schedule, node, x))]
    if node.name.startswith("batch_norm"):
        needs_casts = scale.dtype != promotion.accumulator(x.dtype)
        is_better = not _is_channels_last(schedule.places[x]) and (x.size >= LARGE or not needs_casts)
        routes.insert(0 if is_better else 1, lambda: batch_norm.lower(schedule, node))
    for route in routes:
        with suppress(Refused):
            route()
            return True
    return False


@lowers(NORM)
def _forward(schedule: Schedule, group: Group) -> None:
    node = group.last
    x = node.inputs[0]
    if _with_running_apart(schedule, node, node.inputs):
        return None
    # A layer norm compiles for each length of row, which here is the image's size.
    is_large_instance_norm = node.name == "instance_norm" and x.size >= LARGE and not schedule.policy.dynamic
    if x.dtype in _ENGINE_TYPES and (node.name == "group_norm" or is_large_instance_norm):
        return _by_row_statistics(schedule, node)

    def engine(graph: _Graph) -> None:
        graph.add(_add_forward(graph, node.inputs, graph.write(node.output)))

    if _by_first_route(schedule, node, x, node.inputs[1], engine):
        return None
    return schedule.replace(node, *normalization.composed(*node.inputs, **node.params))


@lowers(NORM_BACKWARD)
def _backward(schedule: Schedule, group: Group) -> None:
    node = group.last
    x = node.inputs[1]
    if node.name == "group_norm_backward" and x.dtype in _ENGINE_TYPES and x.shape[-1] > 1:
        return _by_channel_sums(schedule, node)

    def engine(graph: _Graph) -> None:
        if graph.is_by_rows and schedule.policy.dynamic:
            raise Refused("even asking for its engines takes most of a second for each size")
        _add_backward(graph, graph.read(node.inputs[0]))
        graph.add()

    if _by_first_route(schedule, node, x, node.inputs[2], engine):
        return None
    return schedule.replace(node, *normalization.composed_backward(*node.inputs, **node.params))


@lowers(NORM_RELU)
def _forward_with_relu(schedule: Schedule, group: Group) -> None:
    node = group.last
    operands, addend = norm_relu.split(node.inputs, node.name)
    if _with_running_apart(schedule, node, operands):
        return None
    with suppress(Refused):
        return _fuse_relu(_Graph(schedule, node, operands[0]), operands, addend)
    return schedule.replace(node, *norm_relu.composed(*node.inputs, **node.params))


def _fuse_relu(graph: _Graph, operands: Sequence[Value], addend: Value | None) -> None:
    schedule, builder, (y, *_, bits) = graph.schedule, graph.builder, graph.node.outputs
    tensor = graph.virtual()
    replaced = _add_forward(graph, operands, tensor)
    if addend is not None:
        tensor = builder.pointwise("ADD", graph.virtual(), tensor, graph.read(addend))
    tensor = builder.pointwise("RELU_FWD", graph.write(y), tensor, nan_propagation=b.NanPropagation.PROPAGATE_NAN)
    if bits in graph.needed and graph.is_channels_last:
        graph.results[bits] = schedule.allocate(bits)
        mask = builder.bits(graph.results[bits], graph.shape, _CHANNELS_LAST, written=True)
        builder.pointwise("CMP_GT", mask, tensor, builder.number(0, RANK))
    graph.add(replaced)
    if bits in graph.needed and not graph.is_channels_last:  # dropped again, unless the gradient is compiled apart
        apart = SIGN_BITS(y)
        schedule.compute([apart])
        schedule.places[bits] = schedule.places[apart]


@lowers(NORM_RELU_BACKWARD)
def _backward_with_relu(schedule: Schedule, group: Group) -> None:
    node = group.last
    (dy, _, bits, x, *_), (passed, *gradients) = node.inputs, node.outputs
    with suppress(Refused):
        graph = _Graph(schedule, node, x)
        if graph.is_channels_last and not graph.needed.isdisjoint(gradients):
            mask = graph.builder.bits(schedule.dense(schedule.places[bits]), graph.shape, _CHANNELS_LAST)
            tensor = graph.write(passed) if passed in graph.needed else graph.virtual(x.dtype)
            _add_backward(graph, graph.builder.pointwise("MUL", tensor, graph.read(dy), mask))
            return graph.add()
    return schedule.replace(node, *norm_relu.composed_backward(*node.inputs, **node.params))


@lowers(SIGN_BITS)
def _sign_bits(schedule: Schedule, group: Group) -> None:
    node, builder = group.last, Builder()
    (y,), result = node.inputs, schedule.allocate(node.output)
    if y.size < INDEX_LIMIT:
        shape = (1, y.size // y.shape[1], y.shape[1])
        source = schedule.dense(schedule.places[y], places.channels_last(y.ndim))
        rows = builder.read(source._replace(shape=shape, strides=places.dense_strides(shape)))
        builder.pointwise("CMP_GT", builder.bits(result, shape, written=True), rows, builder.number(0, len(shape)))
        with suppress(Refused):
            return schedule.backend([node], builder, {node.output: result}, specialized=False)
    return schedule.replace(node, norm_relu.composed_bits(y))
