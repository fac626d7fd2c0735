"""Graphs that are built one operation at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex, cast

from cudnn_cy._api.plan import Operand, Plan
from cudnn_cy._api.spec import Spec
from cudnn_cy._api.tensor import Tensor
from cudnn_cy._tracing.dispatch import Ref
from cudnn_cy._tracing.functions import Arguments, Keywords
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
        names = list(self._inputs)

        def bind(args: Arguments, kwargs: Keywords) -> Mapping[str, Any]:
            if len(args) > len(names):
                raise TypeError(f"Graph: the plan takes {len(names)} inputs, {names}, not {len(args)}.")
            given = dict(zip(names, args, strict=False))
            if twice := [name for name in kwargs if name in given]:
                raise TypeError(f"Graph: the input {twice[0]!r} is given by position and by name.")
            return given | kwargs

        return Plan(recording, dict(self._inputs), bind, dict(self._operands), (), target)

    def __repr__(self) -> str:
        return f"<Graph with the inputs {list(self._inputs)} and {len(self._outputs)} outputs>"
