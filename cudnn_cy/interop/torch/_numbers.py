"""Models keep numbers in tensors on the host, such as `torch.tensor(0.5)`. Those that are fixed move to the GPU."""

from __future__ import annotations

import operator
from typing import Any

import torch

from cudnn_cy.interop.torch._table import RULES
from cudnn_cy.interop.torch._translation import name_of, tensors_in, value_of


def _fixed_value(node: Any, known: dict[Any, Any]) -> Any:
    """The real tensor of a node of no dimensions that depends on no input, or None."""
    fake = value_of(node)
    if not isinstance(fake, torch.Tensor) or fake.ndim or fake.device.type != "cpu":
        return None
    if node.op == "get_attr":
        tensor = operator.attrgetter(node.target)(node.graph.owning_module)
        return tensor if type(tensor) is torch.Tensor else None
    if node.op != "call_function" or name_of(node.target) not in RULES or set(node.all_input_nodes) - known.keys():
        return None
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return None
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
    return node.target(*args, **kwargs)


def move_numbers(graph: Any, device_type: str) -> None:
    """Otherwise the operators that read them would run in PyTorch, and no CUDA graph could hold them."""
    known: dict[Any, Any] = {}
    with torch.utils._python_dispatch._disable_current_modes():
        for node in graph.nodes:
            if (tensor := _fixed_value(node, known)) is not None:
                known[node] = tensor
        numbers = {node: tensor.item() for node, tensor in known.items()}
    for node in reversed(known):
        for user in list(node.users):
            results = tensors_in(value_of(user)) if name_of(user.target) in RULES else []
            if results and results[0].device.type == device_type:
                placement = {"dtype": known[node].dtype, "device": results[0].device}
                with graph.inserting_before(user), results[0].fake_mode:
                    moved = graph.call_function(torch.ops.aten.full.default, ([], numbers[node]), placement)
                    moved.meta["val"] = torch.empty((), **placement)
                if "partitioner_tag" in user.meta:  # whether it belongs to the forward or the backward pass
                    moved.meta["partitioner_tag"] = user.meta["partitioner_tag"]
                user.replace_input_with(node, moved)
        if not node.users:
            graph.erase_node(node)
