"""State that a module's code keeps outside the module: in a global, a class or a closure.

Export runs that code on fake tensors, which must not stay there.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import sys
import threading
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake

from cudnn_cy._tracing import hidden, packages
from cudnn_cy._tracing.guards import MISSING, Guard, Kind
from cudnn_cy._tracing.reach import Reach
from cudnn_cy._tracing.runs import Runs
from cudnn_cy.interop.torch._snapshots import CONTAINERS, Snapshot
from cudnn_cy.interop.torch._translation import SYMBOLS

_WRAPPERS = collections.UserDict, collections.UserList, torch.nn.Module  # their contents are in their attributes
_NAMESPACES = *_WRAPPERS, types.SimpleNamespace, threading.local
OF_EVERY_MODULE = set(vars(torch.nn.Module()))


class Watch:
    """Follows a module's code while it is exported."""

    def __init__(self, module: Any) -> None:
        self.changes: dict[str, object] = {}  # by name, what the code reads and has changed: its number or length
        self.is_undone = False  # else the changes stay, as those of any call
        self._module, self._codes = module, dict[int, types.CodeType]()
        self._reach, self._reached = Reach([module], self._codes), 0
        # The ids of what is no outside state. Export swaps fake tensors into the modules' own tables for a while.
        tables = [vars(each) for each in module.modules()]
        self._ignored = set(map(id, [sys.modules, *tables, *(x.get(name) for x in tables for name in OF_EVERY_MODULE)]))
        self._snapshots: dict[int, Snapshot] = {}
        self._arrays: list[tuple[Any, int]] = []  # NumPy's, with their checksums
        self._broken: set[Guard] = set()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        try:
            with self._module.register_forward_hook(self._after_call), Runs(self._codes, self._follow):
                yield
            self._note_changes()
        finally:
            self._undo()

    def _follow(self, code: int) -> None:
        holders = [x.__globals__ for x in self._reach.waiting.get(code, ()) if not packages.is_library_function(x)]
        if self._reach.follow(code):
            new = list(itertools.islice(self._reach.objects.values(), self._reached, None))
            self._reached += len(new)
            self._arrays += ((x, _checksum(x)) for x in new if type(x) is np.ndarray and x.dtype != object)
            holders += (holder for x in new for holder in _holders(x))
            logs = (vars(x) for x in new if issubclass(type(x), logging.Handler))
            self._ignored.update(id(x) for own in logs for x in (own, *own.values()))
            holders = [x for x in holders if id(x) not in self._ignored]
            self._snapshots |= {id(x): Snapshot(x) for x in holders if id(x) not in self._snapshots}

    def _after_call(self, *_: Any) -> None:
        """It looks while export still runs, since the guards expect what export has patched for that time."""
        self._broken.update(guard for guard in self._reach.ledger.guards.values() if not guard.holds())

    def _note_changes(self) -> None:
        ledger = self._reach.ledger
        changed = self._broken.intersection(ledger.read_guards())
        for key, guard in ledger.guards.items():
            if guard in changed and key[1] not in self._ignored and not guard.holds():
                self.changes[ledger.label_of(key)] = _measure(guard.read())
        if written := [now for x, then in self._arrays if (now := _checksum(x)) != then]:
            self.changes["a NumPy array"] = written

    def _undo(self) -> None:
        """If a fake tensor was stored, so may a flag or a length have been. What an import has registered stays."""
        guards = self._reach.ledger.guards.values()
        cells = [x for x in guards if x.kind in (Kind.CELL, Kind.ATTRIBUTE) and not isinstance(x.holder, type)]
        cells = [x for x in cells if not x.holds() and not _is_code(x.read())]
        added = [*(x for snapshot in self._snapshots.values() for x in snapshot.added()), *map(Guard.read, cells)]
        if _has_fake(added):
            self.is_undone = True
            for snapshot in self._snapshots.values():
                snapshot.restore(stays=_is_code)
            for guard in cells:
                holder, name, was = guard.holder, guard.key or "cell_contents", guard.expected
                delattr(holder, name) if was is MISSING else setattr(holder, name, was)
        for x in self._reach.objects.values():
            if type(x) is hidden.CACHED_FUNCTION and x.cache_info().currsize and _has_fake(hidden.cache_of(x)[0]):
                x.cache_clear()


def _holders(value: Any) -> list[Any]:
    """What a snapshot can be taken of. A library's own namespaces are export's to change."""
    kind, parts = type(value), [value, *hidden.held_by(value)]
    if issubclass(kind, _NAMESPACES) or not packages.is_library(packages.library_of(value)):
        if issubclass(kind, type):
            return [value]
        own = vars(value) if issubclass(kind, threading.local | types.FunctionType) else packages.dict_of(value)
        parts += [] if own is packages.NO_ATTRIBUTES else [own, *(own.values() if issubclass(kind, _WRAPPERS) else ())]
    return [x for x in parts if issubclass(type(x), CONTAINERS)]


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, types.ModuleType)


def _has_fake(values: Iterable[Any]) -> bool:
    pending, seen = list(values), set()
    for x in pending:
        if isinstance(x, SYMBOLS) or (isinstance(x, torch.Tensor) and is_fake(x)):
            return True
        if id(x) not in seen and not _is_code(x):
            seen.add(id(x))
            is_container = isinstance(x, (*CONTAINERS, tuple))
            pending += x.values() if isinstance(x, dict) else x if is_container else packages.dict_of(x).values()
    return False


def _measure(value: Any) -> object:
    """What differs from call to call if the value counts them."""
    if isinstance(value, int | float | str | np.number):
        return value
    return len(value) if isinstance(value, (*CONTAINERS, tuple, frozenset)) else None


def _checksum(array: Any) -> int:
    return zlib.crc32(array.tobytes())
