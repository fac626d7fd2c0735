"""Compares a call, and its gradients, with the same call to PyTorch in float64 on the CPU."""

import numpy as np
import pytest
from support.running import check, normal
from support.tolerance import TOLERANCES

import cudnn_cy as dnn


def agree(run, call, *arrays, gradients=True, slack=1, floor=None):
    """`call(library, *arrays)` gives one array. `gradients` may list the arrays to differentiate by.

    `slack` multiplies the tolerance of the dtype, and `floor` is that of `mismatch`.
    """
    torch = pytest.importorskip("torch")
    floats = [index for index, x in enumerate(arrays) if "float" in x.dtype]
    varying = floats if gradients is True else gradients or []
    tensors = [torch.tensor(np.array(x.values, order="C"), requires_grad=i in varying) for i, x in enumerate(arrays)]
    y = call(torch.nn.functional, *tensors)
    dtype = arrays[0].dtype if y.is_floating_point() else str(y.dtype).removeprefix("torch.")
    limits = {"tolerance": TOLERANCES[dtype] * slack, "floor": floor} if dtype in TOLERANCES else {}
    if not varying:
        return check(run(lambda *xs: call(dnn, *xs), *arrays), y.numpy(), dtype, **limits)
    dy = normal(np.random.default_rng(1), tuple(y.shape), dtype)
    expected = [y, *torch.autograd.grad(y, [tensors[index] for index in varying], torch.tensor(dy.values))]

    def both(dy, *xs):
        result, pullback = dnn.vjp(lambda *xs: call(dnn, *xs), *xs)
        found = pullback(dy)
        return [result, *(found[index] for index in varying)]

    return check(run(both, dy, *arrays), [each.detach().numpy() for each in expected], dtype, **limits)


def second_order(call):
    """The gradient of a call's sum of squares, as a call whose own gradient `agree` checks."""

    def gradient(library, x, *others):
        if library is dnn:
            y, pullback = dnn.vjp(lambda x: call(dnn, x, *others), x)
            return pullback(y)[0]
        y = call(library, x, *others)
        return pytest.importorskip("torch").autograd.grad(y, x, y, create_graph=True)[0]

    return gradient
