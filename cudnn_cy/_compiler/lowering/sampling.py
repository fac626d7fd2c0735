"""Bilinear sampling: cuDNN's spatial transformer, whose gradient adds in no fixed order."""

from __future__ import annotations

from contextlib import suppress

from cudnn_cy import bindings as b
from cudnn_cy._compiler import fixed, layouts, places
from cudnn_cy._compiler.descriptions import Refused, data_type
from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._ir import sampling
from cudnn_cy._ir.graph import Node
from cudnn_cy._ir.sampling import LAID_OUT_LIKE, SAMPLE, SAMPLE_BACKWARD
from cudnn_cy._runtime import layer_steps

layouts.RULES[LAID_OUT_LIKE] = lambda node, operands: layouts.image_order(operands[0])


@lowers(LAID_OUT_LIKE)
def _laid_out_like(schedule: Schedule, group: Group) -> None:
    schedule.places[group.last.output] = schedule.places[group.last.inputs[1]]


@lowers(SAMPLE)
def _forward(schedule: Schedule, group: Group) -> None:
    with suppress(Refused):
        return _fixed(schedule, group.last)
    return schedule.replace(group.last, sampling.composed(*group.last.inputs))


@lowers(SAMPLE_BACKWARD)
def _backward(schedule: Schedule, group: Group) -> None:
    if not schedule.policy.deterministic:
        with suppress(Refused):
            return _fixed(schedule, group.last)
    return schedule.replace(group.last, *sampling.composed_backward(*group.last.inputs))


def _fixed(schedule: Schedule, node: Node) -> None:
    (x, grid, *_), forward = node.inputs, node.op is SAMPLE
    if grid.size >= places.INDEX_LIMIT:
        raise Refused("the sampler takes grids of fewer than 2**31 elements")
    sampled = x.shape[:2] + grid.shape[1:3]
    images = [fixed.tensor(x.dtype, shape, places.dense_strides(shape)) for shape in (x.shape, sampled)]
    transformer = b.SpatialTransformerDescriptor()
    transformer.set_nd(b.SamplerType.BILINEAR, data_type(x.dtype), sampled)
    results = {value: schedule.allocate(value) for value in node.outputs}
    schedule.fixed(
        [node],
        results,
        function="cudnnSpatialTfSamplerForward" if forward else "cudnnSpatialTfSamplerBackward",
        step=layer_steps.Sample if forward else layer_steps.SampleBackward,
        operands=[*results.values(), *(schedule.dense(schedule.places[value]) for value in node.inputs)],
        descriptors=[*images, transformer],
        is_double=x.dtype == "float64",
    )
