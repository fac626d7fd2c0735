"""Activation, pooling, softmax, dropout and the spatial transformer, forward and backward."""

from functools import partial

import numpy as np
import pytest
from support import reference
from support.fuzzing.operands import DATA_TYPES, FLOATS, activation, asarray, dropout, nans, scratch, tensor
from support.tolerance import NUMERICAL_GRADIENT, assert_close

from cudnn_cy import bindings as b

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("dtype", FLOATS)]

ACTIVATIONS = {
    "SIGMOID": reference.sigmoid,
    "RELU": reference.relu,
    "TANH": lambda x: np.tanh(reference.f64(x)),
    "CLIPPED_RELU": lambda x: np.minimum(reference.relu(x), 0.75),
    "ELU": partial(reference.elu, alpha=0.75),
}
POOLINGS = {
    "MAX": reference.max_pool,
    "MAX_DETERMINISTIC": reference.max_pool,
    "AVERAGE_COUNT_INCLUDE_PADDING": reference.avg_pool,
    "AVERAGE_COUNT_EXCLUDE_PADDING": partial(reference.avg_pool, count_include_pad=False),
}


@pytest.mark.parametrize("mode", ACTIVATIONS)
def test_activation(handle, normal, dtype, mode):
    x, dy = normal((2, 2, 3, 4, 5), dtype)
    desc, y, dx = activation(b.ActivationMode[mode], 0.75), tensor(nans(x)), tensor(nans(x))

    b.activation_forward(handle, desc, 1.0, *tensor(x), 0.0, *y)
    assert_close(y.numpy(), ACTIVATIONS[mode](x))

    b.activation_backward(handle, desc, 0.3, *y, *tensor(dy), *tensor(x), 0.0, *dx)
    (expected,) = reference.gradients(ACTIVATIONS[mode], [x], dy)
    assert_close(dx.numpy(), 0.3 * expected, NUMERICAL_GRADIENT)


@pytest.mark.parametrize("mode", POOLINGS)
@pytest.mark.parametrize("rank", [2, 3])
def test_pooling(handle, normal, dtype, mode, rank):
    size, padding, stride = (3, 2, 2)[:rank], (1, 0, 1)[:rank], (2, 1, 2)[:rank]
    pool = partial(POOLINGS[mode], size=size, stride=stride, padding=padding)
    shape = (2, 2, 5, 4, 3)[: rank + 2]
    x = (normal(np.prod(shape)).argsort().reshape(shape) / 64 - 1).astype(dtype)  # distinct, so that no maxima tie
    dy = normal(pool(x).shape, dtype)
    desc, y, dx = b.PoolingDescriptor(), tensor(nans(dy)), tensor(nans(x))
    b.set_pooling_nd_descriptor(desc, b.PoolingMode[mode], b.NanPropagation.PROPAGATE_NAN, size, padding, stride)

    b.pooling_forward(handle, desc, 1.0, *tensor(x), 0.0, *y)
    assert_close(y.numpy(), pool(x))

    b.pooling_backward(handle, desc, 0.3, *y, *tensor(dy), *tensor(x), 0.0, *dx)
    assert_close(dx.numpy(), 0.3 * reference.gradients(pool, [x], dy)[0], NUMERICAL_GRADIENT)


@pytest.mark.parametrize("algorithm", ["FAST", "ACCURATE", "LOG"])
@pytest.mark.parametrize(("mode", "axis"), [("CHANNEL", 1), ("INSTANCE", (1, 2, 3))])
def test_softmax(handle, normal, dtype, algorithm, mode, axis):
    function = partial(reference.log_softmax if algorithm == "LOG" else reference.softmax, axis=axis)
    x, dy = normal((2, 2, 5, 3, 2), dtype)
    how, y, dx = (b.SoftmaxAlgorithm[algorithm], b.SoftmaxMode[mode]), tensor(nans(x)), tensor(nans(x))

    b.softmax_forward(handle, *how, 1.0, *tensor(x), 0.0, *y)
    assert_close(y.numpy(), function(x))

    b.softmax_backward(handle, *how, 0.3, *y, *tensor(dy), 0.0, *dx)
    assert_close(dx.numpy(), 0.3 * reference.gradients(function, [x], dy)[0], NUMERICAL_GRADIENT)


def test_dropout(handle, normal, dtype):
    x, dy = normal((2, 4, 8, 32, 32), dtype)
    desc, y, dx = dropout(handle, 0.25), tensor(nans(x)), tensor(nans(x))
    reserve = scratch(b.dropout_get_reserve_space_size(y.desc))

    b.dropout_forward(handle, desc, *tensor(x), *y, *reserve)
    kept = y.numpy() != 0
    assert kept.mean() == pytest.approx(0.75, abs=0.012)  # five standard deviations
    assert_close(y.numpy(), reference.f64(x) * kept / 0.75, at_least=1e-7)  # the probability is a C float

    b.dropout_backward(handle, desc, *tensor(dy), *dx, *reserve)
    assert_close(dx.numpy(), reference.f64(dy) * kept / 0.75, at_least=1e-7)

    b.dropout_forward(handle, desc, *tensor(x), *y, *reserve)
    assert not np.array_equal(y.numpy() != 0, kept)


def transformer(dtype, output_shape):
    desc = b.SpatialTransformerDescriptor()
    b.set_spatial_transformer_nd_descriptor(desc, b.SamplerType.BILINEAR, DATA_TYPES[dtype], output_shape)
    return desc


def test_spatial_transformer_grid(handle, normal, dtype):
    theta, dgrid = normal((2, 2, 3), dtype), normal((2, 4, 5, 2), dtype)
    desc, grid, dtheta = transformer(dtype, (2, 3, 4, 5)), asarray(nans(dgrid)), asarray(nans(theta))
    function = partial(reference.affine_grid, height=4, width=5)

    b.spatial_tf_grid_generator_forward(handle, desc, asarray(theta), grid)
    assert_close(grid.numpy(), function(theta))

    b.spatial_tf_grid_generator_backward(handle, desc, asarray(dgrid), dtheta)
    assert_close(dtheta.numpy(), reference.gradients(function, [theta], dgrid)[0], NUMERICAL_GRADIENT)


def test_spatial_transformer_sampler(handle, normal, dtype):
    x, grid, dy = normal((2, 3, 6, 4), dtype), 0.7 * normal((2, 4, 5, 2), dtype), normal((2, 3, 4, 5), dtype)
    desc, y, dx, dgrid = transformer(dtype, dy.shape), tensor(nans(dy)), tensor(nans(x)), asarray(nans(grid))

    b.spatial_tf_sampler_forward(handle, desc, 1.0, *tensor(x), asarray(grid), 0.0, *y)
    assert_close(y.numpy(), reference.grid_sample(x, grid))

    b.spatial_tf_sampler_backward(handle, desc, 0.3, *tensor(x), 0.0, *dx, -1.7, *tensor(dy), asarray(grid), 0.0, dgrid)
    expected_dx, expected_dgrid = reference.gradients(reference.grid_sample, [x, grid], dy)
    assert_close(dx.numpy(), 0.3 * expected_dx, NUMERICAL_GRADIENT)
    assert_close(dgrid.numpy(), -1.7 * expected_dgrid, NUMERICAL_GRADIENT)
