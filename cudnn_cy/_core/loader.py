"""Loads one whole copy of cuDNN.

libcudnn.so.9 only dispatches. It opens its parts, cuBLASLt and NVRTC by name when it first needs them, and then aborts
or silently offers fewer engines if one is missing or belongs to another release. The dynamic linker answers a name with
a library of that name that is already loaded, so loading the right files first, by path, settles what cuDNN gets.
"""

import ctypes
import glob
import mmap
import os
import threading
from typing import NamedTuple

from cudnn_cy._core import alias, origin, search
from cudnn_cy._core.errors import LibraryError
from cudnn_cy._core.search import OVERRIDE, SONAME, Candidate, candidates

__all__ = ["Candidate", "Library", "candidates", "load", "open_cublas_lt", "open_nvrtc", "wheel_advice"]

# In an order in which each needs only those before it.
_PARTS = ("graph", "ops", "cnn", "adv", "heuristic", "engines_precompiled", "engines_runtime_compiled")
# Parts that only some releases have, and the file that names each if it does.
_LATER_PARTS = {"ext": SONAME, "engines_tensor_ir": "libcudnn_graph.so.9"}


class Library(NamedTuple):
    """The loaded cuDNN. `handle` is for dlsym; `source` is that of its `Candidate`; the last two are paths."""

    path: str
    handle: int
    version: int
    version_text: str
    cuda_major: int
    source: str
    cublas_lt: str
    nvrtc: str


_library: Library | None = None
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load() -> Library:
    """Finds, checks and loads cuDNN, once. Raises LibraryError, saying how to mend the installation."""
    global _library
    if _library is None:
        with _lock:
            if _library is None:
                _library = _load(_choose())
    return _library


def open_nvrtc() -> ctypes.CDLL:
    """The NVRTC that cuDNN itself compiles with."""
    library = load()
    return _open(library.nvrtc, _companion_advice("NVRTC", library.cuda_major))


def open_cublas_lt() -> ctypes.CDLL:
    """The cuBLASLt that cuDNN itself calls."""
    library = load()
    return _open(library.cublas_lt, _companion_advice("cuBLASLt", library.cuda_major))


def wheel_advice(wheels: list[origin.Wheel]) -> str:
    """How to mend a folder that these wheels install into."""
    if len(wheels) == 1:
        return f"Mend it with `pip install --force-reinstall --no-deps {wheels[0].pin}`."
    names = " ".join(dict.fromkeys(wheel.name for wheel in wheels))
    return f"Its wheels overwrite each other: run `pip uninstall {names}`, then install one of them."


def _choose() -> Candidate:
    chosen = next(search.each_candidate(), None)
    if chosen is None:
        if wheels := search.emptied_wheels():
            raise LibraryError(
                f"{wheels[0].pin} is installed, but its {SONAME} is gone, as happens when the wheel for another CUDA "
                f"is uninstalled. {wheel_advice(wheels[:1])}"
            )
        others = "".join(f" {path} is of another major version." for path in search.other_majors())
        raise LibraryError(
            f"cuDNN 9 ({SONAME}) was not found in a wheel on sys.path, a conda environment, CUDNN_PATH or the system's "
            f"folders.{others} Install it with `pip install 'cudnn-cy[cu12]'` (cu13 for CUDA 13), or set {OVERRIDE} "
            "to its file."
        )
    if chosen.source == OVERRIDE and not os.path.isfile(chosen.path):
        problem = "is a folder" if os.path.isdir(chosen.path) else "does not exist"
        raise LibraryError(f"{OVERRIDE} names {chosen.path}, which {problem}. Set it to a {SONAME} file, or unset it.")
    return chosen


