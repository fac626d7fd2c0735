"""The GPU array for programs that have no other array library."""

import math
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex, cast

import numpy as np

from cudnn_cy._api.operators import Operators
from cudnn_cy._core import array as core
from cudnn_cy._core import dtypes, host, inspection, pickling, shapes
from cudnn_cy._ops import indexing
from cudnn_cy._tracing import nests
from cudnn_cy._tracing.trace import Traced, active_trace

# Beyond this, repr would copy more than it is worth to show a few corner values.
_MAX_BYTES_SHOWN = 1 << 24


def _is_plain_slice(item: object) -> bool:
    return type(item) is slice and item.step is None and {type(item.start), type(item.stop)} <= {int, type(None)}


class DeviceArray(core.ArrayBase, Operators):
    """An array in GPU memory, made by `asarray` or `empty`.

    `numpy()` copies it to the host. Other libraries take it without a copy, through DLPack or
    `__cuda_array_interface__`. Its operators and methods run on the GPU. Indexing, reshaping and transposing give
    views, as in PyTorch.
    """

    __module__ = "cudnn_cy"
    __slots__ = ()

    def __repr__(self) -> str:
        facts = f"shape={self.shape}, dtype={self.dtype!r}, device={self.device}"
        if self.size > 1 and self.strides != shapes.dense_strides(self.shape):
            facts += f", strides={self.strides}"
        if self.nbytes > _MAX_BYTES_SHOWN:
            return f"DeviceArray({facts})"
        try:
            values = np.array2string(self._values(), separator=", ", prefix="DeviceArray(")
        except RuntimeError:  # during a capture, or in a forked child
            return f"DeviceArray({facts})"
        return f"DeviceArray({values}, {facts})"

    def __getitem__(self, index: object) -> Any:
        """The elements that integers, slices, None, Ellipsis and arrays or lists of integers select."""
        key = index if type(index) is tuple else (index,)
        if active_trace() or len(key) > self.ndim or not all(map(_is_plain_slice, key)):
            return super().__getitem__(index)
        # A slice of a cache may have new bounds in every call, and tracing it would take longer than its reader does.
        runs = [range(size)[item] for size, item in zip(self.shape, key, strict=False)]
        shape = (*map(len, runs), *self.shape[len(runs) :])
        offset = sum(run.start * stride for run, stride in zip(runs, self.strides, strict=False))
        return core.view_of(self, shape, self.strides, offset) if 0 not in shape else super().__getitem__(index)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.ndim else str(self)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's functions get copies on the host. Those are read-only, since a write to one would be lost."""

        def on_host(x: Any) -> Any:
            if not isinstance(x, DeviceArray):
                return x
            if function in (np.shape, np.ndim, np.size):
                return np.broadcast_to(0, x.shape)
            _refuse_in_trace()
            values = np.asarray(x._values())
            values.flags.writeable = False
            return values

        args, kwargs = nests.map_arguments(on_host, args, kwargs)
        return getattr(function, "__wrapped__", function)(*args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced("array", **pickling.elements(self))

    def __setitem__(self, index: object, value: object) -> None:
        is_view = not (active_trace() or isinstance(value, Traced)) and indexing.is_basic(indexing.key_of(index))
        part = self[index] if is_view else self
        Operators.__setitem__(part, index if part is self else ..., value)

    def view(self, *shape: Any) -> Any:
        """The same memory in another shape. It raises where `reshape` would copy."""
        result = Operators.view(self, *shape)
        if isinstance(result, DeviceArray) and self.size and result.ptr != self.ptr:
            raise ValueError(
                f"view: shape {self.shape} with strides {self.strides} cannot be viewed as {result.shape}. Use reshape."
            )
        return result

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy on the host, in the same layout, once the work that writes the array has finished.

        bfloat16 and float8 come as the types of ml_dtypes if that is installed, and otherwise exactly, as float32.
        """
        _refuse_in_trace()
        return super().numpy()

    def item(self) -> bool | int | float:
        """The only element, as a Python number."""
        _refuse_in_trace()
        if self.size != 1:
            raise ValueError(f"Only an array of one element has a single value; this one has shape {self.shape}.")
        return cast(bool | int | float, self._values().item())

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        _refuse_in_trace()
        return self._values().tolist()

    def _values(self) -> np.ndarray[Any, Any]:
        """The exact values in one of NumPy's own types."""
        storage = core.to_host(self)
        return storage if storage.dtype.name == self.dtype else host.decode(storage, self.dtype)


core.set_array_class(DeviceArray)


def _refuse_in_trace() -> None:
    if trace := active_trace():
        raise ValueError(
            f"{trace.name}: it reads an array's elements while it is traced. That happens only once, so later calls "
            "would use stale values. Use the array itself, or read it outside the function."
        )


def asarray(obj: object, dtype: Any = None) -> DeviceArray:
    """`obj` as a DeviceArray.

    A host array, nested list or number is copied to the current GPU; a dense layout such as channels last is kept.
    Another library's GPU array is shared with no copy, unless `dtype` differs from its own: then the GPU converts it,
    as the `to` method does.
    """
    name = None if dtype is None else dtypes.canonical(dtype)
    shared = core.wrap(obj) if inspection.is_array(obj) and not isinstance(obj, np.ndarray) else None
    if shared is None:
        return cast(DeviceArray, core.from_host(*host.to_storage(obj, name)))
    array = cast(DeviceArray, shared)
    return array if name in (None, array.dtype) else cast(DeviceArray, array.to(name))


def empty(
    shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any, *, strides: Iterable[SupportsIndex] | None = None
) -> DeviceArray:
    """An uninitialized array on the current GPU. `strides` are in elements, and row-major by default."""
    name = dtypes.canonical(dtype)
    sizes = _counts("shape", shape)
    steps = shapes.dense_strides(sizes) if strides is None else _counts("strides", strides)
    if len(steps) != len(sizes):
        raise ValueError(f"empty: strides {steps} do not match shape {sizes}.")
    span = 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
    if max(span, math.prod(sizes), *sizes, *steps) >= 1 << 56:
        raise MemoryError(f"empty: no GPU can hold shape {sizes} with strides {steps}.")
    return cast(DeviceArray, core.uninitialized(sizes, steps, name))


def _counts(argument: str, value: Any) -> tuple[int, ...]:
    numbers = shapes.integers(f"empty: {argument}", value)
    if any(number < 0 for number in numbers):
        raise ValueError(f"empty: {argument} must not be negative, but is {numbers}.")
    return numbers
