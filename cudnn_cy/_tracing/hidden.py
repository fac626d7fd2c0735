"""What the libraries' objects hold without showing it as an attribute or an item."""

from __future__ import annotations

import collections.abc
import functools
import gc
import itertools
import logging
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

CACHED_FUNCTION = type(functools.cache(len))
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_OF_NODE = operator.attrgetter("target", "_args", "_kwargs")
_HOLDING = {
    weakref.WeakKeyDictionary: "data",
    weakref.WeakValueDictionary: "data",
    weakref.WeakSet: "data",
    collections.abc.MappingView: "_mapping",
    collections.defaultdict: "default_factory",
}


def held_by(value: Any) -> list[object]:
    """What a view, a weak container and the like answer from."""
    kind = type(value)
    if issubclass(kind, _VIEWS):
        return gc.get_referents(value)
    return [getattr(value, _HOLDING[base], None) for base in kind.__mro__ if base in _HOLDING]


def fx_graph_of(value: Any) -> Any:
    """The graph of an exported program, of a GraphModule or of a node. None if the value is none of these."""
    fx = sys.modules.get("torch.fx")
    if fx is None or not issubclass(
        type(value), (fx.Graph, fx.Node, fx.GraphModule, sys.modules["torch"].export.ExportedProgram)
    ):
        return None
    return getattr(value, "graph", value)


def nodes_of(graph: Any) -> tuple[object, ...]:
    return tuple(itertools.chain.from_iterable(map(_OF_NODE, graph.nodes)))


def level_of(logger: logging.Logger) -> tuple[int, int, bool]:
    """All that `isEnabledFor` goes by."""
    return logger.getEffectiveLevel(), logging.root.manager.disable, logger.disabled


def viewed(view: object) -> dict[Any, Any]:
    """The dict behind a view of it, such as the `vars` of a class. It must only be read."""
    found: dict[Any, Any] = gc.get_referents(view)[0]
    return found


def cache_of(function: Any) -> tuple[list[Any], Callable[[], object]]:
    """The results in a `functools.lru_cache` that has some, and a function whose answer changes once it is cleared."""
    parts = gc.get_referents(function)
    at = max(at for at, part in enumerate(parts) if type(part) is dict and part is not vars(function))
    cache = parts[at]
    if function.cache_info().maxsize is None:
        return list(cache.values()), functools.partial(cache.get, next(iter(cache)))
    # A bounded cache maps its keys to links, and lists their results first. Eviction reuses a link; clearing drops it.
    keys, link = set(map(id, cache)), next(iter(cache.values()))
    results = [result for key, result in itertools.pairwise(parts[:at]) if id(key) in keys]
    return results, functools.partial(operator.contains, cache.values(), link)
