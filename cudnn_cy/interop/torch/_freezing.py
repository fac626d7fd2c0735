"""Which inputs of an inference graph are constants under `options={"freeze": True}`."""

from __future__ import annotations

import json
import re
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from cudnn_cy.interop.torch._partition import STORE
from cudnn_cy.interop.torch._table import WHOLES
from cudnn_cy.interop.torch._translation import name_of, value_of

_BUFFER = re.compile(r"\._buffers\[[^]]*\]$")
_written = WeakIdKeyDictionary()  # by any graph that was compiled with the option


def kinds_of(module: Any, examples: Sequence[Any]) -> dict[int, str]:
    """Which inputs of Dynamo's graph are a "parameter", and which a registered "buffer"."""
    kinds = {}
    for index, (node, x) in enumerate(zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)):
        if isinstance(x, torch.nn.Parameter):
            kinds[index] = "parameter"
        elif _BUFFER.search(getattr(getattr(node, "_dynamo_source", None), "name", "")):
            kinds[index] = "buffer"
    return kinds


def _kind(node: Any, kinds: dict[int, str]) -> str | None:
    origin, value = node.meta["desc"], value_of(node)
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return None
    return (
        "parameter" if origin.is_param() else "buffer" if origin.is_buffer() else kinds.get(getattr(origin, "idx", -1))
    )


def _is_batch_norm(node: Any) -> bool:
    name = name_of(node.target)
    return "batch_norm" in (json.loads(node.args[0])[0] if name in WHOLES else name)


class Frozen:
    """`nodes` are the constants. The set only shrinks, as calls show which of them are state."""

    def __init__(self, graph: Any, kinds: dict[int, str]) -> None:
        self._inputs = inputs = list(graph.find_nodes(op="placeholder"))
        stored = {node.args[0] for node in graph.nodes if node.target is STORE}
        self.nodes = {node for node in inputs if _kind(node, kinds)} - stored
        self._stored = [index for index, node in enumerate(inputs) if node in stored]
        self._constants = [index for index, node in enumerate(inputs) if node in self.nodes]
        self._buffers = [index for index in self._constants if _kind(inputs[index], kinds) == "buffer"]
        self._parameter = next((index for index in self._constants if index not in self._buffers), None)
        # Running statistics belong with the parameters that they were trained with, so they are snapshots like those.
        self._statistics = {index for index in self._buffers if all(map(_is_batch_norm, inputs[index].users))}
        self._first = WeakIdKeyDictionary()  # modules of one class share a graph, and a parameter tells them apart

    def among(self, args: Sequence[Any]) -> list[Any]:
        return [args[index] for index in self._constants]

    def thaw(self, args: Sequence[Any]) -> None:
        """Drops what has been written or replaced since the first call."""
        for index in self._stored:
            _written[args[index]] = None
        written = set(map(id, _written))
        changed = {index for index in self._constants if id(args[index]) in written} if written else set()
        first = self._first.setdefault(self if self._parameter is None else args[self._parameter], {})
        for index in self._buffers:
            x = args[index]
            version = 0 if index in self._statistics else None if x.is_inference() else x._version
            known = first.get(index) or first.setdefault(index, (weakref.ref(x), version))
            if version is None or known[0]() is not x or known[1] != version:  # an inference tensor counts no writes
                changed.add(index)
        if changed:
            self.nodes -= {self._inputs[index] for index in changed}
            self._constants = [index for index in self._constants if index not in changed]
            self._buffers = [index for index in self._buffers if index not in changed]
