"""Compiles CUDA source with the NVRTC that cuDNN uses. It needs no GPU and no driver."""

import ctypes
import functools
from collections.abc import Sequence

from cudnn_cy._core import loader


class CompileError(RuntimeError):
    """NVRTC refused a program; `log` is what it said."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


def version() -> tuple[int, int]:
    """NVRTC's (major, minor)."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _check(_library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor)))
    return major.value, minor.value


def compile_cubin(
    source: str, capability: tuple[int, int], *, name: str = "kernel.cu", options: Sequence[str] = ()
) -> bytes:
    """Machine code for GPUs of a compute capability such as (9, 0). The source can include no header.

    For a GPU that this NVRTC does not know, it is PTX for the newest older one, which the driver compiles.
    """
    library, wanted = _library(), 10 * capability[0] + capability[1]
    nearest = max((known for known in _architectures() if known <= wanted), default=wanted)
    target, kind = (f"sm_{wanted}", "CUBIN") if nearest == wanted else (f"compute_{nearest}", "PTX")
    flags = [flag.encode() for flag in (f"--gpu-architecture={target}", "--std=c++17", *options)]
    program = ctypes.c_void_p()
    _check(library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), name.encode(), 0, None, None))
    try:
        result = library.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
        if result != 0:
            log = _fetch(program, "ProgramLog").rstrip(b"\0\n").decode(errors="replace")
            major, minor = version()
            raise CompileError(f"NVRTC {major}.{minor} cannot compile {name} for {target}: {_text(result)}\n{log}", log)
        return _fetch(program, kind)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


@functools.cache
def _library() -> ctypes.CDLL:
    library = loader.open_nvrtc()
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


@functools.cache
def _architectures() -> list[int]:
    count = ctypes.c_int()
    _check(_library().nvrtcGetNumSupportedArchs(ctypes.byref(count)))
    found = (ctypes.c_int * count.value)()
    _check(_library().nvrtcGetSupportedArchs(found))
    return list(found)


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _check(_library()[f"nvrtcGet{what}Size"](program, ctypes.byref(size)))
    content = ctypes.create_string_buffer(size.value)
    _check(_library()[f"nvrtcGet{what}"](program, content))
    return content.raw


def _text(result: int) -> str:
    return str(_library().nvrtcGetErrorString(result).decode())


def _check(result: int) -> None:
    if result != 0:
        raise CompileError(f"NVRTC failed: {_text(result)}")
