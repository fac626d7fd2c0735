import sys

import numpy as np
import pytest

from cudnn_cy._core import dtypes, host

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


def all_bits(dtype):
    return np.arange(256 ** dtypes.itemsize(dtype)).astype(host.storage_dtype(dtype))


@pytest.mark.parametrize(
    ("given", "name"),
    [("half", "float16"), (np.float32, "float32"), (np.dtype(">i4"), "int32"), (float, "float64"), (bool, "bool")],
)
def test_canonical(given, name):
    assert dtypes.canonical(given) == name


@pytest.mark.parametrize("given", ["float", "f32", np.complex64, np.uint16, None, 3, str, np.floating, np.ones(2)])
def test_canonical_refuses(given):
    with pytest.raises(TypeError, match="float16"):
        dtypes.canonical(given)


@pytest.mark.parametrize(("module", "name"), [("ml_dtypes", "bfloat16"), ("torch", "bool"), ("jax.numpy", "bfloat16")])
def test_canonical_of_other_libraries(module, name):
    assert dtypes.canonical(getattr(pytest.importorskip(module), name)) == name


@pytest.mark.parametrize("name", dtypes.CODES)
def test_codes(name):
    assert dtypes.name(dtypes.code(name)) == name
    assert dtypes.itemsize(name) == host.storage_dtype(name).itemsize
    assert dtypes.is_floating(name) == ("float" in name)


@pytest.mark.parametrize("dtype", NARROW)
def test_decodes_every_value(dtype):
    expected = all_bits(dtype).view(getattr(pytest.importorskip("ml_dtypes"), dtype)).astype(np.float32)
    np.testing.assert_array_equal(host.decode(all_bits(dtype), dtype), expected)


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("dtype", NARROW)
def test_rounds_to_nearest_even(dtype, source):
    values = host.decode(all_bits(dtype), dtype)
    bits = np.flatnonzero(np.isfinite(values) & ~np.signbit(values))
    exact = values[bits].astype(np.float64)
    ties = ((exact[:-1] + exact[1:]) / 2).astype(source)
    np.testing.assert_array_equal(host.encode(exact.astype(source), dtype), bits)
    np.testing.assert_array_equal(host.encode(ties, dtype), bits[:-1] + bits[:-1] % 2)
    np.testing.assert_array_equal(host.encode(np.nextafter(ties, 0), dtype), bits[:-1])
    np.testing.assert_array_equal(host.encode(np.nextafter(ties, np.inf), dtype), bits[1:])
    np.testing.assert_array_equal(host.decode(host.encode(-exact.astype(source), dtype), dtype), -exact)


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("dtype", NARROW)
def test_overflow_and_nan(dtype, source):
    result = host.decode(host.encode(np.array([3.4e38, -np.inf, np.nan], source), dtype), dtype)
    np.testing.assert_array_equal(result, [np.nan] * 3 if dtype == "float8_e4m3fn" else [np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("value", [1.5, np.float32(1.5), [[1.5, 2]], True])
def test_without_ml_dtypes(monkeypatch, dtype, value):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    result = host.from_storage(*host.to_storage(value, dtype))
    np.testing.assert_array_equal(result, np.asarray(value, np.float32), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", *NARROW])
def test_conversion_keeps_channels_last(dtype):
    storage, _ = host.to_storage(np.ones((2, 4, 5, 3), np.float32).transpose(0, 3, 1, 2), dtype)
    assert [stride // storage.itemsize for stride in storage.strides] == [60, 1, 15, 3]


@pytest.mark.parametrize("value", ["text", [1j], None, [object()]])
def test_refuses_what_is_not_real_numbers(value):
    with pytest.raises(TypeError, match="real numbers"):
        host.to_storage(value, "float32")
