"""Gradients of a traced function.

Inside a trace they are more nodes of it. Elsewhere they take two programs: the forward one also returns the values that
the backward one reads, its residuals.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudnn_cy._core import dtypes, inspection
from cudnn_cy._core.array import ArrayBase
from cudnn_cy._ir.gradients import backward
from cudnn_cy._ir.graph import Value, ancestors, next_serial, substitute
from cudnn_cy._ir.leaves import CONSTANT, LITERAL, SCALAR, as_value, input_array
from cudnn_cy._ir.pointwise import cast
from cudnn_cy._ir.views import RESHAPE, VIEWS, broadcast_to, full
from cudnn_cy._tracing import dynamo, nests
from cudnn_cy._tracing.dispatch import Method
from cudnn_cy._tracing.functions import Arguments, Keywords, TracedFunction
from cudnn_cy._tracing.recording import Recording
from cudnn_cy._tracing.signature import SETTINGS, Identity
from cudnn_cy._tracing.trace import Passed, Trace, Traced, active_trace, new_tensor, trace_of

Pullback = Callable[..., tuple[Any, ...]]


@dynamo.untraced
def vjp(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Pullback]:
    """Calls `function`, and returns its result and its pullback.

    `pullback(cotangent)` takes the gradient of the result, nested as that is, with None for zeros. It returns a tuple
    with the gradient of each positional argument, nested as that is, with None for what is not a floating-point array.
    Keyword arguments and closed-over arrays get no gradient. The pullback keeps copies of the arguments and results
    that it needs, so they may be overwritten before it is called.

    `function` is traced as by `fuse`: once for each signature.
    """
    if not callable(function):
        raise TypeError(f"vjp: the first argument must be a function, not {type(function).__name__}.")
    if active_trace() or any(isinstance(leaf, Traced) and leaf.trace for leaf in nests.leaves((args, kwargs))):
        return _inside(trace_of((args, kwargs)), function, args, kwargs)
    arrays = filter(inspection.is_array, nests.leaves((args, kwargs)))
    is_immutable = {type(array).__module__[:3] for array in arrays} == {"jax"}
    result, residuals, reverse = forward_pass(function, args, kwargs, copies=not is_immutable)
    on_host = any(isinstance(leaf, np.ndarray) for leaf in nests.leaves(result))

    def pullback(*cotangents: Any) -> tuple[Any, ...]:
        gradients: tuple[Any, ...] = reverse(_one(cotangents), residuals)
        if on_host:
            gradients = nests.map_leaves(lambda leaf: leaf.numpy() if isinstance(leaf, ArrayBase) else leaf, gradients)
        return gradients

    return result, pullback


def forward_pass(
    function: Callable[..., Any], args: Arguments, kwargs: Keywords, copies: bool
) -> tuple[Any, list[Any], Pullback]:
    """The result, the residuals, and the function of a cotangent and those residuals that gives the gradients.

    Without `copies`, a residual may be an argument or a result, and the caller must see that it is not overwritten.
    """
    # A bound method is a new object at each access, so it is known by its parts.
    if isinstance(function, Method):
        parts = Identity(function.function), Identity(function.target)
    elif inspect.ismethod(function) and not inspection.is_array(function.__self__):
        parts = Identity(function.__func__), Identity(function.__self__)
    else:
        parts = Identity(function), Identity(None)
    result, residuals, reverse = _forward(*parts, args, kwargs, copies)
    return result, residuals, reverse


def _one(cotangents: tuple[Any, ...]) -> Any:
    """The gradients of several results may be given one by one."""
    return cotangents[0] if len(cotangents) == 1 else cotangents


def is_differentiable(leaf: Any) -> bool:
    return isinstance(leaf, Traced) and not leaf.value.weak and dtypes.is_floating(leaf.dtype)


def _call(trace: Trace, function: Callable[..., Any], args: Arguments, kwargs: Keywords, fresh: bool) -> Any:
    """The function's result, that with values for its tensors, and `args` with the values to differentiate by."""
    args, kwargs = nests.map_leaves(trace.lift, (args, kwargs))
    originals: dict[int, tuple[Traced, Traced, Value]] = {}

    def separate(leaf: Any) -> Any:
        # A tensor that is passed twice, or also closed over, has a gradient of its own in each place.
        if not is_differentiable(leaf) or (fresh and leaf.value.op is not CONSTANT):
            return leaf
        alias = new_tensor(RESHAPE(trace.read(leaf), shape=leaf.shape), trace)
        originals[id(alias)] = alias, leaf, alias.value
        return alias

    args = nests.map_leaves(separate, args)
    sources = nests.map_leaves(lambda leaf: leaf.value if is_differentiable(leaf) else None, _without_slices(args))
    result = nests.map_leaves(trace.lift, function(*args, **kwargs))
    values = nests.map_leaves(lambda leaf: trace.read(leaf) if isinstance(leaf, Traced) else None, result)
    for alias, original, value in originals.values():
        if alias.value is not value:
            trace.write(original, trace.read(alias), "vjp: an argument")
    return result, values, sources


def _without_slices(nest: Any) -> Any:
    return tuple(None if isinstance(argument, slice) else argument for argument in nest)


