"""Convolutions and their two transposes on cuDNN, with their epilogue."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_cy import bindings as b
from cudnn_cy._compiler import places
from cudnn_cy._compiler.context import Refused
from cudnn_cy._compiler.cudnn import algorithms, compiled
from cudnn_cy._compiler.cudnn.calls import add_backend
from cudnn_cy._compiler.cudnn.descriptions import Builder, Description, data_type, describe
from cudnn_cy._compiler.cudnn.faults import fusion, products
from cudnn_cy._compiler.epilogues import Epilogue
from cudnn_cy._compiler.lowering import Lowering
from cudnn_cy._compiler.places import Order, Place
from cudnn_cy._core import dtypes
from cudnn_cy._ir import linear, promotion, views
from cudnn_cy._ir.graph import Primitive, Value

# The operation's class, and its names for the two operands and the result.
_OPERATIONS = {
    linear.CONV: ("OperationConvolutionForward", "x", "w", "y"),
    linear.CONV_DATA: ("OperationConvolutionBackwardData", "dy", "w", "dx"),
    linear.CONV_FILTER: ("OperationConvolutionBackwardFilter", "x", "dy", "dw"),
}


def lower(lowering: Lowering, epilogue: Epilogue) -> None:
    """A lone convolution that has no engine in its layout runs in the other."""
    node, result = epilogue.nodes[0], lowering.places[epilogue.result]
    arrays, rank = [*(lowering.places[x] for x in node.inputs), result], len(result.shape)
    first, last = places.row_major(rank), places.channels_last(rank)
    is_last = dtypes.itemsize(node.inputs[0].dtype) == 1 or not all(place.is_dense(first) for place in arrays)
    order, other = (last, first) if is_last else (first, last)
    if algorithms.is_forced(node, lowering.policy):
        return algorithms.lower(lowering, node, order)
    try:
        return _add(lowering, epilogue, result, order)
    except Refused as refusal:
        if len(epilogue.nodes) > 1:
            raise
        turned = result if result.is_dense(other) else places.allocated(node.output, other)
        try:
            _add(lowering, epilogue, turned, other)
        except Refused:
            raise refusal from None
    return None if turned is result else lowering.copy(turned, result)


def _add(lowering: Lowering, epilogue: Epilogue, result: Place, order: Order) -> None:
    node = epilogue.nodes[0]
    if products.WIDER_GRADIENT.applies(node, order):
        raise Refused(products.WIDER_GRADIENT.symptom)
    # The fusion engines take no convolution of one spatial axis, so it gets a second of size 1.
    extra = (1,) * (node.output.ndim == 3)
    are_pixels = len(epilogue.nodes) > 1 and fusion.SINGLE_PIXELS.applies(node)
    seen_order = (places.row_major if order[1] == 1 and not are_pixels else places.channels_last)(
        len(order) + len(extra)
    )

    def seen(place: Place) -> Place:
        shape, strides = place.shape, place.strides
        return place._replace(shape=shape[:2] + extra + shape[2:], strides=strides[:2] + extra + strides[2:])

    def operand(value: Value) -> Place:
        place = lowering.places[value].broadcast(result.shape).compact()
        return seen(place._replace(dtype="float32") if place.buffer.on_host else lowering.dense(place, order))

    operands = [seen(lowering.dense(lowering.places[x], order)) for x in node.inputs]
    inner = {each.output for each in epilogue.nodes}
    others = {
        x: operand(x)
        for each in epilogue.nodes[1:]
        for x in each.inputs
        if x not in inner and epilogue.route == "compiled"
    }
    others |= {x: seen(lowering.dense(lowering.places[x], order)) for x in (epilogue.skip, epilogue.bias) if x}
    geometry = node.params["geometry"]
    padding = (0,) * len(extra)
    geometry = geometry._replace(
        stride=extra + geometry.stride,
        dilation=extra + geometry.dilation,
        before=padding + geometry.before,
        after=padding + geometry.after,
    )
    add_images(lowering, epilogue, node.op, geometry, [*operands, seen(result)], others, seen_order, result)


def add_images(
    lowering: Lowering,
    epilogue: Epilogue,
    direction: Primitive,
    geometry: linear.Geometry,
    arrays: Sequence[Place],
    others: dict[Value, Place],
    order: Order,
    result: Place,
) -> None:
    """`arrays` are the two operands and `result` as cuDNN is shown them, and `others` those of the epilogue."""
    builder, (*operands, y) = Builder(), arrays
    dtype = operands[0].dtype
    compute = "int32" if dtype == "int8" else promotion.accumulator(dtype)
    tensors = [*(builder.read(place, order) for place in operands), builder.virtual(y.shape, compute, order)]
    kind, *names = _OPERATIONS[direction]
    settings = {"conv_desc": _described(geometry, compute), "alpha": epilogue.alpha, "beta": 0.0}
    builder.add(kind, **dict(zip(names, tensors, strict=True)), **settings)

    def apply(mode: str, *xs: Description, **settings: object) -> Description:
        return builder.pointwise(mode, builder.virtual(y.shape, compute, order), *xs, precision=compute, **settings)

    total, skip = tensors[-1], others[epilogue.skip] if epilogue.skip else None
    if epilogue.route == "compiled":
        compiled.add_chain(builder, epilogue.nodes, total, y, order, lambda x: builder.read(others[x], order))
    else:
        if dtype == "int8":  # the engines for a lone one disagree on the type of alpha, so it goes to those that fuse
            apply("IDENTITY", total)
        if skip:
            total = apply("ADD", total, builder.read(skip, order), alpha2=epilogue.beta)
        if skip or epilogue.bias or epilogue.activation:  # the precompiled engines want a bias in any case
            zeros = places.number(0.0, y.dtype).broadcast(views.with_axis((1,) * len(order), 1, y.shape[1]))
            total = apply(
                "ADD",
                total,
                builder.read(others[epilogue.bias] if epilogue.bias else lowering.dense(zeros, order), order),
            )
        if epilogue.activation:
            apply("RELU_FWD", total, nan_propagation=b.NanPropagation.PROPAGATE_NAN)
        builder.redirect(y, order)
    in_place = epilogue.in_place(skip, result, [*operands, *(x for x in others.values() if x is not skip)])
    add_backend(
        lowering, epilogue.nodes, builder, {epilogue.result: result}, epilogue.route == "compiled", in_place=in_place
    )


def _described(geometry: linear.Geometry, compute: str) -> Description:
    return describe(
        "Convolution",
        comp_type=data_type(compute),
        conv_mode=b.ConvolutionMode.CONVOLUTION if geometry.flip else b.ConvolutionMode.CROSS_CORRELATION,
        spatial_dims=len(geometry.stride),
        filter_strides=geometry.stride,
        dilations=geometry.dilation,
        pre_paddings=geometry.before,
        post_paddings=geometry.after,
    )
