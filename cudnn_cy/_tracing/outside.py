"""What a function reads through code that is not followed: a library's or an extension's.

A setting is guarded by reading it again. Whatever else is not known to answer from its arguments alone, such as the
clock, a file or any extension, makes the trace good for one call only.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import types
from collections.abc import Callable, Container, Iterator, Sequence, Set
from typing import Any

from cudnn_cy._tracing import packages


def _any_of(*lines: str) -> re.Pattern[str]:
    return re.compile("|".join(word for line in lines for word in line.split()))


_FILES = "stat|lstat|listdir|scandir|walk|r?i?glob|l?exists|is_?(file|dir|link|symlink)|get(size|.time)|realpath"
# What answers from its arguments and from guarded state, or only reports. A name stands for all that is below it.
_FIXED = _any_of(
    "cudnn_cy _pytest ml_dtypes numpy cupy jax jaxlib",
    "_?(abc|bisect|collections|contextvars|functools|heapq|json|operator|random|statistics|struct|typing|warnings|weakref)",
    "__future__ _collections_abc _py_warnings _weakrefset annotationlib array base64 binascii builtins c?math colorsys",
    "contextlib copy dataclasses enum fractions inspect itertools keyword logging numbers pdb pprint re reprlib string",
    "ast platform textwrap traceback types unicodedata zlib datetime pathlib posixpath genericpath",
    r"argparse\.(Namespace|_AttributeHolder) configparser importlib\.(import_module|util\.find_spec)",
    r"(_thread|threading)\.(R?[Ll]ock|allocate_lock)(?!.*locked) (os|posix)\.(fspath|cpu_count|PathLike)",
    r"sys\.(exit|intern|exc_info|version_info|float_info|flags) time\.sleep _thread\._local",
    r"torch\.(_VariableFunctionsClass|functional|nn|signal|optim|amp|profiler|_tensor|_C\._(nn|linalg|fft|special))",
    r"torch\.(Tensor|Size|dtype|device|[fi]info|layout|memory_format|is_tensor|typename|_assert|_check\w*|_C\.TensorBase)",
    r"torch\.(autograd\.(grad_mode|function|profiler)|utils\.(_contextlib|_pytree|dlpack|hooks)|_jit_internal)",
    r"torch\.(_C\._FunctionBase|_dynamo\.eval_frame\.(OptimizedModule|DisableContext))",
    r"torch\.cuda\.(amp|nvtx|synchronize|device_count|get_device_(name|properties|capability))",
    r"torch\.(fx|export|_ops|_C\._NodeBase|_C\._NodeIter)",
    r"torch\.[\w.]+\.ProcessGroup\.(size|rank|name)",
)
_LOADERS = re.compile(r"(numpy|cupy|jax|torch)\.(.*\.)?(load|loadtxt|genfromtxt|from_?file|fromregex|(open_)?memmap)")
_NEW_GENERATORS = re.compile(r"(numpy|cupy)\.random\.(.*\.)?(default_rng|RandomState|Generator|SeedSequence)")
# The exceptions among the fixed.
_CHANGING = _any_of(
    r"builtins\.(input|eval|exec) random\.(Random|SystemRandom.*) inspect\.(currentframe|stack)",
    r"argparse\.Namespace\.__eq__",
    r"datetime\.\w+\.(now|today|utcnow) configparser\.\w+\.read weakref\.\w*ProxyType\..*",
    rf"(pathlib|posixpath|genericpath)\.(.*\.)?(read_\w+|open|iterdir|cwd|home|resolve|abs\w+|expand\w+|{_FILES})",
    r"numpy\.(.*\.)?(get(err\w*|bufsize|_printoptions)|datetime64|DataSource|(vectorize|poly1d|ABCPolyBase)\..*)",
    r"cupy\.(cuda\.(?!nvtx|.*synchronize).*|get_default\w+) jax\._src\.(config|xla_bridge|distributed|mesh)\..*",
)
# The compiled members that tell nothing of an object's state.
_IDLE = re.compile(r"__(getattribute|setattr|hash|eq|ne|class_getitem|instancecheck|enter|exit|init|new|class|dict)__")
_CUPY_KERNELS = re.compile(r"ufunc|\w+Kernel|copyto|put\w*|place|fill_diagonal")
_GETTER = _any_of(
    r"_?(is|are|get|current)_\w+ get(pid|cwd|recursionlimit) initial_seed version",
    r"\w+_sdp_enabled (local_)?(device|process)_(count|index)",
)
_PLAIN = (bool, int, float, str, type(None))
_Use = tuple[str, types.CodeType | None]  # a full name, and its code if that is Python
# The getters whose answers to these arguments settle those to any.
_SAMPLES: dict[str, list[Any]] = {
    **{name: [("cpu",), ("cuda",)] for name in ("is_autocast_enabled", "get_autocast_dtype")},
    **{name: [()] for name in ("get_rank", "get_world_size")},
}


def changing(value: Any, names: Set[str], ran: Container[int] | None, makes_constants: bool) -> str | None:
    """The name of the function, class or object, if it may answer differently each time to code with those `names`.

    `ran` has the ids of the code that has run, if that is known. A function that makes constants may load or draw them.
    """
    is_idle = value is os.environ or value is sys.stdout or value is sys.stderr  # guarded, or only written
    for name, code in () if is_idle else _uses(value, names):
        if code and ran is not None and id(code) not in ran:
            continue
        if _LOADERS.fullmatch(name) or _NEW_GENERATORS.fullmatch(name):
            if not makes_constants:
                return name
        elif not _is_fixed(name):
            return name
    return None


@functools.lru_cache(maxsize=4096)
def _is_fixed(name: str) -> bool:
    return bool(re.match(rf"({_FIXED.pattern})(\.|$)", name)) and not _CHANGING.fullmatch(name)


def _uses(value: Any, names: Set[str]) -> Iterator[_Use]:
    """What is not followed, and may run when `value` is used."""
    if packages.is_function(value):
        if packages.is_library(name := packages.full_name(value)) or not isinstance(value, types.FunctionType):
            yield name, packages.code_of(value)
    elif issubclass(type(value), type):
        if packages.is_library(name := packages.full_name(value)) or packages.is_compiled(value):
            yield from () if issubclass(value, BaseException) else [(name, None)]
        yield from _members(value, names)
    elif not issubclass(type(value), types.ModuleType) and not packages.is_array(type(value)):
        yield from _members(type(value), names)


def _members(kind: type, names: Set[str]) -> Iterator[_Use]:
    for base in kind.__mro__[:-1]:
        if packages.is_library(name := packages.full_name(base)) or packages.is_compiled(base):
            for member in sorted(vars(base).keys() & names):
                if (code := packages.code_of(vars(base)[member])) or not _IDLE.fullmatch(member):
                    yield f"{name}.{member}", code


def is_cupy_kernel(root: Any, path: Sequence[str]) -> bool:
    """Whether `root.path` is a ufunc or the like, which may overwrite an array that it is given."""
    for name in path:
        root = vars(root).get(name) if isinstance(root, types.ModuleType) else root
    name = root.__name__ if isinstance(root, types.FunctionType) else type(root).__name__
    return bool(_CUPY_KERNELS.fullmatch(name))


def environment() -> object:
    return tuple(os.environ.items())


def setting(root: Any, path: Sequence[str], arguments: tuple[Any, ...] | None) -> Callable[[], object] | None:
    """What reads the setting that code finds at `root.path`, such as `torch.is_grad_enabled`, if that is one.

    `arguments` are those of the call, if they are constants.
    """
    value = root
    try:
        for at, name in enumerate(("", *path)):
            value = getattr(value, name) if name else value
            if value is os.environ or value is os.getenv:
                return environment
            if isinstance(value, _PLAIN):
                return functools.partial(functools.reduce, getattr, path[:at], root)
    except Exception:  # a branch that does not run here
        return None
    # A method is none: `get_nowait` takes what it returns.
    if not (packages.is_function(value) and getattr(value, "__module__", None) and _GETTER.fullmatch(value.__name__)):
        return None
    calls = _SAMPLES.get(value.__name__, [arguments])
    if None in calls or not all(_is_plain(_answer(value, each)) for each in calls):
        return None
    return lambda: str([_answer(value, each) for each in calls])


def _answer(getter: Callable[..., object], arguments: Any) -> object:
    try:
        return getter(*arguments)
    except Exception as error:  # as before a process group is made
        return type(error).__name__


def _is_plain(answer: object) -> bool:
    if isinstance(answer, tuple):
        return all(map(_is_plain, answer))
    return isinstance(answer, _PLAIN) or type(answer).__name__ in ("dtype", "device")