def _cotangents(trace: Trace, outputs: Any, given: Any) -> list[Value | None]:
    """One for each array among `outputs`."""
    found: list[Value | None] = []
    for output, leaf in nests.pairs(outputs, given, "pullback: the cotangent"):
        if output is None:
            continue
        leaf = trace.lift(leaf)
        if leaf is None or not dtypes.is_floating(output.dtype):
            found.append(None)
            continue
        if not isinstance(leaf, Traced | int | float):
            raise TypeError(f"pullback: a cotangent must be an array, a number or None, not {type(leaf).__name__}.")
        value = trace.read(leaf) if isinstance(leaf, Traced) else as_value(leaf)
        if value.shape not in (output.shape, ()):
            raise ValueError(f"pullback: a cotangent has the shape {value.shape}, but its result has {output.shape}.")
        found.append(broadcast_to(cast(value, output.dtype), output.shape))
    return found


def _present(nest: Any) -> list[Value]:
    return [leaf for leaf in nests.leaves(nest) if leaf is not None]


def _mirrored(trace: Trace, sources: Any, gradients: Sequence[Value]) -> tuple[Any, ...]:
    remaining = iter(gradients)
    return tuple(nests.map_leaves(lambda leaf: leaf and new_tensor(next(remaining), trace), sources))


def _inside(trace: Trace, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> tuple[Any, Pullback]:
    with trace.active():
        result, outputs, sources = _call(trace, function, args, kwargs, fresh=False)

    def pullback(*cotangents: Any) -> tuple[Any, ...]:
        if trace_of(new_tensor(as_value(0), trace)) is not trace:
            raise ValueError(f"pullback: it was made inside {trace.name}, and can be called only there.")
        given = _cotangents(trace, outputs, _one(cotangents))
        return _mirrored(trace, sources, backward(_present(outputs), given, _present(sources)))

    return result, pullback


def _is_recomputed(value: Value) -> bool:
    """Whether the backward program gets `value` for less from its operands than from memory of its own."""
    if value.weak:
        return value.op is not SCALAR
    if value.node.params.get("mode") == "cast":
        return dtypes.itemsize(value.node.inputs[0].dtype) <= dtypes.itemsize(value.dtype) or value.size == 1
    return value.op in (*VIEWS, LITERAL, CONSTANT)


def residuals_of(gradients: Sequence[Value], since: int) -> list[Value]:
    """What the gradients read of the forward pass, whose nodes are older than `since`."""

    def is_residual(value: Value) -> bool:
        return value.node.serial < since and not _is_recomputed(value)

    read = [*gradients, *(value for node in ancestors(gradients, is_residual) for value in node.inputs)]
    return [value for value in dict.fromkeys(read) if is_residual(value)]


def own_options(function: object) -> Keywords:
    return function._options if isinstance(function, TracedFunction) else {}


class _Forward(TracedFunction):
    _runs_callers_code = True

    def _record(self, args: Arguments, kwargs: Keywords) -> Recording:
        trace = Trace(self._name)
        policy = dataclasses.replace(SETTINGS.get().policy, **own_options(args[0].target))
        return self._traced(trace, *self._named(trace.argument, args, kwargs), policy)

    def _apply(self, trace: Trace, args: Arguments, kwargs: Keywords) -> Any:
        function, instance, args, kwargs, copies = args
        trace.name = f"vjp of {getattr(function, '__name__', type(function).__name__)}"
        own = own_options(function)
        if instance is not None:
            function = function.__get__(instance)
        result, outputs, sources = _call(trace, function, args, kwargs, fresh=True)
        since = next_serial()
        seeds = [input_array(output.shape, output.dtype) for output in _present(outputs)]
        gradients = backward(_present(outputs), seeds, _present(sources))

        residuals = residuals_of(gradients, since)
        returned = {leaf.value: leaf for leaf in nests.leaves(result) if isinstance(leaf, Traced)}
        kept: list[Passed | Traced] = []
        for value in residuals:
            if trace.is_intact_input(value) and (value.weak or not copies):
                kept.append(Passed(value))
            elif value in returned and not copies:
                kept.append(returned[value])
            else:
                trace.any_layout.append(new_tensor(value, trace))
                kept.append(trace.any_layout[-1])

        def pullback(cotangent: Any, saved: list[Traced]) -> tuple[Any, ...]:
            inner = trace_of(())
            given = _cotangents(inner, outputs, cotangent)
            mapping = {old: new.value for old, new in zip(residuals, map(inner.lift, saved), strict=True)}
            # Without ml_dtypes, or in JAX's 32-bit mode, a result came back in another type.
            mapping = {old: new if old.weak else cast(new, old.dtype) for old, new in mapping.items()}
            for seed, value in zip(seeds, given, strict=True):
                mapping[seed] = value or full(seed.shape, 0, seed.dtype)
            return _mirrored(inner, sources, substitute(gradients, mapping))

        return (
            result,
            kept,
            _Backward(pullback, vars(dataclasses.replace(SETTINGS.get().policy, **own)), trace.restrictions),
        )


class _Backward(TracedFunction):
    """It keeps the options of its forward call."""

    def __init__(self, pullback: Pullback, options: Keywords, restrictions: list[Keywords]) -> None:
        super().__init__(pullback, options)
        self._restrictions = restrictions

    def _apply(self, trace: Trace, args: Arguments, kwargs: Keywords) -> Any:
        trace.restrictions += self._restrictions
        return self._function(*args)


def _describes_arguments(function: object, instance: object, args: Arguments, kwargs: Keywords, copies: bool) -> None:
    """Gives the names by which messages refer to the arguments."""


_forward = _Forward(_describes_arguments)
_forward._name = "vjp"
