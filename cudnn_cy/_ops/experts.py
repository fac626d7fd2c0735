"""The product of a mixture of experts."""

from __future__ import annotations

from cudnn_cy._ir import indexing, linear, segments
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import transpose
from cudnn_cy._ops.blend import Blend, factors
from cudnn_cy._ops.positions import indices
from cudnn_cy._tracing import operation
from cudnn_cy.bindings import NotSupportedError

__all__ = ["grouped_mm"]


def _ends(offs: object, groups: int | None, length: int) -> Value:
    """If any is wrong, every group is empty, so that nothing is read by it."""
    if offs is None:
        raise ValueError("grouped_mm: an operand of two dimensions needs offs, the end of each of its groups")
    ends = cast(indices("grouped_mm", "offs", offs), "int64")
    if ends.ndim != 1 or groups not in (None, ends.size):
        raise ValueError(f"grouped_mm: offs must have the shape ({groups or 'groups'},), not {ends.shape}")
    if length >= 2**30:
        raise NotSupportedError(f"grouped_mm: the grouped dimension must be shorter than 2**30, but is {length}")
    if not ends.size:
        return cast(ends, "int32")
    is_wrong = pointwise("logical_or", pointwise("lt", ends, segments.starts_of(ends)), pointwise("gt", ends, length))
    is_wrong = reduce("amax", is_wrong, [0])
    return indexing.checked(cast(where(is_wrong, 0, ends), "int32"), is_wrong, "grouped_mm")


@operation
def grouped_mm(
    mat_a: Value,
    mat_b: Value,
    *,
    offs: Value | None = None,
    bias: Value | None = None,
    out_dtype: object = None,
    out: Value | None = None,
) -> Value:
    """A matmul for each of G groups. `offs` holds where each group ends along the dimension that they share out.

    (T, K) by (G, K, N) gives (T, N): each group of rows has its own matrix. (G, M, K) by (K, T) likewise gives (M, T).
    (M, T) by (T, N) gives (G, M, N): each group's share of the sum. (G, M, K) by (G, K, N) takes no `offs`.

    `offs` is run-time data, and a group may be empty. What lies after the last group is ignored, and gives zeros.
    Offsets that are negative, decrease or pass the end raise at a later call. The dtypes are those of `matmul`.
    """
    name = "grouped_mm"
    a, b = factors(name, mat_a=mat_a, mat_b=mat_b)
    if bias is not None:
        raise NotSupportedError(f"{name}: bias is not supported, as in PyTorch; add it to the result")
    if not {a.ndim, b.ndim} <= {2, 3} or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"{name}: the operands must be ([G,] M, K) and ([G,] K, N), not {a.shape} and {b.shape}")
    finish = Blend(name, a.dtype, 1, 0, out_dtype, out)
    dtype = finish.product_dtype
    if a.ndim == b.ndim == 3:
        if offs is not None or a.shape[0] != b.shape[0]:
            raise ValueError(f"{name}: operands of {a.shape} and {b.shape} need equally many groups, and no offs")
        return finish(linear.matmul(a, b, dtype))
    if a.ndim == b.ndim:
        return finish(segments.grouped(segments.GROUPED_OUTER, transpose(a), b, _ends(offs, None, b.shape[0]), dtype))
    rows, matrices = (a, b) if a.ndim == 2 else (transpose(b), transpose(a))
    y = segments.grouped(segments.GROUPED, rows, matrices, _ends(offs, matrices.shape[0], rows.shape[0]), dtype)
    return finish(y if a.ndim == 2 else transpose(y))
