"""What the bindings check, and keep alive, in calls that need a handle."""

import ctypes
import gc

import numpy as np
import pytest
from support.fuzzing.operands import asarray, dropout, nans, scratch, tensor
from support.tolerance import assert_close

from cudnn_cy import bindings as b

pytestmark = pytest.mark.gpu

SHAPE = (2, 3, 4, 5)


@pytest.mark.parametrize("name", ["x", "y"])
@pytest.mark.parametrize(
    ("make", "error"),
    [
        pytest.param(lambda: asarray(np.zeros(119, np.float32)), ValueError, id="one element short"),
        pytest.param(lambda: asarray(np.zeros(SHAPE, np.float64)), TypeError, id="another type"),
        pytest.param(lambda: np.zeros(SHAPE, np.float32), TypeError, id="on the host"),
        pytest.param(lambda: None, (TypeError, b.BadParamError), id="none"),
    ],
)
def test_unfit_memory_raises_and_nothing_runs(handle, normal, name, make, error):
    before = normal(SHAPE)
    x, y = tensor(normal(SHAPE)), tensor(before)
    memory = {"x": x.data, "y": y.data, name: make()}
    with pytest.raises(error):
        b.transform_tensor(handle, 1.0, x.desc, memory["x"], 0.0, y.desc, memory["y"])
    np.testing.assert_array_equal(y.numpy(), before)


def test_a_buffer_shorter_than_its_stated_size_raises(handle):
    size = b.dropout_get_states_size(handle)
    with pytest.raises(ValueError, match="states"):
        b.set_dropout_descriptor(b.DropoutDescriptor(), handle, 0.5, scratch(size - 1)[0], size, 1)


def test_an_address_serves_as_a_device_pointer(handle, normal):
    x = normal(SHAPE)
    y = tensor(x)
    b.scale_tensor(handle, y.desc, y.data.ptr, 0.3)
    assert_close(y.numpy(), 0.3 * x)


def test_a_dropout_descriptor_keeps_its_states_alive(handle, normal):
    size = b.dropout_get_states_size(handle)
    held, control = scratch(size), b.DropoutDescriptor()
    b.set_dropout_descriptor(control, handle, 0.5, *held, 7)
    desc = dropout(handle, 0.5, seed=7)
    gc.collect()
    allocated_since = [scratch(size)[0] for _ in range(4)]
    assert b.get_dropout_descriptor(desc, handle).states not in [array.ptr for array in allocated_since]

    x = normal(SHAPE)
    expected, actual = tensor(nans(x)), tensor(nans(x))
    reserve = scratch(b.dropout_get_reserve_space_size(actual.desc))
    b.dropout_forward(handle, control, *tensor(x), *expected, *reserve)
    b.dropout_forward(handle, desc, *tensor(x), *actual, *reserve)
    assert_close(actual.numpy(), expected.numpy())


def test_a_borrowed_handle_works_and_leaves_the_original_open(handle, normal):
    x = normal(SHAPE)
    y = tensor(x)
    with b.Handle.from_ptr(handle.ptr) as borrowed:
        assert borrowed.ptr == handle.ptr
        b.scale_tensor(borrowed, *y, 0.3)
    b.scale_tensor(handle, *y, -1.7)
    assert_close(y.numpy(), -1.7 * 0.3 * x)


def test_a_closed_handle_raises(handle, normal):
    handle.close()
    with pytest.raises(ValueError, match="closed"):
        b.scale_tensor(handle, *tensor(normal(SHAPE)), 0.3)


def test_a_handle_reports_the_stream_it_was_given(handle, normal):
    x, driver, stream = normal(SHAPE), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    y = tensor(x)
    assert b.get_stream(handle) == 0
    assert driver.cuStreamCreate(ctypes.byref(stream), 0) == 0

    handle.set_stream(stream.value)
    assert b.get_stream(handle) == stream.value
    b.scale_tensor(handle, *y, 0.3)
    assert driver.cuStreamSynchronize(stream) == 0
    assert_close(y.numpy(), 0.3 * x)

    handle.set_stream(None)
    assert b.get_stream(handle) == 0
    assert driver.cuStreamDestroy_v2(stream) == 0
