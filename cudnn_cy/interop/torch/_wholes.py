"""Keeps attention, norms, pooling, resizing and recurrent layers whole while PyTorch traces a training step.

PyTorch would break these up, or choose among variants that depend on the device and save what only its own backward
kernels can read. Here each becomes one `cudnn_cy::whole`, whose gradient is one `cudnn_cy::whole_backward`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from cudnn_cy._api.fuse import fuse
from cudnn_cy._tracing import nests
from cudnn_cy.interop.torch import _translation
from cudnn_cy.interop.torch._table import RECURRENTS, RULES
from cudnn_cy.interop.torch._whole_calls import SIZE, TENSOR, statistics_of, whole_call

ATTENTION = "scaled_dot_product_attention.default"
_POOLS = tuple(f"max_pool{rank}d.default" for rank in (1, 2, 3))
# Their gradients need only the shape of the operand.
_LINEAR = tuple(name for name in RULES if name.endswith(".vec") or name.startswith("adaptive_avg_pool"))
NAMES = (
    ATTENTION,
    *(f"{kind}_norm.default" for kind in ("batch", "group", "instance", "layer", "rms")),
    *_POOLS,
    *_LINEAR,
    *sorted(RECURRENTS),
    "cross_entropy_loss.default",
)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_KEYS = _COMPOSITE, torch._C.DispatchKey.Autograd
_device_type: ContextVar[str | None] = ContextVar("cudnn_cy.wholes", default=None)  # of the tensors that are taken

_library = torch.library.Library("cudnn_cy", "FRAGMENT")
_library.define("whole(str call, Tensor[] operands, SymInt[] sizes) -> Tensor[]")
_library.define(
    "whole_backward(str call, Tensor[] operands, SymInt[] sizes, Tensor[] results, Tensor[] statistics, "
    "Tensor[] cotangents) -> Tensor[]"
)
_library.define("normalized(str call, Tensor[] operands, SymInt[] sizes, Tensor[] statistics) -> Tensor[]")
WHOLE, BACKWARD = torch.ops.cudnn_cy.whole.default, torch.ops.cudnn_cy.whole_backward.default
NORMALIZED = torch.ops.cudnn_cy.normalized.default


def operator_of(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload)


@contextlib.contextmanager
def _taking(device_type: str | None) -> Iterator[None]:
    token = _device_type.set(device_type)
    try:
        yield
    finally:
        _device_type.reset(token)


def _fake_results(call: str, operands: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
    """With the strides of eager PyTorch, on which the model's later views rely."""
    name, args, kwargs = whole_call(call, operands, sizes)
    if name in RECURRENTS:
        x, states, (bidirectional, batch_first) = args[0], nests.leaves(args[1]), args[-2:]
        y = x.new_empty((x.shape[batch_first], x.shape[not batch_first], states[0].shape[-1] * (1 + bidirectional)))
        return [y.transpose(0, 1) if batch_first else y, *(state.new_empty(state.shape) for state in states)]
    kwargs.pop("draw", None)
    if name == ATTENTION and args[3] is not None:  # PyTorch takes no mask beside is_causal
        args[5] = False
    with _taking(None):
        like = operator_of(name)(*args, **kwargs)
    y = like.new_empty_strided(like.shape, like.stride())
    statistics = statistics_of(name, args, y, torch.promote_types(y.dtype, torch.float32))
    return [y, *(y.new_empty(shape, dtype=dtype) for shape, dtype in statistics)]


def _fake_gradients(call: str, operands: Sequence[Any], *_: Any) -> list[Any]:
    return [torch.empty_like(x) for x in operands]


def _fake_normalized(call: str, operands: Sequence[Any], sizes: Sequence[Any], _: Any) -> list[Any]:
    return _fake_results(call, operands, sizes)[:1]


