"""Sorting, searching and running sums."""

from __future__ import annotations

from cudnn_cy._ir import views
from cudnn_cy._ir.graph import Node, Primitive, Value
from cudnn_cy._ir.pointwise import cast

# Where the first `count` elements of each row lie once it is sorted. Equal elements keep their order, NaN is the
# largest, and -0.0 equals 0.0.
SORT = Primitive("sort", lambda x, count, descending: [((*x.shape[:-1], count), "int64")])
# Running sums along `axis`, in a fixed order; half types add in float32. An optional second operand has booleans of the
# same shape, and the sum starts anew wherever one is true.
SCAN = Primitive("cumsum", lambda x, *heads, axis, dtype: [(x.shape, dtype)])
# For each element of `sought`, the first position at which its ascending row of x is larger, or else the last.
# Both are int64.
SEARCH = Primitive("search", lambda x, sought: [(sought.shape, "int64")])


def order(x: Value, axis: int, count: int, descending: bool = False) -> Value:
    """SORT along any axis."""
    if x.shape[axis] == 1:
        return views.full(views.with_axis(x.shape, axis, count), 0, "int64")
    return views.transpose(SORT(views.transpose(x, axis, -1), count=count, descending=descending), axis, -1)


def cumsum(x: Value, axis: int, dtype: str) -> Value:
    """`dtype` is int64 or a float type."""
    return SCAN(x, axis=axis, dtype=dtype) if x.shape[axis] > 1 else cast(x, dtype)


@SCAN.gradient
def _(node: Node, dy: Value) -> list[Value]:
    """Only the compiler makes sums that start anew, after every gradient has been taken."""
    axis = node.params["axis"]

    def flipped(x: Value) -> Value:
        return views.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)

    return [flipped(cumsum(flipped(dy), axis, dy.dtype))]
