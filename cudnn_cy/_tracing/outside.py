"""What a function reads through libraries: settings, which can be guarded, and the clock or files, which cannot."""

from __future__ import annotations

import functools
import os
import re
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

_FILES = "stat|listdir|scandir|walk|i?glob|exists|is_?file|is_?dir|getsize|getmtime"
# By library, the functions that may answer differently each time.
_CHANGING = {
    "time": "(time|monotonic|perf_counter|process_time|thread_time)(_ns)?|localtime|gmtime|ctime|strftime",
    "datetime": "now|today|utcnow",
    **dict.fromkeys(("os", "posix", "posixpath", "genericpath", "glob"), f"urandom|getcwd|times|{_FILES}"),
    "pathlib": f"read_text|read_bytes|open|iterdir|{_FILES}",
    "queue": "get|get_nowait|qsize|empty",
    "threading": "is_set|get_ident|current_thread",
    "_thread": "locked",
    **dict.fromkeys(("concurrent", "asyncio", "_asyncio"), "result|done|running|cancelled|exception"),
    "multiprocessing": "value|get|recv|is_set",
    "socket": r"recv\w*",
    "subprocess": "run|check_output|getoutput|Popen",
    "secrets": r"choice|rand\w+|token_\w+|SystemRandom",
    "uuid": r"uuid[14]",
    "random": "Random|SystemRandom",
}
# Those that make arrays, of which a function may make constants.
_CHANGING_ARRAYS = {"numpy": "load|loadtxt|genfromtxt|fromfile|default_rng|RandomState", "torch": "load"}
_CUPY_KERNELS = re.compile(r"ufunc|\w+Kernel|copyto|put\w*|place|fill_diagonal")
_GETTER = re.compile(r"(is|are|get|current)_\w+|getpid")
_PLAIN = (bool, int, float, str)


def library_of(value: Any) -> str:
    """The top package that a module, a class, a function or an instance is from."""
    kind = type(value)
    owner = value if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType) else kind
    return str(value.__name__ if issubclass(kind, types.ModuleType) else owner.__module__).partition(".")[0]


def changing(libraries: Collection[str], names: Collection[str], makes_constants: bool) -> str | None:
    """A function among `names` that makes a trace good for one call only."""
    for library, pattern in (_CHANGING | ({} if makes_constants else _CHANGING_ARRAYS)).items():
        if library in libraries and (found := next(filter(re.compile(pattern).fullmatch, names), None)):
            return f"{library}'s {found}"
    return None


def is_cupy_kernel(root: Any, path: Sequence[str]) -> bool:
    """Whether `root.path` is a ufunc or the like, which may overwrite an array that it is given."""
    for name in path:
        root = vars(root).get(name) if isinstance(root, types.ModuleType) else root
    name = root.__name__ if isinstance(root, types.FunctionType) else type(root).__name__
    return bool(_CUPY_KERNELS.fullmatch(name))


def setting(root: Any, path: Sequence[str]) -> Callable[[], object] | None:
    """What reads the setting that code finds at `root.path`, such as `torch.is_grad_enabled`, if that is one."""
    value = root
    try:
        for at, name in enumerate(("", *path)):
            value = getattr(value, name) if name else value
            if value is os.environ or value is os.getenv:
                return lambda: tuple(os.environ.items())
            if isinstance(value, _PLAIN):
                return functools.partial(functools.reduce, getattr, path[:at], root)
        if _GETTER.fullmatch(getattr(value, "__name__", "")):
            answer = value()
            if isinstance(answer, _PLAIN) or type(answer).__name__ in ("dtype", "device"):
                return lambda: str(value())
    except Exception:  # a getter that needs arguments, or a branch that does not run here
        return None
    return None
