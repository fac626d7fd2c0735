"""A product with quantized weights as one cuDNN graph, which dequantizes each tile on its way to the tensor cores."""

from __future__ import annotations

from cudnn_cy import bindings as b
from cudnn_cy._compiler import versions
from cudnn_cy._compiler.context import Context
from cudnn_cy._compiler.cudnn.calls import add_backend
from cudnn_cy._compiler.cudnn.descriptions import Builder, Description, data_type, describe
from cudnn_cy._compiler.cudnn.experts import with_shape
from cudnn_cy._compiler.cudnn.matmul import COLUMNS
from cudnn_cy._compiler.lowering import Lowering
from cudnn_cy._compiler.places import INDEX_LIMIT, dense_strides
from cudnn_cy._ir import promotion, quantized
from cudnn_cy._ir.graph import Node, Value


def is_offered(node: Node, context: Context) -> bool:
    """Whether to ask cuDNN at all. Its engines compile for each size."""
    (x, _, scales), y, (across, along) = node.inputs, node.output, node.params["block"]
    depth, columns = x.shape[1], y.shape[1]
    is_free = not (context.is_reference or context.policy.dynamic) and context.policy.engine is None
    is_half = x.dtype == y.dtype and x.dtype in promotion.HALVES and scales.dtype in (x.dtype, "float32")
    is_whole = depth % along == columns % across == along % 32 == columns % 8 == 0
    is_small = max(x.size, y.size, depth * columns) < INDEX_LIMIT
    return is_free and is_half and is_whole and is_small and versions.has(versions.BLOCK_SCALES)


def lower(lowering: Lowering, node: Node) -> None:
    (x, weight, scales), y, builder = node.inputs, lowering.places[node.output], Builder()
    shape, compute = (1, x.shape[1], y.shape[1]), data_type("float32")

    def transposed(value: Value) -> Description:
        return builder.read(
            with_shape(lowering.dense(lowering.places[value]), 1, *value.shape).permute(COLUMNS), COLUMNS
        )

    stored, matrix = transposed(weight), builder.virtual(shape, x.dtype, COLUMNS)
    if weight.dtype == quantized.PACKED:  # cuDNN counts the int4 elements, not the bytes
        counted = {"data_type": b.DataType.INT4, "dimensions": shape, "strides": dense_strides(shape, COLUMNS)}
        stored = describe("Tensor", **dict(stored.attributes) | counted)
    builder.add(
        "OperationBlockScaleDequantize",
        xdesc=stored,
        scale_desc=transposed(scales),
        ydesc=matrix,
        math_prec=compute,
        block_size=node.params["block"][::-1],
    )
    builder.add(
        "OperationMatmul",
        adesc=builder.read(with_shape(lowering.dense(lowering.places[x]), 1, *x.shape)),
        bdesc=matrix,
        desc=describe("Matmul", comp_type=compute),
        cdesc=builder.write(with_shape(y, 1, *y.shape)),
    )
    add_backend(lowering, [node], builder, {node.output: y}, needs_compiling=True)