def _load(chosen: Candidate) -> Library:
    _check_major(chosen.path)
    loaded = [path for path in search.mapped_files("libcudnn") if os.path.isfile(path)]
    folder = _folder_in_use(_folder_of(chosen.path), loaded)
    parts = _find_parts(chosen.path, folder)
    advice = _reinstall_advice(folder)
    _check_no_other_copy(chosen.path, parts, loaded)
    if mixture := origin.mixture([*parts.values(), chosen.path]):
        raise LibraryError(f"Two releases of cuDNN are mixed: {mixture}. {advice}")

    version, cuda_major = _release(_open(parts["graph"], advice), advice)
    nvrtc_soname = "libnvrtc.so.11.2" if cuda_major == 11 else f"libnvrtc.so.{cuda_major}"
    nvrtc = _find_companion("NVRTC", nvrtc_soname, folder, cuda_major)
    _provide_builtins(nvrtc, cuda_major)
    cublas_lt = _find_companion("cuBLASLt", f"libcublasLt.so.{cuda_major}", folder, cuda_major)
    _provide_cublas_lt(cublas_lt, parts["graph"], cuda_major)

    for part, path in parts.items():
        _check_release(part, path, parts["graph"], version, advice)
        _outrank_other_copies(path, _text(version))
    dispatcher = _open(chosen.path, advice)
    return Library(
        chosen.path, dispatcher._handle, version, _text(version), cuda_major, chosen.source, cublas_lt, nvrtc
    )


def _check_major(path: str) -> None:
    if _mentions(path, SONAME) and _mentions(path, "cudnnGetLastErrorString"):
        return
    major = next((major for major in (7, 8, 10, 11) if _mentions(path, f"libcudnn.so.{major}\0")), None)
    what = f"is cuDNN {major}" if major else "is not cuDNN 9's main library"
    raise LibraryError(
        f"{path} {what}; cudnn-cy needs {SONAME}. Install it with `pip install 'cudnn-cy[cu12]'` (cu13 for CUDA 13), "
        f"and point {OVERRIDE} at it or leave that unset."
    )


def _folder_of(path: str) -> str:
    """The folder that holds the parts: beside the file as named, or, for a lone link, beside its target."""
    folder = os.path.dirname(path)
    return folder if glob.glob(f"{glob.escape(folder)}/libcudnn_*.so.9") else os.path.dirname(os.path.realpath(path))


def _folder_in_use(folder: str, loaded: list[str]) -> str:
    """Where another user of cuDNN has already been given its parts, if that is an equal copy; otherwise `folder`."""
    own = os.path.join(folder, "libcudnn_graph.so.9")
    graphs = [path for path in loaded if os.path.basename(path).startswith("libcudnn_graph.so.9")]
    if len(graphs) != 1 or not os.path.isfile(own) or os.path.samefile(graphs[0], own):
        return folder
    advice = _reinstall_advice(folder)
    equal = _release(_open(graphs[0], advice), advice) == _release(_open(own, advice), advice)
    return os.path.dirname(graphs[0]) if equal else folder


def _release(graph: ctypes.CDLL, advice: str) -> tuple[int, int]:
    """cuDNN's version, and the major version of the CUDA that it was built for."""
    return _call(graph, "cudnnGetVersion", advice), _call(graph, "cudnnGetCudartVersion", advice) // 1000


def _outrank_other_copies(part: str, version_text: str) -> None:
    """cuDNN asks for x.so.9.19.0 and x.so.9.19 before x.so.9, and the linker may know those names in another copy."""
    full = part.removesuffix("9") + version_text
    names = (os.path.basename(full), os.path.basename(full).rpartition(".")[0])
    rivals = (path for name in names for path in search.on_linker_path(name))
    if any(not os.path.samefile(rival, part) for rival in rivals):
        alias.load_alias(names[0], part)


def _find_parts(path: str, folder: str) -> dict[str, str]:
    names = list(_PARTS)
    for name, user in _LATER_PARTS.items():
        user = path if user == SONAME else os.path.join(folder, user)
        if os.path.isfile(user) and _mentions(user, f"libcudnn_{name}.so"):
            names.append(name)
    parts = {name: os.path.join(folder, f"libcudnn_{name}.so.9") for name in names}
    if missing := [part for part in parts.values() if not os.path.isfile(part)]:
        raise LibraryError(
            f"The cuDNN at {path} is incomplete: it lacks {', '.join(missing)}. {_reinstall_advice(folder)}"
        )
    return parts


def _check_no_other_copy(path: str, parts: dict[str, str], loaded: list[str]) -> None:
    own = {SONAME: path} | {os.path.basename(part): part for part in parts.values()}
    for mapped in loaded:
        expected = next((file for name, file in own.items() if os.path.basename(mapped).startswith(name)), None)
        if expected is not None and not os.path.samefile(mapped, expected):
            raise LibraryError(
                f"Two copies of cuDNN would be mixed: {path} was chosen, but {mapped} is already loaded. Unset "
                f"{OVERRIDE} or point it at the loaded copy, and take other copies off LD_LIBRARY_PATH and LD_PRELOAD."
            )


