"""Local response normalization: average pooling of the squares, and pointwise work.

cuDNN's own call slides one running sum along the channels. After an element that is huge, infinite or NaN, that sum is
wrong for all later channels, and their results are finite and wrong.
"""

from __future__ import annotations

from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.schedule import Schedule, lowers
from cudnn_cy._ir import response_norm
from cudnn_cy._ir.response_norm import LRN, LRN_BACKWARD


@lowers(LRN, LRN_BACKWARD)
def _group(schedule: Schedule, group: Group) -> None:
    node = group.last
    compose = response_norm.composed if node.op is LRN else response_norm.composed_backward
    schedule.replace(node, *compose(*node.inputs, **node.params))
