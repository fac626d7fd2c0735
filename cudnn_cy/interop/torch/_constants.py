"""Models make tensors on the host, such as `torch.tensor(0.5)` or a table of positions. Fixed ones move to the GPU.

PyTorch computes them on the host, once, so they are rounded as in an eager call.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch

from cudnn_cy.interop.torch._table import RULES
from cudnn_cy.interop.torch._translation import name_of, tensors_in, value_of

MOST_ELEMENTS = 1 << 22  # of a tensor that is kept for as long as its graph
_serials = itertools.count()


def is_repeatable(node: Any) -> bool:
    """Whether it is an operator of the table that draws no random number."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return node.op == "call_function" and name_of(node.target) in RULES and not is_random


def _fixed_value(node: Any, known: dict[Any, Any], device_type: str) -> Any:
    """The real tensor of a node on the host that depends on no input, or None."""
    fake = value_of(node)
    if not isinstance(fake, torch.Tensor) or fake.device.type != "cpu" or (fake.ndim and device_type == "cpu"):
        return None
    if not isinstance(fake.numel(), int) or fake.numel() > MOST_ELEMENTS:
        return None
    if node.op == "get_attr":
        tensor = operator.attrgetter(node.target)(node.graph.owning_module)
        return tensor if type(tensor) is torch.Tensor else None
    if not is_repeatable(node) or set(node.all_input_nodes) - known.keys():
        return None
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
    return node.target(*args, **kwargs)


def _node_for(graph: Any, source: Any, tensor: Any, like: Any, uploads: dict[Any, str]) -> Any:
    """A new node that has the tensor's values, on the device of the fake tensor `like`. All share one upload."""
    placement = {"dtype": tensor.dtype, "device": like.device}
    if tensor.ndim:
        if (key := (source, like.device)) not in uploads:
            uploads[key] = f"_moved_constant{next(_serials)}"
            graph.owning_module.register_buffer(uploads[key], tensor.to(like.device).contiguous())
        node = graph.get_attr(uploads[key])
    else:
        node = graph.call_function(torch.ops.aten.full.default, ([], tensor.item()), placement)
    with like.fake_mode:
        node.meta["val"] = torch.empty(tensor.shape, **placement)
    return node


def move_constants(graph: Any, device_type: str) -> None:
    """Otherwise the operators that read them would run in PyTorch, and no CUDA graph could hold them."""
    known, uploads = dict[Any, Any](), dict[Any, str]()
    with torch.utils._python_dispatch._disable_current_modes():
        for node in graph.nodes:
            if (tensor := _fixed_value(node, known, device_type)) is not None:
                known[node] = tensor
        for node in reversed(known):
            for user in list(node.users):
                results = tensors_in(value_of(user)) if name_of(user.target) in RULES else []
                if results and results[0].device.type == device_type:
                    with graph.inserting_before(user):
                        moved = _node_for(graph, node, known[node], results[0], uploads)
                    if "partitioner_tag" in user.meta:  # whether it belongs to the forward or the backward pass
                        moved.meta["partitioner_tag"] = user.meta["partitioner_tag"]
                    user.replace_input_with(node, moved)
            if not node.users:
                graph.erase_node(node)
