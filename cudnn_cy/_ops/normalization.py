"""Normalization. Parameters and running statistics may have the input's dtype or another float type."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from cudnn_cy._ir import affine, promotion, views
from cudnn_cy._ir.graph import Operand, Shape, Value
from cudnn_cy._ir.normalization import moments, moved, norm, unbiased
from cudnn_cy._ir.pointwise import cast, pointwise
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.response_norm import LRN
from cudnn_cy._ops import checks
from cudnn_cy._tracing import operation, update

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "local_response_norm", "rms_norm"]

_EPSILON = {"float32": 2.0**-23, "float64": sys.float_info.epsilon}


def _input(name: str, input: object, least_rank: int) -> Value:
    x = checks.floating(name, "input", input)
    if x.ndim < least_rank:
        raise ValueError(f"{name}: input must have at least {least_rank} dimensions, but its shape is {x.shape}")
    return x


def _eps(name: str, eps: object) -> float:
    known = float(checks.number(name, "eps", eps))
    if not known >= 0:
        raise ValueError(f"{name}: eps must not be negative, but it is {known}")
    return known


def _momentum(name: str, momentum: object) -> Value:
    value = checks.operand(name, "momentum", momentum) if momentum is not None else None
    if value is None or not value.weak:
        raise TypeError(f"{name}: momentum must be a number, not {checks.describe(momentum)}")
    return value


def _optional(name: str, shape: Shape, seen_as: Shape, **arguments: object) -> list[Value | None]:
    """Arrays of `shape`, or None."""
    found: list[Value | None] = []
    for argument, given in arguments.items():
        value = None if given is None else checks.floating(name, argument, given)
        if value is not None and value.shape != shape:
            raise ValueError(f"{name}: {argument} must have the shape {shape}, not {value.shape}")
        found.append(value and views.reshape(value, seen_as))
    return found


def _channel_shape(x: Value) -> Shape:
    return views.with_axis((1,) * x.ndim, 1, x.shape[1])


def _per_channel(name: str, x: Value, **arguments: object) -> list[Value | None]:
    return _optional(name, x.shape[1:2], _channel_shape(x), **arguments)


def _running(name: str, x: Value, mean: object, variance: object, needed_if: str | None) -> list[Value]:
    """Both statistics, or neither."""
    found = [value for value in _per_channel(name, x, running_mean=mean, running_var=variance) if value is not None]
    if needed_if and len(found) < 2:
        raise ValueError(f"{name}: running_mean and running_var must be given if {needed_if}")
    if len(found) == 1:
        raise ValueError(f"{name}: give both running_mean and running_var, or neither")
    return found


def _scale_and_bias(
    x: Value, weight: Value | None, bias: Value | None, shape: Shape, narrow: bool = True
) -> tuple[Value, Value]:
    """Of one dtype: that of `x`, or its accumulator. If neither is given, `narrow` says which is faster."""
    given = [value.dtype for value in (weight, bias) if value is not None]
    is_narrow = set(given) == {x.dtype} if given else narrow
    dtype = x.dtype if is_narrow else promotion.accumulator(x.dtype)
    return (
        views.full(shape, 1, dtype) if weight is None else cast(weight, dtype),
        views.full(shape, 0, dtype) if bias is None else cast(bias, dtype),
    )


def _by_running(x: Value, running: Sequence[Value], weight: Value | None, bias: Value | None, eps: float) -> Value:
    wide = promotion.accumulator(x.dtype)
    mean, variance = (cast(value, wide) for value in running)
    scale = pointwise("rsqrt", variance + eps)
    scale = scale if weight is None else scale * cast(weight, wide)
    return affine.AFFINE(x, scale, -mean * scale if bias is None else cast(bias, wide) - mean * scale)


def _store(olds: Sequence[Value | None], news: Sequence[Value]) -> None:
    for old, new in zip(olds, news, strict=False):
        assert old is not None
        update(old, views.reshape(new, old.shape))


@operation
def batch_norm(
    input: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: Operand = 0.1,
    eps: float = 1e-5,
    *,
    out: Value | None = None,
) -> Value:
    """Normalizes each channel of an (N, C, ...) array, then scales it by `weight` and adds `bias`.

    In training it uses the batch's statistics, and moves the running ones towards them in place; the running variance
    is unbiased. Otherwise it uses the running statistics.
    """
    name, training = "batch_norm", checks.flag("batch_norm", "training", training)
    x, eps = _input(name, input, 2), _eps(name, eps)
    weight, bias = _per_channel(name, x, weight=weight, bias=bias)
    running = _running(name, x, running_mean, running_var, None if training else "training is False")
    if not training:
        return _by_running(x, running, weight, bias, eps)
    if x.shape[0] * math.prod(x.shape[2:]) == 1:
        raise ValueError(f"{name}: training needs more than one value for each channel, but input has shape {x.shape}")
    running += [_momentum(name, momentum)] if running else []
    if x.size == 0:
        return x * 1.0
    parameters = _scale_and_bias(x, weight, bias, _channel_shape(x), narrow=False)
    y, _, _, *new = norm(name, x, *parameters, (0, *range(2, x.ndim)), eps, running)
    _store([running_mean, running_var], new)
    return y


@operation
def instance_norm(
    input: Value,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    weight: Value | None = None,
    bias: Value | None = None,
    use_input_stats: bool = True,
    momentum: Operand = 0.1,
    eps: float = 1e-5,
    *,
    out: Value | None = None,
) -> Value:
    """Normalizes each channel of each sample of an (N, C, ...) array, then scales it by `weight` and adds `bias`.

    Running statistics move in place towards the batch's average. With `use_input_stats=False` they are used instead.
    """
    name, use_input_stats = "instance_norm", checks.flag("instance_norm", "use_input_stats", use_input_stats)
    x, eps = _input(name, input, 2), _eps(name, eps)
    weight, bias = _per_channel(name, x, weight=weight, bias=bias)
    running = _running(name, x, running_mean, running_var, None if use_input_stats else "use_input_stats is False")
    if not use_input_stats:
        return _by_running(x, running, weight, bias, eps)
    count, axes = math.prod(x.shape[2:]), tuple(range(2, x.ndim))
    if count == 1:
        raise ValueError(f"{name}: it needs more than one spatial element, but input has shape {x.shape}")
    if x.size == 0:
        return x * 1.0
    if running:
        mean, variance = (reduce("mean", value, [0]) for value in moments(x, axes))
        factor = _momentum(name, momentum)
        new = [moved(running[0], mean, factor), moved(running[1], unbiased(variance, count), factor)]
        _store([running_mean, running_var], new)
    return norm(name, x, *_scale_and_bias(x, weight, bias, _channel_shape(x)), axes, eps)[0]


def _over_last_axes(name: str, x: Value, normalized_shape: object, weight: object, bias: object, eps: float) -> Value:
    shape = checks.integers(name, "normalized_shape", normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"{name}: normalized_shape must be the last dimensions of input, {x.shape}, not {shape}")
    first = x.ndim - len(shape)
    seen_as = (1,) * first + shape
    scale, shift = _optional(name, shape, seen_as, weight=weight, bias=bias)
    if x.size == 0:
        return x * 1.0
    return norm(name, x, *_scale_and_bias(x, scale, shift, seen_as), range(first, x.ndim), eps)[0]


@operation
def layer_norm(
    input: Value,
    normalized_shape: int | Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    *,
    out: Value | None = None,
) -> Value:
    """Normalizes over the last dimensions, which have `normalized_shape`, then scales by `weight` and adds `bias`."""
    name = "layer_norm"
    return _over_last_axes(name, _input(name, input, 1), normalized_shape, weight, bias, _eps(name, eps))


@operation
def rms_norm(
    input: Value,
    normalized_shape: int | Sequence[int],
    weight: Value | None = None,
    eps: float | None = None,
    *,
    out: Value | None = None,
) -> Value:
    """Divides by the root mean square over the last dimensions, which have `normalized_shape`, and scales by `weight`.

    By default `eps` is the machine epsilon of the type that it computes in, which is float32 for the half types.
    """
    name = "rms_norm"
    x = _input(name, input, 1)
    eps = _EPSILON[promotion.accumulator(x.dtype)] if eps is None else _eps(name, eps)
    return _over_last_axes(name, x, normalized_shape, weight, None, eps)


@operation
def group_norm(
    input: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    *,
    out: Value | None = None,
) -> Value:
    """Normalizes each group of channels of each sample, then scales each channel by `weight` and adds `bias`."""
    name = "group_norm"
    x, groups, eps = _input(name, input, 2), checks.integer(name, "num_groups", num_groups), _eps(name, eps)
    if groups < 1 or x.shape[1] % groups:
        raise ValueError(f"{name}: num_groups must be positive and divide the {x.shape[1]} channels, not {groups}")
    weight, bias = _per_channel(name, x, weight=weight, bias=bias)
    if x.size == 0:
        return x * 1.0
    grouped = views.reshape(x, (x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:])))
    shape = (1, *grouped.shape[1:3], 1)
    scale, shift = (views.reshape(value, shape) for value in _scale_and_bias(x, weight, bias, _channel_shape(x)))
    return views.reshape(norm(name, grouped, scale, shift, (2, 3), eps)[0], x.shape)


@operation
def local_response_norm(
    input: Value, size: int, alpha: Operand = 1e-4, beta: Operand = 0.75, k: Operand = 1.0, *, out: Value | None = None
) -> Value:
    """`input / (k + alpha * m) ** beta`, where `m` is the mean square of `size` neighbouring channels."""
    name = "local_response_norm"
    x, size = _input(name, input, 3), checks.integer(name, "size", size)
    if size < 1:
        raise ValueError(f"{name}: size must be at least 1, not {size}")
    alpha, beta, k = (checks.number(name, *each) for each in (("alpha", alpha), ("beta", beta), ("k", k)))
    if x.size == 0:
        return x * 1.0
    return LRN(x, size=size, alpha=float(alpha), beta=float(beta), k=float(k))
