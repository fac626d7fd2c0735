"""Arguments and results nest in tuples, lists and dicts. signature.pyx walks them in the same order."""

from collections.abc import Callable
from typing import Any

_NESTS = (tuple, list, dict, slice)


def map_named(function: Callable[[Any, str], Any], nest: Any, name: str) -> Any:
    """`nest` with `function(leaf, its name)` in place of each leaf. Names look like `weights['a'][0]`."""
    if isinstance(nest, tuple | list):
        return _like(nest, [map_named(function, item, f"{name}[{index}]") for index, item in enumerate(nest)])
    if isinstance(nest, dict):
        return {key: map_named(function, item, f"{name}[{key!r}]") for key, item in nest.items()}
    if type(nest) is slice:
        return slice(*map_named(function, (nest.start, nest.stop, nest.step), name))
    return function(nest, name)


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """As `map_named`, without the cost of the names."""
    if not isinstance(nest, _NESTS):
        return function(nest)
    if isinstance(nest, dict):
        return {key: map_leaves(function, item) for key, item in nest.items()}
    if isinstance(nest, slice):
        return slice(*map_leaves(function, (nest.start, nest.stop, nest.step)))
    return _like(nest, [map_leaves(function, item) for item in nest])


def map_arguments(
    function: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple([map_leaves(function, item) for item in args]), map_leaves(function, kwargs) if kwargs else {}


def _like(nest: Any, items: list[Any]) -> Any:
    if isinstance(nest, list):
        return items
    return type(nest)(*items) if hasattr(nest, "_fields") else tuple(items)


def leaves(nest: Any) -> list[Any]:
    if not isinstance(nest, _NESTS):
        return [nest]
    if isinstance(nest, dict):
        nest = nest.values()
    elif isinstance(nest, slice):
        nest = nest.start, nest.stop, nest.step
    found = []
    for item in nest:
        if isinstance(item, _NESTS):
            found += leaves(item)
        else:
            found.append(item)
    return found


def pairs(pattern: Any, nest: Any, what: str) -> list[tuple[Any, Any]]:
    """Each leaf of `pattern` with what `nest` has in its place. None in `nest` stands for any part."""
    if nest is None:
        return [(leaf, None) for leaf in leaves(pattern)]
    if isinstance(pattern, tuple | list):
        if isinstance(nest, tuple | list) and len(nest) == len(pattern):
            return [pair for a, b in zip(pattern, nest, strict=True) for pair in pairs(a, b, what)]
        raise TypeError(f"{what} must be a tuple or list of {len(pattern)}, as the result is, not {_kind(nest)}.")
    if isinstance(pattern, dict):
        if isinstance(nest, dict) and nest.keys() == pattern.keys():
            return [pair for key in pattern for pair in pairs(pattern[key], nest[key], what)]
        raise TypeError(f"{what} must be a dict with the result's keys {list(pattern)}, not {_kind(nest)}.")
    if isinstance(nest, tuple | list | dict):
        raise TypeError(f"{what} must be one array, as the result is, not {_kind(nest)}.")
    return [(pattern, nest)]


def _kind(nest: Any) -> str:
    if isinstance(nest, dict):
        return f"a dict with {list(nest)}"
    return f"a {type(nest).__name__}" + (f" of {len(nest)}" if isinstance(nest, tuple | list) else "")
