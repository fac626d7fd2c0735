"""One of our graphs, as PyTorch's graph calls it."""

from __future__ import annotations

import dataclasses
import logging
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from cudnn_cy._api.fuse import Fused
from cudnn_cy._compiler.passes.orders import Orders
from cudnn_cy._compiler.places import Buffer, Place, allocated
from cudnn_cy._ir.graph import Program, Value
from cudnn_cy._ir.views import ARRANGE, arrange
from cudnn_cy._tracing.constants import constant
from cudnn_cy._tracing.functions import Arguments, Keywords
from cudnn_cy._tracing.recording import Recording, normal_strides
from cudnn_cy._tracing.trace import Traced, new_tensor, trace_of
from cudnn_cy.bindings import NotSupportedError
from cudnn_cy.interop.torch import _script, _switches
from cudnn_cy.interop.torch._partition import STORE
from cudnn_cy.interop.torch._strides import Expected, dense_layout
from cudnn_cy.interop.torch._translation import translate, value_of

_logger = logging.getLogger("cudnn_cy.torch")


class Graph(Fused):
    """Its function arranges the results that must have a certain layout."""

    _runs_callers_code = False

    def _record(self, args: Arguments, kwargs: Keywords) -> Recording:
        """An arrangement costs a copy after a library's call, so it stays only where it changes the layout."""
        recording = super()._record(args, kwargs)
        natural = natural_orders(recording.program, [x.stride() for x in args if isinstance(x, torch.Tensor)])

        def plain(y: Value) -> Value:
            x = y.node.inputs[0] if y.op is ARRANGE else y
            return x if allocated(y, natural[x].order).is_dense(natural[y].order) else y

        outputs = tuple(map(plain, recording.program.outputs))
        return dataclasses.replace(recording, program=dataclasses.replace(recording.program, outputs=outputs))


def natural_orders(program: Program, strides: Sequence[Sequence[int]]) -> Orders:
    """Those in which the program returns its results, for inputs of these strides."""
    places = {
        x: Place(Buffer("input"), x.shape, normal_strides(x.shape, own), x.dtype)
        for x, own in zip(program.inputs, strides, strict=True)
    }
    return Orders(places | {x: Place(Buffer("scalar"), (), (), "float64") for x in program.scalars})


class Snapshots:
    """The constants of `freeze`. They go by the tensor, since modules of one class share their compiled code."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Any, weakref.ref[Any]]] = {}

    def of(self, tensor: Any) -> Any:
        found, key = self._found, id(tensor)
        if key not in found:
            found[key] = constant(tensor.detach()), weakref.ref(tensor, lambda _: found.pop(key, None))
        return found[key][0]


class Segment:
    """`nodes` compute `outputs` from `inputs`. Those in `free` may have any layout; those in `frozen` are constants."""

    def __init__(
        self,
        name: str,
        device: Any,
        inputs: Sequence[Any],
        nodes: Sequence[Any],
        outputs: Sequence[Any],
        free: Collection[Any],
        frozen: Collection[Any],
        options: dict[str, Any],
    ) -> None:
        self.__name__, self._device, self._options = name, device, options
        self._inputs, self._nodes, self._outputs = inputs, nodes, outputs
        self._instructions, refs = translate(inputs, [node for node in nodes if node.target is not STORE])
        self._stores = [(refs[node.args[0]], refs[node.args[1]]) for node in nodes if node.target is STORE]
        self._results = [refs[node] for node in outputs]
        self._layouts = {
            index: Expected(value_of(node))
            for index, node in enumerate(outputs)
            if node not in free and isinstance(value_of(node), torch.Tensor)
        }
        self._frozen, self._snapshots = frozen, Snapshots()
        self._constants = [(index, node) for index, node in enumerate(inputs) if node in frozen]
        self._has_tensor = any(isinstance(value_of(node), torch.Tensor) and node not in frozen for node in inputs)
        self._families = sorted(set(filter(None, map(_switches.tf32_family, nodes))))
        self._graphs: dict[tuple[bool, bool], Callable[..., Any]] = {}
        self._refused: set[tuple[Any, ...]] = set()  # the sizes at which the compiler has refused it

    def __call__(self, *args: Any) -> Sequence[Any]:
        if self._refused and _sizes(args) in self._refused:
            return self._in_pytorch(args)
        switches = _switches.allows_tf32(self._families), _switches.is_deterministic()
        graph = self._graphs.get(switches) or self._new_graph(switches)
        operands = list(args)
        for index, node in self._constants:
            if node in self._frozen:  # it may have turned out to be state
                operands[index] = self._snapshots.of(args[index])
        if not self._has_tensor:  # a tensor decides the stream, the generator and the type of the results
            operands.append(torch.empty(1, device=self._device))
        try:
            results: list[Any] = graph(*operands)
        except (NotSupportedError, NotImplementedError, TypeError, ValueError) as error:  # nothing has run yet
            _logger.warning("%s runs in PyTorch at these sizes: %s", self.__name__, error, exc_info=True)
            self._refused.add(_sizes(args))
            return self._in_pytorch(args)
        for index, layout in self._layouts.items():
            results[index] = layout.of_new(results[index])
        return results

    def _new_graph(self, switches: tuple[bool, bool]) -> Callable[..., Any]:
        def body(*inputs: Any) -> list[Any]:
            return self._trace(inputs[: len(self._inputs)])

        body.__name__ = self.__name__
        options = {"allow_tf32": switches[0], "deterministic": switches[1]} | self._options
        return self._graphs.setdefault(switches, Graph(body, options))

    def _trace(self, inputs: Sequence[Any]) -> list[Any]:
        trace = trace_of(())
        trace.has_tensors = False  # the graph holds the casts of autocast already
        values = _script.run(self._instructions, [trace.lift(x) for x in inputs])
        results = _script.resolve(self._results, values)
        free: dict[Value, Traced] = {}  # only our own code reads these, so equal ones may share their memory
        for index, result in enumerate(results):
            if index in self._layouts:
                results[index] = new_tensor(arrange(trace.read(result), self._layouts[index].order), trace)
            elif isinstance(result, Traced):
                results[index] = free.setdefault(trace.read(result), new_tensor(result.value, trace))
        trace.any_layout += free.values()
        _script.store(_script.resolve(self._stores, values))
        return list(results)

    def _in_pytorch(self, args: Sequence[Any]) -> list[Any]:
        written = {node.args[0] for node in self._nodes if node.target is STORE}
        values = {}
        for node, x in zip(self._inputs, args, strict=True):
            layout = None if node in written else dense_layout(value_of(node))
            values[node] = layout.of(x) if layout else x
        for node in self._nodes:
            operands, keywords = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*operands, **keywords)
        return [values[node] for node in self._outputs]


def _sizes(args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(getattr(x, "shape", x) for x in args)
