"""Attention and its gradients in NumPy, and operands for it."""

import numpy as np
from support.running import array

import cudnn_cy as dnn

LIMITS = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-8}


def one_sequence(q, k, v, dy, *, is_causal=False, window=(None, None), align="top_left", modify=None, sinks=None):
    """The result, and the gradients of q, k, v, the sinks and the modified scores. Arrays have the heads first."""
    group, scale = len(q) // len(k), q.shape[2] ** -0.5
    k, v = (np.repeat(x, group, 0) for x in (k, v))
    scores, slope = q @ k.swapaxes(1, 2) * scale, 1
    head, row, column = np.indices(scores.shape, sparse=True)
    if modify:
        with np.errstate(invalid="ignore"):
            scores, above, below = (modify(scores + step, head, row, column) for step in (0, 1e-5, -1e-5))
            slope = np.nan_to_num((above - below) / 2e-5)
    ahead = column - row - (k.shape[1] - q.shape[1]) * (align == "bottom_right")
    left, right = (np.inf if side is None else side for side in window)
    powers = np.exp(np.where((ahead >= -left) & (ahead <= (0 if is_causal else right)), scores, -np.inf))
    extra = np.zeros((len(q), 1, 1)) if sinks is None else np.exp(sinks)[:, None, None]
    total = np.maximum(powers.sum(2, keepdims=True) + extra, 1e-300)
    weights = powers / total
    y = weights @ v
    sums = (dy * y).sum(2, keepdims=True)
    ds = weights * (dy @ v.swapaxes(1, 2) - sums)
    per_head = (ds * slope).swapaxes(1, 2) @ q * scale, weights.swapaxes(1, 2) @ dy
    dk, dv = (x.reshape(len(q) // group, group, *x.shape[1:]).sum(1) for x in per_head)
    return y, ds * slope @ k * scale, dk, dv, -(extra / total * sums).sum((1, 2)), ds


def reference(q, k, v, dy, queries=None, keys=None, score_mod=None, **options):
    """The same for a batch, with zeros past the lengths."""
    shapes = dy.shape, q.shape, k.shape, v.shape, q.shape[:2], (*q.shape[:3], k.shape[2])
    results = [np.zeros(shape) for shape in shapes]
    for i in range(len(q)):
        m, n = q.shape[2] if queries is None else queries[i], k.shape[2] if keys is None else keys[i]
        modify = score_mod and (lambda score, *indices, i=i: score_mod(np, score, i, *indices))
        found = one_sequence(q[i, :, :m], k[i, :, :n], v[i, :, :n], dy[i, :, :m], modify=modify, **options)
        for result, each in zip(results, found, strict=True):
            result[(i, *map(slice, each.shape))] = each
    return results


def operands(rng, queries=150, keys=200, dtype="float16", batch=3, heads=(4, 2), features=64):
    """q, k, v and dy."""
    sizes = (heads[0], queries), (heads[1], keys), (heads[1], keys), (heads[0], queries)
    return [array(rng.standard_normal((batch, *size, features)), dtype) for size in sizes]


def spoil(arrays, queries, keys):
    for x, lengths in zip(arrays, (queries, keys, keys, queries), strict=False):
        for sample, length in zip(x.values, lengths, strict=True):
            sample[:, length:] = np.nan


def values(arrays):
    return [x.values for x in arrays]


def differentiated(function, dy, *arrays):
    y, pullback = dnn.vjp(function, *arrays)
    return [y, *pullback(dy)]
