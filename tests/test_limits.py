"""Within the limits a graph compiles; past them it is refused before any work is done."""

import numpy as np
import pytest
from support.running import check, execute, normal

import cudnn_cy as dnn


def tensor(*shape):
    return dnn.Graph().input("x", shape, "float16")


def test_rank():
    assert dnn.relu(tensor(*(2,) * 8)).ndim == 8
    for refused in (lambda: tensor(*(2,) * 9), lambda: tensor(*(2,) * 8)[None], lambda: dnn.relu(np.ones((1,) * 9))):
        with pytest.raises(ValueError, match=r"(more than|at most) 8"):
            refused()


@pytest.mark.parametrize(
    "refused",
    [
        lambda: dnn.Spec((2**40, 2**40), "float16"),
        lambda: dnn.Spec((2, 2), "float16", strides=(2**70, 1)),
        lambda: tensor(1, 1).expand(2**30, 2**30),
        lambda: (lambda x: x @ x.T)(tensor(2**30, 1)),
        lambda: dnn.pad(tensor(4, 4), (2**60, 0)),
        lambda: dnn.interpolate(tensor(1, 1, 4, 4), (2**40, 2**40)),
        lambda: dnn.adaptive_avg_pool2d(tensor(1, 1, 4, 4), (2**40, 2**40)),
        lambda: dnn.affine_grid(tensor(1, 2, 3), (1, 1, 2**40, 2**40)),
        lambda: dnn.one_hot(tensor(4).long(), 2**60),
        lambda: (lambda x: dnn.conv_transpose2d(x, x, stride=2**30))(tensor(1, 1, 4, 4)),
    ],
)
def test_elements(refused):
    with pytest.raises(ValueError, match=r"more than 2\*\*48 elements"):
        refused()


@pytest.mark.planning
def test_arrays_larger_than_any_gpu_are_still_planned():
    assert dnn.fuse(dnn.relu).compile(dnn.Spec((2**24, 2**24), "float16"), target="h100").outputs[0].shape[0] == 2**24


def test_a_loop_without_end_is_stopped():
    @dnn.fuse
    def forever(x):
        while True:
            x = x + 1

    with pytest.raises(ValueError, match="forever: a graph holds at most 100,000 operations"):
        forever(np.ones(4))


def chain(x):
    for _ in range(5000):
        x = dnn.sigmoid(x) - 0.25
    return x


@pytest.mark.gpu
def test_a_chain_of_10000_operations_runs():
    x = normal(np.random.default_rng(0), (8, 8), "float32")
    expected = x.values
    for _ in range(5000):
        expected = 1 / (1 + np.exp(-expected)) - 0.25
    check(execute(chain, x), expected, "float32")


def test_its_gradient_needs_no_recursion():
    x = tensor(8, 8)
    assert dnn.vjp(chain, x)[1](x)[0].shape == (8, 8)
