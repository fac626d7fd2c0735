"""Divides an FX graph between our graphs and PyTorch.

The work runs in rounds: first PyTorch's nodes of a round, then ours as one graph. Views and arithmetic on sizes belong
to neither side. Each side repeats those that it reads, so a view never costs a copy and keeps its aliasing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from cudnn_cy.interop.torch import _switches
from cudnn_cy.interop.torch._strides import dense_layout
from cudnn_cy.interop.torch._table import NUMBERS, SIZES, VIEWS
from cudnn_cy.interop.torch._translation import name_of, refusal, shown, tensors_in, value_of

STORE = torch.ops.aten.copy_.default  # at the end of a functional graph, it overwrites an input


@dataclasses.dataclass
class Partition:
    device: Any = None
    ours: dict[Any, int] = dataclasses.field(default_factory=dict)  # the round of each node
    theirs: dict[Any, int] = dataclasses.field(default_factory=dict)
    shared: set[Any] = dataclasses.field(default_factory=set)
    fallbacks: dict[str, str] = dataclasses.field(default_factory=dict)  # operators, and why PyTorch runs them

    def behind(self, nodes: Iterable[Any]) -> tuple[set[Any], set[Any]]:
        """The shared nodes among and behind `nodes`, and the others that are reached through them."""
        shared, sources, pending = set(), set(), list(nodes)
        while pending:
            node = pending.pop()
            if node not in self.shared:
                sources.add(node)
            elif node not in shared:
                shared.add(node)
                pending += node.all_input_nodes
        return shared, sources


def _is_mutation(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target._schema.is_mutable)


def _why_not(node: Any, device: Any) -> str | None:
    operands = [value_of(x) for x in node.all_input_nodes]
    if any(x is None for x in operands):
        return refusal(node) or "an operand is unknown"
    if elsewhere := [x.device for x in tensors_in([operands, value_of(node)]) if x.device != device]:
        return f"a tensor is on {elsewhere[0]}"
    if node.target is STORE:
        source = value_of(node.args[1])
        if node.args[0].op != "placeholder" or not isinstance(source, torch.Tensor):
            return "it writes to something other than an input"
        return refusal(node, torch.ops.aten.copy.default)
    return refusal(node)


def _pinned(graph: Any) -> set[Any]:
    """What `as_strided` reads by address, unless it is dense: we would not lay it out as PyTorch does."""
    found = set()
    for node in graph.nodes:
        if node.op == "call_function" and name_of(node.target).startswith("as_strided"):
            base = _base(node.args[0])
            if isinstance(value_of(base), torch.Tensor) and dense_layout(value_of(base)) is None:
                found.add(base)
    return found


def _base(node: Any) -> Any:
    """The node whose memory a view shares."""
    while _is_view(node) or (name_of(node.target) == "python.getitem" and _is_view(node.args[0])):
        node = node.args[0]
    return node


def _is_view(node: Any) -> bool:
    return name_of(node.target) in VIEWS


def _read_after_write(calls: list[Any]) -> str | None:
    """Our stores take effect at the end of the graph, which would be too late for such a read."""
    written: set[Any] = set()
    for node in calls:
        if written and not _is_view(node) and written & set(map(_base, node.all_input_nodes)):
            return "the graph reads what it has overwritten"
        if node.target is STORE:
            written |= {node, node.args[0]}
    return None


def _sides(graph: Any, result: Partition) -> set[Any]:
    """Our nodes. It also notes the shared ones and the fallbacks."""
    ours: set[Any] = set()
    pinned = _pinned(graph)
    calls = [node for node in graph.nodes if node.op == "call_function"]
    writes = {node: _why_not(node, result.device) for node in calls if _is_mutation(node)}
    against_writes = next(filter(None, writes.values()), None) or _read_after_write(calls)
    for node in calls:
        name, sources = name_of(node.target), result.behind(node.all_input_nodes)[1]
        if name == "python.getitem":
            (result.shared if node.args[0] in result.shared else ours if node.args[0] in ours else set()).add(node)
        elif name in SIZES:
            ours |= {node} if sources & ours else set()
        elif name in NUMBERS and all(isinstance(value_of(x), torch.SymInt | int) for x in sources):
            result.shared.add(node)
        elif tensors_in(value_of(node)) or node in writes:
            reason = against_writes if node in writes else _why_not(node, result.device)
            if reason is None and node not in pinned:
                (result.shared if name in VIEWS else ours).add(node)
            elif name not in VIEWS:
                result.fallbacks.setdefault(shown(node.target), reason or "as_strided reads its result")
    return ours


def partition(graph: Any, device_type: str) -> Partition:
    devices = (x.device for node in graph.nodes for x in tensors_in(value_of(node)))
    result = Partition(next((device for device in devices if device.type == device_type), None))
    ours = _sides(graph, result)
    precisions: dict[int, bool] = {}  # a graph has one setting for TF32, and PyTorch has three
    last = theirs = barrier = 0
    for node in graph.nodes:
        if node in result.shared or node.op == "output":
            continue
        sources = result.behind(node.all_input_nodes)[1]
        if node in ours:
            rounds = [result.ours[x] if x in ours else result.theirs[x] for x in sources]
            number = last if node.target is STORE else max([barrier, *rounds])
            if name_of(node.target) == "python.getitem":
                number = result.ours[node.args[0]]
            elif family := _switches.tf32_family(node):
                allowed = _switches.allows_tf32([family])
                while precisions.setdefault(number, allowed) != allowed:
                    number += 1
            result.ours[node] = number
        elif not sources and node.op != "call_function":
            result.theirs[node] = number = 0
        else:  # PyTorch's nodes keep their order, since some draw random numbers or communicate
            number = theirs = max([theirs, *(result.ours[x] + 1 for x in sources & ours)])
            if _is_mutation(node):
                number = theirs = barrier = max([theirs, *(each + 1 for each in result.ours.values())])
            result.theirs[node] = number
        last = max(last, number)
    return result