def _check_release(part: str, path: str, graph: str, version: int, advice: str) -> None:
    library = _open(path, f"It may be of another release than {graph} ({_text(version)}). {advice}")
    try:
        found = ctypes.c_int.in_dll(library, f"cudnn_{part}_infer_version").value
        expected = ctypes.c_int.in_dll(library, "cudnn_graph_version").value
    except ValueError:  # the other parts carry no version; `origin` answers for them
        return
    if found != expected:
        other = f"{found >> 16}.{found >> 8 & 0xFF}.{found & 0xFF}"
        raise LibraryError(f"Two releases of cuDNN are mixed: {graph} is {_text(version)}, {path} is {other}. {advice}")


def _find_companion(title: str, soname: str, folder: str, cuda_major: int) -> str:
    if loaded := [path for path in search.mapped_files(soname) if os.path.isfile(path)]:
        return loaded[0]
    path = search.find_companion(soname, folder)
    if path is None:
        advice = _companion_advice(title, cuda_major)
        raise LibraryError(f"The cuDNN in {folder} needs {title} ({soname}), which was not found. {advice}")
    return path


def _provide_cublas_lt(path: str, graph: str, cuda_major: int) -> None:
    # It takes longer to load than all of cuDNN, and many programs never need it: leave it if cuDNN will find it.
    advice = _companion_advice("cuBLASLt", cuda_major)
    found = search.linker_would_find(f"libcublasLt.so.{cuda_major}", _open(graph, advice))
    if found is None or not os.path.samefile(found, path) or not _is_whole(path):
        _open(path, advice)


def _is_whole(path: str) -> bool:
    """Whether the file is ELF and reaches its section table, which comes near the end."""
    with open(path, "rb") as file:
        header = file.read(64)
    return header.startswith(b"\x7fELF") and int.from_bytes(header[40:48], "little") < os.path.getsize(path)


def _provide_builtins(nvrtc: str, cuda_major: int) -> None:
    advice = _companion_advice("NVRTC", cuda_major)
    major, minor = ctypes.c_int(), ctypes.c_int()
    _open(nvrtc, advice).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    soname = f"libnvrtc-builtins.so.{major.value}.{minor.value}"
    if search.mapped_files(soname):
        return
    path = search.find_companion(soname, os.path.dirname(nvrtc))
    if path is None:
        raise LibraryError(f"{nvrtc} cannot compile without {soname}, which was not found. {advice}")
    _open(path, advice)


def _open(path: str, advice: str) -> ctypes.CDLL:
    try:
        if not _is_whole(path):  # the linker would map it regardless, and the process would die of SIGBUS
            raise OSError("it is truncated or is not a shared library")
        return ctypes.CDLL(path)
    except OSError as error:
        raise LibraryError(f"{path} cannot be loaded: {error}. {advice}") from None


def _call(library: ctypes.CDLL, name: str, advice: str) -> int:
    try:
        return int(ctypes.CFUNCTYPE(ctypes.c_size_t)((name, library))())
    except AttributeError:
        raise LibraryError(f"{library._name} has no {name}, so it is not what its name says. {advice}") from None


def _mentions(path: str, text: str) -> bool:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(text.encode()) >= 0
    except ValueError:  # an empty file
        return False
    except OSError as error:
        raise LibraryError(f"{path} cannot be read: {error.strerror}.") from None


def _text(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _reinstall_advice(folder: str) -> str:
    if os.path.isdir(os.path.join(folder, "..", "conda-meta")):
        return "Mend it with `conda install --force-reinstall -c conda-forge libcudnn`."
    if wheels := origin.wheels_of(folder):
        return wheel_advice(wheels)
    return (
        f"Reinstall that copy, or get another with `pip install 'cudnn-cy[cu12]'` (cu13 for CUDA 13) and unset "
        f"{OVERRIDE} if it is set."
    )


def _companion_advice(title: str, cuda_major: int) -> str:
    package = "nvidia-cuda-nvrtc" if title == "NVRTC" else "nvidia-cublas"
    requirement = f"{package}-cu{cuda_major}" if cuda_major < 13 else f"'{package}=={cuda_major}.*'"
    return f"Install it with `pip install --force-reinstall {requirement}`, or put its folder on LD_LIBRARY_PATH."
