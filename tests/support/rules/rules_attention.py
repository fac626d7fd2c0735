"""The interpreter's rules for attention, with the gradient in closed form."""

import numpy as np
from support.interpreter import RULES, rule


@rule("attention_kept")
def kept(draw, shape, dropout):
    return np.random.default_rng(draw.ravel()).random(shape) >= dropout


def _modified(modifier, scores, extras):
    made = []
    for kind, inputs, pairs in modifier:
        params = dict(pairs)
        if kind == "pointwise":
            made.append(RULES[kind](*(made[number] for number in inputs), **params))
        elif kind == "position":
            made.append(np.indices(scores.shape, sparse=True)[params["axis"]] + params["start"])
        else:
            made.append(scores if kind == "score" else extras[params["number"]] if kind == "extra" else params["value"])
    return np.broadcast_to(made[-1], scores.shape)


class _Parts:
    """q, and k and v for each of its heads, without padding; the weights; and what dropout multiplies those by."""

    def __init__(self, operands, settings):
        q, k, v, *rest = operands
        flags = settings.has_bias, settings.dropout, *[settings.has_lengths] * 2, settings.is_paged, settings.has_sinks
        bias, draw, queries, keys, table, sinks = (rest.pop(0) if flag else None for flag in flags)
        if settings.is_paged:
            k, v = (np.stack([np.concatenate(list(x[pages]), 1) for pages in table[:, 0, :, 0]]) for x in (k, v))
        if not settings.has_lengths:
            queries, keys = q.shape[2], k.shape[2]
        rows, columns = np.arange(q.shape[2])[:, None], np.arange(k.shape[2])
        self.has_query, self.has_key = rows < queries, columns[:, None] < keys
        self.q = np.where(self.has_query, q, 0)
        self.k, self.v = (np.repeat(np.where(self.has_key, x, 0), q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        scores, self.slope = self.q @ self.k.swapaxes(2, 3) * settings.scale, 1
        if settings.modifier:
            scores, above, below = (_modified(settings.modifier, scores + step, rest) for step in (0, 1e-6, -1e-6))
            self.slope = np.where(np.isfinite(scores), (above - below) / 2e-6, 0)
        ahead = columns - rows - (keys - queries) * settings.is_bottom_right
        left, right = (np.inf if side is None else side for side in (settings.left, settings.right))
        seen = (ahead >= -left) & (ahead <= right) & self.has_query & (columns < keys)
        scores = np.where(seen, scores + (bias if settings.has_bias else 0), -np.inf)
        self.total = np.logaddexp.reduce(scores, axis=3, keepdims=True)
        self.total = np.logaddexp(self.total, sinks) if settings.has_sinks else self.total
        self.weights = np.exp(scores - np.where(self.total == -np.inf, 0, self.total))
        self.keep = kept(draw, scores.shape, settings.dropout) / (1 - settings.dropout) if settings.dropout else 1


def _by_sequence(function, arrays, settings, shapes):
    """Packed sequences, one at a time."""
    (q, k, v, _, _, starts, key_starts, *saved), results = arrays, [np.zeros(shape) for shape in shapes]
    for i in range(len(starts) - 1):
        own, other = (np.s_[:, :, edges[i].item() : edges[i + 1].item()] for edges in (starts, key_starts))
        parts = q[own], k[other], v[other]
        lengths = [np.full((1, 1, 1, 1), x.shape[2]) for x in parts[:2]]
        found = function(*parts, *lengths, *(x[own] for x in saved), settings=settings._replace(longest=None))
        places = (own, other, other) if saved else (own, np.s_[i : i + 1, :, : parts[0].shape[2]])
        for result, at, each in zip(results, places, found, strict=True):
            result[at] = each
    return results


@rule("scaled_attention")
def _(q, k, v, of_q, of_k, of_v, of_y, *lengths, settings, dtype):
    return forward(q * of_q, k * of_k, v * of_v, *lengths, settings=settings)[0] / of_y


@rule("attention")
def forward(*operands, settings):
    q, k, v = operands[:3]
    if settings.longest:
        shapes = (*q.shape[:3], v.shape[3]), (len(operands[3]), q.shape[1], settings.longest[0], 1)
        return tuple(_by_sequence(forward, operands, settings, shapes))
    if settings.has_scales:
        operands = q * operands[-2], k, v * operands[-1], *operands[3:-2]
    x = _Parts(operands, settings)
    return (x.weights * x.keep) @ x.v, x.total


@rule("attention_backward")
def backward(*arrays, settings):
    if settings.longest:
        return tuple(_by_sequence(backward, arrays, settings, [x.shape for x in arrays[:3]]))
    *operands, y, _, dy = arrays
    x = _Parts(operands, settings)
    y, dy = (np.where(x.has_query, each, 0) for each in (y, dy))
    ds = x.weights * (dy @ x.v.swapaxes(2, 3) * x.keep - (dy * y).sum(3, keepdims=True))
    before = ds * x.slope * settings.scale
    per_head = before.swapaxes(2, 3) @ x.q, (x.weights * x.keep).swapaxes(2, 3) @ dy
    pairs = zip(per_head, operands[1:3], strict=True)
    dk, dv = (
        each.reshape(*like.shape[:2], each.shape[1] // like.shape[1], *like.shape[2:]).sum(2) for each, like in pairs
    )
    has_scores = settings.has_bias or any(kind == "extra" for kind, _, _ in settings.modifier)
    return (before @ x.k, dk, dv, ds)[: 3 + has_scores]


def as_an_engine_leaves_them(node, operands, results):
    """With NaN past the lengths. `results` maps some of the node's outputs to arrays."""
    if node.params["settings"].longest:
        owned = [np.arange(x.shape[2])[:, None] for x in operands[:2]]
        inside = [(at >= edges.min()) & (at < edges.max()) for at, edges in zip(owned, operands[5:7], strict=True)]
        masks = [inside[0], True] if node.name == "attention" else [inside[0], inside[1], inside[1]]
        return {y: np.where(at, results[y], np.nan) for y, at in zip(node.outputs, masks, strict=True) if y in results}
    x = _Parts(operands, node.params["settings"])
    by_key = [x.has_key] * 2 if node.name == "attention_backward" else [x.has_query]
    written = dict(zip(node.outputs, [x.has_query, *by_key, x.has_query], strict=False))
    return {value: np.where(written[value], array, np.nan) for value, array in results.items()}
