import enum
from collections.abc import Callable, Iterable
from typing import Any

MISSING: object

class Kind(enum.IntEnum):
    ITEM = 0
    ELEMENT = 1
    CELL = 2
    ATTRIBUTE = 3
    LENGTH = 4
    RESULT = 5
    OWNERS = 6

class Guard:
    kind: Kind
    holder: Any
    key: Any
    expected: Any
    label: str
    def __init__(self, kind: Kind, holder: Any, key: Any, label: str) -> None: ...
    def read(self) -> Any: ...
    def holds(self) -> bool: ...

class Guards:
    def __init__(self, name: str, guards: Iterable[Guard]) -> None: ...
    def __call__(self) -> bool: ...

class Reading:
    def __init__(self, read: Callable[[], Any]) -> None: ...
    @property
    def value(self) -> Any: ...
