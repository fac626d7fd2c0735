"""Whose code an object is: a library's, an installed package's, an extension's or the caller's."""

from __future__ import annotations

import os
import sys
import types
from typing import Any

_LIBRARIES = {"builtins", "cudnn_cy", "numpy", "torch", "cupy", "jax", "jaxlib", "numba", "_pytest"}
_STANDARD_FOLDERS = (sys.base_prefix, sys.base_exec_prefix, os.path.dirname(os.__file__))
_HEAP_TYPE = 1 << 9
_COMPILED_MEMBERS = (types.WrapperDescriptorType, types.MethodDescriptorType, types.GetSetDescriptorType)
_CYTHON_FUNCTIONS = ("cython_function_or_method", "fused_cython_function")
NO_ATTRIBUTES: dict[Any, Any] = {}


def dict_of(value: Any) -> dict[Any, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return NO_ATTRIBUTES
    return found if isinstance(found, dict) else NO_ATTRIBUTES


def is_library(module: object) -> bool:
    """Whether the module of that name is of the standard library, of an array library, or ours."""
    package = str(module).partition(".")[0]
    return package in _LIBRARIES or (package in sys.stdlib_module_names and not _is_namesake(package))


def _is_namesake(package: str) -> bool:
    """Whether the caller's own module, such as a profile.py, has taken that name of the standard library."""
    file = dict_of(sys.modules.get(package)).get("__file__")
    return isinstance(file, str) and not file.startswith(_STANDARD_FOLDERS)


def is_library_module(value: Any) -> bool:
    return issubclass(type(value), types.ModuleType) and is_library(value.__name__)


def is_library_function(function: types.FunctionType) -> bool:
    """By its globals, since a wrapper takes the `__module__` of what it wraps."""
    return is_library(function.__globals__.get("__name__"))


def is_installed(code: types.CodeType) -> bool:
    return "site-packages" in code.co_filename or "dist-packages" in code.co_filename


def is_callers(function: types.FunctionType) -> bool:
    """Whether it is not installed, or is of a module that imports cudnn_cy."""
    if not is_installed(function.__code__):
        return True
    return any(library_of(value) == "cudnn_cy" for value in list(function.__globals__.values()))


def has_member(kind: type, name: str) -> bool:
    """Unlike `hasattr`, it runs no descriptor."""
    return any(name in vars(base) for base in kind.__mro__)


def is_array(kind: type) -> bool:
    return has_member(kind, "__dlpack__") or has_member(kind, "__cuda_array_interface__")


def function_of(value: Any) -> types.FunctionType | None:
    """The function that is written in Python, or that a method or a property is made of."""
    kind = type(value)
    value = value.fget if kind is property else value.__func__ if kind in (staticmethod, classmethod) else value
    return value if type(value) is types.FunctionType else None


def code_of(value: Any) -> types.CodeType | None:
    return function.__code__ if (function := function_of(value)) else None


def is_compiled(kind: type) -> bool:
    """Whether the class itself is written in C or the like."""
    members = (member for name, member in vars(kind).items() if name not in ("__dict__", "__weakref__"))
    return any(isinstance(each, _COMPILED_MEMBERS) and each.__objclass__ is kind for each in members)


def is_function(value: Any) -> bool:
    kinds = types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType, types.MethodWrapperType
    return issubclass(type(value), kinds) or type(value).__name__ in _CYTHON_FUNCTIONS


def library_of(value: Any) -> str:
    """The top package that a module, a class, a function or an instance is from."""
    kind = type(value)
    owner = value if issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType) else kind
    return str(value.__name__ if issubclass(kind, types.ModuleType) else owner.__module__).partition(".")[0]


def full_name(value: Any) -> str:
    """Where a class or a function is defined, as in `os.path.join`, whatever it wraps."""
    if isinstance(value, type):
        is_unplaced = value.__module__ == "builtins" and value.__flags__ & _HEAP_TYPE and is_compiled(value)
        return f"{'an extension' if is_unplaced else value.__module__}.{value.__qualname__}"
    if isinstance(value, types.FunctionType):
        return f"{value.__globals__.get('__name__')}.{value.__code__.co_qualname}"
    if module := getattr(value, "__module__", None):
        return f"{module}.{value.__qualname__}"
    owner = getattr(value, "__objclass__", None) or getattr(value, "__self__", None)
    if isinstance(owner, types.ModuleType):
        return f"{owner.__name__}.{value.__name__}"
    bases = (owner if isinstance(owner, type) else type(owner)).__mro__
    base = next((each for each in bases if value.__name__ in vars(each)), None)
    return f"{full_name(base) if base else 'an extension'}.{value.__name__}"
