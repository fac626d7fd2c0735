"""Has the backward graph compute a norm's result again, where only an activation's gradient would read it.

PyTorch's partitioner cannot see into a norm, and would save the result beside the operand and the statistics.
"""

from __future__ import annotations

import json
import operator
from typing import Any

import torch

from cudnn_cy.interop.torch._translation import name_of, value_of
from cudnn_cy.interop.torch._whole_calls import TENSOR
from cudnn_cy.interop.torch._wholes import NORMALIZED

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
    *_, bias = operands = node.args[:3]
    if bias is not None and (bias.op != "placeholder" or len(bias.users) > 1):  # the graph might overwrite it
        return None
    args = [*(None if x is None else TENSOR for x in operands), None, None, *node.args[-3:], False]
    return json.dumps(["batch_norm.default", args, {}]), [x for x in operands if x is not None], []


def recompute_norms(joint: Any) -> None:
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
