"""Plain functions inside PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cudnn_cy._api.fuse import fuse
from cudnn_cy._tracing.dispatch import Method
from cudnn_cy._tracing.functions import TracedFunction


def autograd(function: Callable[..., Any]) -> Callable[..., Any]:
    """`fuse(function)`, unless it is fused already. Like every fused function, that takes part in autograd."""
    if not callable(function):
        raise TypeError(f"autograd: expected a function, not {type(function).__name__}.")
    return function if isinstance(function, TracedFunction | Method) else fuse(function)
