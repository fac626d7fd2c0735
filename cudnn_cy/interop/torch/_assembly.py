"""Rebuilds an FX graph with a call of one of our graphs in place of each round of our nodes."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch

from cudnn_cy.interop.torch._partition import STORE, Partition
from cudnn_cy.interop.torch._segment import Segment
from cudnn_cy.interop.torch._strides import dense_layout
from cudnn_cy.interop.torch._translation import value_of


def assemble(
    module: Any,
    parts: Partition,
    name: str,
    options: dict[str, Any],
    *,
    visible: int | None = None,
    is_backward: bool = False,
    frozen: Collection[Any] = (),
) -> Any:
    """The results after the first `visible` are saved for the backward graph, which takes them in any layout."""
    order = {node: index for index, node in enumerate(module.graph.nodes)}
    results = module.graph.output_node().args[0]
    returned = [node for node in results if isinstance(node, torch.fx.Node)]
    plain = {node for node in results[len(results) if visible is None else visible :] if node in parts.ours}
    shown = [node for node in returned if node not in plain] + [node for node in results[:visible] if node in plain]
    _, exact = parts.behind([*shown, *(x for node in parts.theirs for x in node.all_input_nodes)])
    rounds: dict[int, list[Any]] = {}
    for node, number in parts.ours.items():
        rounds.setdefault(number, []).append(node)
    reads = {n: parts.behind(x for node in nodes for x in node.all_input_nodes) for n, nodes in rounds.items()}
    crossing = {x for number, (_, sources) in reads.items() for x in sources if parts.ours.get(x) != number}
    needed = {*exact, *plain, *crossing}

    graph = torch.fx.Graph()
    new: dict[Any, Any] = {}
    seen: dict[Any, Any] = {}  # the same values, with the strides that PyTorch expects

    def for_pytorch(node: Any) -> Any:
        if node not in seen:
            if node in parts.shared:
                seen[node] = graph.node_copy(node, for_pytorch)
            elif node.target is STORE and node in parts.ours:
                seen[node] = new[node.args[0]]
            elif is_backward and node.op == "placeholder" and (layout := dense_layout(value_of(node))):
                seen[node] = graph.call_function(_as_function(layout.of, "restride"), (new[node],))
            else:
                seen[node] = new[node]
        return seen[node]

    for number in range(1 + max([0, *parts.ours.values(), *parts.theirs.values()])):
        for node in (node for node, own in parts.theirs.items() if own == number):
            new[node] = graph.node_copy(node, for_pytorch)
            if node.op == "call_function" and node.target is STORE:
                new[node].update_arg(0, new[node.args[0]])
        if number not in rounds:
            continue
        shared, sources = reads[number]
        inputs = sorted(sources.difference(rounds[number]), key=order.__getitem__)
        nodes = sorted([*rounds[number], *shared], key=order.__getitem__)
        outputs = [node for node in rounds[number] if node in needed and node.target is not STORE]
        free = {node for node in outputs if node not in exact and dense_layout(value_of(node))}
        segment = Segment(f"{name}_{number}", parts.device, inputs, nodes, outputs, free, frozen, options)
        call = graph.call_function(_as_function(segment, segment.__name__), tuple(new[x] for x in inputs))
        new |= {node: graph.call_function(operator.getitem, (call, index)) for index, node in enumerate(outputs)}
    graph.output(torch.fx.map_arg(results, for_pytorch))
    graph.set_codegen(torch.fx.graph._BoxedCodeGen())  # it empties the list of arguments, so each is freed in time
    return torch.fx.GraphModule(module, graph)


def _as_function(target: Any, name: str) -> Any:
    """FX calls only functions."""

    def function(*args: Any) -> Any:
        return target(*args)

    function.__name__ = name
    return function
