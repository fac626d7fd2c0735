import gc
import pickle
import weakref

import numpy as np
import pytest

from cudnn_cy._api.array import DeviceArray, asarray, empty
from cudnn_cy._core import dtypes

VALUES = np.random.default_rng(0).standard_normal((2, 4, 5, 3)).astype(np.float32)
DELAY = 200_000_000  # GPU clock cycles: long enough for unordered work to overtake


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: empty((2, -1), "float32"), ValueError, "negative"),
        (lambda: empty((2.0,), "float32"), TypeError, "integers"),
        (lambda: empty((2, 3), "float32", strides=(1,)), ValueError, "do not match"),
        (lambda: empty((1,) * 9, "float32"), ValueError, "9 dimensions"),
        (lambda: empty((2**40, 2**40), "float32"), MemoryError, "no GPU can hold"),
        (lambda: asarray([1j]), TypeError, "real numbers"),
        (lambda: asarray(np.ones(2, np.uint32)), TypeError, "uint32"),
        (DeviceArray, TypeError, "asarray"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", dtypes.CODES)
def test_every_dtype(dtype):
    values = np.array([[0, 1, 1], [1, 0, 1]]) * (1 if dtype == "bool" else np.array([2, 3, 96]))
    array = asarray(values, dtype)
    assert (type(array), array.dtype, array.shape, array.strides) == (DeviceArray, dtype, (2, 3), (3, 1))
    assert (array.ndim, array.size, array.nbytes, len(array)) == (2, 6, 6 * dtypes.itemsize(dtype), 2)
    assert array.numpy().astype(np.float64).tolist() == array.tolist() == values.tolist()
    copy = pickle.loads(pickle.dumps(array))
    assert (copy.dtype, copy.tolist()) == (dtype, values.tolist())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "values",
    [
        VALUES[::-1, ::2],
        VALUES[:0],
        VALUES[:1][::-1, None],
        VALUES[0, 0, 0, 0],
        VALUES.astype(">f4"),
        np.broadcast_to(VALUES[0], (3, 4, 5, 3)),
        [[1, 2], [3, 4]],
        2.5,
    ],
)
def test_round_trip(values):
    array = asarray(values)
    assert array.shape == np.shape(values)
    assert all(stride > 0 for stride in array.strides)
    np.testing.assert_array_equal(np.asarray(array), values)


@pytest.mark.gpu
def test_layouts():
    array = asarray(VALUES.transpose(0, 3, 1, 2))
    assert array.strides == asarray(array, "float16").strides == (60, 1, 15, 3)
    assert array.numpy().strides == (240, 4, 60, 12)
    assert asarray(array) is array
    assert empty((2, 3), np.int8, strides=(1, 8)).strides == (1, 8)
    assert empty(5, "half").ptr % 256 == 0


@pytest.mark.gpu
def test_as_python_values():
    assert repr(asarray([1.5, 2], "bfloat16")) == "DeviceArray([1.5, 2. ], shape=(2,), dtype='bfloat16', device=0)"
    assert repr(empty(2**25, "int8")) == "DeviceArray(shape=(33554432,), dtype='int8', device=0)"
    assert (float(asarray(2.5)), int(asarray([3])), bool(asarray(0))) == (2.5, 3, False)
    with pytest.raises(ValueError, match="one element"):
        bool(asarray([1, 2]))


@pytest.mark.gpu
@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_an_unused_capsule_lets_go(max_version):
    array = asarray(VALUES)
    reference, capsule = weakref.ref(array), array.__dlpack__(max_version=max_version)
    del array
    assert reference() is not None
    del capsule
    assert reference() is None


@pytest.mark.gpu
def test_dlpack_copies():
    array = asarray(VALUES)
    with pytest.raises(BufferError, match="on GPU 0"):
        array.__dlpack__(dl_device=(1, 0), copy=False)
    torch = pytest.importorskip("torch")
    copy = torch.from_dlpack(array.__dlpack__(copy=True))
    assert copy.data_ptr() != array.ptr
    np.testing.assert_array_equal(copy.cpu(), VALUES)
    np.testing.assert_array_equal(torch.from_dlpack(array.__dlpack__(dl_device=(1, 0))), VALUES)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_shares_with_torch(dtype):
    torch = pytest.importorskip("torch")
    array = asarray(VALUES.T, dtype)
    tensor, reference = torch.from_dlpack(array), weakref.ref(array)
    assert (tensor.data_ptr(), tensor.stride()) == (array.ptr, array.strides)
    assert asarray(tensor).ptr == array.ptr
    del array
    assert torch.equal(tensor.cpu().float(), torch.from_numpy(VALUES.T).to(getattr(torch, dtype)).float())
    del tensor
    gc.collect()
    assert reference() is None


@pytest.mark.gpu
def test_shares_with_cupy_and_jax():
    cupy, jax = pytest.importorskip("cupy"), pytest.importorskip("jax")
    array = asarray(VALUES.T)
    for shared in (cupy.asarray(array), cupy.from_dlpack(array)):
        assert shared.data.ptr == array.ptr
        np.testing.assert_array_equal(shared.get(), VALUES.T)
    np.testing.assert_array_equal(jax.dlpack.from_dlpack(asarray(VALUES)), VALUES)


@pytest.mark.gpu
def test_readers_wait_for_the_writing_stream():
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(1000, device="cuda")
    tensor.clone().fill_(0)  # loading a kernel would synchronize
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        array = asarray(tensor.fill_(7))
    with torch.cuda.stream(torch.cuda.Stream()):
        copy = torch.from_dlpack(array).clone()
    assert (array.numpy() == 7).all()
    torch.cuda.synchronize()
    assert (copy == 7).all()
