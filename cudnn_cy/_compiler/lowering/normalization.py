"""Normalization, from reductions and pointwise work."""

from __future__ import annotations

from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._ir import normalization


@lowers(normalization.NORM)
def _forward(schedule: Schedule, group: Group) -> None:
    node = group.last
    schedule.replace(node, *normalization.composed(*node.inputs, **node.params))


@lowers(normalization.NORM_BACKWARD)
def _backward(schedule: Schedule, group: Group) -> None:
    node = group.last
    schedule.replace(node, *normalization.composed_backward(*node.inputs, **node.params))
