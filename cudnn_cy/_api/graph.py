"""Graphs that are built one operation at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, SupportsIndex, cast

from cudnn_cy._api.binders import ByName
from cudnn_cy._api.operand import Operand
from cudnn_cy._api.plan import Plan
from cudnn_cy._api.spec import Spec
from cudnn_cy._api.tensor import Tensor
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._core import pickling
from cudnn_cy._tracing import portable
from cudnn_cy._tracing.dispatch import Ref
from cudnn_cy._tracing.options import checked
from cudnn_cy._tracing.signature import SETTINGS
from cudnn_cy._tracing.trace import OpenTrace, Traced, new_tensor


class Graph:
    """A graph built explicitly: declare inputs, apply operations to them, name the outputs, and compile."""

    __module__ = "cudnn_cy"

    def __init__(self) -> None:
        self._trace = OpenTrace("Graph")
        self._inputs: dict[str, Ref] = {}
        self._operands: dict[int, Operand] = {}
        self._outputs: list[Traced] = []

    def input(
        self,
        name: str,
        shape: Spec | SupportsIndex | Iterable[SupportsIndex],
        dtype: Any = None,
        layout: str | None = None,
        strides: Iterable[SupportsIndex] | None = None,
    ) -> Tensor:
        """Adds an input, described by a Spec or by its arguments. The plan takes it by position or by `name`."""
        if not isinstance(name, str):
            raise TypeError(f"Graph.input: name must be a str, not {type(name).__name__}.")
        if name in self._inputs:
            raise ValueError(f"Graph.input: there already is an input {name!r}.")
        if isinstance(shape, Spec) and not (dtype is None and layout is None and strides is None):
            raise TypeError("Graph.input: a Spec already has a dtype and a layout.")
        spec = shape if isinstance(shape, Spec) else Spec(shape, dtype, layout, strides)
        slot = len(self._trace.inputs)
        self._inputs[name], self._operands[slot] = Ref(slot), Operand(spec)
        return cast(Tensor, self._trace.input(spec.shape, spec.dtype, name))

    def output(self, *tensors: Tensor) -> None:
        """Adds outputs, as they are now. The plan returns one array if there is one in all, and otherwise a tuple."""
        for tensor in tensors:
            if not isinstance(tensor, Traced):
                raise TypeError(f"Graph.output: expected a tensor of this graph, not {type(tensor).__name__}.")
        self._outputs += [new_tensor(self._trace.read(self._trace.lift(tensor)), self._trace) for tensor in tensors]

    def compile(self, target: Any = None, **options: Any) -> Plan:
        """The Plan of the graph so far. `target` and `options` are as for a fused function."""
        policy = dataclasses.replace(SETTINGS.get().policy, **checked("compile", options))
        recording = self._trace.record(self._outputs[0] if len(self._outputs) == 1 else tuple(self._outputs), policy)
        if not recording.program.results:
            raise ValueError("Graph.compile: the graph has no output. Add one with output().")
        return Plan(recording, dict(self._inputs), ByName(list(self._inputs)), dict(self._operands), (), target)

    def __copy__(self) -> Graph:
        alias = type(self).__new__(type(self))
        vars(alias).update(vars(self))
        return alias

    def __reduce__(self) -> tuple[Any, ...]:
        recording = self._trace.record(tuple(self._outputs), Policy())
        fields = {
            "recording": portable.describe(recording, self._closed_slots(len(recording.program.inputs))),
            "inputs": [(name, ref.index, self._operands[ref.index].describe()) for name, ref in self._inputs.items()],
            "restrictions": self._trace.restrictions,
        }
        return *pickling.reduced("graph", **fields, subclass=type(self)), self._own_state() or None

    def _own_state(self) -> dict[str, Any]:
        """What a subclass has added."""
        ours = vars(Graph())
        return {name: value for name, value in vars(self).items() if name not in ours}

    def _closed_slots(self, count: int) -> tuple[int, ...]:
        return tuple(slot for slot in range(count) if slot not in self._operands)

    def __repr__(self) -> str:
        return f"<Graph with the inputs {list(self._inputs)} and {len(self._outputs)} outputs>"


@pickling.rebuilds("graph")
def _rebuilt(description: pickling.Plain) -> Graph:
    graph: Graph = object.__new__(description["subclass"])
    Graph.__init__(graph)
    recording = portable.restore(description["recording"])
    for name, slot, operand in description["inputs"]:
        graph._inputs[name], graph._operands[slot] = Ref(slot), Operand.restore(operand)
    graph._trace.resume(recording, graph._closed_slots(len(recording.program.inputs)))
    graph._trace.restrictions = list(description["restrictions"])
    graph._outputs = [new_tensor(value, graph._trace) for value in recording.program.outputs]
    return graph
