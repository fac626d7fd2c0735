"""Arrays on the host. Types that NumPy lacks (bfloat16, float8) are held as their bits, in unsigned integers."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudnn_cy._core import dtypes, inspection


class _Format(NamedTuple):
    storage: str
    fraction_bits: int
    lowest_exponent: int
    overflow: int  # the bits of infinity, or of NaN in a format without one
    nan: int


_FORMATS = {
    "bfloat16": _Format("uint16", 7, -126, 0x7F80, 0x7FC0),
    "float8_e4m3fn": _Format("uint8", 3, -6, 0x7F, 0x7F),
    "float8_e5m2": _Format("uint8", 2, -14, 0x7C, 0x7E),
}


def storage_dtype(dtype: str) -> np.dtype[Any]:
    """The NumPy type that holds the elements of `dtype`, or their bits."""
    return np.dtype(_FORMATS[dtype].storage if dtype in _FORMATS else dtype)


def to_storage(value: object, dtype: str | None = None) -> tuple[NDArray[Any], str]:
    """Any host array, nested list or scalar as dense storage, converted to `dtype` if given; and its type's name."""
    array, own = _read(value)
    if dtype is None:
        dtype = own or dtypes.canonical(array.dtype)
    return _densify(convert(array, own, dtype)), dtype


def from_storage(storage: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Storage as numbers: of ml_dtypes' type where NumPy has none, or without ml_dtypes widened to float32."""
    if dtype not in _FORMATS:
        return storage
    try:
        import ml_dtypes
    except ImportError:
        return decode(storage, dtype)
    result: NDArray[Any] = storage.view(getattr(ml_dtypes, dtype))
    return result


def convert(storage: NDArray[Any], source: str | None, target: str) -> NDArray[Any]:
    """Storage of one type as storage of another. With no `source`, the array's own type is meant."""
    if source == target:
        return storage
    values = decode(storage, source) if source in _FORMATS else storage
    if target in _FORMATS:
        return encode(values, target)
    with np.errstate(over="ignore"):
        return values.astype(target, order="K", copy=False)


def encode(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The bits of the nearest values, ties to even, rounding once."""
    form = _FORMATS[dtype]
    result = np.empty_like(values, dtype=form.storage)
    if dtype == "bfloat16" and values.dtype == np.float32:  # the common case, and several times faster
        bits = np.atleast_1d(values).view(np.uint32)
        rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
        result[...] = np.where(np.isnan(values), form.nan, rounded.reshape(values.shape))
        return result
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
    size = np.fmin(np.abs(wide), 2.0**200)
    exponent = np.frexp(np.maximum(size, 2.0**form.lowest_exponent))[1] - 1
    # The significand keeps its leading 1, which carries into the exponent field as that field's bias requires.
    significand = np.rint(np.ldexp(size, form.fraction_bits - exponent)).astype(np.int32)
    magnitude = np.minimum(((exponent - form.lowest_exponent) << form.fraction_bits) + significand, form.overflow)
    sign = np.signbit(wide).astype(np.int32) << (8 * result.itemsize - 1)
    result[...] = np.where(np.isnan(wide), form.nan, magnitude | sign)
    return result


def decode(bits: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    """The exact values of bfloat16 or float8 bits."""
    result = np.empty_like(bits, dtype=np.float32)
    if dtype == "bfloat16":
        np.left_shift(bits, 16, out=result.view(np.uint32), dtype=np.uint32)
    else:
        result[...] = _float8_values(dtype)[bits]
    return result


def is_dense(shape: Sequence[int], strides: Sequence[int], step: int = 1) -> bool:
    """Whether the elements, `step` apart, fill their memory in some order of the axes, with no gap or repeat."""
    for stride, size in sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size != 1):
        if stride != step:
            return 0 in shape
        step *= size
    return True


@functools.cache
def _float8_values(dtype: str) -> NDArray[np.float32]:
    form = _FORMATS[dtype]
    bits = np.arange(128)
    field = np.maximum(bits >> form.fraction_bits, 1) - 1
    values = np.ldexp(1.0 * (bits - (field << form.fraction_bits)), field + form.lowest_exponent - form.fraction_bits)
    values[form.overflow :] = np.nan
    if form.overflow != form.nan:
        values[form.overflow] = np.inf
    return np.concatenate([values, -values]).astype(np.float32)


def _read(value: object) -> tuple[NDArray[Any], str | None]:
    """The value as a NumPy array, and its type's name if that is a supported one."""
    if inspection.is_array(value) and not isinstance(value, np.ndarray):
        view = inspection.describe(value)
        storage = storage_dtype(view["dtype"])
        if 0 in view["shape"]:
            return np.empty(view["shape"], storage), view["dtype"]
        interface = {
            "version": 3,
            "data": (view["ptr"], True),
            "shape": view["shape"],
            "strides": tuple(stride * storage.itemsize for stride in view["strides"]),
            "typestr": storage.str,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=view["owner"])), view["dtype"]
    array = np.asarray(value)
    name = array.dtype.name
    if name in _FORMATS:
        return array.view(storage_dtype(name)), name
    if array.dtype.kind not in "biuf":
        raise TypeError(f"Expected real numbers, but the {type(value).__name__} holds elements of type {array.dtype}.")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return array, name if name in dtypes.CODES else None


def _densify(array: NDArray[Any]) -> NDArray[Any]:
    if is_dense(array.shape, array.strides, array.itemsize):
        return array
    return array.copy(order="C" if 0 in array.strides else "K")
