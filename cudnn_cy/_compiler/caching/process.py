"""The one bounded cache of what is slow to make: cuDNN's answers, execution plans and generated kernels."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

T = TypeVar("T")
MOST_BYTES = 256 << 20
USUAL_BYTES = MOST_BYTES // 2048  # what an entry counts at least

_entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
_bytes = 0
_lock = threading.Lock()


def cached(key: Hashable, make: Callable[[], T], weigh: Callable[[T], int] = lambda made: 0) -> T:
    """Two threads may both call `make`; they then get the same one of the two results. `weigh` tells its bytes."""
    global _bytes
    with _lock:
        if key in _entries:
            _entries.move_to_end(key)
            return cast(T, _entries[key][0])
    made = make()
    entry, evicted = (made, max(weigh(made), USUAL_BYTES)), []
    with _lock:
        found = _entries.setdefault(key, entry)
        _bytes += entry[1] * (found is entry)
        while _bytes > MOST_BYTES:
            evicted.append(_entries.popitem(last=False))
            _bytes -= evicted[-1][1][1]
    del evicted  # destroyed outside the lock
    return cast(T, found[0])


def clear() -> None:
    """Plans that are in use keep what they need."""
    global _bytes
    with _lock:
        evicted, _bytes = list(_entries.values()), 0
        _entries.clear()
    del evicted


def size() -> int:
    return len(_entries)


def has(key: Hashable) -> bool:
    return key in _entries
