"""Finds the Python state that a function can read: its cells and globals, and what its code names of their objects.

It goes by the bytecode, and so covers every branch. An attribute counts for each object that has it, whichever one the
code means. The code of the standard library and of array libraries is not followed.
"""

from __future__ import annotations

import collections
import contextvars
import dis
import functools
import operator
import sys
import threading
import types
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from cudnn_cy._tracing.dispatch import Dispatcher
from cudnn_cy._tracing.guards import MISSING, Guard, Kind
from cudnn_cy._tracing.signature import Symbol

_LIBRARIES = {*sys.stdlib_module_names, "cudnn_cy", "numpy", "torch", "cupy", "jax", "jaxlib", "numba", "_pytest"}
_ATOMS = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, Symbol)
_PROTOCOLS = "call getattr getitem missing iter next contains len bool int float index enter eq lt gt neg"
_ARITHMETIC = [side + name for name in ("add", "sub", "mul", "truediv", "pow", "matmul") for side in ("", "r")]
_IMPLICIT = {f"__{name}__" for name in (*_PROTOCOLS.split(), *_ARITHMETIC)}
_IMPLICIT |= {"forward", "_forward_hooks", "_forward_pre_hooks"}
_CONSTRUCTORS = ("__init__", "__post_init__")
_READERS_OF_ALL = {"vars", "__dict__", "asdict", "astuple", "attrgetter"}
_MAPPINGS = (collections.UserDict, collections.ChainMap, types.MappingProxyType)
_FUNCTIONS = (types.FunctionType, Dispatcher)  # which a class gives as they are
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR")


