"""Matrix products, with the pointwise work that follows them. cuDNN sees three axes: batch, rows and columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

from cudnn_cy._compiler import places
from cudnn_cy._compiler.descriptions import Builder, Description, Refused, data_type, describe
from cudnn_cy._compiler.lowering import convolution, epilogue, modes
from cudnn_cy._compiler.lowering.pointwise import LONGEST_ROW, MOST_MATRICES
from cudnn_cy._compiler.partition import Group, has_engine
from cudnn_cy._compiler.places import FULL_ALIGNMENT, Place
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._core import dtypes
from cudnn_cy._ir import linear, promotion, views
from cudnn_cy._ir.graph import Node, Shape, Value

ROWS, COLUMNS = (0, 1, 2), (0, 2, 1)  # which of a matrix's axes is the slower
_POINT = linear.Geometry((1, 1), (0, 0), (0, 0), (1, 1))


@lowers(linear.MATMUL)
def _group(schedule: Schedule, group: Group) -> None:
    node = group.anchor
    assert node is not None
    epilogue.fuse_most(schedule, group, lambda nodes: _fuse(schedule, nodes), lambda: _alone(schedule, node))


def _alone(schedule: Schedule, node: Node) -> None:
    try:
        return _fuse(schedule, [node])
    except Refused:
        dtype = node.inputs[0].dtype
        if type(schedule.policy.engine) is int or (dtype != "int8" and not dtypes.is_floating(dtype)):
            raise
    with suppress(Refused):
        return _fuse(schedule, [node], tidy=True)
    return schedule.replace(node, _as_convolution(node))


def _as_convolution(node: Node) -> Value:
    """Convolutions have engines for every type, exact float32 among them. A batch becomes groups."""
    (a, b), y = node.inputs, node.output
    batch, rows, depth, columns = _sizes(node)
    if batch > 1:
        a, b = (views.broadcast_to(x, y.shape[:-2] + x.shape[-2:]) for x in (a, b))
    x = views.reshape(views.permute(views.reshape(a, (batch, rows, depth)), (1, 0, 2)), (rows, batch * depth, 1, 1))
    w = views.reshape(views.transpose(b), (batch * columns, depth, 1, 1))
    product = linear.conv(x, w, _POINT._replace(groups=batch), y.dtype)
    return views.reshape(views.permute(views.reshape(product, (rows, batch, columns)), (1, 0, 2)), y.shape)


def _sizes(node: Node) -> Shape:
    """Where one right-hand matrix serves the whole batch, the batch is just more rows."""
    (a, b), y = node.inputs, node.output
    batch = 1 if math.prod(b.shape[:-2]) == 1 else math.prod(y.shape[:-2])
    return batch, y.size // (batch * y.shape[-1]), a.shape[-1], y.shape[-1]


def _fuse(schedule: Schedule, nodes: Sequence[Node], tidy: bool = False) -> None:
    node, y, builder = nodes[0], nodes[0].output, Builder()
    (a, b), (batch, rows, depth, columns) = node.inputs, _sizes(node)
    if nodes[1:] and not isinstance(schedule.policy.engine, int):
        with suppress(Refused):
            return _linear(schedule, nodes)
    if batch > MOST_MATRICES or columns > 16 * LONGEST_ROW:
        raise Refused("the fusion engines accept so many matrices or columns, and then fail to launch")
    if nodes[1:] and (not all(map(has_engine, nodes[1:])) or a.dtype == "float64"):
        raise Refused("the fusion engines compute in float32")
    if nodes[1:] and not schedule.strategy.compiled_epilogues:
        raise Refused("separate steps are faster")

    def matrices(value: Value, shape: Shape) -> Description:
        place = schedule.places[value]
        if math.prod(value.shape[:-2]) == 1:
            shape = (1, *value.shape[-2:])
        else:
            place = place.broadcast(y.shape[:-2] + value.shape[-2:])
        seen = place.reshape(shape)
        if tidy or seen is None or not _is_readable(seen):
            rank = len(place.shape)
            by_columns = not tidy and place.order[-1] == rank - 2 and shape[1:] == place.shape[-2:]
            order = (*range(rank - 2), rank - 1, rank - 2) if by_columns else places.row_major(rank)
            seen = schedule.dense(place, order).reshape(shape)
            assert seen is not None
        return builder.read(seen, ROWS if seen.strides[2] == 1 or seen.shape[2] == 1 == seen.strides[1] else COLUMNS)

    def like_result(place: Place) -> Place:
        seen = place.broadcast(y.shape).reshape((batch, rows, columns))
        if seen is None:
            raise Refused("the operand is broadcast along part of the batch")
        return seen

    compute = "int32" if a.dtype == "int8" else promotion.accumulator(a.dtype)
    results = {value: schedule.allocate(value) for value in schedule.uses.escaping(nodes)}
    written = {value: like_result(place) for value, place in results.items()}
    left, right = matrices(a, (batch, rows, depth)), matrices(b, (batch, depth, columns))
    products = list(builder.bound.values())
    product = builder.write(written[y]) if y in written else builder.virtual((batch, rows, columns), compute)
    builder.add(
        "OperationMatmul", adesc=left, bdesc=right, cdesc=product, desc=describe("Matmul", comp_type=data_type(compute))
    )
    known = {y: product}
    for value in modes.operands_of(nodes[1:]):
        if value is not y:
            place = schedule.places[value].compact()
            known[value] = builder.read(
                like_result(modes.as_float(place) if place.buffer.on_host else schedule.dense(place))
            )
    modes.add_nodes(builder, nodes[1:], known, written, ROWS)
    elementwise = [place for place in builder.bound.values() if place not in products]
    schedule.backend(nodes, builder, results, specialized=False, elementwise=elementwise)


def _linear(schedule: Schedule, nodes: Sequence[Node]) -> None:
    """Product + bias (+ ReLU) is a 1x1 convolution over the rows, and that has engines which need no compiling."""
    node, add, *rest = nodes
    (a, b), y, (batch, rows, depth, columns) = node.inputs, node.output, _sizes(node)
    bias = add.inputs[-1] if add.inputs[0] is y else add.inputs[0]
    is_chain = (
        add.name == "add" and y in add.inputs and [(n.name, n.inputs) for n in rest] in ([], [("relu", add.outputs)])
    )
    is_bias = bias.size == columns == bias.shape[-1] if bias.ndim else False
    if not (
        is_chain and is_bias and batch == 1 and bias is not y and schedule.uses.escaping(nodes) == [nodes[-1].output]
    ):
        raise Refused("it is no linear layer")
    weights = schedule.places[b].reshape((depth, columns))
    if {a.dtype, y.dtype, bias.dtype} - {nodes[-1].output.dtype} or not (weights and weights.is_dense((1, 0))):
        raise Refused("the precompiled engines take one type, and the weights of each output together")

    builder, order, compute = Builder(), places.channels_last(4), promotion.accumulator(a.dtype)

    def image(place: Place, count: int, channels: int) -> Place:
        return place._replace(shape=(count, channels, 1, 1), strides=(channels, 1, channels, channels))

    def tall(place: Place, channels: int) -> Place:
        return place._replace(shape=(1, channels, rows, 1), strides=(rows * channels, 1, channels, channels))

    result = schedule.allocate(nodes[-1].output)
    x = builder.read(tall(schedule.dense(schedule.places[a]), depth), order)
    w = builder.read(image(schedule.dense(weights, (1, 0)), columns, depth), order)
    total = builder.virtual((1, columns, rows, 1), compute, order)
    geometry = convolution.describe_geometry(_POINT, compute, ())
    builder.add("OperationConvolutionForward", x=x, w=w, y=total, conv_desc=geometry, alpha=1.0, beta=0.0)
    offsets = builder.read(image(schedule.dense(schedule.places[bias]), 1, columns), order)
    convolution.add_bias(builder, total, offsets, tall(result, columns), bool(rest), compute, order)
    schedule.backend(nodes, builder, {nodes[-1].output: result}, specialized=True)


def _is_readable(place: Place) -> bool:
    """Matrices by rows or by columns, with gaps only where they keep the alignment."""
    if place.is_broadcast or place.buffer.on_host or place.alignment < FULL_ALIGNMENT:
        return False
    if place.is_dense(ROWS) or place.is_dense(COLUMNS):
        return True
    outer = [abs(stride) for stride, size in zip(place.strides, place.shape, strict=True) if size > 1 and stride != 1]
    aligned = all(stride * dtypes.itemsize(place.dtype) % FULL_ALIGNMENT == 0 for stride in outer)
    return (
        aligned
        and 1 not in place.shape[1:]
        and 1 in place.strides[1:]
        and (place.descends(ROWS) or place.descends(COLUMNS))
    )
