"""Turns each group into calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress

from cudnn_cy._compiler import cublas, primitives
from cudnn_cy._compiler.context import Context, Refused
from cudnn_cy._compiler.cudnn import attention, convolution, experts, matmul, recurrent, sampling
from cudnn_cy._compiler.cudnn.calls import BackendCall
from cudnn_cy._compiler.cudnn.faults.products import MIXED_GROUPS, ZERO_COTANGENTS
from cudnn_cy._compiler.epilogues import Epilogue
from cudnn_cy._compiler.kernels import calls as kernel_calls
from cudnn_cy._compiler.kernels import handwritten, ordering, quantized, repair
from cudnn_cy._compiler.kernels.fusion import Fusion, Scatter
from cudnn_cy._compiler.lowering import Lowering
from cudnn_cy._compiler.passes.orders import on_tensor_cores
from cudnn_cy._compiler.passes.partition import Group, Partition
from cudnn_cy._compiler.places import Buffer, Place
from cudnn_cy._ir import linear, sorting, views
from cudnn_cy._ir.attention import KEPT
from cudnn_cy._ir.ctc import CTC
from cudnn_cy._ir.graph import Node, Primitive, Value
from cudnn_cy._ir.sampling import SAMPLE_BACKWARD


def _ctc(lowering: Lowering, node: Node) -> None:
    operands, (loss, gradient) = [lowering.dense(lowering.places[x]) for x in node.inputs], node.outputs
    results = lowering.places[loss], lowering.places[gradient] if gradient in lowering.needed else None
    lowering.calls.append(handwritten.ctc(node, operands, *results))


def _ordering(lowering: Lowering, node: Node) -> None:
    (x, *others), y = [lowering.places[x] for x in node.inputs], lowering.places[node.output]
    if node.op is sorting.SORT:
        lowering.calls += ordering.sort(node, x, y)
    elif node.op is sorting.SCAN:
        lowering.calls += ordering.scan(node, x, next(iter(others), None), y, lowering.target.multiprocessors)
    else:
        lowering.calls.append(ordering.search(node, x, others[0], y))


def _quantized(lowering: Lowering, node: Node) -> None:
    operands = [lowering.dense(lowering.places[x]) for x in node.inputs]
    lowering.calls.append(quantized.product(node, operands, lowering.places[node.output]))


_LOWERINGS: dict[Primitive, Callable[[Lowering, Node], None]] = {
    **dict.fromkeys(primitives.ATTENTIONS, attention.lower),
    **dict.fromkeys(primitives.RECURRENTS, recurrent.lower),
    KEPT: attention.lower_kept,
    **dict.fromkeys(primitives.ORDERINGS, _ordering),
    CTC: _ctc,
    primitives.QUANTIZED_MATMUL: _quantized,
    primitives.EXPERT_MATMUL: experts.lower,
    SAMPLE_BACKWARD: sampling.lower,
    primitives.JOINED: lambda lowering, node: None,
    primitives.RANDOM_KEY: lambda to, node: to.calls.append(handwritten.random_key(node, to.places[node.output])),
}
_SILENT = (*views.VIEWS, views.ARRANGE, primitives.COPY, primitives.RUN_TIME)  # no step is named after these


def lower(partition: Partition, places: Mapping[Value, Place], context: Context) -> Lowering | None:
    """None if a library has refused something. The context then knows, and the passes go another way."""
    lowering, is_complete = Lowering(context, places, partition.needed), True
    ends_at_start: dict[Buffer, bool] = {}
    for group in partition.groups:
        start, lowering.ruled_out = len(lowering.calls), []
        try:
            if group.fusion:
                _kernel(lowering, group.fusion, ends_at_start)
            elif group.scatter:
                _scatter(lowering, group.scatter)
            elif group.epilogue:
                _product(lowering, group.epilogue)
                _repair(lowering, group.epilogue)
            else:
                _LOWERINGS[group.nodes[0].op](lowering, group.nodes[0])
        except Refused as refusal:
            context.refuse(group.nodes, refusal)
            is_complete = False
        for call in [call for call in lowering.calls[start:] if call.nodes][:1]:
            call.reasons[:0] = [*group.reasons, *_detours(group, context)]
        for call in lowering.calls[start:]:
            backwards = isinstance(call, kernel_calls.KernelCall) and call.backwards
            ends_at_start.update(dict.fromkeys((place.buffer for place in call.reads + call.writes), backwards))
    return lowering if is_complete else None


def _kernel(lowering: Lowering, fusion: Fusion, ends_at_start: Mapping[Buffer, bool]) -> None:
    """It starts at the end of its largest operand that the step before touched last, which is still in the L2 cache."""
    kernel = fusion.kernel(lowering.needed)
    known = [load.detail.place.buffer for load in kernel.streamed if load.detail.place.buffer in ends_at_start]
    backwards = bool(known) and not ends_at_start[known[0]]
    nodes = sorted((node for node in fusion.nodes if node.op not in _SILENT), key=lambda node: node.serial)
    lowering.calls += kernel_calls.calls_of(
        kernel, lowering.target, nodes, split=fusion.is_split, extent=fusion.extent, backwards=backwards
    )


def _scatter(lowering: Lowering, scatter: Scatter) -> None:
    nodes = sorted((node for node in scatter.nodes if node.op not in _SILENT), key=lambda node: node.serial)
    lowering.calls += kernel_calls.calls_of(scatter.kernel, lowering.target, nodes, extent=scatter.extent)
    lowering.forget_copies(scatter.kernel.stores[0].access.place.buffer)


def _product(lowering: Lowering, epilogue: Epilogue) -> None:
    on_cudnn = matmul.lower if epilogue.nodes[0].op is linear.MATMUL else convolution.lower
    if epilogue.route != "cublas":
        return on_cudnn(lowering, epilogue)
    if len(epilogue.nodes) > 1:
        return cublas.lower(lowering, epilogue)
    with suppress(Refused):
        return cublas.lower(lowering, epilogue)
    return on_cudnn(lowering, epilogue)


def _repair(lowering: Lowering, epilogue: Epilogue) -> None:
    """Whether a filter's gradient or a depthwise convolution needs it shows only in the engine that it has got."""
    node, calls = epilogue.nodes[0], lowering.calls
    index = next(index for index in reversed(range(len(calls))) if calls[index].nodes)  # a copy may follow it
    product = calls[index]
    leaks = epilogue.leaks
    if isinstance(product, BackendCall) and node.output.dtype != "float64" and _adds_zeros(product, lowering):
        leaks = leaks._replace(source=True)
    if any(leaks):
        arrays = [product.values[x] for x in (*node.inputs, node.output)]
        calls.insert(index + 1, repair.call(product, arrays, leaks, lowering.target.multiprocessors))


def _adds_zeros(call: BackendCall, lowering: Lowering) -> bool:
    node = call.nodes[0]
    if node.op not in (linear.CONV, linear.CONV_DATA):
        return ZERO_COTANGENTS.applies(call)
    may_have_tiles = call.has_tensor_cores or (lowering.policy.autotune and on_tensor_cores(node, lowering.context))
    is_repairable = len(call.nodes) == 1 and node.inputs[0].dtype != "int8" and not lowering.context.is_reference
    return is_repairable and may_have_tiles and MIXED_GROUPS.applies(node, True)


def _detours(group: Group, context: Context) -> list[str]:
    """Why the operation that this group is a part of is not one step. Each is told once."""
    names = [node.origin or node.name for node in (group.fusion.nodes if group.fusion else group.nodes)]
    return [context.detours.pop(name) for name in names if name in context.detours]
