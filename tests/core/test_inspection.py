import gc
import weakref

import numpy as np
import pytest

from cudnn_cy._api.array import asarray
from cudnn_cy._core import dtypes, host
from cudnn_cy._core.inspection import describe, is_array


class PlainDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldDLPack(PlainDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class PlainInterface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


def layout(array):
    view = describe(array)
    return view["shape"], view["strides"], view["dtype"], view["device"]


@pytest.mark.parametrize("wrap", [lambda array: array, PlainDLPack, OldDLPack])
def test_host_layout(wrap):
    array = np.zeros((4, 6), np.float16)[::-1, 1::2].T
    assert layout(wrap(array)) == ((3, 4), (2, -6), "float16", -1)
    assert describe(wrap(array))["ptr"] == array.ctypes.data
    assert layout(wrap(np.array(True))) == ((), (), "bool", -1)


@pytest.mark.parametrize("wrap", [lambda array: array, PlainDLPack])
def test_read_only(wrap):
    assert describe(wrap(np.broadcast_to(1.0, (3,))))["read_only"]
    assert not describe(wrap(np.ones(3)))["read_only"]


def test_the_owner_keeps_the_memory_and_then_lets_go():
    array = np.ones(3)
    reference, owner = weakref.ref(array), describe(PlainDLPack(array))["owner"]
    del array
    gc.collect()
    assert reference() is not None
    del owner
    assert reference() is None


@pytest.mark.parametrize(
    "array", [np.arange(3, dtype=">f4"), np.array([(0, 9), (1, 9), (2, 9)], [("a", "f4"), ("b", "i1")])["a"]]
)
def test_numpy_memory_that_no_view_describes_is_copied(array):
    view = describe(array)
    assert (view["strides"], view["read_only"], view["ptr"]) == ((1,), True, view["owner"].ctypes.data)
    np.testing.assert_array_equal(view["owner"], np.arange(3, dtype=np.float32), strict=True)


@pytest.mark.parametrize("value", [None, 1.0, np.float32(1), [1.0], "text", b"bytes", np.ndarray])
def test_not_an_array(value):
    assert not is_array(value)
    with pytest.raises(TypeError, match="Expected an array"):
        describe(value)


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        (np.ones((1,) * 9), ValueError, "9 dimensions"),
        (PlainDLPack(np.ones((1,) * 9)), ValueError, "9 dimensions"),
        (np.ones(2, np.complex64), TypeError, "complex64"),
        (np.ones(2, np.uint32), TypeError, "uint32"),
        (np.ones(2, object), TypeError, "object"),
        (np.ma.ones(2), TypeError, "mask"),
    ],
)
def test_refused(array, error, message):
    with pytest.raises(error, match=message):
        describe(array)


def test_torch_on_the_host():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6.0).reshape(2, 3).bfloat16().T
    assert layout(tensor) == ((3, 2), (1, 3), "bfloat16", -1)
    np.testing.assert_array_equal(host.to_storage(tensor, "float32")[0], tensor.float().numpy())
    for bad, message in [
        (torch.ones(2, device="meta"), "meta"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.ones(2, dtype=torch.complex64).conj(), "complex64|conjugate"),
        (torch.ones(2, dtype=torch.complex64).conj().imag, "resolve_neg"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            describe(bad)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", dtypes.CODES)
def test_torch(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.empty(4, 6, dtype=getattr(torch, dtype), device="cuda")[1:, ::2].T
    assert layout(tensor) == layout(PlainDLPack(tensor)) == ((3, 3), (2, 6), dtype, 0)
    assert (describe(tensor)["ptr"], describe(tensor)["library"]) == (tensor.data_ptr(), "torch")


@pytest.mark.gpu
def test_torch_oddities():
    torch = pytest.importorskip("torch")
    parameter = torch.nn.Parameter(torch.ones(3, device="cuda"))
    assert layout(parameter.expand(2, 3)) == ((2, 3), (0, 1), "float32", 0)
    assert describe(parameter)["library"] == "torch"
    assert describe(parameter[:0])["shape"] == (0,)
    assert describe(parameter)["stream"] == 0
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert describe(parameter)["stream"] == stream.cuda_stream


@pytest.mark.gpu
def test_cupy():
    cupy = pytest.importorskip("cupy")
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    array = cupy.asarray(values)[::-1].T
    for source in (array, PlainDLPack(array), OldDLPack(array), PlainInterface(array)):
        assert layout(source) == ((4, 3), (1, -4), "float32", 0)
        np.testing.assert_array_equal(asarray(source).numpy(), values[::-1].T)
    assert (describe(array)["library"], describe(array)["stream"]) == ("cupy", 0)
    assert layout(cupy.empty((0, 3), "int8"))[::3] == ((0, 3), 0)
    with cupy.cuda.Stream() as stream:
        assert describe(array)["stream"] == stream.ptr
    with pytest.raises(ValueError, match="not multiples"):
        describe(cupy.ndarray((3,), "float32", array.base.data, strides=(6,)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_jax(dtype):
    jax = pytest.importorskip("jax")
    values = np.arange(6).reshape(2, 3).astype(getattr(jax.numpy, dtype))
    array = jax.device_put(values)
    assert layout(array) == ((2, 3), (3, 1), dtype, 0)
    assert (describe(array)["library"], describe(array)["read_only"]) == ("jax", True)
    np.testing.assert_array_equal(asarray(array).numpy(), values)


@pytest.mark.gpu
def test_numba():
    cuda = pytest.importorskip("numba.cuda")
    values = np.arange(6.0).reshape(2, 3).T
    stream = cuda.stream()
    array = cuda.to_device(values, stream=stream)
    assert layout(array) == ((3, 2), (1, 3), "float64", 0)
    assert describe(array)["stream"] == array.__cuda_array_interface__["stream"]
    np.testing.assert_array_equal(asarray(array).numpy(), values)
    np.testing.assert_array_equal(cuda.as_cuda_array(asarray(values)).copy_to_host(), values)


@pytest.mark.gpu
def test_bad_interfaces():
    array, on_host = asarray(np.ones(4, np.float32)), np.ones(4, np.float32)
    for changes, message in [
        ({"data": (on_host.ctypes.data, False)}, "not in memory that CUDA knows"),
        ({"data": (array.ptr + 1, False)}, "not a multiple"),
        ({"data": (0, False)}, "no memory"),
        ({"strides": (4, 4)}, "do not match"),
        ({"shape": (-1,)}, "negative"),
        ({"typestr": ">f4"}, "byte order"),
        ({"mask": array}, "mask"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            describe(PlainInterface(array, **changes))
