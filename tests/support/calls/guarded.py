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

    def elements(self, memory):
        return self.within(memory.view(host.storage_dtype(self.dtype)))

    def guarded_bytes(self):
        memory = np.full(self._bounds()[1] * self.width, AROUND_WRITTEN if self.is_written else AROUND_READ, np.uint8)
        self.elements(memory)[...] = host.convert(np.asarray(self.values), None, self.dtype)
        return memory

    def checked(self, before, after):
        """The values in `after`. Only the bytes of its elements may have changed, and only if it is written."""
        elements, allowed = self.elements(after).copy(), before.copy()
        if self.is_written:
            self.elements(allowed)[...] = elements
        changed = np.flatnonzero(after != allowed) - self._bounds()[0] * self.width
        assert not changed.size, f"{changed.size} stray bytes were written at {changed[:8]} from the start of {self}"
        assert self.dtype != "bool" or (elements.view(np.uint8) < 2).all(), f"{self} holds bytes other than 0 and 1"
        values = elements if elements.dtype.name == self.dtype else host.decode(elements, self.dtype)
        return Array(values.astype(interpreter.carrier(self.dtype)), self.dtype)

    def holding(self, values):
        """With other values. Elements that share memory get the last of theirs."""
        shared = self.within(np.zeros(self._bounds()[1], values.dtype))
        shared[...] = values
        return replace(self, values=shared.copy())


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
        self.x, self.before = x, x.guarded_bytes()
        self.memory = dnn.asarray(self.before)
        shape, strides = ((ctypes.c_int64 * len(x.shape))(*each) for each in (x.shape, x.strides))
        layout = (len(x.shape), *divmod(dtypes.code(x.dtype), 256), 1, shape, strides, x._bounds()[0] * x.width)
        self.tensor = _Tensor(self.memory.ptr, (_CUDA, self.memory.device), *layout)

    def __dlpack__(self, stream=None):
        return _new_capsule(ctypes.addressof(self.tensor), _NAME, None)

    def __dlpack_device__(self):
        return _CUDA, self.memory.device

    def fetch(self):
        return self.x.checked(self.before, self.memory.numpy())
