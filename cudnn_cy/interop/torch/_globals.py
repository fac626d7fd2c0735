"""State that a module's code keeps outside the module: in a global, a class or a closure.

Export runs that code on fake tensors, which must not stay there.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import is_fake

from cudnn_cy._tracing import hidden, nests
from cudnn_cy._tracing.bytecode import names_in
from cudnn_cy._tracing.guards import MISSING, Guard, Kind
from cudnn_cy._tracing.reach import Reach
from cudnn_cy._tracing.runs import Runs

OF_EVERY_MODULE = set(vars(torch.nn.Module()))
_CONTAINERS = list, dict, set, collections.deque
Changes = dict[str, float | None]  # by the name of what has changed, its new value if that is a number


def contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def refill(container: Any, former: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(former)


class _Watch:
    """All that a module's code can reach as it runs, with copies of the containers among that."""

    def __init__(self, module: Any) -> None:
        self.codes: dict[int, types.CodeType] = {}
        self._module, self._reach = module, Reach([module], self.codes)
        self._former: dict[int, Any] = {}  # by the id of a container
        self._copied = 0  # of the objects that are reached
        self._broken: set[Guard] = set()

    def follow(self, code: int) -> None:
        reach = self._reach
        for function in reach.waiting.get(code, ()):  # a fused function needs no guard for what it only assigns
            reach.words.attributes |= names_in(function.__code__).stores
            for name in (x.argval for x in dis.get_instructions(function) if x.opname == "STORE_GLOBAL"):
                reach.ledger.guard(Kind.ITEM, function.__globals__, name, name, name)
        if reach.follow(code):
            new = itertools.islice(reach.objects.items(), self._copied, None)
            self._former |= {key: contents(x) for key, x in new if isinstance(x, _CONTAINERS)}
            self._copied = len(reach.objects)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """It looks while export still runs, since the guards expect what export has patched for that time."""
        try:
            return self._module._call_impl(*args, **kwargs)
        finally:
            self._broken.update(guard for guard in self._reach.ledger.guards.values() if not guard.holds())

    def undo(self) -> Changes:
        # Export puts copies of a module's containers into it, and we add hooks for a while.
        tables, ledger = [vars(each) for each in self._module.modules()], self._reach.ledger
        kept = {id(sys.modules), *map(id, tables), *(id(x.get(name)) for x in tables for name in OF_EVERY_MODULE)}
        changed = {key: x for key, x in ledger.guards.items() if x in self._broken and key[1] not in kept}
        read, objects = set(ledger.read_guards()), self._reach.objects
        changes = {ledger.label_of(key): _number(x) for key, x in changed.items() if x in read and not x.holds()}
        classes = {id(hidden.viewed(vars(x))): x for x in objects.values() if issubclass(type(x), type)}
        for (_, holder, _), guard in changed.items():
            if holder in self._former and not guard.holds():
                refill(objects[holder], self._former[holder])
            if not guard.holds():
                _reset(guard, classes.get(holder))
        for function in (x for x in objects.values() if type(x) is hidden.CACHED_FUNCTION and x.cache_info().currsize):
            if any(map(is_fake, nests.leaves(hidden.cache_of(function)[0]))):
                function.cache_clear()
        return changes


@contextlib.contextmanager
def undoing_changes(module: Any, changes: Changes) -> Iterator[None]:
    """Puts back all that the module's code changes outside it. What the code also reads is added to `changes`."""
    watch = _Watch(module)
    try:
        # No forward hook runs after an exception under export.
        with mock.patch.object(module, "_compiled_call_impl", watch.call), Runs(watch.codes, watch.follow):
            yield
    finally:
        changes |= watch.undo()


def _number(guard: Guard) -> float | None:
    now: Any = guard.read()
    return now if guard.key is not None and type(now) in (int, float) else None


def _reset(guard: Guard, owner: type | None) -> None:
    """`owner` is the class whose dict holds the value."""
    holder: Any = guard.holder if owner is None else owner
    was = guard.expected
    if guard.kind is Kind.ITEM and owner is None:
        holder.pop(guard.key) if was is MISSING else holder.update({guard.key: was})
    elif guard.kind in (Kind.ITEM, Kind.ATTRIBUTE, Kind.CELL):
        name = guard.key or "cell_contents"
        delattr(holder, name) if was is MISSING else setattr(holder, name, was)
