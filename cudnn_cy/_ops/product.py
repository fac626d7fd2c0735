"""Matrix products."""

from __future__ import annotations

from cudnn_cy._ir import linear as ir
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.views import reshape, transpose
from cudnn_cy._ops.blend import Blend, factors
from cudnn_cy._tracing import operation

__all__ = ["bmm", "linear", "matmul"]


def _product(a: Value, b: Value, dtype: str) -> Value:
    """A vector counts as a row on the left and as a column on the right, and that axis is dropped again."""
    y = ir.matmul(reshape(a, (1, a.size)) if a.ndim == 1 else a, reshape(b, (b.size, 1)) if b.ndim == 1 else b, dtype)
    *batch, rows, columns = y.shape
    return reshape(y, batch + [rows] * (a.ndim > 1) + [columns] * (b.ndim > 1))


@operation
def matmul(
    input: Value,
    other: Value,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: object = None,
    out: Value | None = None,
) -> Value:
    """`alpha * (input @ other) + beta * out`. Leading dimensions broadcast, and either operand may be a vector.

    Half types accumulate in float32. int8 gives int32 and fp8 gives float32, unless `out_dtype` says otherwise; the
    conversion to that saturates.
    """
    a, b = factors("matmul", input=input, other=other)
    if not a.ndim or not b.ndim:
        raise ValueError(f"matmul: both operands need a dimension, but their shapes are {a.shape} and {b.shape}")
    if a.shape[-1] != (inner := b.shape[-min(b.ndim, 2)]):
        raise ValueError(
            f"matmul: input of shape {a.shape} has {a.shape[-1]} columns, but other of shape {b.shape} has {inner} rows"
        )
    finish = Blend("matmul", a.dtype, alpha, beta, out_dtype, out)
    return finish(_product(a, b, finish.product_dtype))


@operation
def bmm(input: Value, mat2: Value, out_dtype: object = None, *, out: Value | None = None) -> Value:
    """`matmul` of (B, M, K) and (B, K, N), with no broadcasting."""
    a, b = factors("bmm", input=input, mat2=mat2)
    if (a.ndim, b.ndim) != (3, 3) or (a.shape[0], a.shape[2]) != b.shape[:2]:
        raise ValueError(f"bmm: input and mat2 must be (B, M, K) and (B, K, N), not {a.shape} and {b.shape}")
    finish = Blend("bmm", a.dtype, 1, 0, out_dtype, out)
    return finish(ir.matmul(a, b, finish.product_dtype))


@operation
def linear(
    input: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: object = None,
    out: Value | None = None,
) -> Value:
    """`alpha * (input @ weight.T) + bias + beta * out`, for a weight of (out_features, in_features). See `matmul`."""
    x, w = factors("linear", input=input, weight=weight)
    if w.ndim not in (1, 2):
        raise ValueError(f"linear: weight must be (out_features, in_features) or (in_features,), not {w.shape}")
    if x.shape[-1:] != w.shape[-1:]:
        raise ValueError(f"linear: weight of shape {w.shape} takes {w.shape[-1]} features, but input is {x.shape}")
    finish = Blend("linear", x.dtype, alpha, beta, out_dtype, out)
    y = _product(x, transpose(w) if w.ndim == 2 else w, finish.product_dtype)
    if bias is not None:
        bias = finish.bias(bias)
        pairs = zip(reversed(bias.shape), reversed(y.shape), strict=False)
        if bias.ndim > y.ndim or any(size not in (1, needed) for size, needed in pairs):
            raise ValueError(f"linear: bias of shape {bias.shape} does not broadcast to the result's shape {y.shape}")
    return finish(y, bias)
