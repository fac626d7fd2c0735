"""Interpreter rules for softmax, pooling, dropout, the sampler and the CTC loss."""

import itertools

import numpy as np
from support import reference
from support.interpreter import evaluate, rule

from cudnn_cy._compiler.lowering.random import hashed, keys
from cudnn_cy._ir import ctc
from cudnn_cy._ir.leaves import input_array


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


@rule("seeded_dropout")
def _(shape, p, seed):
    size = int(np.prod(shape))
    return evaluate([hashed(*keys(seed, size), p)], {})[0].ravel()[:size].reshape(shape)


def _each_window(windows, extent):
    """The index of each result, and those of its window's elements within the array."""
    for at in np.ndindex(windows.counts):
        axes = [[p for p in windows.positions(axis)[i] if 0 <= p < extent[axis]] for axis, i in enumerate(at)]
        yield (..., *at), (..., *map(list, zip(*itertools.product(*axes), strict=True)))


@rule("pool")
@rule("finite_max_pool")
def _(x, windows, mode, padded):
    y = np.empty(x.shape[:2] + windows.counts)
    for at, members in _each_window(windows, x.shape[2:]):
        count = np.prod(windows.size) if padded else len(members[1])
        y[at] = x[members].max(-1) if mode == "max_pool" else x[members].sum(-1) / count
    return y


@rule("pool_backward")
def _(dy, *forward, shape, windows, mode, padded):
    dx = np.zeros(shape)
    for at, members in _each_window(windows, shape[2:]):
        count = len(members[1])
        if forward:
            dx[members] += dy[at][..., None] * (forward[0][members].argmax(-1)[..., None] == np.arange(count))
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


@rule("ctc_loss")
def _(*arrays, blank, zero_infinity):
    inputs = [input_array(array.shape, "float64") for array in arrays]
    return tuple(evaluate(ctc.composed(*inputs, blank), dict(zip(inputs, arrays, strict=True))))
