"""The frozen copy of a layer."""

from __future__ import annotations

import copy
import functools
import re
import types
from typing import Any

from cudnn_cy._tracing.reach import Reach
from cudnn_cy.layers._stored import Stored

_WRAPPER = re.compile(r"(<locals>\.[^.]+|__call__)$")


def copy_of(root: Any) -> Any:
    """What referred to a layer within `root`, or to one of their arrays, refers to its copy."""
    layers = [layer for _, layer in root.named_layers()]
    arrays = {stored: Stored(stored.copy(), stored.trainable, True) for _, _, stored in root._named_arrays()}
    copies = {id(layer): copy.copy(layer) for layer in layers} | {id(old): new for old, new in arrays.items()}
    copies |= {id(old.array): new.operand for old, new in arrays.items()}

    def mapped(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(mapped, value))
        if type(value) is dict:
            return {key: mapped(item) for key, item in value.items()}
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, mapped(value.__self__))
        if type(value) is functools.partial:
            function, args, keywords = mapped((value.func, value.args, value.keywords))
            return functools.partial(function, *args, **keywords)
        return copies.get(id(value), value)

    for layer in layers:
        own = vars(copies[id(layer)])
        own.update(mapped(own), training=False, _is_frozen=True)
    if not _reached(copies[id(root)]).isdisjoint(id(layer) for layer in layers):
        raise ValueError(
            f"freeze: {type(root).__name__} reaches one of its layers through a closure, a global or another object, "
            "where the copy would still find the original. Use it through an attribute of the layer."
        )
    return copies[id(root)]


def _reached(layer: object) -> set[int]:
    """The ids of what it can read, also through a package's wrappers: its closures and callable objects."""
    reach = Reach([layer])
    while wrappers := [
        key for key, (first, *_) in reach.waiting.items() if _WRAPPER.search(first.__code__.co_qualname)
    ]:
        for key in wrappers:
            reach.follow(key)
    return set(reach.objects)
