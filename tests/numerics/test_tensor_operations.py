"""Set, scale, add, op-tensor, reduce and transform."""

import itertools

import numpy as np
import pytest
from support.fuzzing.operands import (
    DATA_TYPES,
    FLOATS,
    accumulator,
    asarray,
    channels_last,
    filters,
    int32s,
    nans,
    scratch,
    tensor,
)
from support.reference import f64
from support.tolerance import TOLERANCES, assert_close

from cudnn_cy import bindings as b

pytestmark = pytest.mark.gpu
every_float = pytest.mark.parametrize("dtype", FLOATS)

SHAPE = (2, 3, 4, 5)
OPERATIONS = {
    "ADD": np.add,
    "MUL": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "SQRT": lambda first, _: np.sqrt(first),
    "NOT": lambda first, _: 1 - first,
}
REDUCTIONS = {
    "ADD": np.sum,
    "MUL": np.prod,
    "MIN": np.min,
    "MAX": np.max,
    "AMAX": lambda x, **axes: np.abs(x).max(**axes),
    "AVG": np.mean,
    "NORM1": lambda x, **axes: np.abs(x).sum(**axes),
    "NORM2": lambda x, **axes: np.sqrt(np.square(x).sum(**axes)),
}


@every_float
def test_set_tensor(handle, dtype):
    y = tensor(np.full(SHAPE, np.nan, dtype))
    b.set_tensor(handle, *y, -1.7)
    np.testing.assert_array_equal(y.numpy(), np.full(SHAPE, -1.7, dtype))


def test_set_tensor_of_integers(handle):
    desc, y = b.TensorDescriptor(), asarray(np.zeros(SHAPE, np.int8))
    desc.set_4d(b.TensorFormat.NCHW, b.DataType.INT8, *SHAPE)
    b.set_tensor(handle, desc, y, 3)
    np.testing.assert_array_equal(y.numpy(), np.full(SHAPE, 3))


@every_float
def test_scale_tensor(handle, normal, dtype):
    x = normal(SHAPE, dtype)
    y = tensor(x)
    b.scale_tensor(handle, *y, -1.7)
    assert_close(y.numpy(), -1.7 * f64(x))


@every_float
def test_add_tensor_broadcasts(handle, normal, dtype):
    x, bias = normal(SHAPE, dtype), normal((1, 3, 1, 1), dtype)
    y = tensor(x)
    b.add_tensor(handle, 0.3, *tensor(bias), -1.7, *y)
    assert_close(y.numpy(), 0.3 * f64(bias) - 1.7 * f64(x))


@every_float
@pytest.mark.parametrize("name", OPERATIONS)
def test_op_tensor(handle, normal, dtype, name):
    first, second, before = np.abs(normal(SHAPE, dtype)), normal((1, 3, 1, 5), dtype), normal(SHAPE, dtype)
    desc, y = b.OpTensorDescriptor(), tensor(before)
    b.set_op_tensor_descriptor(desc, b.OpTensorOp[name], DATA_TYPES[accumulator(dtype)], b.NanPropagation.PROPAGATE_NAN)
    b.op_tensor(handle, desc, 0.3, *tensor(first), 1.1, *tensor(second), -1.7, *y)
    assert_close(y.numpy(), OPERATIONS[name](0.3 * f64(first), 1.1 * f64(second)) - 1.7 * f64(before))


def reduce(handle, name, x, y, indices=None):
    desc = b.ReduceTensorDescriptor()
    b.set_reduce_tensor_descriptor(
        desc,
        b.ReduceTensorOp[name],
        DATA_TYPES[accumulator(x.dtype)],
        b.NanPropagation.PROPAGATE_NAN,
        b.ReduceTensorIndices.NO_INDICES if indices is None else b.ReduceTensorIndices.FLATTENED_INDICES,
        b.IndicesType.INDICES_32BIT,  # the only width that cuDNN implements
    )
    x = tensor(x)
    indices_size = b.get_reduction_indices_size(handle, desc, x.desc, y.desc)
    workspace = scratch(b.get_reduction_workspace_size(handle, desc, x.desc, y.desc))
    b.reduce_tensor(handle, desc, indices, indices_size, *workspace, 0.3, *x, 0.0, *y)


@every_float
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduce_tensor(handle, normal, dtype, name):
    x = normal(SHAPE, dtype)
    y = tensor(nans(x, (1, 3, 1, 5)))
    reduce(handle, name, x, y)
    assert_close(y.numpy(), 0.3 * REDUCTIONS[name](f64(x), axis=(0, 2), keepdims=True))


def test_reduce_tensor_reports_where_the_maximum_is(handle, normal):
    x = normal(SHAPE)
    indices = int32s(np.full((2, 3), -1))
    reduce(handle, "MAX", x, tensor(nans(x, (2, 3, 1, 1))), indices)
    np.testing.assert_array_equal(indices.numpy(), x.reshape(2, 3, -1).argmax(axis=2))


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, repeat=2)))
def test_transform_tensor_changes_layout_and_type(handle, normal, source, target):
    x, before = normal(SHAPE, source), channels_last(normal(SHAPE, target))
    y = tensor(before)
    b.transform_tensor(handle, 0.3, *tensor(x), -1.7, *y)
    assert_close(y.numpy(), 0.3 * f64(x) - 1.7 * f64(before), TOLERANCES[accumulator(source)])


def transform(layout, before, after):
    desc = b.TensorTransformDescriptor()
    b.set_tensor_transform_descriptor(desc, layout, before, after, (1, 1), b.FoldingDirection.FOLD)
    return desc


@every_float
def test_transform_tensor_ex_pads(handle, normal, dtype):
    x, before, after = normal(SHAPE, dtype), (0, 0, 1, 2), (0, 1, 0, 1)
    expected = np.pad(f64(x), list(zip(before, after, strict=True)))
    desc, y_desc, y = transform(b.TensorFormat.NCHW, before, after), b.TensorDescriptor(), nans(x, expected.shape)
    assert b.init_transform_dest(desc, tensor(x).desc, y_desc) == y.nbytes

    y = tensor(y)
    b.transform_tensor_ex(handle, desc, 0.3, *tensor(x), 0.0, y_desc, y.data)
    assert_close(y.numpy(), 0.3 * expected)


@every_float
def test_transform_filter_changes_layout(handle, normal, dtype):
    w = normal(SHAPE, dtype)
    result = filters(channels_last(nans(w)))
    b.transform_filter(handle, transform(b.TensorFormat.NHWC, (0,) * 4, (0,) * 4), 0.3, *filters(w), 0.0, *result)
    assert_close(result.numpy(), 0.3 * f64(w))


@pytest.mark.parametrize(("source", "target"), [("float32", "float64"), ("float64", "float32")])
@pytest.mark.parametrize(("function", "operand"), [(b.transform_tensor_ex, tensor), (b.transform_filter, filters)])
def test_transforms_with_a_descriptor_change_type(handle, normal, function, operand, source, target):
    x, y = normal(SHAPE, source), operand(np.full(SHAPE, np.nan, target))
    function(handle, transform(b.TensorFormat.NCHW, (0,) * 4, (0,) * 4), 0.3, *operand(x), 0.0, *y)
    assert_close(y.numpy(), 0.3 * f64(x), TOLERANCES["float32"])
