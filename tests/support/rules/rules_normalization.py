"""The interpreter's rules for normalization."""

import numpy as np
from support.interpreter import rule


@rule("norm")
def _norm(x, scale, bias, *running, mode, axes, eps):
    mean = np.where(mode == "rms_norm", 0, x.mean(axes, keepdims=True))
    inverse = 1 / np.sqrt(np.square(x - mean).mean(axes, keepdims=True) + eps)
    results = ((x - mean) * inverse * scale + bias, mean, inverse)
    if running:
        old_mean, old_variance, momentum = running
        variance = x.var(axes, ddof=1, keepdims=True)
        results += (old_mean + (mean - old_mean) * momentum, old_variance + (variance - old_variance) * momentum)
    return results


@rule("norm_backward")
def _norm_backward(dy, x, scale, mean, inverse, mode, axes):
    unit, scaled = (x - mean) * inverse, dy * scale
    dx = scaled - unit * (scaled * unit).mean(axes, keepdims=True)
    dx = dx - np.where(mode == "rms_norm_backward", 0, scaled.mean(axes, keepdims=True))
    shared = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
    return dx * inverse, (dy * unit).sum(shared, keepdims=True), dy.sum(shared, keepdims=True)


@rule("affine")
def _affine(x, scale, shift):
    return x * scale + shift


def _window_sums(x, before, after):
    return np.stack([x[:, max(c - before, 0) : c + after + 1].sum(1) for c in range(x.shape[1])], 1)


@rule("local_response_norm")
def _response_norm(x, size, alpha, beta, k):
    return x * (k + alpha / size * _window_sums(x * x, size // 2, (size - 1) // 2)) ** -beta


@rule("local_response_norm_backward")
def _response_norm_backward(dy, x, y, size, alpha, beta, k):
    base = k + alpha / size * _window_sums(x * x, size // 2, (size - 1) // 2)
    return dy * base**-beta - 2 * alpha * beta / size * x * _window_sums(dy * y / base, (size - 1) // 2, size // 2)
