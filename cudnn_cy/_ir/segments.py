"""Consecutive runs of positions, given by where each ends, and the products that have a matrix for each run."""

from __future__ import annotations

from cudnn_cy._ir import indexing, views
from cudnn_cy._ir.graph import Node, Primitive, Value
from cudnn_cy._ir.linear import product_type
from cudnn_cy._ir.pointwise import cast, pointwise
from cudnn_cy._ir.reduction import reduce

# In both, `ends` is an int32 vector that never decreases, and stays between 0 and the number of rows.
# (rows, K), (runs, K, N), ends -> (rows, N): each run of rows times its matrix. Rows after the last run give zeros.
GROUPED = Primitive("grouped_mm", lambda a, b, ends, dtype: [((a.shape[0], b.shape[2]), dtype)])
# (rows, K), (rows, N), ends -> (runs, K, N): for each run, the transpose of its rows in one times those in the other.
GROUPED_OUTER = Primitive("grouped_outer", lambda a, b, ends, dtype: [((ends.size, a.shape[1], b.shape[1]), dtype)])


def starts_of(ends: Value) -> Value:
    return views.embed(views.narrow(ends, 0, 0, ends.size - 1), ends.shape, (1,))


def owners(ends: Value, count: int) -> Value:
    """The run that each of `count` positions lies in; after the last run, the number of runs."""
    has_ended = pointwise("le", ends, indexing.iota((count, 1)))
    return views.reshape(reduce("sum", cast(has_ended, "int32"), [1]), (count,))


def grouped(op: Primitive, a: Value, b: Value, ends: Value, dtype: str | None = None) -> Value:
    """`op` is GROUPED or GROUPED_OUTER, and `dtype` as for a matmul."""
    y = op(a, b, ends, dtype=dtype or product_type(a.dtype))
    return y if a.size and b.size and ends.size else views.full(y.shape, 0, y.dtype)


def _alike(node: Node, dy: Value) -> list[Value]:
    return [cast(x, product_type(node.inputs[0].dtype)) for x in (*node.inputs[:2], dy)]


@GROUPED.gradient
def _(node: Node, dy: Value) -> list[Value | None]:
    (a, b, dy), ends = _alike(node, dy), node.inputs[2]
    # The matrices are usually stored as (N, K), and so is their gradient then.
    return [grouped(GROUPED, dy, views.transpose(b), ends), views.transpose(grouped(GROUPED_OUTER, dy, a, ends)), None]


@GROUPED_OUTER.gradient
def _(node: Node, dy: Value) -> list[Value | None]:
    (a, b, dy), ends = _alike(node, dy), node.inputs[2]
    return [grouped(GROUPED, b, views.transpose(dy), ends), grouped(GROUPED, a, dy, ends), None]
