"""Makes a public function of an implementation that is written on the graph's values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from cudnn_cy._ir.graph import Value, next_serial
from cudnn_cy._ir.leaves import CONSTANT
from cudnn_cy._ir.views import RESHAPE
from cudnn_cy._tracing import aliases, autocast, nests
from cudnn_cy._tracing.floats import static
from cudnn_cy._tracing.functions import Arguments, Keywords, TracedFunction
from cudnn_cy._tracing.recording import Recording
from cudnn_cy._tracing.trace import Trace, Traced, active_trace, new_tensor


class Operation(TracedFunction):
    @functools.cached_property
    def _plain_calls(self) -> set[tuple[int | str, ...]]:
        """The counts and names of arguments that fit and name no destination. Binding is slow, and they need none."""
        return set()

    def _lifted(self, trace: Trace, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        return args, kwargs

    def _apply(self, trace: Trace, args: Arguments, kwargs: Keywords) -> Any:
        if any(isinstance(leaf, Value) for leaf in nests.leaves((*args, *kwargs.values()))):
            return self._function(*args, **kwargs)  # from another implementation
        args, kwargs = nests.map_arguments(trace.lift, args, kwargs)
        out = None
        if (len(args), *kwargs) not in self._plain_calls:
            bound = self._bind(args, kwargs)
            if "out" not in bound.arguments and "inplace" not in bound.arguments:
                self._plain_calls.add((len(args), *kwargs))
            else:
                out = self._destination(bound.arguments)
                args, kwargs = bound.args, bound.kwargs
        operands: dict[Value, Traced] = {}

        def unwrap(leaf: Any) -> Any:
            if not isinstance(leaf, Traced):
                return leaf
            value = trace.read(leaf)
            if trace.is_untracked and not value.weak and value.op is not CONSTANT:
                value = RESHAPE(value, shape=value.shape)
                trace.untracked[value] = None
            if operands.setdefault(value, leaf) is not leaf and not value.weak:
                # A tensor and its clone have one value, and `update` must tell which of them is meant.
                value = RESHAPE(value, shape=value.shape)
                operands[value] = leaf
            return value

        trace.begin_operation()
        since, outer, trace.operands = next_serial(), trace.operands, operands
        try:
            args, kwargs = nests.map_arguments(unwrap, args, kwargs)
            if trace.has_tensors and out is None:
                args, kwargs = autocast.applied(self._name, self._signature, args, kwargs)
            values = self._function(*args, **kwargs)
            made = [leaf for leaf in nests.leaves(values) if isinstance(leaf, Value)]
            trace.keep_effects([*made, *(tensor.value for tensor in operands.values())], since)
            results = nests.map_leaves(lambda x: self._tensor(trace, x) if isinstance(x, Value) else x, values)
        finally:
            trace.operands = outer
        return results if out is None else trace.store_results(results, out, self._name)

    def _tensor(self, trace: Trace, value: Value) -> Traced:
        return new_tensor(value, trace)

    def _destination(self, arguments: dict[str, Any]) -> Any:
        out = arguments.get("out")
        if static(arguments.get("inplace", False)):
            if out is not None:
                raise ValueError(f"{self._name}: give inplace=True or out=, not both.")
            out = next(iter(arguments.values()))
            if "out" in self._signature.parameters:
                arguments["out"] = out
        for leaf in nests.leaves(out):
            if leaf is not None and (not isinstance(leaf, Traced) or leaf.value.weak):
                kind = "float" if isinstance(leaf, Traced) else type(leaf).__name__
                raise TypeError(f"{self._name}: out must be an array, not {kind}.")
        return out


class ViewOperation(Operation):
    def _tensor(self, trace: Trace, value: Value) -> Traced:
        return trace.view(value)


class EagerViewOperation(ViewOperation):
    def _record(self, args: Arguments, kwargs: Keywords) -> Recording:
        return dataclasses.replace(super()._record(args, kwargs), viewer=aliases.viewer)


def call_back(function: Callable[..., Any], *values: Value) -> Any:
    """Calls a user's function from an implementation. It sees tensors, and a tensor that it returns becomes a Value."""
    trace = active_trace()
    assert trace is not None
    result = trace.lift(function(*(new_tensor(value, trace) for value in values)))
    return trace.read(result) if isinstance(result, Traced) else result


def operation(implementation: Callable[..., Any]) -> Callable[..., Any]:
    """The public function of `implementation`, which takes each array as a Value and returns a nest of Values.

    A float arrives as itself or as a weak Value; see `static`. The result is stored to `out`, or with `inplace` to the
    first argument, if the implementation has those parameters. Inside a trace the function adds nodes to it, and
    elsewhere it runs a cached graph of that one call.
    """
    return Operation(implementation)


def view_operation(implementation: Callable[..., Any]) -> Callable[..., Any]:
    """As `operation`, where the result shares memory with the operand if strides can say so."""
    return EagerViewOperation(implementation)


def passing_operation(implementation: Callable[..., Any]) -> Callable[..., Any]:
    """As `operation`, where PyTorch returns the operand itself if there is nothing to do. An eager call copies it."""
    return ViewOperation(implementation)
