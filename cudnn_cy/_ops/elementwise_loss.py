"""Losses that compare each element with its target. Half types compute in float32, and round once."""

from __future__ import annotations

from cudnn_cy._core import dtypes
from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.pointwise import broadcast_shapes, cast, pointwise, where
from cudnn_cy._ir.views import detach
from cudnn_cy._ops import checks
from cudnn_cy._ops.loss import reduction_of, total
from cudnn_cy._tracing import operation

__all__ = ["binary_cross_entropy", "binary_cross_entropy_with_logits", "l1_loss", "mse_loss"]

_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12  # PyTorch's bounds for a probability of 0 or 1


def _widened(name: str, input: object, target: object) -> tuple[Value, Value, str]:
    """The two in the type of their arithmetic, and the dtype of the loss."""
    x, y = checks.array(name, "input", input), checks.array(name, "target", target)
    if not dtypes.is_floating(dtype := promotion.result_type([x, y])):
        raise TypeError(f"{name}: input or target must be floating-point, but they are {x.dtype} and {y.dtype}")
    broadcast_shapes([x.shape, y.shape], name)
    return cast(x, promotion.accumulator(dtype)), cast(y, promotion.accumulator(dtype)), dtype


def _reduced(losses: Value, how: str, dtype: str, count: Value | None = None) -> Value:
    if how == "mean":
        return cast(total(losses) / (count or losses.size), dtype)
    return cast(total(losses) if how == "sum" else losses, dtype)


def _of_errors(name: str, input: object, target: object, how: str, weight: object) -> Value:
    x, y, dtype = _widened(name, input, target)
    error = x - y
    losses = error * error if name == "mse_loss" else pointwise("abs", error)
    if weight is None:
        return _reduced(losses, how, dtype)
    weights = cast(checks.array(name, "weight", weight), x.dtype)
    if weights.shape != x.shape:
        raise ValueError(f"{name}: weight must have the shape of input, {x.shape}, not {weights.shape}")
    return _reduced(losses * weights, how, dtype, total(weights))


@operation
def mse_loss(
    input: Value,
    target: Value,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Value | None = None,
    *,
    out: Value | None = None,
) -> Value:
    """The squared errors. With `weight`, their mean is a weighted one."""
    return _of_errors("mse_loss", input, target, reduction_of("mse_loss", reduction, size_average, reduce), weight)


@operation
def l1_loss(
    input: Value,
    target: Value,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Value | None = None,
    *,
    out: Value | None = None,
) -> Value:
    """The absolute errors. With `weight`, their mean is a weighted one."""
    return _of_errors("l1_loss", input, target, reduction_of("l1_loss", reduction, size_average, reduce), weight)


def _binary(name: str, input: object, target: object) -> tuple[Value, Value, str]:
    x, y = checks.floating(name, "input", input), checks.floating(name, "target", target)
    if x.shape != y.shape:
        raise ValueError(f"{name}: target must have the shape of input, {x.shape}, not {y.shape}")
    return _widened(name, x, y)


def _weighted(name: str, argument: str, losses: Value, weight: object) -> Value:
    if weight is None:
        return losses
    weights = checks.array(name, argument, weight)
    if broadcast_shapes([losses.shape, weights.shape], name) != losses.shape:
        raise ValueError(f"{name}: {argument} of shape {weights.shape} does not broadcast to input's {losses.shape}")
    return losses * cast(weights, losses.dtype)


def _cross_entropy(p: Value, y: Value) -> Value:
    rest = 1 - p
    lost = detach(where(pointwise("gt", rest, 0.5), (1 - rest - p) / rest, 0))  # by the rounding of 1 - p
    logs = [pointwise("maximum", x, _LEAST_LOG) for x in (pointwise("log", p), pointwise("log", rest) + lost)]
    return (y - 1) * logs[1] - y * logs[0]


@operation
def binary_cross_entropy(
    input: Value,
    target: Value,
    weight: Value | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    out: Value | None = None,
) -> Value:
    """`-(target * log(input) + (1 - target) * log(1 - input))`, with no logarithm below -100.

    An input outside [0, 1] gives NaN.
    """
    name = "binary_cross_entropy"
    (p, y, dtype), how = _binary(name, input, target), reduction_of(name, reduction, size_average, reduce)
    # At 0 and 1 the formula's own gradient would be NaN. There, a term that is always zero carries PyTorch's.
    fixed, is_inside = detach(p), pointwise("ge", p * (1 - p), _LEAST_VARIANCE)
    slope = (p - fixed) * detach((p - y) / _LEAST_VARIANCE)
    losses = _cross_entropy(where(is_inside, p, fixed), y) + where(is_inside, 0, slope)
    return _reduced(_weighted(name, "weight", losses, weight), how, dtype)


@operation
def binary_cross_entropy_with_logits(
    input: Value,
    target: Value,
    weight: Value | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Value | None = None,
    *,
    out: Value | None = None,
) -> Value:
    """`binary_cross_entropy` of `sigmoid(input)`, exact for any logit. `pos_weight` scales the positives' term."""
    name = "binary_cross_entropy_with_logits"
    (x, y, dtype), how = _binary(name, input, target), reduction_of(name, reduction, size_average, reduce)
    positives = _weighted(name, "pos_weight", y * pointwise("softplus", -x, factor=1), pos_weight)
    losses = positives + (1 - y) * pointwise("softplus", x, factor=1)
    return _reduced(_weighted(name, "weight", losses, weight), how, dtype)