def _kernel(target: Any, fake: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """Runs one operator alone, for a graph that has fallen back to PyTorch."""
    fused = fuse(RULES[_translation.name_of(target)])

    def run(call: str, *args: Any) -> list[Any]:
        results = fused(call, *args)
        with torch._subclasses.FakeTensorMode() as mode:
            likes = fake(call, *nests.map_leaves(lambda x: mode.from_tensor(x) if torch.is_tensor(x) else x, args))
        pairs = zip(results, likes, strict=True)
        return [y.new_empty_strided(y.shape, like.stride(), dtype=like.dtype).copy_(y) for y, like in pairs]

    return run


for _target, _fake in ((WHOLE, _fake_results), (BACKWARD, _fake_gradients), (NORMALIZED, _fake_normalized)):
    torch.library.register_fake(_target, _fake, lib=_library)
    _library.impl(_target, _kernel(_target, _fake), "CUDA")


class _Whole(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: str, sizes: list[Any], count: int, *operands: Any) -> tuple[Any, ...]:
        saved, name = WHOLE(call, list(operands), sizes), json.loads(call)[0]
        ctx.call, ctx.sizes, ctx.statistics = call, sizes, saved[count:]
        # Only these gradients read the result. The model gets a copy, which it may overwrite.
        ctx.results = saved[:count] if name in (ATTENTION, *_POOLS) else []
        ctx.shape = operands[0].shape
        ctx.save_for_backward(*(() if name in _LINEAR else operands))
        return tuple(y.clone() if ctx.results else y for y in saved[:count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        operands = list(ctx.saved_tensors) or [cotangents[0].new_zeros(ctx.shape)]
        needed = ctx.needs_input_grad[3:]
        if torch.is_grad_enabled():  # create_graph=True
            return None, None, None, *_differentiable_gradients(ctx.call, operands, ctx.sizes, needed, cotangents)
        gradients = BACKWARD(ctx.call, operands, ctx.sizes, ctx.results, ctx.statistics, list(cotangents))
        pairs = zip(gradients, needed, strict=True)
        return None, None, None, *(gradient if is_needed else None for gradient, is_needed in pairs)


def _differentiable_gradients(
    call: str, operands: Sequence[Any], sizes: Sequence[Any], needed: Sequence[bool], cotangents: Sequence[Any]
) -> list[Any]:
    """Those of PyTorch's own operator, since `whole_backward` has no derivative."""
    apart = [x.view_as(x) for x in operands]  # one tensor may be two of the operands
    varying = [x if x.requires_grad else x.requires_grad_() for x in itertools.compress(apart, needed)]
    name, args, kwargs = whole_call(call, apart, sizes)
    if "draw" in kwargs:
        raise NotImplementedError("cudnn_cy: half-precision attention with dropout has no second derivative.")
    with _taking(None), torch.autocast(apart[0].device.type, enabled=False):  # the operands are cast already
        results = nests.leaves(operator_of(name)(*args, **kwargs))
    gradients = iter(torch.autograd.grad(results, varying, cotangents, create_graph=True, allow_unused=True))
    return [next(gradients) if is_needed else None for is_needed in needed]


def _as_whole(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """None if our function does not take the arguments."""
    operands, sizes = [], []

    def mark(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            operands.append(leaf)
            return TENSOR
        if isinstance(leaf, torch.SymInt):
            sizes.append(leaf)
            return SIZE
        return leaf

    marked = nests.map_leaves(mark, (name, args, kwargs))
    try:
        call = json.dumps(marked)
        _, has_effects = _translation.attempt(WHOLE, (call, operands, sizes), {}, None)
    except Exception:  # PyTorch then breaks it up as usual
        return None
    if has_effects:
        return None
    count = 1 + len(nests.leaves(args[1])) if name in RECURRENTS else 1
    results = _Whole.apply(call, sizes, count, *operands)
    return results if count > 1 else results[0]


def _layer_by_layer(name: str, x: Any, hx: Any, weights: list[Any], *settings: Any) -> tuple[Any, ...]:
    """With dropout between the layers, whose masks the backward graph needs."""
    has_biases, layers, dropout, _, bidirectional, batch_first = settings
    cells, count, finals = 1 + bidirectional, len(weights) // layers, []
    for layer in range(layers):
        x = torch.dropout(x, dropout, True) if layer else x
        states = nests.map_leaves(lambda state: state.narrow(0, layer * cells, cells), hx)  # noqa: B023
        own = weights[layer * count : (layer + 1) * count]
        x, *final = operator_of(name)(x, states, own, has_biases, 1, 0.0, True, bidirectional, batch_first)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


def _autocast(name: str, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments in the dtype that autocast would give the result, by acting on the operator's parts."""
    x = args[0]
    if not torch.is_autocast_enabled(x.device.type) or x.dtype == torch.float64:
        return args
    if name in RECURRENTS:
        dtype = torch.get_autocast_dtype(x.device.type)
    elif name.endswith(".vec") and x.is_cuda:  # autocast widens a resize there, but a trace has broken it up by then
        dtype = torch.float32
    else:
        with disable_proxy_modes_tracing(), torch.no_grad(), _taking(None):
            dtype = operator_of(name)(*args, **kwargs).dtype
        if dtype == x.dtype:
            return args
    return list(nests.map_leaves(lambda y: y.to(dtype) if torch.is_tensor(y) and y.is_floating_point() else y, args))


def _replacement(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if name == "batch_norm.default" and args[5]:  # it overwrites the running statistics, which ATen's own can express
        return torch.native_batch_norm(*args[:8])[0]
    if name in (*_POOLS, *_LINEAR, *RECURRENTS, "cross_entropy_loss.default"):
        args = _autocast(name, args, kwargs)
    if name in RECURRENTS and args[4] > 1 and args[5] and args[6]:
        return _layer_by_layer(name, *args)
    if name != ATTENTION or not args[4]:
        return _as_whole(name, args, kwargs)
    q, k, v, mask, *settings = args
    if q.element_size() == 2:
        draw = (torch.rand((2, 1), dtype=torch.float32, device=q.device) * 2**24).long()
        return _as_whole(name, args, kwargs | {"draw": draw})
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(q, k, v, mask, *settings, **kwargs)[0]


def _composite(name: str, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tensors = _translation.tensors_in((args, kwargs))
    plain = torch._subclasses.functional_tensor.FunctionalTensor
    is_dual = torch.autograd.forward_ad._current_level >= 0
    if not is_dual and all(type(x) is plain and x.device.type == _device_type.get() for x in tensors):
        result = _replacement(name, *_translation.complete(operator_of(name), args, kwargs))
        if result is not None:
            return result
    return usual(*args, **kwargs)


def opens_dual_level(module: Any) -> bool:
    """Whole operators have no forward-mode derivative, and Dynamo's graph opens a level unknown to `forward_ad`."""
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    names = (_translation.name_of(node.target) for graph in graphs for node in graph.nodes)
    return "python._enter_dual_level" in names


@contextlib.contextmanager
def kept_whole(device_type: str | None) -> Iterator[None]:
    """Replaces the operators' kernels in PyTorch's Python dispatcher, which runs only while it traces."""
    kernels = {name: dict(operator_of(name).py_kernels) for name in NAMES}
    try:
        for name, old in kernels.items():
            target = operator_of(name)
            for key in {_COMPOSITE} | (old.keys() & _KEYS):
                usual = old.get(key) or functools.partial(target._op_dk, _COMPOSITE)
                target.py_kernels[key] = functools.partial(_composite, name, usual)
            target._dispatch_cache.clear()
        with _taking(device_type):
            yield
    finally:
        for name, old in kernels.items():
            target = operator_of(name)
            target.py_kernels.clear()
            target.py_kernels.update(old)
            target._dispatch_cache.clear()
