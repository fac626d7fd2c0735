"""Attention on a growing slice of a cache. It runs on the cache around the slice, with the length as run-time data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from cudnn_cy._core import dtypes, inspection
from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.pointwise import cast
from cudnn_cy._tracing import aliases
from cudnn_cy._tracing.functions import Arguments, Keywords
from cudnn_cy._tracing.operations import Operation

LEAST_CAPACITY, GROWTH = 4096, 4  # a plan serves this many keys, and the next one that many times more
MOST_UNFUSED_QUERIES = 16  # unfused attention multiplies the padding too
_FOLLOW_THE_LENGTH = ("attn_mask", "dropout_p", "key_lengths", "page_table", "score_mod")


class GrowingAttention(Operation):
    def __init__(self, function: Callable[..., Any], options: Keywords | None = None) -> None:
        super().__init__(function, options)

        def within(length: Value, query: Value, key: Value, value: Value, *, out: Any = None, **others: Any) -> Any:
            return function(query, key, value, **others, key_lengths=cast(length, "int32"))

        within.__name__ = self._name
        self._within, self._detour = Operation(within), self._on_the_cache
        self._names = tuple(self._signature.parameters)

    def _on_the_cache(self, args: Arguments, kwargs: Keywords) -> Any:
        """For a signature that has no plan."""
        given = dict(zip(self._names, args, strict=False)) | kwargs
        arrays = [given.get(name) for name in self._names[:3]]
        is_bound = len(given) == len(args) + len(kwargs) and len(args) <= self._names.index("window")
        if not (is_bound and given.keys() <= {*self._names} and all(map(inspection.is_array, arrays))):
            return NotImplemented
        if any(not _is_off(given.pop(name, None)) for name in _FOLLOW_THE_LENGTH):
            return NotImplemented
        scales = filter(inspection.is_array, (given.get("key_scale"), given.get("value_scale")))
        if any(inspection.describe(x)["shape"][-2:-1] not in ((), (1,)) for x in scales):
            return NotImplemented
        q, k, v = map(inspection.describe, arrays)
        if min(len(x["shape"]) for x in (q, k, v)) < 3 or k["shape"][-2] != v["shape"][-2] or 0 in k["shape"]:
            return NotImplemented
        length, capacity = k["shape"][-2], LEAST_CAPACITY
        while capacity < length:
            capacity *= GROWTH
        capacity = min(capacity, _capacity(arrays[1], k), _capacity(arrays[2], v))
        most = max(length - 1, 1) if q["dtype"] in promotion.HALVES else MOST_UNFUSED_QUERIES
        if q["shape"][-2] > most:
            return NotImplemented
        was_sliced = _sliced(q["shape"], k["strides"], q["dtype"], capacity)
        if length == capacity and not was_sliced:
            return NotImplemented
        wholes = [aliases.extended(x, -2, capacity) for x in arrays[1:]]
        if wholes[0] is None or wholes[1] is None:
            return NotImplemented
        was_sliced.add(True)
        given["key"], given["value"] = wholes
        return self._within(float(length), **given)


def _is_off(argument: object) -> bool:
    return argument is None or (type(argument) in (int, float) and argument == 0)


def _capacity(array: Any, view: Mapping[str, Any]) -> int:
    """The positions that fit before the next head or sample begins. If they are outermost, it is before the end."""
    (*outer, step, _), length, memory = view["strides"], view["shape"][-2], aliases.memory_of(array)
    if step <= 0:
        return int(length)
    row = step * dtypes.itemsize(view["dtype"])
    whole = len(memory) // row if view["ptr"] - memory.start < row else length  # not for a window that moves
    return int(max(min((stride // step for stride in outer if stride >= step * length), default=whole), length))


@functools.lru_cache(maxsize=256)
def _sliced(*cache: object) -> set[bool]:
    """Whether such a cache has a plan, which then also serves when it is full."""
    return set()
