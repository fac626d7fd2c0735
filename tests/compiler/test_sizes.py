"""Sizes at which an engine's launch would fail, or at which the compiler takes another route."""

import numpy as np
import pytest
from support.running import check, interpret, normal, plan

import cudnn_cy as dnn

BROADCASTS = [
    ((3 << 20,), ()),
    ((3, 2_400_000), (3, 1)),
    ((4_500_000, 2), (2,)),
    ((70_000, 3, 4), (3, 1)),
    ((2_097_169,), ()),  # a prime
]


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


def test_three_channels_are_padded_in_a_network(run):
    def network(x, first, second):
        return dnn.conv2d(dnn.conv2d(dnn.conv2d(x, first, stride=2, padding=1), second), second)

    rng = np.random.default_rng(0)
    arrays = [normal(rng, shape, "float16", scale=0.5) for shape in ((8, 3, 99, 99), (8, 3, 3, 3), (8, 8, 1, 1))]
    assert "float16[8,4,99,99]" in plan(network, *arrays).explain()
    check(run(network, *arrays), interpret(network, *arrays).values, "float16")
