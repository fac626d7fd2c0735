"""Matrix products on cuDNN: those of 8-bit types, those with a ReLU, and any whose engine the caller names."""

from __future__ import annotations

from cudnn_cy._compiler import matrices, places
from cudnn_cy._compiler.context import Refused
from cudnn_cy._compiler.cudnn import compiled, convolution
from cudnn_cy._compiler.cudnn.calls import add_backend
from cudnn_cy._compiler.cudnn.descriptions import Builder, Description, data_type, describe
from cudnn_cy._compiler.cudnn.faults import fusion
from cudnn_cy._compiler.epilogues import Epilogue
from cudnn_cy._compiler.lowering import Lowering
from cudnn_cy._compiler.places import FULL_ALIGNMENT, Place
from cudnn_cy._ir import linear, promotion
from cudnn_cy._ir.graph import Value

ROWS, COLUMNS = (0, 1, 2), (0, 2, 1)  # which of a matrix's axes is the slower
_POINT = linear.Geometry((1, 1), (0, 0), (0, 0), (1, 1))


def lower(lowering: Lowering, epilogue: Epilogue) -> None:
    node, result = epilogue.nodes[0], lowering.places[epilogue.result]
    product = matrices.product_of(node, lowering.places[node.inputs[0]], lowering.places[node.inputs[1]], result)
    if product is None or not product.y.is_dense(ROWS):
        raise Refused("its result is not stored by rows")
    if epilogue.activation:
        return _as_convolution(lowering, epilogue, product)
    batch, _, columns = product.y.shape
    if fusion.FAILED_LAUNCH.applies(batch, columns):
        raise Refused(fusion.FAILED_LAUNCH.symptom)
    try:
        return _add(lowering, epilogue, product, tidy=False)
    except Refused:
        return _add(lowering, epilogue, product, tidy=True)


def _add(lowering: Lowering, epilogue: Epilogue, product: matrices.Product, tidy: bool) -> None:
    """With `tidy`, the operands are first copied to the layout that most engines take."""
    builder, result, dtype = Builder(), lowering.places[epilogue.result], product.a.dtype

    def matrix(place: Place, usual: places.Order) -> Description:
        place = place.compact()
        order = usual if tidy else ROWS if matrices.pitch(place) else COLUMNS
        return builder.read(place if not tidy and _is_readable(place) else lowering.dense(place, order), order)

    def operand(value: Value) -> Description:
        place = lowering.places[value].compact()
        place = place._replace(dtype="float32") if place.buffer.on_host else lowering.dense(place)
        if (seen := place.broadcast(result.shape).reshape(product.y.shape)) is None:
            raise Refused("an operand is broadcast along part of the batch")
        return builder.read(seen)

    compute = "int32" if dtype == "int8" else promotion.accumulator(dtype)
    a, b, y = matrix(product.a, ROWS), matrix(product.b, COLUMNS), builder.virtual(product.y.shape, compute)
    builder.add("OperationMatmul", adesc=a, bdesc=b, desc=describe("Matmul", comp_type=data_type(compute)), cdesc=y)
    compiled.add_chain(builder, epilogue.nodes, y, product.y, ROWS, operand)
    add_backend(lowering, epilogue.nodes, builder, {epilogue.result: result}, epilogue.route == "compiled")


def _as_convolution(lowering: Lowering, epilogue: Epilogue, product: matrices.Product) -> None:
    """A linear layer is a 1x1 convolution over its rows, and that has engines which need no compiling."""
    (_, rows, depth), columns, result = product.a.shape, product.y.shape[2], lowering.places[epilogue.result]

    def image(place: Place, count: int, channels: int, height: int) -> Place:
        place = lowering.dense(place, place.order)
        return place._replace(shape=(count, channels, height, 1), strides=(height * channels, 1, channels, channels))

    arrays = [image(product.a, 1, depth, rows), image(product.b, columns, depth, 1), image(product.y, 1, columns, rows)]
    others = {x: image(lowering.places[x], 1, columns, x.size // columns) for x in (epilogue.skip, epilogue.bias) if x}
    convolution.add_images(lowering, epilogue, linear.CONV, _POINT, arrays, others, places.channels_last(4), result)


def _is_readable(place: Place) -> bool:
    """Matrices by rows or by columns, with gaps only where they keep the alignment."""
    if place.is_dense(ROWS) or place.is_dense(COLUMNS):
        return place.alignment == FULL_ALIGNMENT
    return matrices.is_aligned(place) and 1 not in place.shape[1:] and (place.descends(ROWS) or place.descends(COLUMNS))
