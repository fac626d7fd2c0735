"""Gives a loaded shared library a second name.

The dynamic linker has no call for this, and its search path cannot be changed once a process runs. But it answers a
name with any loaded library of that soname, and dlsym looks through a library's dependencies. So an empty library that
has the new name and depends on the real one stands in for it.
"""

import ctypes
import os
import struct

from cudnn_cy._core.errors import LibraryError

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 1, 4, 5, 6, 10, 11, 14
_SHARED_OBJECT, _READ_WRITE = 3, 6

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_ENTRY = struct.Struct("<qQ")
_SYMBOL_SIZE = 24


def load_alias(name: str, path: str) -> None:
    """Makes dlopen(name) lead to the library at `path`, which is loaded and whose file name is its soname."""
    with open(path, "rb") as file:
        identity, _, machine, *_ = _HEADER.unpack(file.read(_HEADER.size))
    try:
        # Never closed: the linker knows libraries by path too, and would take a reused number for this one.
        descriptor = _anonymous_file(name)
        os.write(descriptor, _image(identity, machine, name, os.path.basename(path)))
        ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    except OSError as error:
        raise LibraryError(
            f"cuDNN would load another copy's {name} in place of {path}, and that could not be prevented ({error}). "
            "Take the other copy off LD_LIBRARY_PATH, or select it with CUDNN_CY_LIBRARY."
        ) from None


def _anonymous_file(name: str) -> int:
    if hasattr(os, "memfd_create"):  # absent from Pythons built for an old glibc
        return os.memfd_create(name)
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _image(identity: bytes, machine: int, soname: str, needed: str) -> bytes:
    """A 64-bit ELF library with no code and no symbols."""
    strings = f"\0{soname}\0{needed}\0".encode()
    hashes = struct.pack("<4I", 1, 1, 0, 0)  # one bucket, empty
    symbols_at = _HEADER.size + 3 * _SEGMENT.size
    hashes_at = symbols_at + _SYMBOL_SIZE
    dynamic_at = hashes_at + len(hashes)
    strings_at = dynamic_at + 8 * _ENTRY.size
    entries = [
        (_DT_SONAME, 1),
        (_DT_NEEDED, len(soname) + 2),
        (_DT_HASH, hashes_at),
        (_DT_SYMTAB, symbols_at),
        (_DT_SYMENT, _SYMBOL_SIZE),
        (_DT_STRTAB, strings_at),
        (_DT_STRSZ, len(strings)),
        (0, 0),
    ]
    dynamic = b"".join(_ENTRY.pack(*entry) for entry in entries)
    segments = [
        (_PT_LOAD, 0, strings_at + len(strings), os.sysconf("SC_PAGESIZE")),
        (_PT_DYNAMIC, dynamic_at, len(dynamic), 8),
        (_PT_GNU_STACK, 0, 0, 16),  # without it the linker would make the stack executable
    ]
    header = _HEADER.pack(
        identity, _SHARED_OBJECT, machine, 1, 0, _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, len(segments), 0, 0, 0
    )
    table = b"".join(
        _SEGMENT.pack(kind, _READ_WRITE, at, at, at, size, size, align) for kind, at, size, align in segments
    )
    return header + table + bytes(_SYMBOL_SIZE) + hashes + dynamic + strings
