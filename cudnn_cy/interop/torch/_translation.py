"""From the nodes of an FX graph to instructions, and whether the table takes them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from cudnn_cy._core import dtypes
from cudnn_cy._tracing import Traced, nests
from cudnn_cy._tracing.dispatch import Ref
from cudnn_cy._tracing.trace import Trace
from cudnn_cy.interop.torch import _script
from cudnn_cy.interop.torch._script import Instruction
from cudnn_cy.interop.torch._table import RULES

SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
_PLACEMENT = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "generator"}


def name_of(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return f"{target._schema.name.removeprefix('aten::')}.{target._overloadname}"
    return f"python.{getattr(target, '__name__', target)}"


def shown(target: Any) -> str:
    return str(target if isinstance(target, torch._ops.OperatorBase) else getattr(target, "__name__", target))


def value_of(node: Any) -> Any:
    """The fake tensor, symbol or list of those that stands for the node's result."""
    return node.meta.get("val")


def tensors_in(nest: Any) -> list[Any]:
    return [leaf for leaf in nests.leaves(nest) if isinstance(leaf, torch.Tensor)]


def hint(x: Any) -> Any:
    """A symbol's value in the call that is being compiled. Reading it adds no guard."""
    if not isinstance(x, SYMBOLS):
        return x
    if x.node.hint is None:
        raise ValueError("a size or a number depends on a tensor's elements")
    return x.node.hint


def dtype_name(dtype: Any) -> str:
    return str(dtypes.canonical(dtype))


def _dtypes(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_dtypes, value))
    return dtype_name(value.dtype) if isinstance(value, torch.Tensor) else None


def complete(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments as the table's rules take them."""
    if not isinstance(target, torch._ops.OpOverload):
        return list(args), dict(kwargs)
    if kwargs.get("generator") is not None:
        raise ValueError("it has a generator of its own")
    positional, keywords = list(args), {}
    for parameter in target._schema.arguments[len(args) :]:
        given = kwargs.get(parameter.name, parameter.default_value)
        if not parameter.kwarg_only:
            positional.append(given)
        elif parameter.name not in _PLACEMENT:
            keywords[parameter.name] = given
    return positional, keywords


def _instruction(target: Any, args: Any, kwargs: Any, result: Any, convert: Callable[[Any], Any]) -> Instruction:
    args, kwargs = complete(target, args, kwargs)
    if "dtype" in kwargs and any(parameter.name == "layout" for parameter in target._schema.arguments):
        kwargs["dtype"] = result.dtype  # the default may be PyTorch's global one
    args, kwargs = nests.map_leaves(
        lambda x: dtype_name(x) if isinstance(x, torch.dtype) else convert(x), (args, kwargs)
    )
    return Instruction(name_of(target), args, kwargs, _dtypes(result))


def translate(inputs: Iterable[Any], nodes: Iterable[Any]) -> tuple[list[Instruction], dict[Any, Ref]]:
    """The script of `nodes`, and the Ref of each node and input."""
    refs, instructions = {node: Ref(index) for index, node in enumerate(inputs)}, []

    def refer(leaf: Any) -> Any:
        return refs[leaf] if isinstance(leaf, torch.fx.Node) else leaf

    for node in nodes:
        instructions.append(_instruction(node.target, node.args, node.kwargs, value_of(node), refer))
        refs[node] = Ref(len(refs))
    return instructions, refs


def _shape(tensor: Any) -> tuple[int, ...]:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError("a tensor is sparse or nested")
    return tuple(map(hint, tensor.shape))


def attempt(target: Any, args: Any, kwargs: Any, result: Any) -> tuple[Any, bool]:
    """Traces the rule on stand-ins for fake tensors. Gives its result, and whether it draws or overwrites anything."""
    trace = Trace(shown(target))
    inputs: list[Traced] = []

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return hint(leaf)
        inputs.append(trace.input(_shape(leaf), dtype_name(leaf.dtype), f"tensor {len(inputs)}"))
        return inputs[-1]

    try:
        with trace.active():
            (made,) = _script.run([_instruction(target, args, kwargs, result, stand_in)], [])
        return made, bool(trace.effects) or any(tensor._version for tensor in inputs)
    finally:
        trace.finish()


def refusal(node: Any, target: Any = None) -> str | None:
    """Why the table does not take the node, or another operator on its arguments. None if it does."""
    target = target or node.target
    if name_of(target) not in RULES:
        return "it is not in the table"
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
    expected = value_of(node)
    try:
        made, _ = attempt(target, args, kwargs, expected)
        pairs = list(zip(nests.leaves(made), nests.leaves(expected), strict=True))
        used = {user.args[1] for user in node.users if name_of(user.target) == "python.getitem"}
        for index, (ours, theirs) in enumerate(pairs):
            is_read = index in used or not isinstance(expected, list | tuple)
            if is_read and isinstance(theirs, torch.Tensor) and getattr(ours, "shape", None) != _shape(theirs):
                return f"its result would be {ours}, not of the shape {_shape(theirs)}"
    except Exception as error:  # whatever a rule cannot take, PyTorch can
        return str(error) or type(error).__name__
    return None


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, of the operators that the table lacks."""
    aten = torch.ops.aten
    more = [aten.native_layer_norm, aten.native_group_norm, aten.nll_loss2d_forward, aten.nll_loss2d_backward]
    more += [aten.cudnn_batch_norm, aten.cudnn_batch_norm_backward]
    found = torch._decomp._core_aten_decompositions_post_autograd() | torch._decomp.get_decompositions(more)
    lacking = {op: rule for op, rule in found.items() if name_of(op) not in RULES and "attention" not in name_of(op)}
    return lacking | {aten.native_batch_norm_backward.default: _without_running_statistics}


def _without_running_statistics(dy: Any, x: Any, weight: Any, mean: Any, variance: Any, *others: Any) -> Any:
    """In training the gradient does not read them, so the forward graph need not save them."""
    if not others[2] or (mean is None and variance is None):
        return NotImplemented
    return torch.ops.aten.native_batch_norm_backward.default(dy, x, weight, None, None, *others)
