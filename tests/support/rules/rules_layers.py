"""Interpreter rules for softmax, pooling, dropout, the sampler and the CTC loss."""

import hashlib
import itertools

import numpy as np
from support import reference
from support.interpreter import rule

from cudnn_cy._ir.random import DIGITS


@rule("softmax")
def _(x, axis, mode):
    return getattr(reference, mode)(x, axis) if x.size else x


@rule("softmax_backward")
def _(y, dy, axis, mode):
    if mode == "softmax_backward":
        return y * (dy - (y * dy).sum(axis, keepdims=True))
    return dy - np.exp(y) * dy.sum(axis, keepdims=True)


@rule("dropout")
def _(shape, p):
    return np.random.default_rng().random(shape) >= p


@rule("uniform")
def _(shape, dtype):
    return np.random.default_rng().integers(2 ** DIGITS[dtype], size=shape) / 2 ** DIGITS[dtype]


@rule("seeded_dropout")
def _(shape, p, seed):
    """Programs that were stored with a seed count on this very mask."""
    size, prime = int(np.prod(shape)), 2**31 - 1

    def keys(name, count):
        return np.frombuffer(hashlib.shake_128(f"{name} {seed}".encode()).digest(4 * count), "<u4").astype(np.int64)

    row, column = np.divmod(np.arange(size), 4096)
    rows, columns = keys("rows", row[-1] + 1)[row], keys("columns", min(size, 4096))[column]
    mixed = (((rows + columns) % prime) ** 2 + rows) % prime
    return ((mixed**2 + columns) % prime >= round(p * prime)).reshape(shape)


def _each_window(windows, extent):
    """The index of each result, and those of its window's elements within the array."""
    for at in np.ndindex(windows.counts):
        axes = [
            [p for p in range(i * stride - padding, length, dilation)[:size] if p >= 0]
            for i, length, size, stride, padding, dilation, _ in zip(at, extent, *windows, strict=True)
        ]
        yield (..., *at), (..., *map(list, zip(*itertools.product(*axes), strict=True)))


@rule("pool")
def _(x, windows, mode, padded):
    y = np.empty(x.shape[:2] + windows.counts, x.dtype)
    for at, members in _each_window(windows, x.shape[2:]):
        count = np.prod(windows.size) if padded else len(members[1])
        y[at] = x[members].max(-1) if mode == "max_pool" else x[members].sum(-1) / count
    return y


def _winners(members):
    """The first of equal maxima, but the last NaN."""
    return np.where(
        np.isnan(members).any(-1), members.shape[-1] - 1 - members[..., ::-1].argmax(-1), members.argmax(-1)
    )


@rule("max_pool_positions")
def _(x, y, windows):
    positions = np.empty(y.shape, np.int64)
    for at, members in _each_window(windows, x.shape[2:]):
        positions[at] = np.ravel_multi_index(members[1:], x.shape[2:])[_winners(x[members])]
    return positions


@rule("pool_backward")
def _(dy, *forward, shape, windows, mode, padded):
    dx = np.zeros(shape)
    for at, members in _each_window(windows, shape[2:]):
        count = len(members[1])
        if forward:
            dx[members] += np.where(_winners(forward[0][members])[..., None] == np.arange(count), dy[at][..., None], 0)
        else:
            dx[members] += dy[at][..., None] / (np.prod(windows.size) if padded else count)
    return dx


@rule("laid_out_like")
def _(model, y):
    return y


def _pixel_weights(coordinates, length):
    """Of every pixel for each point, and their derivatives."""
    position = (coordinates[..., None] + 1) * (length - 1) / 2
    low, high = (np.floor(position) + step == np.arange(length) for step in (0, 1))
    return low * (1 - position % 1) + high * (position % 1), (high * 1.0 - low) * (length - 1) / 2


@rule("grid_sample")
def _(x, grid):
    (rows, _), (columns, _) = _pixel_weights(grid[..., 1], x.shape[2]), _pixel_weights(grid[..., 0], x.shape[3])
    weights = (rows[..., None] * columns[..., None, :])[:, None]
    return np.where(weights != 0, weights * x[:, :, None, None], 0).sum((-2, -1))


@rule("grid_sample_backward")
def _(x, grid, dy):
    (rows, down), (columns, across) = (_pixel_weights(grid[..., i], x.shape[3 - i]) for i in (1, 0))
    slopes = [np.einsum("nchw,ncij,nijh,nijw->nij", x, dy, *pair) for pair in ((rows, across), (down, columns))]
    return np.einsum("ncij,nijh,nijw->nchw", dy, rows, columns), np.stack(slopes, -1)


def _reached(emissions, path):
    """The log probability of each state of `path` after each frame."""
    may_skip, rows = path[2:] != path[:-2], [np.where(np.arange(len(path)) == 0, 0.0, -np.inf)]
    for emission in emissions:
        reach = rows[-1].copy()
        reach[1:] = np.logaddexp(reach[1:], rows[-1][:-1])
        reach[2:] = np.logaddexp(reach[2:], np.where(may_skip, rows[-1][:-2], -np.inf))
        rows.append(reach)
        reach += emission
    return np.array(rows)


@rule("ctc_loss")
def _(x, labels, input_lengths, label_lengths, blank, zero_infinity=False):
    losses, gradient = np.empty((x.shape[1], 1)), np.exp(x)
    for n, (frames, count) in enumerate(
        zip(input_lengths.ravel().astype(int), label_lengths.ravel().astype(int), strict=True)
    ):
        path = np.full(2 * count + 1, blank)
        path[1::2] = labels[n, :count]
        emissions = x[:frames, n, path]
        alpha, beta = _reached(emissions, path), _reached(emissions[::-1, ::-1], path[::-1])[:0:-1, ::-1]
        losses[n] = -np.logaddexp.reduce(alpha[-1, -2:])
        occupancy = np.where(emissions == -np.inf, 0, np.exp(alpha[1:] + beta - emissions + losses[n]))
        np.subtract.at(gradient[:frames, n], (slice(None), path), occupancy)
    return losses, gradient
