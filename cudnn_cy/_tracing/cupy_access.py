"""Refuses CuPy's reads and writes of closed-over arrays during a trace, which later calls would skip."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from cudnn_cy._tracing import nests
from cudnn_cy._tracing.aliases import overlap
from cudnn_cy._tracing.trace import Traced

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_WRITES = ("__setitem__", "fill", "put", "set", "sort", "partition", *(f"__i{name}__" for name in _OPERATORS))
_watched: ContextVar[tuple[str, Sequence[Any]]] = ContextVar("cudnn_cy.cupy_access", default=("", ()))
_lock = threading.Lock()
_traces: list[str] = []  # those of all threads for which the methods are replaced


@contextlib.contextmanager
def refused(name: str, arrays: Sequence[Any]) -> Iterator[None]:
    """`name` is the traced function's, and `arrays` are those that it closes over."""
    cupyx = importlib.import_module("cupyx")
    with contextlib.ExitStack() as stack:
        with warnings.catch_warnings(action="ignore"):  # it is deprecated, and nothing takes its place
            stack.enter_context(cupyx.allow_synchronize(False))
        stack.enter_context(_with_checked_writes(name))
        stack.callback(_watched.reset, _watched.set((name, arrays)))
        try:
            yield
        except cupyx.DeviceSynchronized as error:
            raise ValueError(
                f"{name}: it reads a CuPy array's elements while it is traced. That happens only once, so later calls "
                "would use stale values. Use the array itself, or read it outside the function."
            ) from error


@contextlib.contextmanager
def _with_checked_writes(name: str) -> Iterator[None]:
    """CuPy has no hook for a write. Its array class inherits these methods, so they can be overridden for a while."""
    kind = importlib.import_module("cupy").ndarray
    with _lock:
        for method in _WRITES if not _traces else ():
            setattr(kind, method, functools.partialmethod(_write, getattr(kind, method)))
        _traces.append(name)
    try:
        yield
    finally:
        with _lock:
            _traces.remove(name)
            for method in _WRITES if not _traces else ():
                delattr(kind, method)


def _write(array: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, arrays = _watched.get()
    if any(overlap(array, each) for each in arrays) and not any(isinstance(x, Traced) for x in nests.leaves(args)):
        raise ValueError(
            f"{name}: CuPy's {method.__name__} writes to an array while the function is traced. That happens only "
            "once, so later calls would leave it stale. Write with cudnn_cy's functions and out=."
        )
    return method(array, *args, **kwargs)
