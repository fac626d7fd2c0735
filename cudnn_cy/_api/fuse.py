"""Functions that run as one graph."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, cast, overload

from cudnn_cy._api.binders import BySignature
from cudnn_cy._api.operand import Operand
from cudnn_cy._api.plan import Plan
from cudnn_cy._api.spec import Spec
from cudnn_cy._core import inspection, pickling
from cudnn_cy._tracing import dynamo, nests
from cudnn_cy._tracing.dispatch import Method, Ref
from cudnn_cy._tracing.functions import Arguments, Keywords, TracedFunction
from cudnn_cy._tracing.options import POLICY_FIELDS, checked
from cudnn_cy._tracing.recording import Recording
from cudnn_cy._tracing.trace import Trace, Traced


class Fused(TracedFunction):
    """What `fuse` returns."""

    _runs_callers_code = True

    def __repr__(self) -> str:
        return f"<fused function {self._name}>"

    def __set_name__(self, owner: type, name: str) -> None:
        setattr(owner, name, _InClass(self))

    def __reduce__(self) -> str | tuple[Any, ...]:
        named = self._by_name()
        if named is self:
            if self.__module__ != "__main__" or not inspect.isfunction(self._function):
                return self.__qualname__
            # cloudpickle must send a script's function by value, and pickle can still find it under this name.
            self._function.__qualname__ = f"{self.__qualname__}.__wrapped__"
        # Where a decorator has taken the function's name, pickle finds it only through that.
        is_wrapper = named is not self and isinstance(named, Fused) and named._function is self._function
        function = named if is_wrapper else self._function
        return pickling.reduced("fused function", function=function, options=self._options, is_wrapper=is_wrapper)

    def _record(self, args: Arguments, kwargs: Keywords) -> Recording:
        if any(isinstance(leaf, Spec) for leaf in nests.leaves((args, kwargs))):
            raise TypeError(f"{self._name}: a Spec has no elements. Pass arrays, or give the Spec to compile().")
        return super()._record(args, kwargs)

    def compile(self, /, *args: Any, target: Any = None, **kwargs: Any) -> Plan:
        """The Plan for these arguments, in which a Spec may stand for any array.

        Keywords are options, unless the function has a parameter of that name. `target` plans for a GPU that need not
        be here: "a100", "h100", "b200", or the text or the path of a description.
        """
        parameters = self._signature.parameters
        own = {name: kwargs.pop(name) for name in list(kwargs) if name in POLICY_FIELDS and name not in parameters}
        policy = dataclasses.replace(self._policy(), **checked("compile", own))
        out = None if "out" in parameters else kwargs.pop("out", None)
        self._bind(args, kwargs)
        trace = Trace(self._name)
        operands: dict[int, Operand] = {}
        refs: dict[int, Ref] = {}

        def argument(leaf: Any, name: str) -> Any:
            if isinstance(leaf, Traced) and leaf.trace is not None:
                raise TypeError(f"{self._name}: compile takes arrays or Specs, but {name} is a traced tensor.")
            if isinstance(leaf, Spec) or inspection.is_array(leaf):
                operand = operands[len(trace.inputs)] = Operand.of(leaf)
                tensor = trace.input(operand.spec.shape, operand.spec.dtype, name)
                refs[id(tensor)] = Ref(len(trace.inputs) - 1)
                return tensor
            seen = trace.argument(leaf, name)
            if isinstance(seen, Traced) and seen.trace is trace:
                refs[id(seen)] = Ref(len(trace.scalars) - 1, True)
            return seen

        bind = BySignature(self._name, self._signature, bool(args) and isinstance(args[0], Method))
        args, kwargs = self._named(argument, args, kwargs)
        pattern = bind(*nests.map_leaves(lambda leaf: refs.get(id(leaf), leaf), (args[bind.is_method :], kwargs)))
        recording = self._traced(trace, args, kwargs, policy)
        nests.pairs(recording.result, out, f"{self._name}: out")  # any plan takes out=, so it changes nothing here
        return Plan(recording, pattern, bind, operands, trace.floats, target)


def _call(function: Fused, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo can begin a graph only at a Python function."""
    return function(*args, **kwargs)


@dynamo.untraced
def _call_method(function: Fused, instance: object, /, *args: Any, **kwargs: Any) -> Any:
    return function.__get__(instance)(*args, **kwargs)


class _InClass:
    """What a class holds of a fused method. It binds in Python, since Dynamo must trace that."""

    def __init__(self, fused: Fused) -> None:
        self.fused, self.for_dynamo = fused, dynamo.PerObject(self._of_object)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self.fused
        if dynamo.is_tracing():
            own = self.for_dynamo.of(instance)
            return (
                functools.partial(_call_method, self.fused, instance) if own is None else functools.partial(_call, own)
            )
        return self.fused.__get__(instance, owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return _InClass, (self.fused,)

    def _of_object(self, instance: Callable[[], Any]) -> Fused:
        function = self.fused._function

        def body(*args: Any, **kwargs: Any) -> Any:
            return function(instance(), *args, **kwargs)

        vars(body)["__signature__"] = inspect.signature(types.MethodType(function, instance()))
        body.__name__ = self.fused._name
        return Fused(body, self.fused._options)

    def _traced_parts(self) -> list[object]:
        return [self.fused]


@overload
def fuse(function: Callable[..., Any], /, **options: Any) -> Fused: ...
@overload
def fuse(**options: Any) -> Callable[[Callable[..., Any]], Fused]: ...
@dynamo.untraced
def fuse(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Makes a function, or a method, run as one graph, fused where cuDNN can fuse it.

    The body runs once for each signature. Arrays and floats among the arguments are run-time values; ints, bools,
    strings, None and other hashable objects are part of the signature; tuples, lists and dicts nest. A closed-over
    array is held by reference. If a variable or an attribute that the body reads has changed, it is traced again.

    The result also takes `out=`. `options` are those of `cudnn_cy.options` but `stream`, and take precedence over it.
    """
    options = checked("fuse", options)
    if function is None:
        return functools.partial(fuse, **options)
    if not callable(function):
        raise TypeError(f"fuse: expected a function, not {type(function).__name__}.")
    if isinstance(function, Fused):
        return Fused(function._function, function._options | options)
    return Fused(function, options)


@pickling.rebuilds("fused function")
def _rebuilt(description: pickling.Plain) -> Fused:
    function = description["function"]
    function = function._function if description["is_wrapper"] else function
    made = Fused(function, checked("fuse", description["options"]))
    if hasattr(function, "__qualname__"):
        made.__qualname__ = function.__qualname__.removesuffix(".__wrapped__")
    named = made._by_name()
    is_same = isinstance(named, Fused) and named._function is function and named._options == made._options
    return cast(Fused, named) if is_same else made
