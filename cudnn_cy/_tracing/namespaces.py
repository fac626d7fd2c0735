"""Guards the attributes that code names, of each object, class and module that has them."""

from __future__ import annotations

import argparse
import operator
import threading
import types
from collections.abc import Mapping
from typing import Any

from cudnn_cy._tracing import hidden
from cudnn_cy._tracing.guards import MISSING, Kind
from cudnn_cy._tracing.ledger import Ledger
from cudnn_cy._tracing.packages import NO_ATTRIBUTES, code_of, dict_of, has_member, is_array, is_library
from cudnn_cy._tracing.vocabulary import Vocabulary

_RECORDS = (argparse.Namespace, types.SimpleNamespace)  # whose text shows every attribute


def _is_slot(member: object) -> bool:
    return isinstance(member, types.MemberDescriptorType)


def _is_foreign_code(value: Any) -> bool:
    """A module, a class or a descriptor, other than a function."""
    if code_of(value) or has_member(kind := type(value), "_traced_parts"):
        return False
    return issubclass(kind, types.ModuleType | type) or (has_member(kind, "__get__") and not _is_slot(value))


class Namespaces:
    def __init__(self, words: Vocabulary, ledger: Ledger) -> None:
        self.values: list[Any] = []
        self._words, self._ledger = words, ledger
        self._searched: dict[int, set[str]] = {}  # by the id of a value, the names that it has
        self._searched_for: list[set[str]] = [set(), set(), set()]
        self._ways: tuple[int, ...] = ()  # in which the code reaches attributes without naming them

    def search(self) -> None:
        """Only the new values, and those that a new name may concern."""
        words = self._words
        now = words.attributes, words.texts, words.stores
        fresh = set().union(*map(operator.sub, now, self._searched_for))
        switches = words.probes, words.lists_parts, "__repr__" in words.attributes, "setattr" in words.globals
        ways = len(words.fragments), len(words.of_tensors), *switches
        self._searched = self._searched if ways == self._ways else {}
        self._searched_for, self._ways = list(map(set, now)), ways
        for value in self.values:
            if id(value) not in self._searched or not fresh.isdisjoint(self._searched[id(value)]):
                self._searched[id(value)] = self._members(value) if isinstance(value, type) else self._attributes(value)

    def _named(self, members: Mapping[Any, Any]) -> list[str]:
        """A name that the code computes freely may not lead into a package, or all of that would be reached."""
        found, words = [], self._words
        for name, member in list(members.items()):
            if words.fragments and isinstance(name, str) and not name.startswith("__"):
                parts = words.fragments - {""} if _is_foreign_code(member) else words.fragments
                if name in words.texts or any(part in name for part in parts):
                    words.reads.add(name)
                    found.append(name)
            found += [name] * (name in words.attributes)
        return found

    def _members(self, kind: type) -> set[str]:
        """What a class inherits is guarded as absent, since the class may come to override it."""
        own, words, ledger = hidden.viewed(vars(kind)), self._words, self._ledger
        ledger.remember(own, own)
        if words.probes:
            ledger.guard(Kind.LENGTH, own, None, f"the attributes of {kind.__name__}")
        inherited = {name for base in kind.__mro__[1:-1] for name in vars(base)}
        for name in (*self._named(own), *inherited & words.attributes):
            ledger.guard(Kind.ITEM, own, name, f"{kind.__name__}.{name}", name)
        for name in own.keys() & (words.stores | words.texts if "setattr" in words.globals else words.stores):
            if has_member(type(own[name]), "__set__"):
                ledger.pending.append(own[name].fset if isinstance(own[name], property) else own[name])
        return inherited | own.keys()

    def _attributes(self, value: Any) -> set[str]:
        kind, words, ledger = type(value), self._words, self._ledger
        if is_array(kind) and getattr(value, "is_leaf", False) is True:
            for name in words.of_tensors:
                ledger.guard(Kind.ATTRIBUTE, value, name, name, name)
        own, classes = dict_of(value), [each for each in kind.__mro__ if not is_library(each.__module__)]
        inherited = {name: found for each in reversed(classes) for name, found in vars(each).items()}
        is_local = isinstance(value, threading.local)
        ledger.remember(own, own)
        if slots := [*filter(lambda name: _is_slot(inherited[name]), inherited), *(vars(value) if is_local else ())]:
            ledger.remember(value, {name: getattr(value, name, MISSING) for name in slots})
        if issubclass(kind, _RECORDS) and "__repr__" in words.attributes:
            ledger.pending.append(own)
        has_tables = has_member(kind, "__getattr__") and not has_member(kind, "_traced_parts")
        if has_tables and (words.lists_parts or has_member(kind, "__len__")):  # an empty one may be filled
            ledger.pending += (each for name, each in own.items() if isinstance(each, dict) and "hook" not in name)
        has_in = issubclass(kind, argparse.Namespace)  # as in `"rate" in args`
        is_our_function = not classes and has_member(kind, "_traced_parts") and not has_member(kind, "__getattr__")
        if own is not NO_ATTRIBUTES and not is_our_function and (words.probes or has_in):
            ledger.guard(Kind.LENGTH, own, None, f"the attributes of a {kind.__name__}")
        for name in self._named(members := inherited | (vars(value) if is_local else own)):
            label = f"{kind.__name__}.{name}"
            if _is_slot(inherited.get(name)) or (is_local and name in vars(value)):
                ledger.guard(Kind.ATTRIBUTE, value, name, label, name)
                continue
            ledger.guard(Kind.ITEM, own, name, label, name)
            if name not in own and not has_member(type(inherited[name]), "__get__"):
                ledger.guard(Kind.ATTRIBUTE, kind, name, label, name)
        return set(members)
