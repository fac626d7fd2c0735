"""Losses. A label out of range makes its loss NaN, and is an IndexError at a later call."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cudnn_cy._core import dtypes
from cudnn_cy._ir import ctc, indexing, promotion, softmax, tables
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.pointwise import cast, pointwise, where, widen
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import embed, full, narrow, reshape, with_axis
from cudnn_cy._ops import checks
from cudnn_cy._ops.positions import indices
from cudnn_cy._tracing import operation

__all__ = ["cross_entropy", "ctc_loss", "nll_loss"]

_REDUCTIONS = ("none", "mean", "sum")


def reduction_of(name: str, reduction: str, size_average: bool | None, reduced: bool | None) -> str:
    """The two flags are PyTorch's older way to say it."""
    if size_average is not None or reduced is not None:
        if reduced is not None and not checks.flag(name, "reduce", reduced):
            return "none"
        return "mean" if size_average is None or checks.flag(name, "size_average", size_average) else "sum"
    checks.choice(name, "reduction", reduction, _REDUCTIONS)
    return reduction


def total(x: Value) -> Value:
    return reshape(reduce("sum", x, range(x.ndim)), ())


def _scores(name: str, input: object, weight: object) -> tuple[Value, int, Value | None]:
    """The input, its axis of classes, and their weights along that."""
    x = checks.floating(name, "input", input)
    if x.ndim == 0:
        raise ValueError(f"{name}: input must have a dimension of classes")
    x, axis = widen(x), int(x.ndim > 1)
    if weight is None:
        return x, axis, None
    weights = checks.floating(name, "weight", weight)
    if weights.shape != (x.shape[axis],):
        raise ValueError(f"{name}: weight must have the shape ({x.shape[axis]},), not {weights.shape}")
    return x, axis, reshape(cast(weights, x.dtype), with_axis((1,) * x.ndim, axis, weights.size))


def _of_labels(
    name: str, x: Value, axis: int, weights: Value | None, target: object, ignore: object, how: str, smoothing: float
) -> Value:
    labels, classes, shape = indices(name, "target", target), x.shape[axis], x.shape[:axis] + x.shape[axis + 1 :]
    if not shape and labels.shape == (1,):  # PyTorch takes that for the label of a single sample
        labels = reshape(labels, ())
    if labels.shape != shape:
        raise ValueError(
            f"{name}: for input of shape {x.shape}, target must have the shape {shape}, not {labels.shape}"
        )
    labels = cast(labels, "int64")
    counts = pointwise("ne", labels, checks.integer(name, "ignore_index", ignore))
    labels = indexing.checked(labels, pointwise("logical_and", counts, indexing.is_outside(labels, classes)), name)

    def at_labels(terms: Value) -> Value:
        return reshape(indexing.pick(terms, axis, reshape(labels, with_axis(x.shape, axis, 1))), shape)

    x = x if weights is None else x * weights
    losses = -at_labels(x)
    if smoothing:
        losses = losses * (1 - smoothing) - reshape(reduce("sum", x, [axis]), shape) * (smoothing / classes)
    valid = pointwise("logical_and", pointwise("ge", labels, 0), pointwise("lt", labels, classes))
    losses = where(counts, where(valid, losses, math.nan), 0)
    if how != "mean":
        return losses if how == "none" else total(losses)
    shares = (
        cast(counts, x.dtype)
        if weights is None
        else where(pointwise("logical_and", counts, valid), at_labels(weights), 0)
    )
    return total(losses) / total(shares)


@operation
def nll_loss(
    input: Value,
    target: Value,
    weight: Value | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    out: Value | None = None,
) -> Value:
    """Minus the log probability that `input` (N, C, ...) has for each class in `target` (N, ...)."""
    how = reduction_of("nll_loss", reduction, size_average, reduce)
    return cast(_of_labels("nll_loss", *_scores("nll_loss", input, weight), target, ignore_index, how, 0), input.dtype)


def _of_probabilities(x: Value, axis: int, weights: Value | None, target: Value, how: str, smoothing: float) -> Value:
    if target.shape != x.shape:
        raise ValueError(f"cross_entropy: a target of probabilities must have the shape {x.shape}, not {target.shape}")
    wanted = cast(target, x.dtype)
    if smoothing:
        wanted = wanted * (1 - smoothing) + smoothing / x.shape[axis]
    terms = x * wanted if weights is None else x * wanted * weights
    losses = -reshape(reduce("sum", terms, [axis]), x.shape[:axis] + x.shape[axis + 1 :])
    return losses if how == "none" else total(losses) / (losses.size if how == "mean" else 1)


@operation
def cross_entropy(
    input: Value,
    target: Value,
    weight: Value | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    out: Value | None = None,
) -> Value:
    """`nll_loss` of the `log_softmax` of `input`. `target` has classes, or probabilities in the shape of `input`."""
    name = "cross_entropy"
    how, smoothing = (
        reduction_of(name, reduction, size_average, reduce),
        checks.number(name, "label_smoothing", label_smoothing),
    )
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{name}: label_smoothing must be between 0 and 1, not {smoothing}")
    x, axis, weights = _scores(name, input, weight)
    if not dtypes.is_floating(checks.array(name, "target", target).dtype):
        x = softmax.log_softmax(x, axis)
        return cast(_of_labels(name, x, axis, weights, target, ignore_index, how, smoothing), input.dtype)
    if checks.integer(name, "ignore_index", ignore_index) >= 0:
        raise ValueError(f"{name}: ignore_index has no meaning for a target of probabilities")
    dtype = promotion.result_type([input, target])
    x = softmax.log_softmax(cast(x, promotion.accumulator(dtype)), axis)
    return cast(_of_probabilities(x, axis, weights, target, how, smoothing), dtype)


