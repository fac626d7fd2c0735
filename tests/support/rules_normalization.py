"""The interpreter's rules for normalization."""

import numpy as np
from support.interpreter import rule


@rule("norm")
def _norm(x, scale, bias, *running, mode, axes, eps):
    mean = x.mean(axes, keepdims=True) * (mode != "rms_norm")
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
    dx = dx - scaled.mean(axes, keepdims=True) * (mode != "rms_norm_backward")
    shared = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
    return dx * inverse, (dy * unit).sum(shared, keepdims=True), dy.sum(shared, keepdims=True)


@rule("affine")
def _affine(x, scale, shift):
    return x * scale + shift
