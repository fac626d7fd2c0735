"""Batch normalization in its three interfaces and as a FusedOps plan; local response and divisive normalization."""

from functools import partial

import numpy as np
import pytest
from support import reference
from support.fuzzing.operands import (
    FLOATS,
    accumulator,
    activation,
    asarray,
    channels_last,
    describe,
    nans,
    scratch,
    tensor,
)
from support.reference import f64
from support.tolerance import NUMERICAL_GRADIENT, assert_close

from cudnn_cy import bindings as b

pytestmark = pytest.mark.gpu
every_float = pytest.mark.parametrize("dtype", FLOATS)

EPS, MOMENTUM = 1e-3, 0.25


class Batch:
    """One batch normalization: its inputs, memory for its results, and what they should come to."""

    def __init__(self, normal, dtype, axes=(0, 2, 3), layout=np.asarray):
        self.axes = axes
        self.host_x, self.host_z, self.host_dy = map(layout, normal((3, 4, 8, 3, 2), dtype))
        shape = self.host_x.sum(axis=axes, keepdims=True).shape
        self.host_scale, self.host_bias, self.old_mean, spread = normal((4, *shape), accumulator(dtype))
        self.old_variance = 0.5 + np.abs(spread)

        self.x, self.z, self.dy = map(tensor, (self.host_x, self.host_z, self.host_dy))
        self.y, self.dx, self.dz = (tensor(nans(self.host_x)) for _ in range(3))
        self.desc = describe(self.host_scale)
        self.scale, self.bias = asarray(self.host_scale), asarray(self.host_bias)
        self.running = asarray(self.old_mean), asarray(self.old_variance)
        self.saved = asarray(nans(spread)), asarray(nans(spread))
        self.dscale, self.dbias = asarray(nans(spread)), asarray(nans(spread))

    def check_inference(self):
        statistics = (self.old_mean, self.old_variance)
        expected = reference.standardize(self.host_x, *statistics, self.host_scale, self.host_bias, EPS)
        assert_close(self.y.numpy(), 0.3 * expected)

    def check_training(self, add_relu=False):
        def forward(x, scale, bias, z):
            y = reference.normalize(x, self.axes, scale, bias, EPS)
            return reference.relu(y + z) if add_relu else y

        inputs = (self.host_x, self.host_scale, self.host_bias, self.host_z)
        assert_close(self.y.numpy(), forward(*inputs))

        mean, variance = reference.moments(self.host_x, self.axes)
        unbiased = f64(self.host_x).var(axis=self.axes, keepdims=True, ddof=1)
        assert_close(self.saved[0].numpy(), mean)
        assert_close(self.saved[1].numpy(), (variance + EPS) ** -0.5)
        assert_close(self.running[0].numpy(), (1 - MOMENTUM) * f64(self.old_mean) + MOMENTUM * mean)
        assert_close(self.running[1].numpy(), (1 - MOMENTUM) * f64(self.old_variance) + MOMENTUM * unbiased)

        dx, dscale, dbias, dz = reference.gradients(forward, inputs, self.host_dy)
        assert_close(self.dx.numpy(), dx, NUMERICAL_GRADIENT)
        assert_close(self.dscale.numpy(), dscale, NUMERICAL_GRADIENT)
        assert_close(self.dbias.numpy(), dbias, NUMERICAL_GRADIENT)
        if add_relu:
            assert_close(self.dz.numpy(), dz)


@every_float
@pytest.mark.parametrize(("mode", "axes"), [("SPATIAL", (0, 2, 3)), ("PER_ACTIVATION", (0,))])
def test_batch_normalization(handle, normal, dtype, mode, axes):
    n, mode, desc = Batch(normal, dtype, axes), b.BatchNormMode[mode], b.TensorDescriptor()
    b.derive_bn_tensor_descriptor(desc, n.x.desc, mode)

    b.batch_normalization_forward_inference(handle, mode, 0.3, 0.0, *n.x, *n.y, desc, n.scale, n.bias, *n.running, EPS)
    n.check_inference()

    b.batch_normalization_forward_training(
        handle, mode, 1.0, 0.0, *n.x, *n.y, desc, n.scale, n.bias, MOMENTUM, *n.running, EPS, *n.saved
    )
    b.batch_normalization_backward(
        handle, mode, 1.0, 0.0, 1.0, 0.0, *n.x, *n.dy, *n.dx, desc, n.scale, n.dscale, n.dbias, EPS, *n.saved
    )
    n.check_training()


