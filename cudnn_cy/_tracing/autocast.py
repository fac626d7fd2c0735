"""The casts that PyTorch's autocast puts before the namesakes of our functions."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from cudnn_cy._core import dtypes
from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.pointwise import cast
from cudnn_cy._tracing import nests

_NARROWED = """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul bmm einsum
    scaled_dot_product_attention varlen_attn grouped_mm"""
_WIDENED = """exp log pow reciprocal rsqrt softplus tan softmax log_softmax logsumexp sum prod cumsum norm normalize
    layer_norm group_norm interpolate cross_entropy nll_loss mse_loss l1_loss binary_cross_entropy_with_logits
    ctc_loss square"""
_IS_NARROWED = dict.fromkeys(_NARROWED.split(), True) | dict.fromkeys(_WIDENED.split(), False)


def applied(name: str, signature: inspect.Signature, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """What we add to PyTorch's arguments is keyword-only, and stays as it is."""
    torch = sys.modules["torch"]
    if name not in _IS_NARROWED or not torch.is_autocast_enabled("cuda"):
        return args, kwargs
    dtype = str(dtypes.canonical(torch.get_autocast_dtype("cuda"))) if _IS_NARROWED[name] else "float32"

    def converted(leaf: Any) -> Any:
        is_eligible = isinstance(leaf, Value) and not leaf.weak and leaf.dtype in (*promotion.HALVES, "float32")
        return cast(leaf, dtype) if is_eligible else leaf

    theirs = {key for key, each in signature.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD}
    args, shared = nests.map_arguments(converted, args, {key: x for key, x in kwargs.items() if key in theirs})
    return args, {**kwargs, **shared}
