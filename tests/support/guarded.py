"""Arrays at any offset and with any strides inside larger buffers, whose other bytes show a stray read or write."""

import ctypes
from dataclasses import dataclass, replace

import numpy as np
from support import interpreter
from support.running import Array

import cudnn_cy as dnn
from cudnn_cy._core import dtypes, host

MARGIN = 4096  # bytes on each side
# All ones is NaN in every float type. What is written has another guard, so that a copy of an input's guard shows too.
AROUND_READ, AROUND_WRITTEN = 0xFF, 0xA5


@dataclass(eq=False)
class Placed(Array):
    """Strides and the offset are in elements. The offset is that of the lowest one, from an aligned address."""

    strides: tuple[int, ...]
    offset: int
    is_written: bool = False

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self):
        return f"<{self.dtype} {self.shape} strides={self.strides} offset={self.offset}>"

    @property
    def width(self):
        return dtypes.itemsize(self.dtype)

    @property
    def alignment(self):
        address = self._bounds()[0] * self.width
        return min(address & -address, 16)

    def _bounds(self):
        """The index of the first element in the buffer, and the buffer's length."""
        reaches = [stride * max(size - 1, 0) for stride, size in zip(self.strides, self.shape, strict=True)]
        before = MARGIN // self.width + self.offset
        return before - sum(min(r, 0) for r in reaches), before + sum(map(abs, reaches)) + 1 + MARGIN // self.width

    def within(self, buffer):
        """The elements, as a view of a flat buffer."""
        strides = [stride * buffer.itemsize for stride in self.strides]
        return np.ndarray(self.shape, buffer.dtype, buffer, self._bounds()[0] * buffer.itemsize, strides)

    def buffer(self, fill, dtype=np.float64):
        """Its values, and `fill` everywhere else."""
        buffer = np.full(self._bounds()[1], fill, dtype)
        self.within(buffer)[...] = self.values
        return buffer

    def holding(self, values):
        """With other values. Elements that share memory get the last of theirs."""
        other = replace(self, values=values)
        return replace(self, values=other.within(other.buffer(0, values.dtype)).copy())


class _Tensor(ctypes.Structure):
    """DLPack's DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_NAME, _CUDA = b"dltensor", 2


class Guarded:
    """A Placed on the GPU, as a DLPack array."""

    def __init__(self, x):
        self.x, self.storage = x, host.storage_dtype(x.dtype)
        self.before = np.full(x._bounds()[1] * x.width, AROUND_WRITTEN if x.is_written else AROUND_READ, np.uint8)
        x.within(self.before.view(self.storage))[...] = host.convert(np.asarray(x.values), None, x.dtype)
        self.memory = dnn.asarray(self.before)
        shape, strides = ((ctypes.c_int64 * len(x.shape))(*each) for each in (x.shape, x.strides))
        layout = (len(x.shape), *divmod(dtypes.code(x.dtype), 256), 1, shape, strides, x._bounds()[0] * x.width)
        self.tensor = _Tensor(self.memory.ptr, (_CUDA, self.memory.device), *layout)

    def __dlpack__(self, stream=None):
        return _new_capsule(ctypes.addressof(self.tensor), _NAME, None)

    def __dlpack_device__(self):
        return _CUDA, self.memory.device

    def fetch(self):
        """The values now. No byte may have changed but those of its elements, and these only if it is written."""
        x, after = self.x, self.memory.numpy()
        elements, allowed = x.within(after.view(self.storage)).copy(), self.before.copy()
        if x.is_written:
            x.within(allowed.view(self.storage))[...] = elements
        changed = np.flatnonzero(after != allowed) - x._bounds()[0] * x.width
        assert not changed.size, f"{changed.size} stray bytes were written at {changed[:8]} from the start of {x}"
        assert x.dtype != "bool" or (elements.view(np.uint8) < 2).all(), f"{x} holds bytes other than 0 and 1"
        values = elements if self.storage.name == x.dtype else host.decode(elements, x.dtype)
        return Array(values.astype(interpreter.carrier(x.dtype)), x.dtype)