def _lengths(argument: str, given: object, batch: int, limit: int, dtype: str) -> tuple[Value, Sequence[int] | None]:
    """As (N, 1), and as numbers if they are known already."""
    known = None if isinstance(given, Value) and not given.weak else checks.integers("ctc_loss", argument, given)
    lengths = indices("ctc_loss", argument, given) if known is None else tables.table(known, dtype)
    if lengths.size != batch:
        raise ValueError(f"ctc_loss: {argument} must have one entry for each of {batch} inputs, not {lengths.size}")
    if known and not 0 <= min(known) <= max(known) <= limit:
        raise ValueError(f"ctc_loss: {argument} must be between 0 and {limit}, not {known}")
    return reshape(cast(lengths, dtype), (batch, 1)), known


def _between(x: Value, low: int, high: int) -> Value:
    return pointwise("logical_and", pointwise("ge", x, low), pointwise("le", x, high))


def _padded_labels(targets: Value, target_lengths: object, x: Value) -> tuple[Value, Value, Value]:
    """The labels as (N, S), their lengths, and whether each length is possible."""
    frames, batch, _ = x.shape
    if targets.ndim not in (1, 2) or (targets.ndim == 2 and targets.shape[0] != batch):
        raise ValueError(f"ctc_loss: targets must be concatenated or have the shape ({batch}, *), not {targets.shape}")
    labels, room = cast(targets, x.dtype), targets.shape[-1]
    lengths, known = _lengths("target_lengths", target_lengths, batch, room, x.dtype)
    longest = max(min(max(known) if known else room, frames), 1)  # one that is longer than every input has no path
    if targets.ndim == 2:
        labels = embed(narrow(labels, 1, 0, min(longest, room)), (batch, longest), (0, 0))
        return labels, lengths, _between(lengths, 0, room)
    if known and sum(known) != room:
        raise ValueError(f"ctc_loss: target_lengths add up to {sum(known)}, but there are {room} targets")
    starts = ctc.starts_of(lengths)
    possible = _between(where(pointwise("lt", lengths, 0), -1, starts + lengths), 0, room)
    return ctc.pick(labels, starts + ctc.columns(longest, x.dtype)), lengths, possible


@operation
def ctc_loss(
    log_probs: Value,
    targets: Value,
    input_lengths: Value | Sequence[int],
    target_lengths: Value | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    out: Value | None = None,
) -> Value:
    """Connectionist temporal classification of `log_probs` (T, N, C), for `targets` (N, S) or concatenated.

    As in PyTorch, the gradient takes `log_probs` to come from `log_softmax`. Lengths that are Python integers are part
    of the signature; give arrays if they change from call to call.
    """
    name = "ctc_loss"
    x, labels = checks.floating(name, "log_probs", log_probs), indices(name, "targets", targets)
    checks.choice(name, "reduction", reduction, _REDUCTIONS)
    zero_infinity = checks.flag(name, "zero_infinity", zero_infinity)
    if x.ndim not in (2, 3) or 0 in (x.shape[0], x.shape[-1]):
        raise ValueError(f"{name}: log_probs must be (T, N, C) or (T, C), with frames and classes, not {x.shape}")
    if x.ndim == 2:
        x, labels = reshape(x, (x.shape[0], 1, x.shape[1])), reshape(labels, (1, labels.size))
    x, (frames, batch, classes), blank = widen(x), x.shape, checks.integer(name, "blank", blank)
    if not 0 <= blank < classes:
        raise ValueError(f"{name}: blank must be between 0 and {classes - 1}, not {blank}")
    durations, _ = _lengths("input_lengths", input_lengths, batch, frames, x.dtype)
    labels, lengths, valid = _padded_labels(labels, target_lengths, x)

    # What is out of range must not reach the kernel, which would read outside its arrays.
    longest = labels.shape[1]
    usable = pointwise("logical_and", _between(labels, 0, classes - 1), pointwise("ne", labels, blank))
    faults = where(usable, 0.0, pointwise("lt", ctc.columns(longest, x.dtype), lengths))
    valid = pointwise("logical_and", valid, pointwise("eq", reduce("sum", faults, [1]), 0))
    valid = pointwise("logical_and", valid, _between(durations, 0, frames))
    valid = indexing.checked(valid, pointwise("logical_not", valid), name)
    too_long = pointwise("gt", lengths, longest)
    operands = (
        where(usable, labels, (blank + 1) % classes),
        where(valid, where(too_long, 0, durations), 0),
        where(valid, pointwise("minimum", lengths, longest), 0),
    )
    losses = ctc.CTC(x, *operands, blank=blank, zero_infinity=zero_infinity) if batch else full((0, 1), 0, x.dtype)
    losses = where(valid, where(pointwise("eq", losses, math.inf), 0, losses) if zero_infinity else losses, math.nan)
    if reduction == "none":
        return cast(reshape(losses, log_probs.shape[1:-1]), log_probs.dtype)
    return cast(
        total(losses / pointwise("maximum", lengths, 1)) / batch if reduction == "mean" else total(losses),
        log_probs.dtype,
    )
