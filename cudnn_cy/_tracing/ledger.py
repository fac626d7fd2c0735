"""The guards of one function as they are found, those of containers among them."""

from __future__ import annotations

import array
import collections
import functools
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from cudnn_cy._tracing.bytecode import COLLECTORS
from cudnn_cy._tracing.guards import MISSING, Guard, Kind
from cudnn_cy._tracing.packages import is_library, is_library_module
from cudnn_cy._tracing.vocabulary import Vocabulary

_MAPPINGS = (collections.UserDict, collections.ChainMap, types.MappingProxyType)
_TALLIES = (int, float, str, tuple, list, set, dict, collections.deque)
_Key = tuple[Kind, int, Hashable]


def _is_tally(value: object) -> bool:
    """The caller's own subclass is none if it has an `add` or the like, which may return what it holds."""
    own = (vars(each) for each in type(value).__mro__ if not is_library(each.__module__))
    return isinstance(value, _TALLIES) and all(map(COLLECTORS.isdisjoint, own))


class Ledger:
    def __init__(self, words: Vocabulary) -> None:
        self.guards: dict[_Key, Guard] = {}
        self.pending: list[Any] = []  # what the guards have led to, and is yet to be visited
        self.classes: dict[str, list[type]] = {}  # by name, those whose constructors are yet to be followed
        self._words = words
        self._name_of: dict[_Key, str] = {}
        self._dicts: list[tuple[str, dict[Any, Any]]] = []  # by name, those of which only some keys are guarded
        self._first: dict[int, dict[Any, Any]] = {}  # by the id of a holder, what it had when it was reached

    def remember(self, holder: Any, members: Mapping[Any, Any]) -> None:
        """The run may change a member before the code that names it starts. Its guard then expects what is here."""
        if id(holder) not in self._first:
            self._first[id(holder)] = dict(members)

    def guard(self, kind: Kind, holder: Any, key: Any, label: str, name: str | None = None) -> None:
        """`name` is what the code calls the value."""
        if (kind, id(holder), key) not in self.guards:
            found = self.guards[kind, id(holder), key] = Guard(kind, holder, key, label)
            if (first := self._first.get(id(holder))) is not None and (kind is not Kind.ATTRIBUTE or key in first):
                found.expected = len(first) if kind is Kind.LENGTH else first.get(key, MISSING)
            if name:
                self._name_of[kind, id(holder), key] = name
            if name and type(found.expected) is dict:
                self._dicts.append((name, found.expected))
            else:
                self.pending.append(found.expected)
            if name and isinstance(found.expected, type):
                self.classes.setdefault(name, []).append(found.expected)

    def variable(self, kind: Kind, holder: Any, key: Any, label: str, name: str | None = None) -> Any:
        """Guards it, and gives its value. A library's module is not visited: the code's paths show what it uses."""
        found = Guard(kind, holder, key, label)
        if is_library_module(found.expected):
            self.guards.setdefault((kind, id(holder), key), found)
        else:
            self.guard(kind, holder, key, label, name)
        return found.expected

    def result(self, value: Any, read: Callable[[], object], label: str) -> None:
        if (key := (Kind.RESULT, id(value), None)) not in self.guards:
            self.guards[key] = Guard(Kind.RESULT, read, None, label)
            self.pending.append(self.guards[key].expected)

    def contents(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, tuple | frozenset):
            self.pending += value
        elif issubclass(kind, list):
            self.guard(Kind.LENGTH, value, None, f"the length of a {kind.__name__}")
            for index in range(len(value)):
                self.guard(Kind.ELEMENT, value, index, "an item")
        elif issubclass(kind, dict):
            self._dict(value)
        elif issubclass(kind, set):
            self.result(value, functools.partial(frozenset, value), "a set")
        elif issubclass(kind, array.array | bytearray | memoryview):
            self.result(value, functools.partial(bytes, value), "an array")
        elif issubclass(kind, _MAPPINGS):
            self.result(value, lambda: tuple(value.items()), f"a {kind.__name__}")
        elif issubclass(kind, collections.deque | collections.UserList):
            self.result(value, functools.partial(tuple, value), f"a {kind.__name__}")

    def _dict(self, value: dict[Any, Any]) -> None:
        keys, label = list(value), f"the keys of a {type(value).__name__}"
        if len(keys) > 1:
            self.guards[Kind.RESULT, id(value), None] = Guard(Kind.RESULT, functools.partial(tuple, value), None, label)
        else:
            self.guard(Kind.LENGTH, value, None, label)
        for key in keys:
            self.guard(Kind.ITEM, value, key, "an item")
        self.pending += (key for key in keys if type(key) is not str)

    def open_dicts(self) -> None:
        """If the code only takes fixed keys of a dict, the others may change."""
        named, self._dicts, words = self._dicts, [], self._words
        for name, value in named:
            if name in words.items and name not in words.wholes and not words.fragments:
                self._dicts.append((name, value))
                for key in words.items[name]:
                    self.guard(Kind.ITEM, value, key, f"{name}[{key!r}]")
            else:
                self.pending.append(value)

    def label_of(self, key: _Key) -> str:
        """For the contents of a container, the label of the variable that holds it."""
        named = (self.guards[each] for each in self._name_of)
        is_content = key not in self._name_of
        return next((x for x in named if is_content and id(x.expected) == key[1]), self.guards[key]).label

    def read_guards(self) -> list[Guard]:
        """Leaves out what the code only counts up or appends to, and all that such a container holds."""
        holders: dict[int, list[_Key]] = {}
        for key, guard in self.guards.items():
            holders.setdefault(id(guard.expected), []).append(key)
        return [guard for key, guard in self.guards.items() if self._is_read(key, holders)]

    def _is_read(self, key: _Key, holders: dict[int, list[_Key]], below: frozenset[_Key] = frozenset()) -> bool:
        if key in self._name_of:
            return self._name_of[key] in self._words.reads or not _is_tally(self.guards[key].expected)
        above = [each for each in holders.get(key[1], ()) if each not in below]
        return not above or len(below) > 4 or any(self._is_read(each, holders, below | {key}) for each in above)