def test_batch_normalization_without_its_optional_statistics(handle, normal):
    n, mode = Batch(normal, "float32"), b.BatchNormMode.SPATIAL
    b.batch_normalization_forward_training(
        handle, mode, 1.0, 0.0, *n.x, *n.y, n.desc, n.scale, n.bias, MOMENTUM, None, None, EPS, None, None
    )
    assert_close(n.y.numpy(), reference.normalize(n.host_x, n.axes, n.host_scale, n.host_bias, EPS))

    b.batch_normalization_backward(
        handle, mode, 1.0, 0.0, 1.0, 0.0, *n.x, *n.dy, *n.dx, n.desc, n.scale, n.dscale, n.dbias, EPS, None, None
    )
    assert_close(
        n.dscale.numpy(), (reference.normalize(n.host_x, n.axes, eps=EPS) * n.host_dy).sum(n.axes, keepdims=True)
    )


# cuDNN fuses the addition and ReLU only in channels-last half precision.
plain_and_fused = pytest.mark.parametrize(
    ("dtype", "fused"), [*((dtype, False) for dtype in FLOATS), ("float16", True)]
)


def optional_arguments(n, fused):
    """The activation, z, dz and the y that the backward pass reads: all absent unless fused."""
    return (activation(b.ActivationMode.RELU), n.z, n.dz, n.y) if fused else (None, *[(None, None)] * 3)


@plain_and_fused
def test_batch_normalization_ex(handle, normal, dtype, fused):
    n = Batch(normal, dtype, layout=channels_last if fused else np.asarray)
    relu, z, dz, y = optional_arguments(n, fused)
    if fused:
        how = (handle, b.BatchNormMode.SPATIAL_PERSISTENT, b.BatchNormOps.BN_ADD_ACTIVATION)
    else:
        how = (handle, b.BatchNormMode.SPATIAL, b.BatchNormOps.BN)
    reserve = scratch(b.get_batch_normalization_training_ex_reserve_space_size(*how, relu, n.x.desc))

    size = b.get_batch_normalization_forward_training_ex_workspace_size(*how, n.x.desc, z[0], n.y.desc, n.desc, relu)
    parameters, statistics = (n.desc, n.scale, n.bias), (MOMENTUM, *n.running, EPS, *n.saved)
    b.batch_normalization_forward_training_ex(
        *how, 1.0, 0.0, *n.x, *z, *n.y, *parameters, *statistics, relu, *scratch(size), *reserve
    )

    size = b.get_batch_normalization_backward_ex_workspace_size(
        *how, n.x.desc, y[0], n.dy.desc, dz[0], n.dx.desc, n.desc, relu
    )
    tensors = (*n.x, *y, *n.dy, *dz, *n.dx, *parameters, n.dscale, n.dbias)
    b.batch_normalization_backward_ex(*how, 1.0, 0.0, 1.0, 0.0, *tensors, EPS, *n.saved, relu, *scratch(size), *reserve)
    n.check_training(fused)


@every_float
def test_normalization_inference(handle, normal, dtype):
    n, scale_desc, mean_desc = Batch(normal, dtype), b.TensorDescriptor(), b.TensorDescriptor()
    b.derive_norm_tensor_descriptor(scale_desc, mean_desc, n.x.desc, b.NormMode.PER_CHANNEL, 1)
    how = (handle, b.NormMode.PER_CHANNEL, b.NormOps.NORM, b.NormAlgo.STANDARD)
    b.normalization_forward_inference(
        *how, 0.3, 0.0, *n.x, scale_desc, n.scale, n.bias, mean_desc, *n.running, None, None, None, *n.y, EPS, 1
    )
    n.check_inference()


@plain_and_fused
def test_normalization_training(handle, normal, dtype, fused):
    n = Batch(normal, dtype, layout=channels_last if fused else np.asarray)
    relu, z, dz, y = optional_arguments(n, fused)
    if fused:
        how = (handle, b.NormMode.PER_CHANNEL, b.NormOps.NORM_ADD_ACTIVATION, b.NormAlgo.PERSIST)
    else:
        how = (handle, b.NormMode.PER_CHANNEL, b.NormOps.NORM, b.NormAlgo.STANDARD)
    reserve = scratch(b.get_normalization_training_reserve_space_size(*how, relu, n.x.desc, 1))

    size = b.get_normalization_forward_training_workspace_size(*how, n.x.desc, z[0], n.y.desc, n.desc, relu, n.desc, 1)
    parameters, statistics = (n.desc, n.scale, n.bias), (MOMENTUM, n.desc, *n.running, EPS, *n.saved)
    b.normalization_forward_training(
        *how, 1.0, 0.0, *n.x, *parameters, *statistics, relu, *z, *n.y, *scratch(size), *reserve, 1
    )

    size = b.get_normalization_backward_workspace_size(
        *how, n.x.desc, y[0], n.dy.desc, dz[0], n.dx.desc, n.desc, relu, n.desc, 1
    )
    tensors = (*n.x, *y, *n.dy, *dz, *n.dx, *parameters, n.dscale, n.dbias)
    b.normalization_backward(
        *how, 1.0, 0.0, 1.0, 0.0, *tensors, EPS, n.desc, *n.saved, relu, *scratch(size), *reserve, 1
    )
    n.check_training(fused)


