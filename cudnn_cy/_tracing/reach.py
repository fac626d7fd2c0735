"""Finds the Python state that a function can read: its cells and globals, and what its code names of their objects.

It goes by the bytecode of each function that runs, and so covers every branch of that. An attribute counts for each
object that has it, whichever one the code means. The code of the standard library, of array libraries and of
extensions is left to outside.py.
"""

from __future__ import annotations

import builtins
import collections
import contextvars
import functools
import importlib.util
import logging
import operator
import os
import sys
import types
import weakref
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from cudnn_cy._tracing import hidden, nests, outside, packages
from cudnn_cy._tracing.bytecode import Names, Path, Sign, names_in
from cudnn_cy._tracing.guards import MISSING, Guard, Kind
from cudnn_cy._tracing.ledger import Ledger
from cudnn_cy._tracing.namespaces import Namespaces
from cudnn_cy._tracing.packages import (
    dict_of,
    has_member,
    is_array,
    is_installed,
    is_library,
    is_library_module,
    library_of,
)
from cudnn_cy._tracing.signature import Symbol
from cudnn_cy._tracing.vocabulary import TO_TEXT, Vocabulary

_ATOMS = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, Symbol)
_METHODS = (types.MethodType, types.BuiltinMethodType)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_LOOKUPS = {"modules", "import_module", "__import__", "getLogger"}  # which find an object by its name
_WITHOUT_SETTINGS = {"builtins", "math", "numpy", "cudnn_cy", "logging"}
# The methods of these modules' objects answer from their attributes.
_STATEFUL = ("torch.optim.lr_scheduler", "torch.amp", "configparser", "string", "textwrap", "json", "contextlib")
has_run: weakref.WeakValueDictionary[int, types.CodeType] = weakref.WeakValueDictionary()  # in any trace, by id


def _is_atom(kind: type) -> bool:
    return issubclass(kind, _ATOMS) and is_library(kind.__module__)


def _is_helper(value: Any) -> bool:
    """A library's function that wraps no other."""
    is_plain = packages.is_function(value) and not getattr(value, "__closure__", None)
    return is_plain and is_library(packages.full_name(value))


def _absolute(module: str, scope: Mapping[str, Any]) -> str:
    """The name of the module that an import means, in code with these globals."""
    try:
        return importlib.util.resolve_name(module, scope.get("__package__"))
    except ImportError:
        return module


