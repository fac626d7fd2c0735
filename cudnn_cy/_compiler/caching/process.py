"""The one bounded cache of what is slow to make: cuDNN's answers, execution plans and generated kernels."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

T = TypeVar("T")
CAPACITY = 2048

_entries: OrderedDict[Hashable, Any] = OrderedDict()
_lock = threading.Lock()


def cached(key: Hashable, make: Callable[[], T]) -> T:
    """Two threads may both call `make`; they then get the same one of the two results."""
    with _lock:
        if key in _entries:
            _entries.move_to_end(key)
            return cast(T, _entries[key])
    made = make()
    with _lock:
        made = _entries.setdefault(key, made)
        evicted = [_entries.popitem(last=False) for _ in range(len(_entries) - CAPACITY)]
    del evicted  # destroyed outside the lock
    return made


def clear() -> None:
    """Plans that are in use keep what they need."""
    with _lock:
        evicted = list(_entries.values())
        _entries.clear()
    del evicted


def size() -> int:
    return len(_entries)


def has(key: Hashable) -> bool:
    return key in _entries
