"""Pointwise work on arrays with more rows or columns than one dimension of a launch grid holds."""

import numpy as np
import pytest
from support.running import check, execute, normal

import cudnn_cy as dnn


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "other"),
    [
        ((600_000,), (600_000,)),
        ((600_011,), (600_011,)),
        ((601 * 999,), (1,)),
        ((2, 600_000), (600_000,)),
        ((2, 600_000), (2, 1)),
        ((600_000, 3), (3,)),
        ((70_000, 2, 4), (70_000, 1, 4)),
        ((2, 70_000, 4), (2, 1, 4)),
    ],
)
def test_long_axes(rng, shape, other):
    x, y = normal(rng, shape, "float32"), normal(rng, other, "float32")
    check(execute(lambda x, y: dnn.relu(x + y), x, y), np.maximum(x.values + y.values, 0), "float32")
