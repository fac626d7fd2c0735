"""Plain functions inside PyTorch's autograd."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from cudnn_cy._api.fuse import Fused
from cudnn_cy._tracing.functions import Arguments, Keywords
from cudnn_cy._tracing.recording import Recording


class _WithBuffers(Fused):
    def _record(self, args: Arguments, kwargs: Keywords) -> Recording:
        return dataclasses.replace(super()._record(args, kwargs), has_buffers=True)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.__qualname__ if self._by_name() is self else (autograd, (Fused(self._function, self._options),))


def autograd(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `fuse(function)`, except that a tensor that needs no gradient stays out of autograd when it is written."""
    if not callable(function):
        raise TypeError(f"autograd: expected a function, not {type(function).__name__}.")
    return _WithBuffers(*((function._function, function._options) if isinstance(function, Fused) else (function,)))


autograd.__module__ = "cudnn_cy.interop.torch"  # a pickle names nothing private
