"""Interpreter rules for quantized weights and grouped products, and the references that they are made of."""

import itertools

import numpy as np
from support.interpreter import rule


def packed(numbers):
    """Integers from -8 to 7, two to a byte."""
    return (numbers[..., ::2] % 16 + numbers[..., 1::2] % 16 * 16).astype(np.uint8)


def spread(scales, block, shape):
    """The scale of each element."""
    return scales[np.ix_(*(np.arange(length) // size for length, size in zip(shape, block, strict=True)))]


def runs(ends):
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


@rule("dequantize")
def dequantize(weight, scales, block, dtype=None):
    if weight.dtype == np.uint8:
        signed = weight.astype(np.int8)
        weight = np.stack([signed << 4 >> 4, signed >> 4], -1).reshape(*weight.shape[:-1], -1)
    return weight * spread(scales, block, weight.shape)


@rule("quantized_matmul")
def _(x, weight, scales, block, dtype):
    return x @ dequantize(weight, scales, block).T


@rule("grouped_mm")
def grouped(a, b, ends, dtype=None):
    y = np.zeros((len(a), b.shape[2]))
    for run, matrix in zip(runs(ends), b, strict=True):
        y[run] = a[run].astype(np.float64) @ matrix
    return y


@rule("grouped_outer")
def grouped_outer(a, b, ends, dtype=None):
    return np.stack([a[run].astype(np.float64).T @ b[run] for run in runs(ends)])


@rule("expert_matmul")
def _(a, b, starts, dtype):
    assert starts[0] == 0 and (np.diff([*starts, len(a)]) >= 0).all(), "cuDNN would read outside its arrays"
    return grouped(a, b, [*starts[1:], len(a)])
