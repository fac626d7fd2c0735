"""Batch norm in training and its gradient as fixed-function calls.

They take any number of channels and float64, compile nothing, and in NCHW are faster than the backend's engine.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cudnn_cy._compiler import fixed, layouts, places
from cudnn_cy._compiler.descriptions import Refused
from cudnn_cy._compiler.places import Buffer, Place
from cudnn_cy._compiler.schedule import Schedule
from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._ir.normalization import NORM
from cudnn_cy._ir.pointwise import cast
from cudnn_cy._runtime import normalization_steps

_GRID_LIMIT = 65535


def replaceable(schedule: Schedule, node: Node, old: Value) -> bool:
    """Whether a running statistic may be overwritten while the step runs: no other operand shares its memory."""
    return [schedule.places[value].buffer for value in node.inputs].count(schedule.places[old].buffer) == 1


def lower(schedule: Schedule, node: Node) -> None:
    """Of a NORM or a NORM_BACKWARD. Raises Refused."""
    x = node.inputs[0 if node.op is NORM else 1]
    wide = promotion.accumulator(x.dtype)
    if x.dtype not in ("float16", "float32", "float64") or max(x.shape[:2]) > _GRID_LIMIT:
        raise Refused("its fixed-function call does not take this type or size")
    if node.op is NORM and node.inputs[5:] and not schedule.places[node.inputs[5]].buffer.on_host:
        raise Refused("its fixed-function call takes the momentum from the host")
    is_last = layouts.is_channels_last(schedule.places[x])
    order = places.channels_last(x.ndim) if is_last else places.row_major(x.ndim)
    seen_order = places.channels_last(4) if is_last else places.row_major(4)
    shape = (*x.shape[:2], math.prod(x.shape[2:-1]), math.prod(x.shape[2:][-1:]))
    descriptors = [
        fixed.tensor(x.dtype, shape, places.dense_strides(shape, seen_order), seen_order),
        fixed.tensor(wide, (1, shape[1], 1, 1), (shape[1], 1, 1, 1)),
    ]

    widened = [value if value.weak or value.shape == x.shape else cast(value, wide) for value in node.inputs]
    if tuple(widened) != node.inputs:
        made = node.op.apply(*widened, **node.params)
        return schedule.replace(node, *(cast(new, old.dtype) for new, old in zip(made, node.outputs, strict=True)))

    def read(values: Sequence[Value]) -> list[Place]:
        return [schedule.dense(schedule.places[value], order) for value in values]

    results = {value: schedule.allocate(value, order) for value in node.outputs}
    written = list(results.values())
    replaced: list[tuple[Place, Buffer]] = []
    operands: list[Place | None] = [*written[:3], *read(node.inputs[: 3 if node.op is NORM else 5])]
    if node.op is NORM and written[3:]:
        olds, momentum = node.inputs[3:5], schedule.places[node.inputs[5]]
        operands += [*written[3:], *read(olds), momentum._replace(dtype="float64")]
        triples = zip(olds, read(olds), written[3:], strict=True)
        replaced = [(place, new.buffer) for old, place, new in triples if replaceable(schedule, node, old)]
    elif node.op is NORM:
        operands += [None] * 5
    return schedule.fixed(
        [node],
        results,
        function="cudnnBatchNormalization" + ("ForwardTraining" if node.op is NORM else "Backward"),
        step=normalization_steps.BatchNorm if node.op is NORM else normalization_steps.BatchNormBackward,
        operands=operands,
        descriptors=descriptors,
        reals=[node.params.get("eps", 0.0)],
        is_double=x.dtype == "float64",
        replaced=replaced,
    )
