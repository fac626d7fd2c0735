"""Fused functions inside PyTorch's autograd."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from cudnn_cy._api.fuse import fuse
from cudnn_cy._ops.conversion import clone
from cudnn_cy._tracing import Traced, nests
from cudnn_cy._tracing.dispatch import Method
from cudnn_cy._tracing.functions import Arguments, Keywords, TracedFunction
from cudnn_cy._tracing.vjp import forward_pass


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands in a nest for a tensor that was taken out of it."""

    index: int


def _split(nest: Any, wanted: Callable[[Any], bool] = lambda tensor: True) -> tuple[Any, list[Any]]:
    """The nest without its tensors, and those: autograd sees only flat sequences."""
    tensors: list[Any] = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or not wanted(leaf):
            return leaf
        tensors.append(leaf)
        return _Slot(len(tensors) - 1)

    return nests.map_leaves(take, nest), tensors


def _join(pattern: Any, tensors: Any) -> Any:
    return nests.map_leaves(lambda leaf: tensors[leaf.index] if isinstance(leaf, _Slot) else leaf, pattern)


@dataclasses.dataclass
class _Application:
    name: str
    function: TracedFunction
    arguments: Any
    result: Any = None  # without its tensors


class CudnnFused(torch.autograd.Function):  # type: ignore[misc]
    """PyTorch shows this name in a result's grad_fn."""

    @staticmethod
    def forward(ctx: Any, call: _Application, *tensors: Any) -> tuple[Any, ...]:
        detached = [tensor.detach() for tensor in tensors]  # they share the version counters of the originals
        with torch.enable_grad():  # so that a closed-over tensor that requires grad is refused
            result, residuals, ctx.reverse = forward_pass(
                call.function, (detached,), {"arguments": call.arguments}, copies=False
            )
        call.result, outputs = _split(result)
        ctx.name, ctx.result = call.name, call.result
        ctx.residuals, saved = _split(residuals)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*(output for output in outputs if not output.is_floating_point()))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{ctx.name}: create_graph=True is not supported. For a second derivative, call cudnn_cy.vjp inside "
                "the function."
            )
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        cotangents = tuple(each if each is None else each.to_dense().resolve_neg() for each in cotangents)
        (gradients,) = ctx.reverse(_join(ctx.result, cotangents), _join(ctx.residuals, ctx.saved_tensors))
        return None, *gradients


def autograd(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function differentiable by PyTorch. Its forward and its backward pass are each one fused graph.

    `function` is a fused function, one of cudnn_cy's operations, or anything that `fuse` takes. Tensors that require
    grad may be anywhere among its arguments, but it must neither close over one nor write to one.
    """
    if not callable(function):
        raise TypeError(f"autograd: expected a function, not {type(function).__name__}.")
    fused: Any = function if isinstance(function, TracedFunction | Method) else fuse(function)
    name = fused._name

    def of_tensors(tensors: list[Any], arguments: tuple[Arguments, Keywords]) -> Any:
        args, kwargs = _join(arguments, tensors)
        before = [tensor.value for tensor in tensors]
        result = fused(*args, **kwargs)
        if any(tensor.value is not value for tensor, value in zip(tensors, before, strict=True)):
            raise ValueError(f"{name}: it writes to a tensor that requires grad. Return a new tensor instead.")
        # A buffer that is written and returned must not itself join the graph.
        return nests.map_leaves(lambda x: clone(x) if isinstance(x, Traced) and x._slot is not None else x, result)

    of_tensors.__name__ = name
    differentiated = fuse(of_tensors, **fused._options)

    @functools.wraps(function, updated=())
    def differentiable(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return fused(*args, **kwargs)
        arguments, tensors = _split((args, kwargs), lambda tensor: tensor.requires_grad)
        try:
            if not tensors:
                return fused(*args, **kwargs)
            call = _Application(name, differentiated, arguments)
            outputs = CudnnFused.apply(call, *tensors)
        except ValueError as error:
            if "a PyTorch tensor requires grad" not in str(error):
                raise
            raise ValueError(
                f"{name}: it closes over a tensor that requires grad, which would get no gradient. Pass that tensor as "
                "an argument, or detach it."
            ) from None
        return _join(call.result, outputs)

    return differentiable
