"""What all layers share: their arrays and children, their modes, and running as one compiled graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, SupportsIndex

import numpy as np

from cudnn_cy._api.array import DeviceArray
from cudnn_cy._api.fuse import Fused, fuse
from cudnn_cy._api.plan import Plan
from cudnn_cy._core import dtypes, inspection, pickling
from cudnn_cy._tracing import Traced, dynamo, nests
from cudnn_cy._tracing.functions import Arguments, Keywords
from cudnn_cy._tracing.trace import Trace, active_trace, trace_of
from cudnn_cy._tracing.vjp import vjp
from cudnn_cy.layers import _frozen, _summary
from cudnn_cy.layers._stored import Stored, clock, owned_copy

_FORMAT_KEY = ".format"  # in a pickled state; no identifier, so that it is no attribute of a subclass


@dataclasses.dataclass
class _Survey:
    """All that the graph of a layer depends on, besides its inputs."""

    key: tuple[object, ...]
    layers: frozenset[int]  # the ids of the layer and of those within it
    live: list[Stored]  # the arrays that are not frozen, which the graph reads where they are
    time: int
    function: Fused | None = None


class _Scope(NamedTuple):
    """The layers that are being traced, and what stands for their arrays."""

    layers: frozenset[int] = frozenset()
    operands: Mapping[Stored, Any] = {}
    observer: Callable[[Layer, Any], None] | None = None


_scope = ContextVar("cudnn_cy.layers", default=_Scope())  # noqa: B039 (it is never modified)
_for_dynamo = dynamo.PerObject(lambda layer: fuse(lambda *args, **kwargs: layer()(*args, **kwargs)))
_call_untraced = dynamo.untraced(lambda layer, /, *args, **kwargs: layer(*args, **kwargs))


class Layer:
    """A function with arrays of its own. Calling it runs `forward` as one graph, compiled once for each signature.

    A subclass calls `super().__init__()`, adds its arrays with `register_parameter` and `register_buffer`, assigns the
    layers within it to attributes, and defines `forward`. A layer starts in training mode, as in PyTorch.
    """

    training: bool
    _arrays: dict[str, Stored | None]
    _children: dict[str, Layer]
    _surveys: dict[bool, _Survey]  # the latest in each mode
    _version: int
    _trainable: dict[str, bool]  # also of the arrays that are None
    _is_frozen = False
    _optional: tuple[str, ...] = ()  # the arrays that a state dict may lack

    def __init__(self) -> None:
        vars(self).update(training=True, _arrays={}, _trainable={}, _children={}, _surveys={}, _version=clock.tick())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The computation. It is traced as the body of a fused function is, and reads its arrays as attributes."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward.")

    # Arrays and children

    def register_parameter(self, name: str, array: Any) -> None:
        """Adds a copy of `array`, or None, as an attribute that has a gradient."""
        self._register(name, array, trainable=True)

    def register_buffer(self, name: str, array: Any) -> None:
        """Adds a copy of `array`, or None, as an attribute that is in the state dict but has no gradient."""
        self._register(name, array, trainable=False)

    def _register(self, name: str, array: Any, trainable: bool) -> None:
        if name not in self._arrays:
            self._check_name(name)
        what = f"{type(self).__name__}: {name}"
        self._refuse_if_frozen(what, [self])
        self._trainable[name] = trainable
        self._replace(name, None if array is None else Stored(owned_copy(array, what), trainable))

    @staticmethod
    def _refuse_if_frozen(what: str, layers: Iterable[Layer]) -> None:
        if any(layer._is_frozen for layer in layers):
            raise ValueError(
                f"{what}: the layer is frozen. Change the layer that it was made of, and freeze that again."
            )

    def _traced_parts(self) -> list[object]:
        settings = [value for name, value in vars(self).items() if callable(value) or name in ("_args", "_kwargs")]
        return [*self._children.values(), *settings, *(stored.array for stored in self._arrays.values() if stored)]

    def _replace(self, name: str, stored: Stored | None) -> None:
        if (old := self._arrays.get(name)) is not None:
            old.replaced = True
        self._arrays[name] = stored
        self._changed()

    def _check_name(self, name: object) -> None:
        kind = type(self).__name__
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"{kind}: a name must be a string that is not empty and has no dot, not {name!r}.")
        if name in vars(self) or name in self._children or hasattr(type(self), name):
            raise ValueError(f"{kind}: the name {name!r} is taken.")

    def _changed(self) -> None:
        vars(self)["_version"] = clock.tick()

    def __getattr__(self, name: str) -> Any:
        own = vars(self)
        if name in own.get("_children", ()):
            return self._children[name]
        if name not in own.get("_arrays", ()):
            hint = "" if "_arrays" in own else ". Call super().__init__() first"
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint}")
        stored, scope = self._arrays[name], _scope.get()
        if stored is None:
            return None
        if stored in scope.operands:
            return scope.operands[stored]
        return stored.operand if id(self) in scope.layers else _lend([stored])[0]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._arrays:
            stored = self._arrays[name]
            trace = active_trace()
            if stored is not None and trace is not None and isinstance(value, Traced):
                if value is not trace.lift(getattr(self, name)):  # `layer.weight -= step` assigns what it wrote to
                    raise TypeError(f"{type(self).__name__}: inside a graph, {name} can only be written in place.")
            elif stored is None or value is not stored.operand:
                self._register(name, value, self._trainable[name])
        elif name == "training":
            if not isinstance(value, bool):
                raise TypeError(f"{type(self).__name__}: the mode must be True or False, not {value!r}.")
            if value != self.training:
                if self._is_frozen:
                    raise ValueError(f"{type(self).__name__}: a frozen layer cannot train.")
                vars(self)[name] = value
                clock.tick()
        elif isinstance(value, Layer):
            if name not in self._children:
                if name in vars(self) and vars(self)[name] is None:
                    del vars(self)[name]
                self._check_name(name)
            if any(layer is self for _, layer in value.named_layers()):
                raise ValueError(f"{type(self).__name__}: a layer cannot be within itself.")
            self._children[name] = value
            self._changed()
        elif name in self._children and value is not None:
            raise TypeError(f"{type(self).__name__}: {name} must be a layer, not {type(value).__name__}.")
        else:
            self._children.pop(name, None)
            super().__setattr__(name, value)
            self._changed()

    def __delattr__(self, name: str) -> None:
        if name in self._arrays:
            self._replace(name, None)
            del self._arrays[name], self._trainable[name]
        elif self._children.pop(name, None) is None:
            super().__delattr__(name)
        self._changed()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        name = type(self).__name__
        if _public_class(name) is not type(self):  # the caller's own
            return super().__reduce_ex__(protocol)
        return *pickling.reduced("layer", name=name), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_surveys", "_version")}
        return state | {_FORMAT_KEY: pickling.FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        # The __getstate__ of a caller's own class may leave the number out.
        unstated = None if _public_class(type(self).__name__) is type(self) else pickling.FORMAT
        pickling.check_format(state.pop(_FORMAT_KEY, unstated), type(self).__name__)
        vars(self).update(state, _surveys={}, _version=clock.tick())
        vars(self).update({name: dict(state[name]) for name in ("_arrays", "_trainable", "_children")})

    def named_layers(self) -> Iterator[tuple[str, Layer]]:
        """This layer, named "", and all within it, with dotted names."""
        yield "", self
        for name, child in self._children.items():
            for inner, layer in child.named_layers():
                yield f"{name}.{inner}" if inner else name, layer

    def _named_arrays(self) -> Iterator[tuple[str, Layer, Stored]]:
        for path, layer in self.named_layers():
            for name, stored in layer._arrays.items():
                if stored is not None:
                    yield f"{path}.{name}" if path else name, layer, stored

    def _distinct(self, trainable: bool) -> dict[str, Stored]:
        """A layer that is used twice counts under its first name."""
        names: dict[Stored, str] = {}
        for name, _, stored in self._named_arrays():
            if stored.trainable == trainable:
                names.setdefault(stored, name)
        return {name: stored for stored, name in names.items()}

    def named_parameters(self) -> list[tuple[str, Any]]:
        """The parameters themselves, not copies, with their names in the state dict."""
        parameters = self._distinct(trainable=True)
        return list(zip(parameters, _lend(list(parameters.values())), strict=True))

    def parameters(self) -> list[Any]:
        """The parameters themselves, not copies, in the order of their gradients."""
        return [array for _, array in self.named_parameters()]

    def state_dict(self) -> dict[str, Any]:
        """Copies of the parameters and buffers, under PyTorch's keys."""
        return {name: stored.copy() for name, _, stored in self._named_arrays()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> tuple[list[str], list[str]]:
        """Copies arrays of any library, on the host or the GPU, into the layer's, converting them to its dtypes.

        Returns the missing and the unexpected keys; with `strict` there must be none. If it raises, nothing changed.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict: expected a mapping of names to arrays, not {type(state_dict).__name__}.")
        if active_trace() is not None:
            raise ValueError("load_state_dict: it cannot be part of a graph. Call it outside the fused function.")
        own = {name: (layer, stored) for name, layer, stored in self._named_arrays()}
        self._refuse_if_frozen("load_state_dict", (layer for layer, _ in own.values()))
        absent = [name for name in own if name not in state_dict]
        missing = [name for name in absent if name.rpartition(".")[2] not in own[name][0]._optional]
        unexpected = [name for name in state_dict if name not in own]
        if strict and (missing or unexpected):
            faults = [
                f"{kind} keys {keys}" for kind, keys in (("missing", missing), ("unexpected", unexpected)) if keys
            ]
            raise ValueError(f"load_state_dict: {'; '.join(faults)}.")
        ready = [
            (stored, stored.prepare(state_dict[name], f"load_state_dict: {name}"))
            for name, (_, stored) in own.items()
            if name in state_dict
        ]
        for stored, array in ready:
            stored.overwrite(array)
        return missing, unexpected

    def to(self, dtype: Any) -> Self:
        """Replaces the floating-point arrays of the layer by arrays of `dtype`."""
        dtype = dtypes.canonical(dtype)
        if not dtypes.is_floating(dtype):
            raise TypeError(f"to: dtype must be a floating-point type, not {dtype}.")
        self._refuse_if_frozen("to", (layer for _, layer, _ in self._named_arrays()))
        for _, layer in self.named_layers():
            for name, stored in layer._arrays.items():
                if stored is not None and stored.dtype != dtype and dtypes.is_floating(stored.dtype):
                    layer._replace(name, Stored(owned_copy(stored.array, name, dtype), stored.trainable))
        return self

    def train(self, mode: bool = True) -> Self:
        """Sets the mode of this layer and of all within it. Frozen ones within it stay in eval mode."""
        self.training = mode
        for _, layer in self.named_layers():
            layer.training = mode and not layer._is_frozen
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def freeze(self) -> Self:
        """A copy in eval mode whose arrays are snapshots. They fold into each other, and cannot be changed."""
        return typing.cast(Self, _frozen.copy_of(self))

    # Running

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the layer, or adds it to the graph that is being traced. It also takes `out=`."""
        if dynamo.is_tracing():
            own = _for_dynamo.of(self)
            return _call_untraced(self, *args, **kwargs) if own is None else own(*args, **kwargs)
        out = kwargs.pop("out", None)
        trace = _trace_of((args, kwargs))
        if trace is not None:
            with trace.active():
                results = self._traced(trace, args, kwargs)
                return results if out is None else trace.store_results(results, out, type(self).__name__)
        survey = self._survey()
        if survey.function is None:
            survey.function = self._fused(survey.layers, survey.live)
        results = survey.function(args, kwargs, [stored.array for stored in survey.live], out=out)
        return _on_host(results) if survey.live and _is_on_host((args, kwargs, out)) else results

    def _survey(self) -> _Survey:
        last = self._surveys.get(self.training)
        if last is not None and last.time == clock.now:
            return last
        time, layers = clock.now, [layer for _, layer in self.named_layers()]
        arrays = list({each: None for layer in layers for each in layer._arrays.values() if each is not None})
        key = (*((layer._version, layer.training) for layer in layers), *(stored.serial for stored in arrays))
        if last is None or last.key != key:
            live = [stored for stored in arrays if stored.frozen is None]
            last = self._surveys[self.training] = _Survey(key, frozenset(map(id, layers)), live, time)
        last.time = time
        return last

    def _fused(self, layers: frozenset[int], live: list[Stored]) -> Fused:
        # The arrays are arguments, and the layer is held weakly, so that the cached graphs keep neither.
        reference = weakref.ref(self)

        def run(args: Arguments, kwargs: Keywords, parameters: list[Any]) -> Any:
            with _tracing(layers, dict(zip(live, parameters, strict=True))):
                return typing.cast(Layer, reference()).forward(*args, **kwargs)

        run.__name__ = type(self).__name__
        return fuse(run)

    def _traced(self, trace: Trace, args: Arguments, kwargs: Keywords, given: Mapping[Stored, Any] = {}) -> Any:
        scope = _scope.get()
        layers, operands = scope.layers, dict(given)
        if id(self) not in scope.layers:
            survey = self._survey()
            trace.conditions.append(functools.partial(_is_unchanged, weakref.ref(self), survey.key))
            layers = survey.layers
            operands = {each: each.array for each in survey.live if each not in scope.operands} | operands
        args, kwargs = nests.map_leaves(trace.lift, (args, kwargs))
        with _tracing(layers, operands) if operands or layers is not scope.layers else contextlib.nullcontext():
            results = self.forward(*args, **kwargs)
        if scope.observer is not None:
            scope.observer(self, results)
        return results

    def vjp(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
        """Runs the layer, and returns its result and its pullback, as `cudnn_cy.vjp` does.

        The pullback gives the gradient of each positional argument, and then a dict with those of the parameters:
        `dx, gradients = pullback(dy)`. It must be called before the parameters are changed.
        """
        bound = _scope.get().operands
        parameters, buffers = (
            {name: bound.get(stored, stored.operand) for name, stored in self._distinct(kind).items()}
            for kind in (True, False)
        )
        results, pullback = vjp(self._with, *args, parameters, kwargs=kwargs, buffers=buffers, mode=self.training)
        if _trace_of((args, kwargs)) is None and _is_on_host((args, kwargs)):
            return _on_host(results), lambda *cotangents: _on_host(pullback(*cotangents))
        return results, pullback

    def _with(self, /, *args: Any, kwargs: Keywords, buffers: Keywords, mode: bool) -> Any:
        """The layer as a function of its parameters, which come last. `mode` gives each mode a signature of its own."""
        given = {stored: args[-1][name] for name, stored in self._distinct(trainable=True).items()}
        given |= {stored: buffers[name] for name, stored in self._distinct(trainable=False).items()}
        return self._traced(trace_of(()), args[:-1], kwargs, given)

    def compile(self, /, *args: Any, target: Any = None, **kwargs: Any) -> Plan:
        """The Plan for these inputs, which are arrays or Specs. Keywords are as for a fused function's `compile`.

        A plan keeps the layer as it is now. It has snapshots of the arrays of layers in eval mode, and reads and
        updates the arrays themselves of those in training mode.
        """
        return self._compile(args, kwargs, target)

    def _compile(
        self, args: Arguments, kwargs: Keywords, target: Any, observer: Callable[[Layer, Any], None] | None = None
    ) -> Plan:
        @functools.wraps(self.forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            operands = {each: each.operand if layer.training else each.snapshot() for _, layer, each in arrays}
            with _tracing(layers, operands, observer):
                return self._traced(trace_of(()), args, kwargs)

        layers, arrays = self._survey().layers, list(self._named_arrays())
        run.__name__ = type(self).__name__
        return fuse(run).compile(*args, target=target, **kwargs)

    def summary(self, /, *args: Any, target: Any = None, **kwargs: Any) -> str:
        """A table of the layers and their parameters. Given what `compile` takes, it has their results, too."""
        results: dict[int, list[Any]] = {}

        def observe(layer: Layer, result: Any) -> None:
            results.setdefault(id(layer), []).append(result)

        plan = self._compile(args, kwargs, target, observe) if args or kwargs else None
        rows = [
            _summary.Row(
                name,
                f"{type(layer).__name__}({layer._settings()})",
                results[id(layer)].pop(0) if results.get(id(layer)) else None,
                [stored.shape for stored in layer._distinct(trainable=True).values()],
            )
            for name, layer in self.named_layers()
        ]
        return _summary.table(rows, self.training, plan)

    def _settings(self) -> str:
        arrays = [f"{name}={each.shape}" for name, each in self._arrays.items() if each is not None][:1]
        plain = {name: value for name, value in vars(self).items() if not name.startswith("_") and name != "training"}
        shown = [
            f"{name}={getattr(value, '__name__', None) or repr(value)}"
            for name, value in plain.items()
            if value is not None and not inspection.is_array(value)
        ]
        return ", ".join([*arrays, *shown])

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}".replace("\n", "\n  ") for name, child in self._children.items()]
        inside = "".join(f"\n  {line}" for line in lines) + "\n" * bool(lines)
        return f"{type(self).__name__}({self._settings()}{inside})"


def _public_class(name: str) -> type[Layer] | None:
    layers = importlib.import_module("cudnn_cy.layers")  # which is built on this module
    return getattr(layers, name) if name in layers.__all__ else None


@pickling.rebuilds("layer")
def _rebuilt(description: pickling.Plain) -> Layer:
    if (kind := _public_class(description["name"])) is None:
        raise ValueError(f"The pickle has a layer {description['name']!r}, which this release lacks. Upgrade cudnn-cy.")
    return object.__new__(kind)


@contextlib.contextmanager
def _tracing(
    layers: frozenset[int], operands: Mapping[Stored, Any], observer: Callable[[Layer, Any], None] | None = None
) -> Iterator[None]:
    outer, trace = _scope.get(), trace_of(())
    lifted = {stored: trace.lift(operand) for stored, operand in operands.items()}
    token = _scope.set(_Scope(outer.layers | layers, {**outer.operands, **lifted}, observer or outer.observer))
    try:
        yield
    finally:
        _scope.reset(token)


def _lend(arrays: list[Stored]) -> list[Any]:
    """A fused function that gets arrays from a layer is traced again once the layer has others."""
    if (trace := active_trace()) is not None:
        trace.conditions.append(lambda: not any(stored.replaced for stored in arrays))
    return [stored.operand for stored in arrays]


def _is_unchanged(reference: weakref.ref[Layer], key: tuple[object, ...]) -> bool:
    layer = reference()
    return layer is None or layer._survey().key == key


def _trace_of(arguments: Any) -> Trace | None:
    trace = active_trace()
    if trace is None and any(isinstance(leaf, Traced) and leaf.trace for leaf in nests.leaves(arguments)):
        return trace_of(arguments)
    return trace


def _is_on_host(arguments: Any) -> bool:
    """Whether the caller's own arrays are all NumPy's. The results are then too, although the layer's are not."""
    arrays = [leaf for leaf in nests.leaves(arguments) if inspection.is_array(leaf)]
    return bool(arrays) and all(isinstance(array, np.ndarray) for array in arrays)


def _on_host(results: Any) -> Any:
    return nests.map_leaves(lambda leaf: leaf.numpy() if isinstance(leaf, DeviceArray) else leaf, results)
