"""Copies of the containers and namespaces that export may change, from which they are put back."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable
from typing import Any

from cudnn_cy._tracing.guards import MISSING

CONTAINERS = list, dict, set, collections.deque


def is_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


class Snapshot:
    """Of one of the CONTAINERS, or of a class's own attributes."""

    def __init__(self, holder: Any) -> None:
        self._holder = holder
        self._former = self._contents()

    def _contents(self) -> Any:
        if isinstance(self._holder, type | dict):
            return dict(vars(self._holder) if isinstance(self._holder, type) else self._holder)
        return list(self._holder)

    def added(self) -> list[Any]:
        """The values that are new."""
        now = self._contents()
        if isinstance(now, dict):
            return [value for key, value in now.items() if value is not self._former.get(key, MISSING)]
        known = set(map(id, self._former))
        return [value for value in now if id(value) not in known]

    def restore(self, stays: Callable[[Any], bool] = lambda _: False) -> None:
        """It goes past the methods of a subclass of dict, which may refuse."""
        holder, former, now = self._holder, self._former, self._contents()
        if not isinstance(now, dict):
            if not is_same(former, now):
                wanted = [*former, *filter(stays, self.added())]
                holder.clear()
                (holder.update if isinstance(holder, set) else holder.extend)(wanted)
            return
        base = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
        put, drop = (setattr, delattr) if isinstance(holder, type) else (base.__setitem__, base.__delitem__)
        for key in former | now:
            was, value = former.get(key, MISSING), now.get(key, MISSING)
            if value is not was and not stays(value):
                drop(holder, key) if was is MISSING else put(holder, key, was)
