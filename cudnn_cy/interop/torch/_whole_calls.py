"""How an operator that is kept whole travels through PyTorch's graphs, and what it saves. It needs no PyTorch."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from cudnn_cy._tracing import nests

TENSOR, SIZE = "<tensor>", "<size>"


def whole_call(call: str, operands: Sequence[Any], sizes: Sequence[Any]) -> tuple[str, list[Any], dict[str, Any]]:
    """`call` is an operator's name and arguments in JSON, with a mark for each of the operands and sizes."""
    marked = {TENSOR: iter(operands), SIZE: iter(sizes)}
    name, args, kwargs = nests.map_leaves(lambda x: next(marked[x]) if x in marked else x, json.loads(call))
    return name, args, kwargs


def statistics_of(name: str, args: Sequence[Any], result: Any, wide: Any) -> list[tuple[Sequence[Any], Any]]:
    """The shapes and dtypes of what a whole operator saves besides its results. It also serves PyTorch's tensors."""
    packet, shape = name.partition(".")[0], tuple(result.shape)
    if packet in ("layer_norm", "rms_norm"):
        return [(shape[: -len(args[1])], wide)] * (1 if packet == "rms_norm" else 2)
    if packet in ("group_norm", "instance_norm"):
        return [((shape[0], args[1] if packet == "group_norm" else shape[1]), wide)] * 2
    return [(shape[:-1], wide)] if packet == "scaled_dot_product_attention" else []
