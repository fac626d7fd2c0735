"""Finds attention whose boolean mask hides every later key, so that cuDNN skips half of the scores.

While they are compiled, models such as those of transformers spell out the mask in place of passing `is_causal`.
"""

from __future__ import annotations

import functools
import json
from typing import Any

import torch

from cudnn_cy.interop.torch._constants import is_repeatable
from cudnn_cy.interop.torch._translation import name_of, value_of
from cudnn_cy.interop.torch._wholes import ATTENTION, BACKWARD, WHOLE

MOST_ELEMENTS = 1 << 28  # of a tensor that is computed to find out
_MASK, _IS_CAUSAL = 3, 5  # among the operator's arguments
_CONJUNCTIONS = ("bitwise_and.Tensor", "logical_and.default")
_REPEATING = ("expand.default", "unsqueeze.default", "slice.Tensor", "alias.default", "clone.default")


def _is_small(node: Any) -> bool:
    x = value_of(node)
    return isinstance(x, torch.Tensor) and all(type(size) is int for size in x.shape) and x.numel() <= MOST_ELEMENTS


class _Masks:
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._fixed: set[Any] = set()  # the nodes that depend on no input
        for node in graph.nodes:
            if self._fixed.issuperset(node.all_input_nodes) and is_repeatable(node) and _is_small(node):
                self._fixed.add(node)

    def is_causal(self, mask: Any, queries: int, keys: int) -> tuple[bool, bool]:
        """Whether it hides all that a causal mask does, and whether it surely hides no more."""
        bound = torch.atleast_2d(self._bound(mask))[None].flatten(0, -3)
        causal = torch.ones(queries, keys, dtype=torch.bool, device=bound.device).tril()
        if (bound.any(0) & ~causal).any():
            return False, False
        return True, mask in self._fixed and bool((bound.all(0) == causal).all())

    def _bound(self, node: Any) -> Any:
        """True wherever the node may be, whatever the inputs."""
        if node in self._fixed:
            return self._value(node)
        name, operands = name_of(node.target), node.all_input_nodes
        if name in (*_CONJUNCTIONS, *_REPEATING) and all(_is_small(x) and _is_boolean(x) for x in operands):
            return node.target(*torch.fx.map_arg(node.args, self._bound))
        return torch.ones((), dtype=torch.bool, device=value_of(node).device).expand(value_of(node).shape)

    def _value(self, fixed: Any) -> Any:
        last_readers, values = {fixed: None}, dict[Any, Any]()
        for node in reversed(self._graph.nodes):
            for x in node.all_input_nodes if node in last_readers else ():
                last_readers.setdefault(x, node)
        for node in filter(last_readers.__contains__, self._graph.nodes):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values = {x: value for x, value in values.items() if last_readers[x] is not node}
            values[node] = node.target(*args, **kwargs)
        return values[fixed]


def _is_boolean(node: Any) -> bool:
    return bool(value_of(node).dtype == torch.bool)


def find_causal_masks(graph: Any) -> None:
    """Only for sizes that are fixed. A mask that hides more, such as padding, stays beside `is_causal`."""
    is_causal = None
    for node in [node for node in graph.nodes if node.target in (WHOLE, BACKWARD)]:
        (name, args, kwargs), operands = json.loads(node.args[0]), list(node.args[1])
        if name != ATTENTION or args[_MASK] is None or not (_is_small(mask := operands[_MASK]) and _is_boolean(mask)):
            continue
        queries, keys = (value_of(x).shape[-2] for x in operands[:2])
        if type(queries) is not int or type(keys) is not int or not 1 < queries * keys <= MOST_ELEMENTS:
            continue
        is_causal = is_causal or functools.cache(_Masks(graph).is_causal)
        with torch.utils._python_dispatch._disable_current_modes():
            is_within, is_exact = is_causal(mask, queries, keys)
        args[_IS_CAUSAL] |= is_within
        if is_exact:
            args[_MASK] = None
            del operands[_MASK]
            if node.target is BACKWARD:  # it gives a gradient for each operand
                node.meta["val"] = [x for index, x in enumerate(value_of(node)) if index != _MASK]
        node.args = json.dumps([name, args, kwargs]), operands, *node.args[2:]
