"""Describes matrix products to the cuBLASLt that cuDNN uses, and asks it for algorithms."""

from __future__ import annotations

import ctypes
import functools
from typing import Any, NamedTuple

from cudnn_cy._core import loader
from cudnn_cy._core.errors import DriverError

TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_FLOAT, _COMPUTE_DOUBLE, _COMPUTE_TF32 = 68, 70, 77
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_NO_EPILOGUE, _BIAS, _GELU = 1, 4, 32
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MOST_WORKSPACE, _REDUCTION_SCHEMES, _FIRST_ALIGNMENT = 1, 3, 5
_IN_THE_COMPUTE_TYPE = 2  # the other schemes round partial sums to the result's type
_ALLOCATION_FAILED, _INVALID_VALUE, _NOT_SUPPORTED = 3, 7, 15


class Matrices(NamedTuple):
    """A batch of column-major matrices. Strides are in elements."""

    dtype: str
    rows: int
    columns: int
    column_stride: int
    batch_stride: int
    alignment: int  # of the first element, in bytes
    is_transposed: bool = False  # the product takes the transpose of each


class Problem(NamedTuple):
    """d = activation(alpha * a @ b + beta * c + bias), where c is laid out as d, and the bias is a column."""

    batch: int
    a: Matrices
    b: Matrices
    d: Matrices
    has_bias: bool
    has_gelu: bool  # its tanh approximation
    allow_tf32: bool


class Algorithm(NamedTuple):
    choice: bytes
    workspace: int


class _Suggestion(ctypes.Structure):
    _fields_ = (
        ("choice", ctypes.c_uint64 * 8),
        ("workspace", ctypes.c_size_t),
        ("status", ctypes.c_int),
        ("rest", ctypes.c_int * 5),
    )


class Descriptors:
    """Those of a problem. They are plain memory of ours, so nothing needs destroying."""

    def __init__(self, problem: Problem, device: int) -> None:
        self.problem, self.handle, self.is_double = problem, _handle(device), problem.a.dtype == "float64"
        is_tf32 = problem.allow_tf32 and problem.a.dtype == "float32"
        compute = _COMPUTE_DOUBLE if self.is_double else _COMPUTE_TF32 if is_tf32 else _COMPUTE_FLOAT
        self.operation = _descriptor("MatmulDesc", 64, compute, TYPES["float64" if self.is_double else "float32"])
        epilogue = _BIAS * problem.has_bias | _GELU * problem.has_gelu or _NO_EPILOGUE
        settings = {_TRANSPOSE_A: problem.a.is_transposed, _TRANSPOSE_B: problem.b.is_transposed, _EPILOGUE: epilogue}
        for attribute, value in settings.items():
            _set("MatmulDesc", self.operation, attribute, ctypes.c_int32(value))
        # The heuristics look at the alignment of the bias. Each run gives its real address.
        _set("MatmulDesc", self.operation, _BIAS_POINTER, ctypes.c_void_p(16 * problem.has_bias))
        self._layouts = [_layout(each, problem.batch) for each in (problem.a, problem.b, problem.d)]
        self.layout_addresses = list(map(ctypes.addressof, self._layouts))

    def algorithms(self, count: int, most_workspace: int) -> list[Algorithm]:
        """The heuristics' best, in their order."""
        preference = _descriptor("MatmulPreference", 16)
        _set("MatmulPreference", preference, _MOST_WORKSPACE, ctypes.c_uint64(most_workspace))
        _set("MatmulPreference", preference, _REDUCTION_SCHEMES, ctypes.c_uint32(_IN_THE_COMPUTE_TYPE))
        for number, each in enumerate((self.problem.a, self.problem.b, self.problem.d, self.problem.d)):
            _set("MatmulPreference", preference, _FIRST_ALIGNMENT + number, ctypes.c_uint32(each.alignment))
        found, length, (a, b, d) = (_Suggestion * count)(), ctypes.c_int(), self._layouts
        status = _library().cublasLtMatmulAlgoGetHeuristic(
            ctypes.c_void_p(self.handle), self.operation, a, b, d, d, preference, count, found, ctypes.byref(length)
        )
        if status in (_INVALID_VALUE, _NOT_SUPPORTED):
            return []
        check(status)
        return [Algorithm(bytes(each.choice), each.workspace) for each in found[: length.value] if not each.status]


def check(status: int) -> None:
    if status == _ALLOCATION_FAILED:
        raise MemoryError("The GPU is out of memory, and cuBLASLt needs some.")
    if status:
        raise DriverError(f"cuBLASLt reported: {_library().cublasLtGetStatusString(status).decode()}")


def version() -> int:
    return int(_library().cublasLtGetVersion())


def function_address(name: str) -> int:
    return ctypes.cast(_library()[name], ctypes.c_void_p).value or 0


@functools.cache
def _library() -> ctypes.CDLL:
    library = loader.open_cublas_lt()
    library.cublasLtGetStatusString.restype = ctypes.c_char_p
    return library


@functools.cache
def _handle(device: int) -> int:
    """For the current GPU, which is `device`. Threads share it, and it is never destroyed."""
    handle = ctypes.c_void_p()
    check(_library().cublasLtCreate(ctypes.byref(handle)))
    return handle.value or 0


def _descriptor(kind: str, words: int, *arguments: Any) -> Any:
    memory = (ctypes.c_uint64 * words)()
    check(_library()[f"cublasLt{kind}Init_internal"](memory, ctypes.c_size_t(8 * words), *arguments))
    return memory


def _set(kind: str, descriptor: Any, attribute: int, value: Any) -> None:
    size = ctypes.c_size_t(ctypes.sizeof(value))
    check(_library()[f"cublasLt{kind}SetAttribute"](descriptor, attribute, ctypes.byref(value), size))


def _layout(matrices: Matrices, batch: int) -> Any:
    sizes = map(ctypes.c_int64, (matrices.rows, matrices.columns, matrices.column_stride))
    layout = _descriptor("MatrixLayout", 16, TYPES[matrices.dtype], *sizes)
    if batch > 1:
        _set("MatrixLayout", layout, _BATCH_COUNT, ctypes.c_int32(batch))
        _set("MatrixLayout", layout, _BATCH_STRIDE, ctypes.c_int64(matrices.batch_stride))
    return layout
