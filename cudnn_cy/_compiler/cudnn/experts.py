"""A grouped product as cuDNN's operation for a mixture of experts."""

from __future__ import annotations

from cudnn_cy import bindings as b
from cudnn_cy._compiler import versions
from cudnn_cy._compiler.context import Context
from cudnn_cy._compiler.cudnn.calls import add_backend
from cudnn_cy._compiler.cudnn.descriptions import Builder, data_type
from cudnn_cy._compiler.cudnn.matmul import COLUMNS
from cudnn_cy._compiler.lowering import Lowering
from cudnn_cy._compiler.places import INDEX_LIMIT, Place
from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Node, Value


def is_offered(a: Value, weights: Value, dtype: str, context: Context) -> bool:
    """Whether to ask cuDNN at all. Its engines compile for each size."""
    (groups, depth, columns), rows = weights.shape, a.shape[0]
    is_free = not (context.is_reference or context.policy.dynamic) and context.policy.engine is None
    is_usual = a.dtype == dtype and dtype in promotion.HALVES and groups > 1 and depth % 8 == columns % 8 == 0
    return (
        is_free
        and is_usual
        and max(a.size, weights.size, rows * columns) < INDEX_LIMIT
        and versions.has(versions.EXPERTS)
    )


def with_shape(place: Place, *shape: int) -> Place:
    """Of a dense, row-major place."""
    reshaped = place.reshape(shape)
    assert reshaped is not None
    return reshaped


def lower(lowering: Lowering, node: Node) -> None:
    (a, weights, starts), y = (lowering.places[x] for x in node.inputs), lowering.places[node.output]
    builder = Builder()
    builder.add(
        "OperationMoeGroupedMatmul",
        mode=b.MoeGroupedMatmulMode.NONE,
        math_prec=data_type("float32"),
        token_desc=builder.read(with_shape(lowering.dense(a), 1, *a.shape)),
        weight_desc=builder.read(lowering.dense(weights, COLUMNS), COLUMNS),
        first_token_offset_desc=builder.read(with_shape(lowering.dense(starts), starts.size, 1, 1)),
        output_desc=builder.write(with_shape(y, 1, *y.shape)),
    )
    add_backend(lowering, [node], builder, {node.output: y}, needs_compiling=True)
