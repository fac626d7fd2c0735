"""Convolutions and their two transposes, with the pointwise work that follows them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from cudnn_cy import bindings as b
from cudnn_cy._compiler import layouts, places
from cudnn_cy._compiler.descriptions import Builder, Description, Refused, data_type, describe
from cudnn_cy._compiler.lowering import algorithms, epilogue, modes
from cudnn_cy._compiler.partition import Group, has_engine
from cudnn_cy._compiler.places import Buffer, Order, Place
from cudnn_cy._compiler.rewrite import is_per_channel
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._core import dtypes
from cudnn_cy._ir import leaves, linear, promotion, views
from cudnn_cy._ir.graph import Node, Shape, Value
from cudnn_cy._ir.pointwise import cast

# The operation's class, and its names for the two operands and the result.
_OPERATIONS = {
    linear.CONV: ("OperationConvolutionForward", "x", "w", "y"),
    linear.CONV_DATA: ("OperationConvolutionBackwardData", "dy", "w", "dx"),
    linear.CONV_FILTER: ("OperationConvolutionBackwardFilter", "x", "dy", "dw"),
}


class _Pattern(NamedTuple):
    """relu(alpha * conv + beta * skip + bias), each part optional: what the precompiled engines take."""

    alpha: float = 1.0
    beta: float = 1.0
    skip: Value | None = None
    bias: Value | None = None
    relu: bool = False


@lowers(*linear.CONVOLUTIONS)
def _group(schedule: Schedule, group: Group) -> None:
    node = group.anchor
    assert node is not None
    order = _order(schedule, node)
    if algorithms.is_forced(node, schedule.policy):
        algorithms.lower(schedule, node, order)
        others = [other for other in group.nodes if other is not node]
        schedule.lower_all(others, f"{node.name} is not fused with this: a fixed-function algorithm was asked for")
    else:
        epilogue.fuse_most(
            schedule, group, lambda nodes: _fuse(schedule, nodes, order), lambda: _alone(schedule, node, order)
        )


def _order(schedule: Schedule, node: Node) -> Order:
    dtype = node.inputs[0].dtype
    on_tensor_cores = dtype in promotion.HALVES or (dtype == "float32" and schedule.policy.allow_tf32)
    if dtypes.itemsize(dtype) == 1 or (on_tensor_cores and schedule.strategy.channels_last):
        return places.channels_last(node.output.ndim)
    return layouts.image_order(*(schedule.places[value] for value in node.inputs))


def _alone(schedule: Schedule, node: Node, order: Order) -> None:
    rank, dtype = node.output.ndim, node.inputs[0].dtype
    try:
        return _fuse(schedule, [node], order)
    except Refused:
        if schedule.policy.engine is not None:
            raise
        with suppress(Refused):
            return _fuse(schedule, [node], places.row_major(rank) if order[1] != 1 else places.channels_last(rank))
        if dtype in ("float32", "float64") or (dtype != "int8" and not dtypes.is_floating(dtype)):
            raise
    # Wider types have more engines, and hold every value exactly. Sums of int8 products need more than float32.
    wide = "float64" if dtype == "int8" else "float32"
    product = node.op(*(cast(value, wide) for value in node.inputs), **{**node.params, "dtype": wide})
    return schedule.replace(node, cast(product, node.output.dtype))


def _fuse(schedule: Schedule, nodes: Sequence[Node], order: Order) -> None:
    node, rest = nodes[0], nodes[1:]
    if node.op is not linear.CONV and node.output.dtype != node.inputs[0].dtype and order[-1] != 1:
        raise Refused("unless the channels are last, the engines for a gradient get a wider result wrong")
    results = {value: schedule.allocate(value, order) for value in schedule.uses.escaping(nodes)}
    pattern = _match(nodes) if list(results) == [nodes[-1].output] else None
    if pattern is not None and node.inputs[0].dtype != "int8":
        try:
            return _add(schedule, nodes, results, order, pattern)
        except Refused:
            if not rest:
                raise
    if not all(map(has_engine, rest)) or node.output.dtype == "float64":
        raise Refused("the fusion engines compute in float32")
    if rest and not schedule.strategy.compiled_epilogues:
        raise Refused("separate steps are faster")
    if node.params["geometry"].groups > 1:
        raise Refused("the fusion engines misread operands after a grouped convolution")
    if rest and node.op is linear.CONV_FILTER:
        raise Refused("the fusion engine can hang on the gradient of a filter")
    if rest and node.op is linear.CONV_DATA and not _is_regular(node):
        raise Refused("the only fusion engine that takes this transposed convolution misreads operands")
    return _add(schedule, nodes, results, order, None)


def _is_regular(node: Node) -> bool:
    """Even counts of channels on both sides, and not a stride together with a dilation."""
    geometry, (filters, channels, *_) = node.params["geometry"], node.inputs[1].shape
    return filters % 2 == channels % 2 == 0 and 1 in (max(geometry.stride), max(geometry.dilation))


def _match(nodes: Sequence[Node]) -> _Pattern | None:
    y, left, pattern = nodes[0].output, list(nodes[1:]), _Pattern()
    if not left:
        return pattern
    if nodes[0].op is not linear.CONV or any(node.output.dtype != nodes[0].inputs[0].dtype for node in nodes):
        return None

    def take(mode: str, x: Value) -> tuple[Node, Value] | None:
        """The remaining node of that mode that reads x, and its other operand."""
        node = next((node for node in left if node.name == mode and x in node.inputs), None)
        return (node, node.inputs[-1] if node.inputs[0] is x else node.inputs[0]) if node else None

    def scale_of(value: Value) -> float | None:
        number = leaves.literal_value(value)
        return float(number) if number else None  # cuDNN takes a scale of 0 to mean that NaN is not read

    if (found := take("mul", y)) and (alpha := scale_of(found[1])):
        left.remove(found[0])
        y, pattern = found[0].output, pattern._replace(alpha=alpha)
    if (found := take("add", y)) and found[1].shape == y.shape and not is_per_channel(found[1], y):
        left.remove(found[0])
        y, skip = found[0].output, found[1]
        if skip.node in left and skip.node.name == "mul":
            for x, factor in (skip.node.inputs, skip.node.inputs[::-1]):
                if beta := scale_of(factor):
                    left.remove(skip.node)
                    skip, pattern = x, pattern._replace(beta=beta)
                    break
        pattern = pattern._replace(skip=skip)
    if (found := take("add", y)) and is_per_channel(found[1], y):
        left.remove(found[0])
        y, pattern = found[0].output, pattern._replace(bias=found[1])
    if found := take("relu", y):
        left.remove(found[0])
        pattern = pattern._replace(relu=True)
    operands = [value for value in (pattern.skip, pattern.bias) if value]
    return None if left or any(value.node in nodes or value.dtype != y.dtype for value in operands) else pattern


def _add(
    schedule: Schedule, nodes: Sequence[Node], results: Mapping[Value, Place], order: Order, pattern: _Pattern | None
) -> None:
    node, y, builder = nodes[0], nodes[0].output, Builder()
    dtype = node.inputs[0].dtype
    compute = "int32" if dtype == "int8" else promotion.accumulator(dtype)
    # The fusion engines take no convolution of one spatial axis, so it gets a second of size 1.
    extra = (1,) * (y.ndim == 3)
    # Single pixels are in both layouts, and the fusion engines need to be told that the channels are last.
    are_pixels = bool(nodes[1:]) and all(max(value.shape[2:]) == 1 for value in (*node.inputs, y))
    seen_order = (places.row_major if order[1] == 1 and not are_pixels else places.channels_last)(y.ndim + len(extra))

    def seen(place: Place) -> Place:
        return place._replace(
            shape=place.shape[:2] + extra + place.shape[2:], strides=place.strides[:2] + extra + place.strides[2:]
        )

    def read(place: Place) -> Description:
        return builder.read(seen(schedule.dense(place, order)), seen_order)

    def virtual() -> Description:
        return builder.virtual(y.shape[:2] + extra + y.shape[2:], compute, seen_order)

    written = {value: seen(place) for value, place in results.items()}
    operands = [schedule.places[value] for value in node.inputs]
    if _gains_from_padding(schedule, node, order):
        operands = [_with_four_channels(schedule, place, order) for place in operands]
    tensors = [read(place) for place in operands]
    products = list(builder.bound.values())
    only_scaled = pattern is not None and pattern == _Pattern(alpha=pattern.alpha)
    # The engines for a lone int8 convolution disagree on the type of alpha, so it goes to the fusion engines.
    through_identity = y in written and dtype == "int8"
    if only_scaled or (y in written and not through_identity):
        tensors.append(builder.write(written[nodes[-1].output if only_scaled else y], seen_order))
    else:
        tensors.append(virtual())
    kind, *names = _OPERATIONS[node.op]
    settings = {"conv_desc": describe_geometry(node.params["geometry"], compute, extra), "beta": 0.0}
    builder.add(kind, **dict(zip(names, tensors, strict=True)), **settings, alpha=pattern.alpha if pattern else 1.0)

    if pattern is None:
        known = {y: tensors[-1]}
        if through_identity and nodes[1:]:
            raise Refused("an IDENTITY must be the only reader of a product")
        if through_identity:
            builder.pointwise("IDENTITY", builder.write(written[y], seen_order), known[y], precision=compute)
        for value in modes.operands_of(nodes[1:]):
            if value is not y:
                place = schedule.places[value].broadcast(y.shape).compact()
                if place.shape not in _broadcasts(node):
                    raise Refused("the engines accept an operand of this shape, and then index it as another")
                known[value] = (
                    builder.read(seen(modes.as_float(place)), seen_order) if place.buffer.on_host else read(place)
                )
        modes.add_nodes(builder, nodes[1:], known, written, seen_order)
    elif not only_scaled:
        total, last = tensors[-1], written[nodes[-1].output]
        if pattern.skip:
            skip = read(schedule.places[pattern.skip])
            total = builder.pointwise("ADD", virtual(), total, skip, precision=compute, alpha2=pattern.beta)
        zero = Place(Buffer("literal", data=0.0), (), (), y.dtype)  # the engines want a bias in any case
        per_channel = views.with_axis((1,) * y.ndim, 1, y.shape[1])
        bias = read(schedule.places[pattern.bias] if pattern.bias else zero.broadcast(per_channel))
        add_bias(builder, total, bias, last, pattern.relu, compute, seen_order)
    elementwise = [place for place in builder.bound.values() if place not in products]
    schedule.backend(nodes, builder, results, specialized=pattern is not None, elementwise=elementwise)


def add_bias(
    builder: Builder, total: Description, bias: Description, result: Place, relu: bool, compute: str, order: Order
) -> None:
    """The end of the pattern that the precompiled engines take."""
    if relu:
        total = builder.pointwise("ADD", builder.virtual(result.shape, compute, order), total, bias, precision=compute)
        nan = b.NanPropagation.PROPAGATE_NAN
        builder.pointwise("RELU_FWD", builder.write(result, order), total, precision=compute, nan_propagation=nan)
    else:
        builder.pointwise("ADD", builder.write(result, order), total, bias, precision=compute)


def _gains_from_padding(schedule: Schedule, node: Node, order: Order) -> bool:
    """Tensor cores load channels in fours. With the three of an image, cuDNN takes slower kernels."""
    x = node.inputs[0]
    is_plain = node.op is linear.CONV and node.params["geometry"].groups == 1 and order[-1] == 1
    return schedule.strategy.padded_channels and is_plain and x.dtype in promotion.HALVES and x.shape[1] == 3


def _with_four_channels(schedule: Schedule, source: Place, order: Order) -> Place:
    shape, rank = views.with_axis(source.shape, 1, 4), len(source.shape)
    padded = places.new_place("constant" if source.buffer.constant else "temporary", shape, source.dtype, order)
    schedule.copy(Place(Buffer("literal", data=0.0), (), (), source.dtype), padded)
    schedule.copy(source, padded.slice((0,) * rank, source.shape, (1,) * rank))
    return padded


def _broadcasts(node: Node) -> list[Shape]:
    """The shapes of operand that a fusion engine reads rightly."""
    shape = node.output.shape
    ones = (1,) * len(shape)
    return [shape, ones, views.with_axis(ones, 1, shape[1])]


def describe_geometry(geometry: linear.Geometry, compute: str, extra: tuple[int, ...]) -> Description:
    return describe(
        "Convolution",
        comp_type=data_type(compute),
        conv_mode=b.ConvolutionMode.CONVOLUTION if geometry.flip else b.ConvolutionMode.CROSS_CORRELATION,
        spatial_dims=len(extra + geometry.stride),
        filter_strides=extra + geometry.stride,
        dilations=extra + geometry.dilation,
        pre_paddings=(0,) * len(extra) + geometry.before,
        post_paddings=(0,) * len(extra) + geometry.after,
    )
