"""Sizes at which an engine's launch would fail, or at which the compiler takes another route."""

import numpy as np
import pytest
from support.running import check, execute, interpret, normal, plan

import cudnn_cy as dnn

BROADCASTS = [
    ((3 << 20,), ()),
    ((3, 2_400_000), (3, 1)),
    ((4_500_000, 2), (2,)),
    ((70_000, 3, 4), (3, 1)),
    ((2_097_169,), ()),  # a prime
]


@pytest.mark.planning
@pytest.mark.parametrize(("shape", "other"), BROADCASTS, ids=str)
def test_long_axes_stay_with_cudnn(shape, other):
    planned = dnn.fuse(lambda x, y: x - y).compile(
        dnn.Spec(shape, "float16"), dnn.Spec(other, "float16"), target="h100"
    )
    assert planned.steps[-1].kind == "backend"


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "other"), BROADCASTS, ids=str)
def test_long_axes(shape, other):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal(shape, np.float32), np.array(rng.standard_normal(other), np.float32)
    np.testing.assert_allclose(dnn.sub(x, y), x.astype(np.float64) - y, rtol=1e-6)


@pytest.mark.gpu
def test_large_copies_with_gaps():
    x = np.random.default_rng(0).standard_normal((300, 500), np.float32)
    assert np.array_equal(dnn.fuse(lambda x: dnn.cat([x[:, ::2], x], 1))(x), np.concatenate([x[:, ::2], x], 1))


@pytest.mark.gpu
def test_three_channels_are_padded_in_a_network():
    def network(x, first, second):
        return dnn.conv2d(dnn.conv2d(dnn.conv2d(x, first, stride=2, padding=1), second), second)

    rng = np.random.default_rng(0)
    arrays = [normal(rng, shape, "float16", scale=0.5) for shape in ((2, 3, 9, 9), (8, 3, 3, 3), (8, 8, 1, 1))]
    assert "float16[2,4,9,9]" in plan(network, *arrays).explain()
    check(execute(network, *arrays), interpret(network, *arrays).values, "float16")
