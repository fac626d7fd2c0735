"""Chains of patches: writes to parts of an array, and the sums of parts that are the gradients of its slices.

Each patch is pointwise work on the whole array, so n of them would move n times its bytes. A chain becomes one cat.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from cudnn_cy._compiler.passes.sweep import Sweep
from cudnn_cy._ir import leaves, views
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._ir.pointwise import POINTWISE

LEAST_ASSEMBLED = 5  # fewer patches fit one kernel
MOST_PIECES = 16  # for each patch; overlapping ones cut each other up
Box = tuple[range, ...]


class _Patch(NamedTuple):
    box: Box
    source: Value  # of the whole array's shape, or a number; only its elements in the box count
    is_added: bool
    below: Value


def _box(embedded: Value, shape: Sequence[int]) -> Box | None:
    """Where an array of zeros has its only other elements, if those are adjacent."""
    params = embedded.node.params
    if embedded.op is not views.EMBED or embedded.shape != shape or params["fill"] or set(params["steps"]) != {1}:
        return None
    return tuple(range(at, at + n) for at, n in zip(params["starts"], embedded.node.inputs[0].shape, strict=True))


def _is_all(x: Value, number: float) -> bool:
    return leaves.literal_value(views.base(x)) == number


def _patch(y: Value) -> _Patch | None:
    node = y.node
    if node.op is not POINTWISE or any(x.dtype != y.dtype and not x.weak for x in node.inputs[-2:]):
        return None
    if node.name == "where":
        mask, source, below = node.inputs
        box = _box(mask, y.shape)
        return _Patch(box, source, False, below) if box and _is_all(mask.node.inputs[0], True) else None
    for below, source in (node.inputs, node.inputs[::-1]) if node.name == "add" else ():
        if box := _box(source, y.shape):
            return _Patch(box, source, True, below)
    return None


def _part(x: Value, box: Box, like: Value) -> Value:
    """The elements of `x` in `box`, where `x` broadcasts to `like`."""
    own, shape = _box(x, like.shape), [len(side) for side in box]
    if own and _is_within(box, own):
        return views.strided_slice(x.node.inputs[0], [a.start - b.start for a, b in zip(box, own, strict=True)], shape)
    if own and not _meets(box, own):
        return views.full(shape, 0, like.dtype)
    if (number := leaves.literal_value(x)) is not None:
        return views.full(shape, number, like.dtype)
    x = POINTWISE(x, mode="cast", dtype=like.dtype, compute=x.dtype, weak=False) if x.weak else x
    return views.strided_slice(views.broadcast_to(x, like.shape), [side.start for side in box], shape)


def _is_within(inner: Box, outer: Box) -> bool:
    return all(b.start <= a.start and a.stop <= b.stop for a, b in zip(inner, outer, strict=True))


def _meets(one: Box, other: Box) -> bool:
    return all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in zip(one, other, strict=True))


def _hull(y: Value, sweep: Sweep) -> tuple[Box, Value] | None:
    """A box around all the patches of the chain that ends in `y`, and the array below them."""
    chain = []
    while y not in sweep.hulls and (patch := _patch(y)):
        chain.append((y, patch))
        y = patch.below
    found = sweep.hulls.get(y)
    for value, patch in reversed(chain):
        box, base = found or (patch.box, y)
        box = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(box, patch.box, strict=True))
        found = sweep.hulls[value] = box, base
    return found


def slice_of_patched(node: Node, sweep: Sweep) -> Value | None:
    """It reads the patch or the array below, so that a loop which reads what it has written needs no whole array."""
    (whole,), x = node.inputs, node.inputs[0]
    if set(node.params["steps"]) != {1}:
        return None
    box = tuple(range(at, at + n) for at, n in zip(node.params["starts"], node.output.shape, strict=True))
    added: list[Value] = []
    while x.shape == whole.shape and (patch := _patch(x)) and (hull := _hull(x, sweep)):
        if not _meets(box, hull[0]):
            x = hull[1]
        elif not _meets(box, patch.box):
            x = patch.below
        elif not _is_within(box, patch.box) or len(added) > MOST_PIECES:
            break
        elif patch.is_added:
            added.append(_part(patch.source, box, whole))
            x = patch.below
        else:
            x = patch.source
    return None if x is whole else sum(reversed(added), _part(x, box, whole))


def assemble(node: Node, sweep: Sweep) -> Value | None:
    """At the end of a chain."""
    assert sweep.original is not None
    y = base = node.output
    if not _patch(y):
        return None
    readers = sweep.uses.readers[sweep.original.output]
    if any((later := _patch(reader.output)) and later.below is sweep.original.output for reader in readers):
        return None
    patches: list[_Patch] = []
    while base.shape == y.shape and (base is y or sweep.once(base)) and (patch := _patch(base)):
        patches.append(patch)
        base = patch.below
    if box := _box(base, y.shape):
        patches.append(_Patch(box, base, False, base := leaves.literal(0)))
    if len(patches) < LEAST_ASSEMBLED:
        return None
    budget = [MOST_PIECES * len(patches)]
    return _joined(patches[::-1], base, tuple(map(range, y.shape)), y, budget)


def _joined(patches: Sequence[_Patch], base: Value, box: Box, y: Value, budget: list[int]) -> Value | None:
    """The elements of `y` in `box`. The patches are those that meet it, the earliest first."""
    axis = next((a for a, side in enumerate(box) if any(not _is_within((side,), (p.box[a],)) for p in patches)), None)
    if axis is None:
        last = max((number for number, patch in enumerate(patches) if not patch.is_added), default=-1)
        terms = [_part(x, box, y) for x in [base] * (last < 0) + [patch.source for patch in patches[max(last, 0) :]]]
        return sum(terms[1:], terms[0])
    side = box[axis]
    ends = (min(max(end, side.start), side.stop) for p in patches for end in (p.box[axis].start, p.box[axis].stop))
    cuts = sorted({side.start, side.stop, *ends})
    slabs: list[list[_Patch]] = [[] for _ in cuts[1:]]
    for patch in patches:
        own = slabs[bisect.bisect_left(cuts, patch.box[axis].start) : bisect.bisect_left(cuts, patch.box[axis].stop)]
        budget[0] -= len(own)
        if budget[0] < 0:
            return None
        for slab in own:
            slab.append(patch)
    parts = [
        _joined(slab, base, (*box[:axis], range(*ends_of_slab), *box[axis + 1 :]), y, budget)
        for slab, ends_of_slab in zip(slabs, itertools.pairwise(cuts), strict=True)
    ]
    return views.cat([part for part in parts if part], axis) if all(parts) else None
