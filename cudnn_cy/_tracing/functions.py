"""What operations and fused functions share: tracing a call that has a new signature, and compiling it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cudnn_cy._compiler.compile import Compiled
from cudnn_cy._compiler.planning import Layout
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._tracing import nests, staleness
from cudnn_cy._tracing.dispatch import Function
from cudnn_cy._tracing.dynamo import SeenByDynamo
from cudnn_cy._tracing.recording import Offset, Recording
from cudnn_cy._tracing.signature import ACTIVE_TRACE, SETTINGS
from cudnn_cy._tracing.trace import Trace, trace_of

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class TracedFunction(Function, SeenByDynamo):
    """Calls `function` on tensors. If that has no parameter `out`, the results can be stored to one."""

    __name__: str
    __qualname__: str
    _runs_callers_code = False  # which may read state besides its arguments

    def __init__(self, function: Callable[..., Any], options: Keywords | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = getattr(function, "__name__", type(function).__name__)
        self._function = function
        self._options = options or {}

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self._function)
        except (TypeError, ValueError):  # some built-in functions have none
            return inspect.signature(lambda *args, **kwargs: None)

    def __repr__(self) -> str:
        return f"<cudnn_cy function {self._name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.__qualname__ if self._by_name() is self else (type(self), (self._function, self._options))

    def _traced_parts(self) -> list[object]:
        return [self._function]

    def _by_name(self) -> object:
        found: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        return found

    def _bind(self, args: Arguments, kwargs: Keywords) -> inspect.BoundArguments:
        try:
            return self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._name}: {error}") from None

    def _apply(self, trace: Trace, args: Arguments, kwargs: Keywords) -> Any:
        """Adds the call to `trace`, which is active."""
        if "out" in self._signature.parameters or "out" not in kwargs:
            return self._function(*args, **kwargs)
        out = kwargs.pop("out")
        return trace.store_results(self._function(*args, **kwargs), out, self._name)

    def _inline(self, args: Arguments, kwargs: Keywords) -> Any:
        trace = trace_of((args, kwargs))
        if self._options:
            trace.restrictions.append(self._options)
        token = ACTIVE_TRACE.set(trace)  # as `trace.active()`, without making a generator for each operation
        try:
            return self._apply(trace, *self._lifted(trace, args, kwargs))
        finally:
            ACTIVE_TRACE.reset(token)

    def _lifted(self, trace: Trace, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        return nests.map_arguments(trace.lift, args, kwargs)

    def _policy(self) -> Policy:
        return dataclasses.replace(SETTINGS.get().policy, **self._options)

    def _record(self, args: Arguments, kwargs: Keywords) -> Recording:
        trace = Trace(self._name)
        return self._traced(trace, *self._named(trace.argument, args, kwargs), self._policy())

    def _named(self, convert: Callable[[Any, str], Any], args: Arguments, kwargs: Keywords) -> tuple[Any, Any]:
        names: list[str] = []
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                names += [f"{name}[{index}]" for index in range(len(args))]
            elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                names.append(name)
        names += [f"argument {index}" for index in range(len(names), len(args))]
        return (
            tuple(nests.map_named(convert, value, name) for value, name in zip(args, names, strict=False)),
            {name: nests.map_named(convert, value, name) for name, value in kwargs.items()},
        )

    def _traced(self, trace: Trace, args: Arguments, kwargs: Keywords, policy: Policy) -> Recording:
        try:
            roots = [self._function, *nests.leaves((args, kwargs))]
            calls_back = any(callable(each) and not isinstance(each, type) for each in kwargs.values())
            with trace.active():
                with (
                    staleness.watching(trace, roots)
                    if self._runs_callers_code or calls_back
                    else contextlib.nullcontext()
                ):
                    results = nests.map_leaves(trace.lift, self._apply(trace, args, kwargs))
                return trace.record(results, policy)
        finally:
            trace.finish()

    def _compile(
        self, recording: Recording, layouts: Sequence[Layout], device: int, row_major: bool, offsets: Sequence[Offset]
    ) -> Compiled:
        return recording.compile(recording.layouts(layouts), Target.local(device), row_major, offsets)
