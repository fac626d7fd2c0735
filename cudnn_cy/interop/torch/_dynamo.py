"""How Dynamo sees one of our functions: as one opaque call, whose state it guards and whose tensors it passes in."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch._dynamo.variables import NumpyNdarrayVariable, UserDefinedObjectVariable

from cudnn_cy._core import stand_ins
from cudnn_cy._tracing import dynamo, nests
from cudnn_cy._tracing.guards import Guards, Reading
from cudnn_cy._tracing.reach import Reach, has_run
from cudnn_cy._tracing.recording import Recording
from cudnn_cy._tracing.signature import SETTINGS
from cudnn_cy._tracing.staleness import guard_of
from cudnn_cy._tracing.torch_origins import storage_of

MOST_STATES = 4  # of one function, such as training and evaluating
_serials = itertools.count()
_views: weakref.WeakValueDictionary[str, _View] = weakref.WeakValueDictionary()  # by their token
_faces: dict[int, Callable[..., Any]] = {}
_running: ContextVar[tuple[_View, dict[int, Any]] | None] = ContextVar("cudnn_cy.dynamo", default=None)


class _View:
    """What a function can reach, in one state. Dynamo guards the token, and so compiles once for each."""

    def __init__(self, function: Callable[[], Any]) -> None:
        reach = Reach([function()])
        guards = reach.ledger.read_guards()
        self.function, self.token = function, f"{function()._name} {next(_serials)}"
        self.conditions: list[Callable[[], bool]] = [Guards(self.token, guards)]
        self.waiting = set(reach.waiting)  # the ids of the code that it has not followed
        self.form: tuple[Any, ...] = ()  # of the last results
        self.arrays = list(filter(_is_shared, reach.arrays))
        self.tensors = list(map(as_tensor, self.arrays))
        self.holders = {*reach.objects, *(id(guard.holder) for guard in guards)}
        self.names = reach.words.names | {guard.key or guard.label for guard in guards}
        self.computes_names = bool(reach.words.fragments)
        _views[self.token] = self

    def is_being_changed(self) -> bool:
        """Whether the traced code has written to what it reaches."""
        if not (effects := dynamo.side_effects()):
            return False
        owners = {id(variable): key for key, variable in effects.id_to_variable.items()}
        for variable, written in effects.store_attr_mutations.items():
            names = {*written, getattr(variable, "local_name", "")}  # the second is a cell's
            is_reached = owners.get(id(variable)) in self.holders
            is_apart = isinstance(variable, UserDefinedObjectVariable) and id(variable) in owners and not is_reached
            is_named = names & self.names or (is_reached and self.computes_names)
            if variable.source is not None and is_named and not is_apart:
                return True
        if any(isinstance(array, np.ndarray) for array in self.arrays):  # Dynamo has tensors of its own for these
            inputs = effects.output_graph_weakref().input_source_to_var.values()
            if any(x.proxy.node.meta["example_value"]._version for x in inputs if type(x) is NumpyNdarrayVariable):
                return True

        def is_changed(variable: Any) -> bool:
            if variable in effects.store_attr_mutations:
                return "cell_contents" in effects.store_attr_mutations[variable]
            is_swapped = variable in effects.ignore_mutation_on_these_variables  # by torch.func.functional_call
            return is_swapped or bool(variable.mutation_type and effects.is_modified(variable))

        return any(is_changed(effects.id_to_variable[key]) for key in self.holders & effects.id_to_variable.keys())


def _current(function: Callable[[], Any], views: collections.deque[_View]) -> tuple[str, list[Any]]:
    view = next((each for each in views if all(condition() for condition in each.conditions)), None)
    if view is None:
        views.appendleft(view := _View(function))
    return f"{view.token}/{hash(SETTINGS.get().policy)}", view.tensors


def _view_of(token: str) -> _View:
    return _views[token.rpartition("/")[0]]


def _is_shared(array: Any) -> bool:
    """Whether a tensor can have its memory."""
    return not isinstance(array, np.ndarray) or (array.dtype.kind in "biuf" and min(array.strides, default=0) >= 0)


def as_tensor(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        return array
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array if _is_shared(array) else array.copy())
    return torch.from_dlpack(array)


def face_of(function: Any) -> Callable[..., Any]:
    """The Python function that Dynamo traces in place of `function`."""
    if (key := id(function)) not in _faces:
        torch._dynamo.allow_in_graph(opaque)
        torch._dynamo.assume_constant_result(_last_form)
        held = weakref.ref(function, functools.partial(_faces.pop, key))
        views = collections.deque[_View](maxlen=MOST_STATES)
        state = Reading(torch._dynamo.disable(lambda: _current(held, views)))

        def face(*args: Any, **kwargs: Any) -> Any:
            token, tensors = state.value
            results = opaque(token, tensors, args, kwargs)
            return _rebuilt(_last_form(token), results)

        _faces[key] = face
    return _faces[key]


def opaque(token: str, tensors: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo puts it into its graph. It runs on fake tensors, and with the backend "eager" on real ones."""

    def known(leaf: Any) -> Any:
        kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
        return kinds[type(leaf)](leaf) if type(leaf) in kinds else leaf

    view, (args, kwargs) = _view_of(token), nests.map_leaves(known, (args, kwargs))
    if view.is_being_changed():
        torch._dynamo.exc.unimplemented(
            gb_type="A fused function reads what the compiled code has written",
            context=token,
            explanation="Dynamo makes such a write only after its graph, so the function would read the old value.",
            hints=["Pass the value to the function as an argument."],
        )
    if stand_ins.is_recording(torch):  # the body sees real tensors where it closes over them
        with torch.utils._python_dispatch._disable_current_modes():
            view.function()._learn(args, kwargs)
    running = _running.set((view, dict(zip(map(id, view.arrays), tensors, strict=True))))
    try:
        results: list[Any] = []
        view.form = _form(view.function()(*args, **kwargs), results)
        return results
    finally:
        _running.reset(running)


