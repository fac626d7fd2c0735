"""Where copies of cuDNN, and the CUDA libraries that go with them, are installed. Nothing here loads one.

cuda-pathfinder does not serve: it loads what it finds, accepts an incomplete copy, and prefers CUDA 13's cuBLASLt.
"""

import ctypes
import functools
import glob
import os
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

from cudnn_cy._core import origin

SONAME = "libcudnn.so.9"
OVERRIDE = "CUDNN_CY_LIBRARY"

_RTLD_DI_SERINFO, _RTLD_DI_SERINFOSIZE = 4, 5
_MACHINE = os.uname().machine
_TARGET = "sbsa-linux" if _MACHINE == "aarch64" else f"{_MACHINE}-linux"
_LIBRARY_FOLDERS = ("lib", "lib64", f"lib/{_MACHINE}-linux-gnu", f"targets/{_TARGET}/lib")


class Candidate(NamedTuple):
    """A copy of cuDNN: its file, the kind of place it is in, and why that place was searched."""

    path: str
    source: str
    reason: str


def candidates() -> list[Candidate]:
    """Every copy of cuDNN 9 that can be found, in order of preference."""
    found: dict[str, Candidate] = {}
    for candidate in each_candidate():
        found.setdefault(os.path.realpath(candidate.path), candidate)
    return list(found.values())


def each_candidate() -> Iterator[Candidate]:
    """The same lazily, with repeats. The file that CUDNN_CY_LIBRARY names comes first, whether or not it exists."""
    if override := os.environ.get(OVERRIDE):
        yield Candidate(os.path.abspath(os.path.expanduser(override)), OVERRIDE, f"{OVERRIDE} names it")
    for path in mapped_files(SONAME):
        yield Candidate(path, "loaded", "it was already loaded in this process")
    for folder, source, reason in _places():
        if os.path.isfile(path := os.path.join(folder, SONAME)):
            yield Candidate(os.path.abspath(path), source, reason)


def other_majors() -> list[str]:
    """Copies of cuDNN of another major version, in the same places."""
    paths = (path for folder, _, _ in _places() for path in glob.glob(f"{glob.escape(folder)}/libcudnn.so.[0-9]*"))
    return sorted({os.path.realpath(path) for path in paths if not os.path.basename(path).startswith(SONAME)})


def wheels() -> list[list[origin.Wheel]]:
    """The cuDNN wheels of each folder on sys.path that has any."""
    sites = dict.fromkeys(os.path.realpath(entry) for entry in sys.path if isinstance(entry, str))
    return [found for site in sites if (found := origin.wheels_in(site))]


def emptied_wheels() -> list[origin.Wheel]:
    """Wheels that count as installed although their main library is gone."""
    each = (wheel for site in wheels() for wheel in site)
    return [w for w in each if any(os.path.basename(p) == SONAME and not os.path.exists(p) for p in w.files)]


def mapped_files(prefix: str) -> list[str]:
    """The files mapped into this process whose names begin with `prefix`."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            lines = [line for line in maps if b"/" + prefix.encode() in line]
    except OSError:
        return []
    paths = (os.fsdecode(line.split(None, 5)[5].rstrip(b"\n")) for line in lines)
    return [path for path in dict.fromkeys(paths) if os.path.basename(path).startswith(prefix)]


def find_companion(soname: str, cudnn_folder: str | None) -> str | None:
    """The file of a CUDA library such as libnvrtc.so.12, preferring one installed along with this cuDNN."""
    for folder in _companion_folders(cudnn_folder):
        if os.path.isfile(path := os.path.join(folder, soname)):
            return os.path.realpath(path)
    return None


def on_linker_path(name: str) -> list[str]:
    """The files that the dynamic linker might take for `name`."""
    paths = (os.path.join(folder, name) for folder, _ in _system_folders())
    return [path for path in paths if os.path.isfile(path)]


def linker_would_find(name: str, caller: ctypes.CDLL) -> str | None:
    """The file that `caller` gets from dlopen(name) through its run path or LD_LIBRARY_PATH; None if not known."""
    dlinfo = getattr(ctypes.CDLL("libdl.so.2"), "dlinfo", None)
    handle, header = ctypes.c_void_p(caller._handle), ctypes.create_string_buffer(64)
    if dlinfo is None or dlinfo(handle, _RTLD_DI_SERINFOSIZE, header) != 0:
        return None
    size, count = struct.unpack_from("NI", header.raw)
    table = ctypes.create_string_buffer(header.raw[:16], size + 1)
    if dlinfo(handle, _RTLD_DI_SERINFO, table) != 0:
        return None
    for (address,) in struct.iter_unpack("P8x", table.raw[16 : 16 + 16 * count]):
        if os.path.isfile(path := os.path.join(os.fsdecode(ctypes.string_at(address)), name)):
            return path
    return None


def _places() -> Iterator[tuple[str, str, str]]:
    for root in _wheel_roots():
        for name in ("cudnn", "cu13"):
            yield os.path.join(root, name, "lib"), "wheel", f"{os.path.dirname(root)} is on sys.path"
    for prefix in _conda_prefixes():
        yield os.path.join(prefix, "lib"), "conda", f"it is in the conda environment {prefix}"
    if root := os.environ.get("CUDNN_PATH", ""):
        for folder in (root, *_below(root)):
            yield folder, "CUDNN_PATH", f"CUDNN_PATH is {root}"
    for folder, reason in _system_folders():
        yield folder, "system", reason


def _companion_folders(cudnn_folder: str | None) -> Iterator[str]:
    roots = _wheel_roots()
    if cudnn_folder is not None:
        yield cudnn_folder
        roots.insert(0, os.path.dirname(os.path.dirname(cudnn_folder)))
    for root in roots:
        yield from (os.path.join(root, name, "lib") for name in ("cublas", "cuda_nvrtc", "cu13"))
    for prefix in _conda_prefixes():
        yield from _below(prefix)
    yield from (folder for folder, _ in _system_folders())


def _wheel_roots() -> list[str]:
    roots = (os.path.abspath(os.path.join(entry, "nvidia")) for entry in sys.path if isinstance(entry, str))
    return [root for root in roots if os.path.isdir(root)]


def _conda_prefixes() -> list[str]:
    own = sys.prefix if os.path.isdir(os.path.join(sys.prefix, "conda-meta")) else None
    return [prefix for prefix in (own, os.environ.get("CONDA_PREFIX")) if prefix]


def _below(root: str) -> list[str]:
    return [os.path.join(root, name) for name in _LIBRARY_FOLDERS]


def _system_folders() -> Iterator[tuple[str, str]]:
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        yield folder, "its folder is on LD_LIBRARY_PATH"
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if root := os.environ.get(variable):
            yield from ((folder, f"{variable} is {root}") for folder in _below(root))
    for folder in _linker_cache_folders():
        yield folder, "the dynamic linker's cache lists its folder"
    for root in ("/usr", "/usr/local", "/usr/local/cuda", "/opt/cuda", *sorted(glob.glob("/usr/local/cuda-*"))[::-1]):
        yield from ((folder, "it is in a standard folder") for folder in _below(root))


@functools.cache
def _linker_cache_folders() -> list[str]:
    try:
        with open("/etc/ld.so.cache", "rb") as cache:
            strings = cache.read().split(b"\0")
    except OSError:
        return []
    names = (b"/libcudnn.so", b"/libcublasLt.so", b"/libnvrtc.so")
    paths = (entry for entry in strings if entry.startswith(b"/") and any(name in entry for name in names))
    return list(dict.fromkeys(os.path.dirname(os.fsdecode(path)) for path in paths))
