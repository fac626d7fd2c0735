"""Operations called on real arrays: operators, `out`, and memory that is oddly laid out."""

import numpy as np
import pytest
from support import reference
from support.tolerance import assert_close

import cudnn_cy as dnn

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_operators_of_a_device_array(rng):
    a, b = rng.standard_normal((2, 3, 3), np.float32)
    x, y = dnn.asarray(a), dnn.asarray(b)
    results = [x + y, a + y, 2.5 * x, x @ y.T, x[::-1, 1], x.sum(0)]
    for actual, expected in zip(results, [a + b, a + b, 2.5 * a, a @ b.T, a[::-1, 1], a.sum(0)], strict=True):
        assert isinstance(actual, dnn.DeviceArray)
        assert_close(actual, expected)
    np.testing.assert_array_equal(x > y, a > b)
    assert x != "text"
    assert x in {x}


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_another_library_on_the_left_defers(rng, library):
    a, b = rng.standard_normal((2, 3, 3), np.float32)
    left = pytest.importorskip(library).from_dlpack(dnn.asarray(a))
    assert_close(dnn.asarray(left + dnn.asarray(b)), a + b)
    assert_close(dnn.fuse(lambda x: left + x)(dnn.asarray(b)), a + b)


def test_in_place(rng):
    a, b = rng.standard_normal((2, 3, 3), np.float32)
    x = same = dnn.asarray(a)
    x += dnn.asarray(b)
    assert dnn.relu(x, inplace=True) is x is same
    x[0] = 5.0
    assert_close(same, np.vstack([np.full(3, 5.0), np.maximum(a + b, 0)[1:]]))


def test_each_float_is_used(rng):
    a = rng.standard_normal((3, 3), np.float32)
    for number in (0.25, 0.5):
        assert_close(dnn.mul(a, number), a * number)
        assert_close(dnn.leaky_relu(a, number), np.where(a > 0, a, a * number))
    assert_close(dnn.pow(a, 2.0), a * a)


def test_asarray_converts_on_the_gpu(rng):
    a = rng.standard_normal((2, 3, 4), np.float32).transpose(1, 2, 0) * 50
    for dtype in ("float16", "float64", "int32"):
        converted = dnn.asarray(dnn.asarray(a), dtype)
        assert (converted.dtype, converted.strides) == (dtype, (4, 1, 12))
        np.testing.assert_array_equal(converted, a.astype(dtype))


@pytest.mark.parametrize("stride", [0, 1, 999])
@pytest.mark.parametrize(("shape", "kernel"), [((2, 1, 5, 5), (4, 1, 3, 3)), ((2, 8, 1, 1), (4, 8, 1, 1))])
def test_the_stride_of_a_single_element_means_nothing(cupy, rng, shape, kernel, stride):
    x, w = rng.standard_normal(shape, np.float32), rng.standard_normal(kernel, np.float32)
    strides = [4 * stride if size == 1 else own for size, own in zip(shape, x.strides, strict=True)]
    odd = cupy.lib.stride_tricks.as_strided(cupy.asarray(x), shape, strides)
    assert_close(dnn.conv2d(odd, cupy.asarray(w)).get(), reference.conv(x, w))


def test_misaligned_operands(cupy, rng):
    def shifted(array):
        return cupy.asarray(np.append(np.float16(0), array))[1:].reshape(array.shape)

    x, w, bias = (rng.standard_normal(shape).astype("float16") for shape in [(2, 8, 5, 5), (8, 8, 3, 3), 8])
    for place in (cupy.asarray, shifted):
        assert_close(dnn.conv2d(*map(place, (x, w, bias))).get(), reference.conv(x, w) + bias[:, None, None])
        assert_close(dnn.sigmoid(place(x)).get(), reference.sigmoid(x))


def test_negative_and_zero_strides(cupy, rng):
    a = rng.standard_normal((3, 4), np.float32)
    x = cupy.asarray(a)
    assert_close(dnn.tanh(x[::-1].T).get(), np.tanh(a[::-1].T))
    assert_close(dnn.matmul(x[::-1].T, x[:, ::-1]).get(), a[::-1].T @ a[:, ::-1])
    assert_close(dnn.matmul(cupy.broadcast_to(x[0, 0], (5, 3)), x).get(), np.full((5, 3), a[0, 0]) @ a)
    assert_close(dnn.sum(cupy.broadcast_to(x[0], (5, 4)), 0).get(), 5 * a[0])


def test_out_is_a_strided_view(cupy, rng):
    x, w = rng.standard_normal((2, 3, 6, 6), np.float32), rng.standard_normal((2, 3, 3, 3), np.float32)
    whole, expected = cupy.full((2, 4, 4, 9), 7, "float32"), np.full((2, 4, 4, 9), 7.0)
    view = np.s_[:, 1:3, :, 1::2]
    dnn.conv2d(cupy.asarray(x), cupy.asarray(w), out=whole[view])
    expected[view] = reference.conv(x, w)
    assert_close(whole.get(), expected)


def test_out_is_an_operand(rng):
    x, w = rng.standard_normal((2, 8, 32, 32), np.float32), rng.standard_normal((8, 8, 3, 3), np.float32)
    both = dnn.asarray(x)
    dnn.conv2d(both, dnn.asarray(w), padding=1, out=both)
    assert_close(both, reference.conv(x, w, padding=1))


def test_more_than_two_to_the_31_elements(cupy):
    if cupy.cuda.Device().mem_info[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free GPU memory")
    x, w = cupy.ones((1, 514, 2048, 2048), "float16"), cupy.ones((1, 514, 3, 3), "float16")
    taps = np.convolve(np.ones(2048), np.ones(3), "same")
    try:
        assert_close(dnn.conv2d(x, w, padding=1).get()[0, 0], 514 * np.outer(taps, taps))
    except dnn.NotSupportedError as error:
        assert "2^31" in str(error) or "2**31" in str(error)
    finally:
        del x
        cupy.get_default_memory_pool().free_all_blocks()