class Reach:
    """The ledger's guards hold while nothing that can be read from `roots` has changed. `objects` are all those, by id.

    `ran` has the ids of the code that has run. Without it, a named function is followed if it has run in any
    trace, or is of the caller's own code.
    """

    def __init__(self, roots: Iterable[object], ran: Container[int] | None = None) -> None:
        self.words = Vocabulary()
        self.ledger = Ledger(self.words)
        self.objects: dict[int, Any] = {}
        self.arrays: list[Any] = []
        self.waiting: dict[int, list[types.FunctionType]] = {}  # by the id of their code, which has not run
        self.memoized: set[int] = set()  # the ids of what cached functions have returned
        self.libraries: set[str] = set()  # those of the modules and objects that were met
        self.called: set[str] = set()  # the own names of their functions and classes
        self.has_iterator = False  # whose position is hidden
        self.has_cupy_kernel = False
        self._ran, self._namespaces = ran, Namespaces(self.words, self.ledger)
        self._followed: dict[int, types.FunctionType] = {}  # by id
        self._has_begun = False  # the run, which may have changed a setting for a while
        self._lookups: set[str] = set()
        self._used: list[Any] = []  # the classes that it constructs, and the members of libraries that it names
        self._getters: set[int] = set()  # the ids of those whose answers are guarded
        self.ledger.pending += roots
        self._close()

    def follow(self, code: int) -> bool:
        """For the id of code that is about to run. Whether that adds to what is reached."""
        self._has_begun = True
        for function in (functions := self.waiting.pop(code, [])):
            self._enter(function)
        if functions:
            self._close()
        return bool(functions)

    def changing(self, ran: Container[int] | None, makes_constants: bool) -> str | None:
        """What it uses of a library or an extension that no guard can hold still, if anything."""
        idle = self._getters | {id(type(x)) for x in self.objects.values()}
        idle |= {id(kind) for kinds in self.ledger.classes.values() for kind in kinds}  # as in `isinstance`
        used = [*self._used, *(x for key, x in self.objects.items() if key not in idle)]
        modules, names = set(), self.words.attributes | (self.words.texts if self.words.probes else set())
        for value in used:
            if is_library_module(value) and id(value) not in modules:  # as a value, so any name may be its member's
                modules.add(id(value))
                used += (member for name, member in vars(value).items() if name in names and not name.startswith("__"))
            elif found := outside.changing(value, names, ran, makes_constants):
                return found
        return None

    def _close(self) -> None:
        ledger = self.ledger
        while True:  # new code may name more attributes of objects that were seen before it
            while ledger.pending:
                value = ledger.pending.pop()
                if type(value) is str:
                    self.words.texts.add(value)
                elif not _is_atom(type(value)) and id(value) not in self.objects and value is not MISSING:
                    self.objects[id(value)] = value
                    self._visit(value)
            self._namespaces.search()
            ledger.open_dicts()
            self._by_text()
            for name in self.words.callees & ledger.classes.keys():
                self._used += (kinds := ledger.classes.pop(name))
                ledger.pending += (vars(base).get(x) for kind in kinds for base in kind.__mro__ for x in _CONSTRUCTORS)
            self._compared_records()
            if not ledger.pending:
                return

    def _visit(self, value: Any) -> None:
        kind, ledger, namespaces = type(value), self.ledger, self._namespaces.values
        if is_library(library := library_of(value)) and library != "builtins":
            self.libraries.add(library)
            self.has_cupy_kernel |= library == "cupy" and outside.is_cupy_kernel(value, ())
            if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType):
                self.called.add(value.__name__)
        if value is not sys.stdout and value is not sys.stderr:
            self.has_iterator |= is_library(kind.__module__) and has_member(kind, "__next__")
        if is_array(kind):
            self.arrays.append(value)
            namespaces.append(value)
            if issubclass(kind, np.ndarray) and value.dtype == object:
                ledger.result(value, lambda: tuple(value.flat), "an array of objects")
        elif kind is types.FunctionType:
            namespaces += [value] * (not packages.is_library_function(value))
            self._function(value)
        elif kind is functools.singledispatchmethod:
            ledger.pending.append(value.dispatcher.registry)
        elif kind is types.MethodType:
            ledger.pending += value.__func__, value.__self__
        elif issubclass(kind, functools.partial | functools.partialmethod):
            ledger.pending += value.func, value.args, value.keywords
        elif issubclass(kind, weakref.ref):
            ledger.pending.append(value())
        elif issubclass(kind, property | staticmethod | classmethod):
            ledger.pending.append(value.fget if isinstance(value, property) else value.__func__)
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            ledger.pending += [value.__self__] * (not is_library_module(value.__self__))
        elif kind is hidden.CACHED_FUNCTION:
            self._cached_function(value)
        elif kind in (operator.attrgetter, operator.methodcaller):
            self.words.fragments.add("")
        elif kind is contextvars.ContextVar:
            ledger.result(value, functools.partial(value.get, None), value.name)
        elif value is os.environ:
            ledger.result(value, outside.environment, "the environment")
        elif issubclass(kind, types.ModuleType | type):
            namespaces += [value] * (not is_library(library))
            if isinstance(value, type):
                ledger.pending += (each for each in (*value.__mro__, kind) if not is_library(each.__module__))
                self._methods(value)
        elif kind not in weakref.ProxyTypes:
            ledger.contents(value)
            if kind not in (tuple, list, dict, set, frozenset, collections.OrderedDict):
                self._instance(value)

    def _methods(self, kind: type) -> None:
        """Any of them may run without being named: a constructor, or one that a library calls."""
        if not is_library(kind.__module__):
            for name, member in list(vars(kind).items()):
                if name not in TO_TEXT and (function := packages.function_of(member)):
                    self._function(function, is_named=False)

    def _instance(self, value: Any) -> None:
        kind, ledger, own = type(value), self.ledger, dict_of(value)
        key = None if own is packages.NO_ATTRIBUTES else "__dict__"
        if key or not is_library(kind.__module__):
            ledger.guards[Kind.OWNERS, id(value), key] = Guard(Kind.OWNERS, value, key, f"a {kind.__name__}")
        self._namespaces.values.append(value)
        ledger.pending += kind, *hidden.held_by(value)
        if has_member(kind, "_traced_parts"):  # one of ours, which watches these by itself
            ledger.pending += value._traced_parts()
        elif is_library(kind.__module__) and kind.__module__.startswith(_STATEFUL):
            ledger.pending.append(own)
        elif has_member(kind, "__getattr__"):  # as a module of PyTorch, it may keep its attributes in dicts
            ledger.pending += (each for each in own.values() if isinstance(each, dict) and each)
        if (graph := hidden.fx_graph_of(value)) is not None and (Kind.RESULT, id(graph), None) not in ledger.guards:
            read = functools.partial(hidden.nodes_of, graph)
            ledger.guards[Kind.RESULT, id(graph), None] = Guard(Kind.RESULT, read, None, "an FX graph")
        if "_forward_hooks" in own and (shared := sys.modules.get("torch.nn.modules.module")):
            ledger.pending += shared._global_forward_hooks, shared._global_forward_pre_hooks

    def _cached_function(self, function: Any) -> None:
        """Its results count, and not what it read to make them: that may be a file, which it reads only once."""
        self._namespaces.values.append(function)
        if function.cache_info().maxsize == 0:
            self.ledger.pending.append(function.__wrapped__)
        elif function.cache_info().currsize and not is_library(function.__module__):
            results, read = hidden.cache_of(function)
            self.ledger.result(function, read, "a function's cache")
            self.ledger.pending += results
            self.memoized.update(map(id, nests.leaves(results)))

    def _function(self, function: types.FunctionType, is_named: bool = True) -> None:
        code = function.__code__
        is_foreign = packages.is_library_function(function)
        if is_foreign and not function.__closure__:
            return
        is_expected = self._ran is None and is_named and (is_foreign or packages.is_callers(function))
        if is_expected or id(code) in (has_run if self._ran is None else self._ran):
            self._enter(function)
        else:
            self.waiting.setdefault(id(code), []).append(function)

    def _enter(self, function: types.FunctionType) -> None:
        if id(function) in self._followed:
            return
        code, self._followed[id(function)] = function.__code__, function
        if self._ran is not None:
            has_run[id(code)] = code
        if packages.is_library_function(function):  # it may be a wrapper of the caller's function
            held = (Guard(Kind.CELL, cell, None, "").expected for cell in function.__closure__ or ())
            self.ledger.pending += (value for value in held if not _is_helper(value))
            return
        names = names_in(code)
        self.words.attributes |= TO_TEXT if Sign.FORMATS in names.signs else set()
        if lookups := _LOOKUPS & (names.attributes | names.globals):
            self._lookups |= lookups
            self.ledger.pending += names.texts
        scope = self._variables(function, names)
        paths = self._with_imports(function, names, scope)
        # An installed package that tries only the attributes of modules is asking for their version.
        of_objects = any(x.attributes and type(scope.get(x.variable)) is not types.ModuleType for x in paths)
        signs = names.signs - {Sign.PROBES} if is_installed(code) and not of_objects else names.signs
        fragments = frozenset(each for each in names.fragments if not is_library_module(scope.get(each[0])))
        self.words.add(names._replace(signs=signs, fragments=fragments))
        self.ledger.pending += names.texts if names.fragments else ()
        owners = [scope.get(x.variable) for x in paths if "grad" in x.attributes]
        is_function = bool(owners) and all(type(each) is types.ModuleType for each in owners)  # as in cudnn_cy.grad
        self.words.of_tensors |= names.attributes & {"requires_grad", *["grad"] * (not is_function)}
        for path in (path for path in paths if path.variable in scope):
            self._path(scope[path.variable], path, names)

    def _variables(self, function: types.FunctionType, names: Names) -> dict[str, Any]:
        """The values of its cells and of the globals that it names."""
        code, ledger, scope = function.__code__, self.ledger, {}
        if not is_installed(code):  # a notebook's autoreload replaces these in place
            for name in ("__code__", *["__defaults__"] * bool(function.__defaults__)):
                ledger.guard(Kind.ATTRIBUTE, function, name, f"the function {code.co_name}")
        ledger.remember(function.__globals__, function.__globals__)
        ledger.pending += function.__defaults__, function.__kwdefaults__
        for name in names.globals:
            scope[name] = ledger.variable(Kind.ITEM, function.__globals__, name, name, name)
            if scope[name] is MISSING and not is_library(getattr(vars(builtins).get(name), "__module__", None)):
                scope[name] = ledger.variable(Kind.ITEM, vars(builtins), name, name, name)  # as gettext's `_`
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            callee = None if name == "__class__" else name  # super() constructs none
            scope[name] = ledger.variable(Kind.CELL, cell, None, name, callee)
        if "globals" in names.globals:
            self._module(function.__globals__.get("__name__", ""))
        return {name: value for name, value in scope.items() if value is not MISSING}

    def _with_imports(self, function: types.FunctionType, names: Names, scope: dict[str, Any]) -> set[Path]:
        """Its paths, of which those from an import start at the module. That is added to `scope`."""
        imported = {each.variable for each in names.imports} - scope.keys()
        paths = {path for path in names.paths if path.variable not in imported}
        for variable, module, members in names.imports:
            if (name := _absolute(module, function.__globals__)) in sys.modules:  # else the trace may import it
                scope[module] = self.ledger.variable(Kind.ITEM, sys.modules, name, f"the module {name}")
            own = (path for path in names.paths if path.variable == variable)
            paths |= {Path(module, (*members, *path.attributes), path.arguments) for path in own}
        return paths

    def _path(self, root: Any, path: Path, names: Names) -> None:
        """What it reaches of a library is either guarded as a setting, or kept for `changing`."""
        if not is_library(library := library_of(root)) or is_array(type(root)):
            return
        self.libraries.add(library)
        self.has_cupy_kernel |= library == "cupy" and outside.is_cupy_kernel(root, path.attributes)
        member, guards = self._library_member(root, path.attributes), self.ledger.guards
        key = Kind.RESULT, 0, (id(root), *path[1:])
        is_new = library not in _WITHOUT_SETTINGS and key not in guards
        if is_new and not self._has_begun and (read := outside.setting(root, *path[1:])):
            guards[key] = Guard(Kind.RESULT, read, None, ".".join((path.variable, *path.attributes)))
        if key in guards:
            self._getters |= {id(member)} if packages.is_function(member) else set()
        elif not isinstance(member, type) or not names.callees.isdisjoint(path.attributes):
            self._used.append(member)
            if type(member) in _METHODS and not is_library_module(owner := member.__self__):
                self.ledger.pending.append(owner)  # as the generator of `random.random`

    def _library_member(self, value: Any, path: Iterable[str]) -> Any:
        """Where the path leaves a library's modules.

        Their members may be patched. Only the caller's own function is followed, or a list such as `sys.argv`.
        """
        for name in path:
            if not is_library_module(value):
                break
            if name not in (own := vars(value)):  # a module of torch.backends stands for another
                return getattr(own.get("m"), name, None)
            found = Guard(Kind.ITEM, own, name, f"{value.__name__}.{name}")
            value = self.ledger.guards.setdefault((Kind.ITEM, id(own), name), found).expected
            if type(value) is list or (callable(value) and not is_library(library_of(value))):
                self.ledger.pending.append(value)
        return value

    def _by_text(self) -> None:
        """The modules and loggers that the code may look up by name, and the loggers' levels if it asks for those."""
        if self._lookups - {"getLogger", "modules"} or ("modules" in self._lookups and "sys" in self.libraries):
            for name in self.words.texts & sys.modules.keys():
                self._module(name)
        if self.words.attributes & {"isEnabledFor", "getEffectiveLevel", "level"}:
            loggers = [each for each in self._namespaces.values if issubclass(type(each), logging.Logger)]
            if "getLogger" in self._lookups:
                known = logging.root.manager.loggerDict
                loggers += logging.root, *(known[name] for name in self.words.texts & known.keys())
            for logger in (each for each in loggers if isinstance(each, logging.Logger)):
                self.ledger.result(logger, functools.partial(hidden.level_of, logger), "a logger's level")

    def _compared_records(self) -> None:
        """Comparing two SimpleNamespaces reads all their attributes, and runs no Python."""
        if Sign.EQUATES in self.words.signs:
            records = [vars(x) for x in self._namespaces.values if issubclass(type(x), types.SimpleNamespace)]
            if len(records) > 1 or any(x is types.SimpleNamespace for x in self._used):
                self.ledger.pending += (own for own in records if id(own) not in self.objects)

    def _module(self, name: str) -> None:
        if name in sys.modules:
            self.ledger.guard(Kind.ITEM, sys.modules, name, f"the module {name}")