def test_fused_ops_plan_folds_statistics_into_a_scale_and_a_bias(handle, normal):
    n, ops = Batch(normal, "float32"), b.FusedOps.BN_FINALIZE_STATISTICS_INFERENCE
    folded_scale, folded_bias = tensor(nans(n.host_scale)), tensor(nans(n.host_scale))
    constant, variant = b.FusedOpsConstParamLabel, b.FusedOpsVariantParamLabel
    constants, variants, plan = b.FusedOpsConstParamPack(ops), b.FusedOpsVariantParamPack(ops), b.FusedOpsPlan(ops)
    set_constant = partial(b.set_fused_ops_const_param_pack_attribute, constants)
    set_variant = partial(b.set_fused_ops_variant_param_pack_attribute, variants)

    set_constant(constant.BN_MODE, b.BatchNormMode.SPATIAL)
    set_constant(constant.BN_SCALEBIAS_MEANVAR_DESC, n.desc)
    set_constant(constant.BN_EQSCALEBIAS_DESC, folded_scale.desc)
    set_variant(variant.SCALAR_DOUBLE_BN_EPSILON, EPS)
    arrays = {
        "SCALE": n.scale,
        "BIAS": n.bias,
        "RUNNING_MEAN": n.running[0],
        "RUNNING_VAR": n.running[1],
        "EQSCALE": folded_scale.data,
        "EQBIAS": folded_bias.data,
    }
    for name, array in arrays.items():
        set_constant(constant[f"BN_{name}_PLACEHOLDER"], b.FusedOpsPointerPlaceHolder.ELEM_ALIGNED)
        set_variant(variant[f"PTR_BN_{name}"], array)
    workspace, size = scratch(b.make_fused_ops_plan(handle, plan, constants))
    set_variant(variant.PTR_WORKSPACE, workspace)
    set_variant(variant.SCALAR_SIZE_T_WORKSPACE_SIZE_IN_BYTES, size)
    b.fused_ops_execute(handle, plan, variants)

    expected = reference.standardize(n.host_x, n.old_mean, n.old_variance, n.host_scale, n.host_bias, EPS)
    assert_close(n.host_x * folded_scale.numpy() + folded_bias.numpy(), expected)


LOCAL = {"size": 3, "alpha": 0.5, "beta": 0.75, "k": 2.0}


@pytest.fixture
def local():
    desc = b.LRNDescriptor()
    b.set_lrn_descriptor(desc, *LOCAL.values())
    return desc


@every_float
def test_local_response_normalization(handle, normal, local, dtype):
    x, dy = normal((2, 2, 7, 3, 2), dtype)
    function, mode = partial(reference.local_response_norm, **LOCAL), b.LRNMode.CROSS_CHANNEL_DIM1
    y, dx = tensor(nans(x)), tensor(nans(x))

    b.lrn_cross_channel_forward(handle, local, mode, 1.0, *tensor(x), 0.0, *y)
    assert_close(y.numpy(), function(x))

    b.lrn_cross_channel_backward(handle, local, mode, 0.3, *y, *tensor(dy), *tensor(x), 0.0, *dx)
    assert_close(dx.numpy(), 0.3 * reference.gradients(function, [x], dy)[0], NUMERICAL_GRADIENT)


@every_float
@pytest.mark.parametrize("centred", [False, True])
def test_divisive_normalization(handle, normal, local, dtype, centred):
    x, dy, host_means = normal((3, 2, 2, 5, 6), dtype)
    host_means *= centred
    function, mode = partial(reference.divisive_norm, **LOCAL), b.DivNormMode.PRECOMPUTED_MEANS
    means, dmeans = (asarray(host_means), asarray(nans(x))) if centred else (None, None)
    y, dx, temporaries = tensor(nans(x)), tensor(nans(x)), (asarray(nans(x)), asarray(nans(x)))

    b.divisive_normalization_forward(handle, local, mode, 0.3, *tensor(x), means, *temporaries, 0.0, *y)
    assert_close(y.numpy(), 0.3 * function(x, host_means))

    b.divisive_normalization_backward(
        handle, local, mode, 0.3, *tensor(x), means, asarray(dy), *temporaries, 0.0, *dx, dmeans
    )
    expected_dx, expected_dmeans = reference.gradients(function, [x, host_means], dy)
    assert_close(dx.numpy(), 0.3 * expected_dx, NUMERICAL_GRADIENT)
    if centred:
        assert_close(dmeans.numpy(), 0.3 * expected_dmeans, NUMERICAL_GRADIENT)
