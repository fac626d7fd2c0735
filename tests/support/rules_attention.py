"""The interpreter's rules for attention, with the gradient in closed form."""

import numpy as np
from support.interpreter import rule


@rule("attention_kept")
def kept(draw, shape, dropout):
    return np.random.default_rng(draw.ravel()).random(shape) >= dropout


def _parts(operands, settings):
    """q, then k and v for each of its heads, the weights, their log-sum-exp, and what dropout multiplies them by."""
    q, k, v, *rest = operands
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * settings.scale + (rest[0] if settings.has_bias else 0)
    ahead = np.arange(k.shape[2]) - np.arange(q.shape[2])[:, None]
    left, right = (np.inf if side is None else side for side in (settings.left, settings.right))
    scores = np.where((ahead >= -left) & (ahead <= right), scores, -np.inf)
    total = np.logaddexp.reduce(scores, axis=3, keepdims=True)
    keep = kept(rest[-1], scores.shape, settings.dropout) / (1 - settings.dropout) if settings.dropout else 1
    return q, k, v, np.exp(scores - np.where(total == -np.inf, 0, total)), total, keep


@rule("attention")
def _(*operands, settings):
    _, _, v, weights, total, keep = _parts(operands, settings)
    return (weights * keep) @ v, total


@rule("attention_backward")
def _(*arrays, settings):
    *operands, y, _, dy = arrays
    q, k, v, weights, _, keep = _parts(operands, settings)
    ds = weights * (dy @ v.swapaxes(2, 3) * keep - (dy * y).sum(3, keepdims=True))
    per_head = ds.swapaxes(2, 3) @ q * settings.scale, (weights * keep).swapaxes(2, 3) @ dy
    pairs = zip(per_head, operands[1:3], strict=True)
    dk, dv = (each.reshape(*x.shape[:2], -1, *x.shape[2:]).sum(2) for each, x in pairs)
    return (ds @ k * settings.scale, dk, dv, ds)[: 3 + settings.has_bias]