def _form(nest: Any, tensors: list[Any]) -> tuple[Any, ...]:
    """How results nest, which an opaque call cannot return. Their tensors are added to the list."""
    if isinstance(nest, torch.Tensor):
        tensors.append(nest)
        return "tensor", len(tensors) - 1
    if isinstance(nest, dict):
        return "dict", tuple(nest), _form(list(nest.values()), tensors)
    if isinstance(nest, tuple | list):
        return type(nest).__name__, getattr(nest, "_fields", ()), tuple(_form(item, tensors) for item in nest)
    return "value", nest


def _last_form(token: str) -> Any:
    """If the trace has run code that the view did not follow, Dynamo starts again with a view that does."""
    view = _view_of(token)
    if any(code in has_run for code in view.waiting):
        view.conditions.append(lambda: False)
        raise torch._dynamo.exc.RestartAnalysis(restart_reason="a fused function reaches more than was known")
    return view.form


def _rebuilt(form: Any, tensors: Any) -> Any:
    if form[0] in ("tensor", "value"):
        return tensors[form[1]] if form[0] == "tensor" else form[1]
    if form[0] == "dict":
        return dict(zip(form[1], _rebuilt(form[2], tensors), strict=True))
    items = [_rebuilt(item, tensors) for item in form[2]]
    if form[1]:
        return collections.namedtuple(form[0], form[1])(*items)
    return items if form[0] == "list" else tuple(items)


def closed_over(recording: Recording) -> dict[int, Any]:
    """The tensors that stand for its closed-over arrays, by their ids."""
    view, given = _running.get() or (None, {})
    if view is not None and stand_ins.is_recording(torch):
        if not all(condition() for condition in recording.conditions):
            raise ValueError(
                f"{recording.name}: it reads state that no guard can hold still, so torch.compile cannot keep its "
                "trace. The logger cudnn_cy names that state at the level DEBUG; pass its value as an argument."
            )
        view.conditions += (each for each in recording.conditions if each not in view.conditions)

    def found(array: Any) -> Any:
        if id(array) in given:
            return given[id(array)]
        if recording.tracks.get(id(array)):  # it is taken anew, so that autograd sees it
            return _placed_as(array, given.get(id(array._base), array._base))
        if view is not None:
            return _derived(array, view, given)
        return array.detach() if id(array) in recording.tracks else as_tensor(array)

    return {id(array): found(array) for array in recording.closed}


def _placed_as(array: Any, base: Any) -> Any:
    return base.as_strided(array.shape, array.stride(), array.storage_offset())


def _derived(array: Any, view: _View, given: dict[int, Any]) -> Any:
    """Of an array that Dynamo does not pass in: an alias of one that it does, or else a constant of its graph."""
    if isinstance(array, np.ndarray):
        if stand_ins.is_recording(torch):
            view.conditions.append(guard_of(array).holds)
        return torch.tensor(array.copy())
    with torch.utils._python_dispatch._disable_current_modes():
        tensor = as_tensor(array)
    for other in view.arrays:
        if isinstance(other, torch.Tensor) and (storage_of(other), other.dtype) == (storage_of(tensor), tensor.dtype):
            return _placed_as(tensor, given[id(other)].detach())
    return torch.ops.aten.lift_fresh_copy.default(tensor)
