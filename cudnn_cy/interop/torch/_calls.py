"""Our calls within autograd, torch.func, and the graphs that PyTorch traces."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from cudnn_cy._core import stand_ins
from cudnn_cy._tracing.aliases import overlapping
from cudnn_cy._tracing.recording import Recording
from cudnn_cy._tracing.staged import Indices, Staged, restored
from cudnn_cy.interop.torch import _dynamo, _operator

DEVICE_TYPE = "cuda"
_serials = itertools.count()


@dataclasses.dataclass
class _Call:
    staged: Staged
    floats: Sequence[float]
    saved: Indices = ()  # among its inputs and outputs


def take_part(recording: Recording, arrays: Sequence[Any], floats: Sequence[float]) -> list[Any]:
    """What stands for each input of the call afterwards, and then its outputs."""
    closed = _dynamo.closed_over(recording)
    device = next(x.device for x in arrays if isinstance(x, torch.Tensor))
    tensors = [closed[id(x)] if id(x) in closed else _dynamo.as_tensor(x) for x in arrays]
    for slot, x in enumerate(tensors):
        if x.device.type != DEVICE_TYPE and isinstance(arrays[slot], torch.Tensor):
            raise ValueError(
                f"{recording.name}: {recording.input_name(slot)} is on the {x.device}. Move it to the GPU."
            )
    staged, operands = Staged.of(recording), [x.to(device) if x.device.type == "cpu" else x for x in tensors]
    is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if recording.written:
        _check_apart(recording, tensors)
    for slot in recording.written:
        if is_tracked and not tensors[slot].requires_grad and recording.input_name(slot).partition("[")[0] == "out":
            raise ValueError(f"{recording.name}: a tensor requires grad, and out= would be cut off from autograd.")
        if is_tracked and slot in staged.read_inputs:  # the gradient may need what it held
            operands[slot] = operands[slot].clone()
    foreign = [slot for slot, x in enumerate(arrays) if is_tracked and not isinstance(x, torch.Tensor)]
    if foreign:  # autograd would not notice a later write to one that it keeps
        _, saved = staged.with_residuals(tuple(i for i, x in enumerate(operands) if x.requires_grad))
        operands = [x.clone() if slot in foreign and slot in saved else x for slot, x in enumerate(operands)]
    outputs, count = apply(staged, operands, floats), len(recording.program.outputs)
    results = [*arrays, *outputs[:count]]
    for slot, value in zip(recording.written, outputs[count:], strict=True):
        x = tensors[slot]
        is_buffer = not x.requires_grad and (recording.has_buffers or not isinstance(arrays[slot], torch.Tensor))
        with torch.set_grad_enabled(is_tracked and not (is_buffer or slot in recording.written_untracked)):
            x.copy_(value)
        results[slot] = x if x.requires_grad else value if value.requires_grad else results[slot]
    return results


def _check_apart(recording: Recording, tensors: Sequence[Any]) -> None:
    """A stand-in has no memory, so it is shared only if it is given twice."""
    written, slots = set(recording.written), collections.defaultdict(list)
    for slot, x in enumerate(tensors):
        slots[id(x)].append(slot)
    pairs = {pair for same in slots.values() for pair in itertools.permutations(same, 2)}
    pairs.update(overlapping({slot: x for slot, x in enumerate(tensors) if not stand_ins.of(x)}))
    for slot, other in sorted(pairs):
        if slot in written and (other in written or recording.read_at[other] > recording.written_at[slot]):
            raise ValueError(
                f"{recording.name}: {recording.input_name(slot)} and {recording.input_name(other)} share memory, and "
                "the second is used after the first is written. Pass a copy of one."
            )


def apply(staged: Staged, tensors: Sequence[Any], floats: Sequence[float]) -> Any:
    varying = tuple(i for i, x in enumerate(tensors) if x.requires_grad) if torch.is_grad_enabled() else ()
    is_transformed = torch._C._are_functorch_transforms_active()
    if not (varying or is_transformed):
        return _run(staged, tensors, floats)
    forward, saved = staged.with_residuals(varying)
    if is_transformed:  # an outer transformation may differentiate by other inputs
        call = _Call(forward, floats, tuple(sorted({*saved, *range(len(tensors))})))
        return _Transformed.apply(call, *tensors)[: len(staged.program.outputs)]
    return CudnnFused.apply(_Call(forward, floats, saved), *tensors)[: len(staged.program.outputs)]


def _run(staged: Staged, tensors: Sequence[Any], floats: Sequence[float]) -> Any:
    tensors = [x.resolve_neg() for x in tensors]
    if stand_ins.is_recording(torch) or any(type(x) not in (torch.Tensor, torch.nn.Parameter) for x in tensors):
        if staged.is_random:  # one more float tells it from others, which PyTorch would merge with it
            return _operator.RANDOM_CALL(staged.text, tensors, [*floats, float(next(_serials))])
        return _operator.CALL(staged.text, tensors, floats)
    return staged(*tensors, *floats)


def _remember(ctx: Any, call: _Call, tensors: Sequence[Any], outputs: Sequence[Any]) -> None:
    ctx.call, known = call, (*tensors, *outputs)
    ctx.save_for_backward(*(known[i] for i in call.saved))


def _gradients(ctx: Any, needed: Sequence[bool], cotangents: Sequence[Any]) -> list[Any]:
    seeded = tuple(i for i, dy in enumerate(cotangents) if dy is not None and dy.is_floating_point())
    call, found = ctx.call, {}
    reached = functools.reduce(operator.or_, (call.staged.sources[i] for i in seeded), 0)
    varying = tuple(i for i, is_needed in enumerate(needed) if is_needed and reached >> i & 1)
    if seeded and varying:
        if any(torch._C._functorch.is_legacy_batchedtensor(cotangents[i]) for i in seeded):
            raise ValueError(
                f"{call.staged._name}: its gradient cannot take the batches of vectorize=True or "
                "is_grads_batched=True. Use torch.func.jacrev or torch.vmap."
            )
        given = (cotangents[i] for i in seeded)
        operands = [*ctx.saved_tensors, *(dy if dy.layout == torch.strided else dy.to_dense() for dy in given)]
        pullback = call.staged.pullback(call.saved, seeded, varying)
        found = dict(zip(varying, apply(pullback, operands, call.floats), strict=True))
    return [found.get(i) for i in range(len(needed))]


class CudnnFused(torch.autograd.Function):  # type: ignore[misc]
    """PyTorch shows this name in a result's grad_fn. The residuals are outputs, so that it has a second derivative."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> tuple[Any, ...]:
        outputs = _Transformed.forward(call, *tensors)
        _Transformed.setup_context(ctx, (call, *tensors), outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], cotangents)


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    """The same in the form that torch.func needs, which takes the host twice as long."""

    backward = CudnnFused.backward

    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[Any, ...]:
        return tuple(_run(call.staged, tensors, call.floats))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        _remember(ctx, inputs[0], inputs[1:], outputs)
        varying = sum(1 << i for i, x in enumerate(inputs[1:]) if x.requires_grad)
        sources = inputs[0].staged.sources
        ctx.mark_non_differentiable(*(y for y, bits in zip(outputs, sources, strict=True) if not bits & varying))
        ctx.set_materialize_grads(False)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], call: _Call, *tensors: Any) -> tuple[Any, Any]:
        """One call for each entry of the batch."""
        if call.staged.is_random and info.randomness != "different":
            raise RuntimeError(f"{call.staged._name}: it draws random numbers, so vmap needs randomness='different'.")
        if not info.batch_size:
            nothing = torch.cat([x.flatten()[:0] for x in tensors])  # through which each gets a gradient of zeros
            empty = [nothing.to(getattr(torch, y.dtype)).reshape(0, *y.shape) for y in call.staged.program.outputs]
            return tuple(empty), (0,) * len(empty)
        columns = [
            [x] * info.batch_size if axis is None else x.unbind(axis) for x, axis in zip(tensors, axes[1:], strict=True)
        ]
        rows = [apply(call.staged, entry, call.floats) for entry in zip(*columns, strict=True)]
        outputs = tuple(map(torch.stack, zip(*rows, strict=True)))
        return outputs, (0,) * len(outputs)


def _remember_all(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Any]) -> None:
    text, tensors, floats = inputs
    floats = floats[: len(restored(text).program.scalars)]
    _remember(ctx, _Call(restored(text), floats, tuple(range(len(tensors) + len(output)))), tensors, output)


def _of_operator(ctx: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    _, needed, floats = ctx.needs_input_grad
    return None, _gradients(ctx, needed, cotangents), [] if floats == [] else None


for _each in (_operator.CALL, _operator.RANDOM_CALL):
    torch.library.register_autograd(_each, _of_operator, setup_context=_remember_all)
