from contextvars import ContextVar
from typing import Any

from cudnn_cy._compiler.policy import Policy

class Symbol:
    trace: Any

class Identity:
    def __init__(self, target: object) -> None: ...
    @property
    def target(self) -> Any: ...

class Settings:
    def __init__(self, policy: Policy, stream: object) -> None: ...
    @property
    def policy(self) -> Policy: ...
    @property
    def stream(self) -> object: ...

SETTINGS: ContextVar[Settings]
ACTIVE_TRACE: ContextVar[Any]
