"""Corrects what PyTorch's partitioner saves for the backward graph. It sees into no whole operator."""

from __future__ import annotations

import json
import operator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from cudnn_cy.interop.torch._partition import STORE
from cudnn_cy.interop.torch._translation import name_of, value_of
from cudnn_cy.interop.torch._whole_calls import TENSOR
from cudnn_cy.interop.torch._wholes import BACKWARD, NORMALIZED

_NORMS = tuple(f"{kind}_norm.default" for kind in ("group", "instance", "layer", "rms"))
_BATCH_NORMS = ("_native_batch_norm_legit_functional.default", "_native_batch_norm_legit.no_stats")
_ACTIVATIONS = "elu gelu hardsigmoid hardswish hardtanh leaky_relu silu softplus threshold"
# The last bits may differ from the forward pass's, so no comparison with its results is among these.
_READERS = {f"{name}_backward.default" for name in _ACTIVATIONS.split()}
_READERS |= {"mul.Tensor", "div.Tensor", "lt.Scalar", "le.Scalar", "gt.Scalar", "ge.Scalar"}


def _as_whole(node: Any) -> tuple[Any, ...] | None:
    """The call, operands and sizes of a norm that takes statistics."""
    name = name_of(node.target)
    if name == "cudnn_cy::whole.default" and json.loads(node.args[0])[0] in _NORMS:
        return tuple(node.args)
    if name not in _BATCH_NORMS or not node.args[-3]:
        return None
    operands = node.args[:3]
    args = [*(None if x is None else TENSOR for x in operands), None, None, *node.args[-3:], False]
    return json.dumps(["batch_norm.default", args, {}]), [x for x in operands if x is not None], []


def recompute_norms(joint: Any) -> None:
    """A norm's result that only an activation's gradient reads follows from the operand and the statistics."""
    backward = {node for node in joint.nodes if node.meta.get("partitioner_tag") == "is_backward"}
    for node in [node for node in joint.nodes if node.op == "call_function" and node not in backward]:
        whole = _as_whole(node)
        parts = {user.args[1]: user for user in node.users if user.target is operator.getitem} if whole else {}
        statistics = [parts.get(index) for index in range(1, min(len(value_of(node)), 3))] if parts else []
        readers = sorted(backward.intersection(parts[0].users)) if 0 in parts and all(statistics) else []
        if not (whole and readers and all(name_of(reader.target) in _READERS for reader in readers)):
            continue
        with joint.inserting_before(readers[0]):
            again = joint.call_function(NORMALIZED, (*whole, statistics))
            result = joint.call_function(operator.getitem, (again, 0))
        like = value_of(parts[0])
        with like.fake_mode:
            result.meta["val"] = torch.empty_like(like)
        again.meta["val"] = [value_of(result)]
        again.meta["partitioner_tag"] = result.meta["partitioner_tag"] = "must_be_in_backward"
        for reader in readers:
            reader.replace_input_with(parts[0], result)


def recompute_casts(joint: Any) -> None:
    """Autocast widens the operand of a norm or a loss. Its gradient widens it again, so half the bytes are saved."""
    for reader in [node for node in joint.nodes if node.target in (BACKWARD, NORMALIZED)]:
        for operand in dict.fromkeys(reader.args[1]):
            *views, cast = _through_views(operand)
            if not _is_repeatable_widening(cast):
                continue
            # With the cast's own operator, the partitioner would merge the two.
            steps: list[Any] = [(cast, torch.ops.prims.convert_element_type.default, (value_of(cast).dtype,), {})]
            steps += [(view, view.target, view.args[1:], view.kwargs) for view in reversed(views)]
            again = cast.args[0]
            for like, target, args, kwargs in steps:
                with joint.inserting_before(reader):
                    again = joint.call_function(target, (again, *args), kwargs)
                again.meta |= {"val": value_of(like), "partitioner_tag": "must_be_in_backward"}
            reader.replace_input_with(operand, again)


def _through_views(node: Any) -> list[Any]:
    """The node, and each that it is a view of."""
    chain = [node]
    while getattr(chain[-1].target, "is_view", False):
        chain.append(chain[-1].args[0])
    return chain


def _is_repeatable_widening(node: Any) -> bool:
    if name_of(node.target) != "_to_copy.default" or "recompute" in node.meta:  # a checkpoint decides for itself
        return False
    x, y = value_of(node.args[0]), value_of(node)
    is_plain = x.device == y.device and node.kwargs.get("memory_format") in (None, torch.preserve_format)
    return is_plain and x.element_size() < y.element_size()


def copy_overwritten(forward: Any, visible: int) -> None:
    """The partitioner may save an input that the forward graph overwrites, even in place of the model's own clone.

    The results after the first `visible` are the saved ones.
    """
    graph = forward.graph
    output, stores = graph.output_node(), graph.find_nodes(op="call_function", target=STORE)
    overwritten, results = {_storage(store.args[0]) for store in stores} - {None}, list(output.args[0])
    stale = [index for index, node in enumerate(results) if index >= visible and _storage(node) in overwritten]
    for index in stale:
        like = value_of(results[index])
        with graph.inserting_before(output), like.fake_mode:
            results[index] = graph.call_function(torch.ops.aten.clone.default, (results[index],))
            results[index].meta["val"] = like.clone()
    if stale:
        for store in stores:
            output.prepend(store)
        output.args = (tuple(results),)
        forward.recompile()


def _storage(node: Any) -> Any:
    x = value_of(node)
    return StorageWeakRef(x.untyped_storage()) if torch.is_tensor(x) and x.layout == torch.strided else None