class _Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    modules: frozenset[str]
    fragments: frozenset[str]  # of names that are put together for getattr; "" stands for any
    items: frozenset[tuple[str, Any]]  # each name[constant]
    wholes: frozenset[str]  # the names that are used in another way


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> _Names:
    instructions = list(dis.get_instructions(code))

    def named(*operations: str) -> frozenset[str]:
        return frozenset(each.argval for each in instructions if each.opname in operations)

    found, texts = named("LOAD_GLOBAL", "LOAD_NAME"), {x for x in code.co_consts if type(x) is str and x.isidentifier()}
    attributes = named("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
    reads_all = _READERS_OF_ALL & (found | attributes) or named("MATCH_CLASS")
    fragments = {""} if reads_all else (texts or {""}) if found & {"getattr", "hasattr"} else ()
    items, wholes = set(), set()
    for at, load in enumerate(instructions):
        if load.opname in _LOADS:
            if _is_constant_subscript(*instructions[at + 1 : at + 3]):
                items.add((load.argval, instructions[at + 1].argval))
            else:
                wholes.add(load.argval)
    found |= texts if "globals" in found else set()
    own = found, attributes, named("IMPORT_NAME"), fragments, items, wholes | named("LOAD_METHOD", "IMPORT_FROM")
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return _Names(*(frozenset().union(*parts) for parts in zip(own, *inner, strict=True)))


def _is_constant_subscript(key: dis.Instruction, use: dis.Instruction | None = None) -> bool:
    """From Python 3.14 on, a subscript is a BINARY_OP, and a small integer has a load of its own."""
    if use is None or key.opname not in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return False
    return use.opname == "BINARY_SUBSCR" or (use.opname, use.argrepr) == ("BINARY_OP", "[]")


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


class Reach:
    """`guards` hold while nothing that can be read from `roots` has changed. `objects` are all those, by their id."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.guards: dict[Hashable, Guard] = {}
        self.objects: dict[int, Any] = {}
        self.arrays: list[Any] = []
        self.names: set[str] = set(_IMPLICIT)
        self.globals: set[str] = set()
        self._fragments: set[str] = set()
        self._texts: set[str] = set()
        self._items: dict[str, set[Any]] = {}
        self._wholes: set[str] = set()
        self._namespaces: list[Any] = []
        self._dicts: list[tuple[str, dict[Any, Any]]] = []  # by name
        self._pending = list(roots)
        while self._pending:  # new code may name more attributes of objects that were seen before it
            while self._pending:
                value = self._pending.pop()
                if type(value) is str:
                    self._texts.add(value)
                elif not issubclass(type(value), _ATOMS) and id(value) not in self.objects and value is not MISSING:
                    self.objects[id(value)] = value
                    self._visit(value)
            for namespace in self._namespaces:
                self._attributes(namespace)
            for name, value in self._dicts:
                self._named_dict(name, value)

    def _guard(self, kind: Kind, holder: Any, key: Any, label: str, name: str | None = None) -> None:
        """`name` is what the code calls the value."""
        if (kind, id(holder), key) not in self.guards:
            found = self.guards[kind, id(holder), key] = Guard(kind, holder, key, label)
            if name and type(found.expected) is dict:
                self._dicts.append((name, found.expected))
            else:
                self._pending.append(found.expected)
            if name and isinstance(found.expected, type):  # it may be called
                self._pending += (vars(each).get(x) for each in found.expected.__mro__ for x in _CONSTRUCTORS)

    def _named_dict(self, name: str, value: dict[Any, Any]) -> None:
        """If the code only takes fixed keys of it, the others may change."""
        if name in self._items and name not in self._wholes and not self._fragments:
            for key in self._items[name]:
                self._guard(Kind.ITEM, value, key, f"{name}[{key!r}]")
        elif id(value) not in self.objects:
            self._pending.append(value)

    def _result(self, value: Any, read: Any, label: str) -> None:
        guard = self.guards[Kind.RESULT, id(value), None] = Guard(Kind.RESULT, read, None, label)
        self._pending.append(guard.expected)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__"):
            self.arrays.append(value)
        elif kind is types.FunctionType:
            self._function(value)
        elif kind is types.MethodType:
            self._pending += value.__func__, value.__self__
        elif issubclass(kind, functools.partial):
            self._pending += value.func, value.args, value.keywords
        elif kind is weakref.ref:
            self._pending.append(value())
        elif issubclass(kind, property | staticmethod | classmethod):
            self._pending.append(value.fget if isinstance(value, property) else value.__func__)
        elif kind is types.BuiltinFunctionType:
            self._pending.append(value.__self__)
        elif kind is operator.attrgetter:
            self._fragments.add("")
        elif kind is contextvars.ContextVar:
            self._result(value, functools.partial(value.get, None), value.name)
        elif issubclass(kind, types.ModuleType | type):
            if not _is_library(value.__name__ if isinstance(value, types.ModuleType) else value.__module__):
                self._namespaces.append(value)
                self._pending += getattr(value, "__bases__", ())
        elif kind not in weakref.ProxyTypes:
            self._contents(value)
            if kind not in (tuple, list, dict, set, frozenset):
                self._instance(value)

    def _contents(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, tuple | frozenset):
            self._pending += value
        elif issubclass(kind, list | dict):
            self._guard(Kind.LENGTH, value, None, f"the length of a {kind.__name__}")
            for key in range(len(value)) if isinstance(value, list) else list(value):
                self._guard(Kind.ELEMENT if isinstance(value, list) else Kind.ITEM, value, key, "an item")
        elif issubclass(kind, set):
            self._result(value, functools.partial(frozenset, value), "a set")
        elif issubclass(kind, _MAPPINGS):
            self._result(value, lambda: tuple(value.items()), f"a {kind.__name__}")
        if issubclass(kind, collections.deque | collections.UserList | collections.OrderedDict) and not (
            isinstance(value, dict) and len(value) < 2
        ):
            self._result(value, functools.partial(tuple, value), f"a {kind.__name__}")

    def _function(self, function: types.FunctionType) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        if _is_library(function.__globals__.get("__name__")):  # it may be a wrapper of the caller's function
            self._pending += (Guard(Kind.CELL, cell, None, "").expected for cell in cells)
            return
        names = _names_in(code)
        self.names |= names.attributes
        self.globals |= names.globals
        self._fragments |= names.fragments
        self._wholes |= names.wholes
        for name, key in names.items:
            self._items.setdefault(name, set()).add(key)
        self._namespaces += [function] * bool(vars(function))
        for name, cell in zip(code.co_freevars, cells, strict=True):
            self._guard(Kind.CELL, cell, None, name, name)
        for name in names.globals & function.__globals__.keys():
            self._guard(Kind.ITEM, function.__globals__, name, name, name)
        self._pending += function.__defaults__, function.__kwdefaults__, *map(sys.modules.get, names.modules)

    def _instance(self, value: Any) -> None:
        kind = type(value)
        self._namespaces.append(value)
        self._pending.append(kind)
        if hasattr(kind, "_traced_parts"):  # one of ours, which watches these by itself
            self._pending += value._traced_parts()
        elif hasattr(kind, "__getattr__"):  # as a module of PyTorch, it may keep its attributes in dicts
            self._pending += (each for each in _dict_of(value).values() if isinstance(each, dict) and each)

    def _is_named(self, name: object) -> bool:
        is_public = isinstance(name, str) and not name.startswith("__")
        is_computed = is_public and any(name in self._texts or part in str(name) for part in self._fragments)
        return name in self.names or is_computed

    def _attributes(self, value: Any) -> None:
        if isinstance(value, type):
            for name in filter(self._is_named, list(vars(value))):
                if hasattr(found := vars(value)[name], "__get__") and not isinstance(found, _FUNCTIONS):
                    self._pending += [found] * (id(found) not in self.objects)
                else:
                    self._guard(Kind.ATTRIBUTE, value, name, f"{value.__name__}.{name}", name)
            return
        own, classes = _dict_of(value), [each for each in type(value).__mro__ if not _is_library(each.__module__)]
        inherited = {name: found for each in reversed(classes) for name, found in vars(each).items()}
        is_local = isinstance(value, threading.local)
        if self._fragments and own is not _NO_ATTRIBUTES:  # the code may ask for one that is not there yet
            self._guard(Kind.LENGTH, own, None, f"the attributes of a {type(value).__name__}")
        for name in filter(self._is_named, [*(vars(value) if is_local else own), *inherited]):
            label = f"{type(value).__name__}.{name}"
            if isinstance(inherited.get(name), types.MemberDescriptorType) or (is_local and name in vars(value)):
                self._guard(Kind.ATTRIBUTE, value, name, label, name)
                continue
            self._guard(Kind.ITEM, own, name, label, name)
            if name not in own and not hasattr(inherited[name], "__get__"):
                self._guard(Kind.ATTRIBUTE, type(value), name, label, name)


def _dict_of(value: Any) -> dict[Any, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return _NO_ATTRIBUTES
    return found if isinstance(found, dict) else _NO_ATTRIBUTES


_NO_ATTRIBUTES: dict[Any, Any] = {}
