"""Finds how much of the pointwise work after a convolution or matmul cuDNN takes in the same step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cudnn_cy._compiler.descriptions import Refused
from cudnn_cy._compiler.partition import Group
from cudnn_cy._compiler.schedule import Schedule
from cudnn_cy._ir.graph import Node

SHORT = 5  # no pattern with an engine of its own has more nodes


def fuse_most(
    schedule: Schedule, group: Group, fuse: Callable[[Sequence[Node]], None], alone: Callable[[], None]
) -> None:
    """`fuse` adds the anchor, which comes first, with some nodes after it, or raises Refused. `alone` must succeed."""
    anchor = group.anchor
    assert anchor is not None
    others = [node for node in group.nodes if node is not anchor]

    def accepted(epilogue: Sequence[Node]) -> bool:
        if len(schedule.uses.escaping([anchor, *epilogue])) > 1:
            return False  # cuDNN accepts a product with several results, and may then fail to launch it
        try:
            fuse([anchor, *epilogue])
        except Refused:
            return False
        return True

    following = {anchor}
    for node in others:
        if any(value.node in following for value in node.inputs):
            following.add(node)
    beside = [node for node in others if node not in following]
    after = [node for node in others if node in following]
    # The fusion engines accept a result that does not come from the product, and may then leave it unwritten.
    is_whole = all(value.node in following for value in schedule.uses.escaping(group.nodes))
    if others and is_whole and accepted(others):
        return
    schedule.lower_all(beside)
    lengths = [n for n in range(len(after), 0, -1) if n < SHORT or n == len(after)]
    taken = next((n for n in lengths if (beside or n < len(after)) and accepted(after[:n])), 0)
    if not taken:
        alone()
    if after[taken:]:
        tried = " + ".join(node.name for node in [anchor, *after[: taken + 1]])
        reason = f"{after[taken].name} is not fused with {anchor.name}: cuDNN has no engine for {tried}"
        schedule.lower_all(after[taken:], f"{reason} with these types, layout and options")
