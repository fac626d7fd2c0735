"""Calls on PyTorch's GPU tensors just as they lie in memory, against the same call in float64 on the CPU."""

import pytest
from support.running import Array, check
from support.tolerance import TOLERANCES

import cudnn_cy as dnn


def torch():
    return pytest.importorskip("torch")


def randn(*shape, dtype="float16"):
    return torch().randn(shape, device="cuda").to(getattr(torch(), dtype))


def wide(x):
    return x.detach().cpu().double().contiguous() if x.is_floating_point() else x.cpu()


def assert_right(actual, expected, slack=1, floor=None):
    dtype = str(actual.dtype).removeprefix("torch.")
    limits = {"tolerance": TOLERANCES[dtype] * slack, "floor": floor} if dtype in TOLERANCES else {}
    check(Array(wide(actual).numpy(), dtype), expected.detach().cpu().numpy(), dtype, **limits)


def assert_agrees(call, *arrays, dy=None, slack=1, floor=None):
    """`call(library, *arrays)`; with `dy`, its gradients too. Returns our result and gradients."""
    twins = [wide(x).requires_grad_(dy is not None and x.is_floating_point()) for x in arrays]
    expected = [call(torch().nn.functional, *twins)]
    if dy is None:
        actual = [call(dnn, *arrays)]
    else:
        expected += torch().autograd.grad(expected[0], [x for x in twins if x.requires_grad], wide(dy))
        y, pullback = dnn.vjp(lambda *xs: call(dnn, *xs), *arrays)
        actual = [y, *(gradient for gradient in pullback(dy) if gradient is not None)]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_right(ours, theirs, slack, floor)
    return actual


def attention(f, *arrays):
    return f.scaled_dot_product_attention(*arrays)


def batch_norm(f, x, *parameters):
    return f.batch_norm(x, None, None, *parameters, training=True)
