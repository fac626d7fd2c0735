"""Finds the Python state that a function can read: its cells and globals, and what its code names of their objects.

It goes by the bytecode, and so covers every branch. An attribute counts for each object that has it, whichever one the
code means. The code of the standard library and of array libraries is not followed.
"""

from __future__ import annotations

import argparse
import array
import collections
import contextvars
import functools
import importlib.util
import logging
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from cudnn_cy._tracing import hidden, nests, outside
from cudnn_cy._tracing.bytecode import COLLECTORS, Names, Sign, names_in
from cudnn_cy._tracing.guards import MISSING, Guard, Kind
from cudnn_cy._tracing.signature import Symbol

_LIBRARIES = {"builtins", "cudnn_cy", "numpy", "torch", "cupy", "jax", "jaxlib", "numba", "_pytest"}
_STANDARD_FOLDERS = (sys.base_prefix, sys.base_exec_prefix, os.path.dirname(os.__file__))
_ATOMS = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, Symbol)
_PROTOCOLS = (
    "call get getattr getattribute getitem class_getitem missing iter next reversed contains len hash "
    "bool int float complex index array round floor ceil trunc eq ne lt le gt ge neg pos abs invert instancecheck"
)
_OPERATORS = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift"
_IMPLICIT = {f"__{name}__" for name in _PROTOCOLS.split()}
_IMPLICIT |= {f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")}
_TO_TEXT = {"__str__", "__repr__", "__format__"}  # these tend to read all of an object, so they need a sign of use
# In an installed package, these lead to all the rest of it. What they read of their object is enough.
_PROTOCOL_METHODS = _IMPLICIT - {"__call__"} | {"__enter__", "__setattr__", "__set__", "__setitem__"}
_SWEEPING = _TO_TEXT | {"__hash__", "__array__", "__exit__"}  # these do so even through their object, and are left out
_IMPLICIT |= {"forward", "_forward_hooks", "_forward_pre_hooks"}
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_LOOKUPS = {"modules", "import_module", "__import__", "getLogger"}  # which find an object by its name
_MAPPINGS = (collections.UserDict, collections.ChainMap, types.MappingProxyType)
_WRAPPERS = (staticmethod, classmethod)
_WITHOUT_SETTINGS = {"builtins", "math", "numpy", "cudnn_cy", "logging"}
_STATEFUL = ("torch.optim.lr_scheduler", "torch.amp", "configparser")  # their objects' methods report their state
_TALLIES = (int, float, str, tuple, list, set, dict, collections.deque)
_Key = tuple[Kind, int, Hashable]


def _is_library(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package in _LIBRARIES or (package in sys.stdlib_module_names and not _is_namesake(package))


def _is_namesake(package: str) -> bool:
    """Whether the caller's own module, such as a profile.py, has taken that name of the standard library."""
    file = _dict_of(sys.modules.get(package)).get("__file__")
    return isinstance(file, str) and not file.startswith(_STANDARD_FOLDERS)


def _is_atom(kind: type) -> bool:
    return issubclass(kind, _ATOMS) and _is_library(kind.__module__)


def _is_tally(value: object) -> bool:
    """The caller's own subclass is none if it has an `add` or the like, which may return what it holds."""
    own = (vars(each) for each in type(value).__mro__ if not _is_library(each.__module__))
    return isinstance(value, _TALLIES) and all(map(COLLECTORS.isdisjoint, own))


def _is_array(kind: type) -> bool:
    return hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__")


def _is_installed(code: types.CodeType) -> bool:
    return "site-packages" in code.co_filename


def _is_foreign_code(value: Any) -> bool:
    """A module, a class or a descriptor, unless that is a function of the caller's own."""
    value = value.fget if type(value) is property else value.__func__ if type(value) in _WRAPPERS else value
    if type(value) is types.FunctionType or hasattr(type(value), "_traced_parts"):
        return type(value) is types.FunctionType and _is_installed(value.__code__)
    return issubclass(type(value), types.ModuleType | type) or (hasattr(type(value), "__get__") and not _is_slot(value))


def _is_slot(member: object) -> bool:
    return isinstance(member, types.MemberDescriptorType)


def _absolute(module: str, scope: Mapping[str, Any]) -> str:
    """The name of the module that an import means, in code with these globals."""
    try:
        return importlib.util.resolve_name(module, scope.get("__package__"))
    except ImportError:
        return module


class Reach:
    """`guards` hold while nothing that can be read from `roots` has changed. `objects` are all those, by their id."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.guards: dict[_Key, Guard] = {}
        self.objects: dict[int, Any] = {}
        self.arrays: list[Any] = []
        self.memoized: set[int] = set()  # the ids of what cached functions have returned
        self.names: set[str] = set(_IMPLICIT)
        self.globals: set[str] = set()
        self.libraries: set[str] = set()  # those of the modules and objects that were met
        self.called: set[str] = set()  # the own names of their functions and classes
        self.signs: set[Sign] = set()
        self.has_iterator = False  # whose position is hidden
        self.has_cupy_kernel = False
        self._reads: set[str] = set(_IMPLICIT)
        self._name_of: dict[_Key, str] = {}
        self.fragments: set[str] = set()  # of the names that the code computes
        self._texts: set[str] = set()
        self._stores: set[str] = set()
        self._lookups: set[str] = set()
        self._items: dict[str, set[Any]] = {}
        self._wholes: set[str] = set()
        self._namespaces: list[Any] = []
        self._dicts: list[tuple[str, dict[Any, Any]]] = []  # by name
        self._of_tensors: set[str] = set()  # the attributes of autograd that the code reads
        self._callees: set[str] = set()
        self._classes: dict[str, list[type]] = {}  # by name, those whose constructors are yet to be followed
        self._pending = list(roots)
        while self._pending:  # new code may name more attributes of objects that were seen before it
            while self._pending:
                value = self._pending.pop()
                if type(value) is str:
                    self._texts.add(value)
                elif not _is_atom(type(value)) and id(value) not in self.objects and value is not MISSING:
                    self.objects[id(value)] = value
                    self._visit(value)
            for namespace in self._namespaces:
                self._attributes(namespace)
            for name, value in self._dicts:
                self._named_dict(name, value)
            self._by_text()
            for kind in [kind for name in self._callees & self._classes.keys() for kind in self._classes.pop(name)]:
                self._pending += (vars(each).get(x) for each in kind.__mro__ for x in _CONSTRUCTORS)

    def read_guards(self) -> list[Guard]:
        """Leaves out what the code only counts up or appends to, and all that such a container holds."""
        holders: dict[int, list[_Key]] = {}
        for key, guard in self.guards.items():
            holders.setdefault(id(guard.expected), []).append(key)

        def is_read(key: _Key, below: frozenset[_Key] = frozenset()) -> bool:
            if key in self._name_of:
                return self._name_of[key] in self._reads or not _is_tally(self.guards[key].expected)
            above = [each for each in holders.get(key[1], ()) if each not in below]
            return not above or len(below) > 4 or any(is_read(each, below | {key}) for each in above)

        return [guard for key, guard in self.guards.items() if is_read(key)]

    @property
    def _probes(self) -> bool:
        """Whether the code may ask for an attribute that is not there yet."""
        return bool(self.fragments) or Sign.PROBES in self.signs

    def _guard(self, kind: Kind, holder: Any, key: Any, label: str, name: str | None = None) -> None:
        """`name` is what the code calls the value."""
        if (kind, id(holder), key) not in self.guards:
            found = self.guards[kind, id(holder), key] = Guard(kind, holder, key, label)
            if name:
                self._name_of[kind, id(holder), key] = name
            if name and type(found.expected) is dict:
                self._dicts.append((name, found.expected))
            else:
                self._pending.append(found.expected)
            if name and isinstance(found.expected, type):
                self._classes.setdefault(name, []).append(found.expected)

    def _named_dict(self, name: str, value: dict[Any, Any]) -> None:
        """If the code only takes fixed keys of it, the others may change."""
        if name in self._items and name not in self._wholes and not self.fragments:
            for key in self._items[name]:
                self._guard(Kind.ITEM, value, key, f"{name}[{key!r}]")
        elif id(value) not in self.objects:
            self._pending.append(value)

    def _result(self, value: Any, read: Any, label: str) -> None:
        if (key := (Kind.RESULT, id(value), None)) not in self.guards:
            self.guards[key] = Guard(Kind.RESULT, read, None, label)
            self._pending.append(self.guards[key].expected)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if _is_library(library := outside.library_of(value)) and library != "builtins":
            self.libraries.add(library)
            self.has_cupy_kernel |= library == "cupy" and outside.is_cupy_kernel(value, ())
            if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
                self.called.add(value.__name__)
        if value is not sys.stdout and value is not sys.stderr:
            self.has_iterator |= hasattr(kind, "__next__") and _is_library(kind.__module__)
        if _is_array(kind):
            self.arrays.append(value)
            self._namespaces.append(value)
            if issubclass(kind, np.ndarray) and value.dtype == object:
                self._result(value, lambda: tuple(value.flat), "an array of objects")
        elif kind is functools.partialmethod:
            self._pending += value.func, value.args, value.keywords
        elif kind is types.FunctionType:
            self._function(value)
        elif kind is types.MethodType:
            self._pending += value.__func__, value.__self__
        elif issubclass(kind, functools.partial):
            self._pending += value.func, value.args, value.keywords
        elif issubclass(kind, weakref.ref):
            self._pending.append(value())
        elif issubclass(kind, property | staticmethod | classmethod):
            self._pending.append(value.fget if isinstance(value, property) else value.__func__)
        elif kind is types.BuiltinFunctionType:
            self._pending.append(value.__self__)
        elif kind is hidden.CACHED_FUNCTION:
            self._cached_function(value)
        elif kind in (operator.attrgetter, operator.methodcaller):
            self.fragments.add("")
        elif kind is contextvars.ContextVar:
            self._result(value, functools.partial(value.get, None), value.name)
        elif issubclass(kind, types.ModuleType | type):
            if not _is_library(value.__name__ if isinstance(value, types.ModuleType) else value.__module__):
                self._namespaces.append(value)
            if isinstance(value, type):
                self._pending += (each for each in (*value.__mro__, kind) if not _is_library(each.__module__))
        elif kind not in weakref.ProxyTypes:
            self._contents(value)
            if kind not in (tuple, list, dict, set, frozenset, collections.OrderedDict):
                self._instance(value)

    def _contents(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, tuple | frozenset):
            self._pending += value
        elif issubclass(kind, list):
            self._guard(Kind.LENGTH, value, None, f"the length of a {kind.__name__}")
            for index in range(len(value)):
                self._guard(Kind.ELEMENT, value, index, "an item")
        elif issubclass(kind, dict):
            self._dict(value)
        elif issubclass(kind, set):
            self._result(value, functools.partial(frozenset, value), "a set")
        elif issubclass(kind, array.array | bytearray):
            self._result(value, functools.partial(bytes, value), "an array")
        elif issubclass(kind, _MAPPINGS):
            self._result(value, lambda: tuple(value.items()), f"a {kind.__name__}")
        elif issubclass(kind, collections.deque | collections.UserList):
            self._result(value, functools.partial(tuple, value), f"a {kind.__name__}")

    def _dict(self, value: dict[Any, Any]) -> None:
        keys, label = list(value), f"the keys of a {type(value).__name__}"
        if len(keys) > 1:
            self.guards[Kind.RESULT, id(value), None] = Guard(Kind.RESULT, functools.partial(tuple, value), None, label)
        else:
            self._guard(Kind.LENGTH, value, None, label)
        for key in keys:
            self._guard(Kind.ITEM, value, key, "an item")
        self._pending += (key for key in keys if type(key) is not str)

    def _function(self, function: types.FunctionType) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        if _is_library(function.__globals__.get("__name__")):  # it may be a wrapper of the caller's function
            self._pending += (Guard(Kind.CELL, cell, None, "").expected for cell in cells)
            return
        if code.co_name in _SWEEPING and _is_installed(code):
            return
        names = names_in(code)
        if code.co_name in _PROTOCOL_METHODS and _is_installed(code):
            names = names._replace(globals=frozenset(), imports=frozenset(), callees=frozenset())
        if not _is_installed(code):
            self.names |= _TO_TEXT if Sign.FORMATS in names.signs else set()
            if lookups := _LOOKUPS & (names.attributes | names.globals):
                self._lookups |= lookups
                self._pending += names.texts
        self.names |= names.attributes
        self.globals |= names.globals
        self.fragments |= names.fragments
        self._stores |= names.stores
        self._wholes |= names.wholes
        self._reads |= names.reads
        self._callees |= names.callees
        for name, key in names.items:
            self._items.setdefault(name, set()).add(key)
        self._variables(function, names)

    def _variables(self, function: types.FunctionType, names: Names) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        self._namespaces += [function] * bool(vars(function))
        if not _is_installed(code):  # a notebook's autoreload replaces these in place
            for name in ("__code__", *["__defaults__"] * bool(function.__defaults__)):
                self._guard(Kind.ATTRIBUTE, function, name, f"the function {code.co_name}")
        for name, cell in zip(code.co_freevars, cells, strict=True):
            self._guard(Kind.CELL, cell, None, name, None if name == "__class__" else name)  # super() constructs none
        for name in names.globals:
            self._guard(Kind.ITEM, function.__globals__, name, name, name)
        if "globals" in names.globals:
            self._module(function.__globals__.get("__name__", ""))
        self._pending += function.__defaults__, function.__kwdefaults__
        scope = {name: function.__globals__[name] for name in names.globals & function.__globals__.keys()}
        for name, cell in zip(code.co_freevars, cells, strict=True):
            scope[name] = self.guards[Kind.CELL, id(cell), None].expected
        imported = {each.variable for each in names.imports} - scope.keys()
        paths = {path for path in names.paths if path[0] not in imported}
        for variable, module, members in names.imports:
            scope[module] = self._module(_absolute(module, function.__globals__))
            paths |= {(module, *members, *rest) for name, *rest in names.paths if name == variable}
        # An installed package that tries only the attributes of modules is asking for their version.
        of_objects = any(path and type(scope.get(name)) is not types.ModuleType for name, *path in paths)
        self.signs |= names.signs if of_objects or not _is_installed(code) else names.signs - {Sign.PROBES}
        owners = [scope.get(name) for name, *path in paths if "grad" in path]
        is_function = bool(owners) and all(type(each) is types.ModuleType for each in owners)  # as in cudnn_cy.grad
        self._of_tensors |= names.attributes & {"requires_grad", *["grad"] * (not is_function)}
        for name, *path in paths:
            if name in scope:
                self._setting(scope[name], tuple(path), name)
                self._library_members(scope[name], path)

    def _cached_function(self, function: Any) -> None:
        """Its results count, and not what it read to make them: that may be a file, which it reads only once."""
        self._namespaces.append(function)
        if function.cache_info().maxsize == 0:
            self._pending.append(function.__wrapped__)
        elif function.cache_info().currsize and not _is_library(function.__module__):
            results, read = hidden.cache_of(function)
            self._result(function, read, "a function's cache")
            self._pending += results
            self.memoized.update(map(id, nests.leaves(results)))

    def _by_text(self) -> None:
        """The modules and loggers that the code may look up by name, and the loggers' levels if it asks for those."""
        if self._lookups - {"getLogger", "modules"} or ("modules" in self._lookups and "sys" in self.libraries):
            for name in self._texts & sys.modules.keys():
                self._module(name)
        if self.names & {"isEnabledFor", "getEffectiveLevel"}:
            loggers = [each for each in self._namespaces if issubclass(type(each), logging.Logger)]
            if "getLogger" in self._lookups:
                known = logging.root.manager.loggerDict
                loggers += logging.root, *(known[name] for name in self._texts & known.keys())
            for logger in (each for each in loggers if isinstance(each, logging.Logger)):
                self._result(logger, functools.partial(hidden.level_of, logger), "a logger's level")

    def _module(self, name: str) -> object:
        if name in sys.modules:  # if not, the trace may be about to import it
            self._guard(Kind.ITEM, sys.modules, name, f"the module {name}")
        return sys.modules.get(name)

    def _setting(self, root: object, path: tuple[str, ...], name: str) -> None:
        library, key = outside.library_of(root), (Kind.RESULT, 0, (id(root), path))
        self.has_cupy_kernel |= library == "cupy" and outside.is_cupy_kernel(root, path)
        is_candidate = _is_library(library) and library not in _WITHOUT_SETTINGS and key not in self.guards
        if is_candidate and not _is_array(type(root)) and (read := outside.setting(root, path)):
            self.guards[key] = Guard(Kind.RESULT, read, None, ".".join((name, *path)))

    def _library_members(self, module: Any, path: Iterable[str]) -> None:
        """They may be patched. Only the caller's own function is followed, or a list such as `sys.argv`."""
        for name in path:
            is_library = issubclass(type(module), types.ModuleType) and _is_library(module.__name__)
            if not is_library or name not in (own := vars(module)):
                return
            self.guards[Kind.ITEM, id(own), name] = Guard(Kind.ITEM, own, name, f"{module.__name__}.{name}")
            module = own[name]
            if type(module) is list or (callable(module) and not _is_library(outside.library_of(module))):
                self._pending.append(module)

    def _instance(self, value: Any) -> None:
        kind, key = type(value), None if _dict_of(value) is _NO_ATTRIBUTES else "__dict__"
        if key or not _is_library(kind.__module__):
            self.guards[Kind.OWNERS, id(value), key] = Guard(Kind.OWNERS, value, key, f"a {kind.__name__}")
        self._namespaces.append(value)
        self._pending += kind, *hidden.held_by(value)
        if hasattr(kind, "_traced_parts"):  # one of ours, which watches these by itself
            self._pending += value._traced_parts()
        elif str(kind.__module__).startswith(_STATEFUL):
            self._pending.append(_dict_of(value))
        elif hasattr(kind, "__getattr__"):  # as a module of PyTorch, it may keep its attributes in dicts
            self._pending += (each for each in _dict_of(value).values() if isinstance(each, dict) and each)

    def _named(self, members: Mapping[Any, Any]) -> list[str]:
        """A name that the code computes freely may not lead into a package, or all of that would be reached."""
        found = []
        for name, member in list(members.items()):
            if isinstance(name, str) and not name.startswith("__"):
                parts = self.fragments - {""} if _is_foreign_code(member) else self.fragments
                if self.fragments and (name in self._texts or any(part in name for part in parts)):
                    self._reads.add(name)
                    found.append(name)
            found += [name] * (name in self.names)
        return found

    def _members(self, kind: type) -> None:
        """What a class inherits is guarded as absent, since the class may come to override it."""
        own = hidden.viewed(vars(kind))
        if self._probes:
            self._guard(Kind.LENGTH, own, None, f"the attributes of {kind.__name__}")
        inherited = (name for base in kind.__mro__[1:-1] for name in vars(base) if name in self.names)
        for name in (*self._named(own), *inherited):
            self._guard(Kind.ITEM, own, name, f"{kind.__name__}.{name}", name)
        for name in own.keys() & (self._stores | self._texts if "setattr" in self.globals else self._stores):
            setter = own[name].fset if isinstance(own[name], property) else own[name]
            if setter and hasattr(type(own[name]), "__set__") and id(setter) not in self.objects:
                self._pending.append(setter)

    def _attributes(self, value: Any) -> None:
        if isinstance(value, type):
            self._members(value)
            return
        if _is_array(type(value)) and getattr(value, "is_leaf", False) is True:
            for name in self._of_tensors:
                self._guard(Kind.ATTRIBUTE, value, name, name, name)
        own, classes = _dict_of(value), [each for each in type(value).__mro__ if not _is_library(each.__module__)]
        inherited = {name: found for each in reversed(classes) for name, found in vars(each).items()}
        is_local = isinstance(value, threading.local)
        has_in = issubclass(type(value), argparse.Namespace)  # as in `"rate" in args`
        if own is not _NO_ATTRIBUTES and (self._probes or has_in):
            self._guard(Kind.LENGTH, own, None, f"the attributes of a {type(value).__name__}")
        for name in self._named(inherited | (vars(value) if is_local else own)):
            label = f"{type(value).__name__}.{name}"
            if _is_slot(inherited.get(name)) or (is_local and name in vars(value)):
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
