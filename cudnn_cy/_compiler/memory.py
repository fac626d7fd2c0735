"""Passes over the scheduled calls: drop the unread, write results in place, and share memory between steps."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from cudnn_cy._compiler.calls import Call
from cudnn_cy._compiler.places import FULL_ALIGNMENT, Buffer, Place

GRANULE = 256


def drop_unread(calls: Sequence[Call]) -> list[Call]:
    needed: set[Buffer] = set()
    kept = []
    for call in reversed(calls):
        visible = any(place.buffer.kind in ("input", "output") or place.buffer in needed for place in call.writes)
        if visible or any(node.op.effect for node in call.nodes):
            kept.append(call)
            needed.update(place.buffer for place in call.reads)
    return kept[::-1]


def write_in_place(
    calls: Sequence[Call], deliveries: Sequence[Call], overlaps: Mapping[Buffer, Mapping[Buffer, bool]]
) -> tuple[list[Call], dict[Buffer, Buffer]]:
    """Drops each final copy whose source can be computed where it is wanted.

    `overlaps` gives, for an input that is stored to, the other inputs that share its memory and whether exactly.
    Returns the calls, and the buffer that each such temporary is to be.
    """
    first_write: dict[Buffer, int] = {}
    reads: defaultdict[Buffer, list[tuple[int, Place]]] = defaultdict(list)
    for index, call in enumerate(calls):
        for place in call.writes:
            first_write.setdefault(place.buffer, index)
        for place in call.reads:
            reads[place.buffer].append((index, place))
    homes: dict[Buffer, Buffer] = {}
    dropped = set()
    for delivery in deliveries:
        (source,), (target,) = delivery.reads, delivery.writes
        if source.buffer.kind != "temporary" or source.buffer in homes or not _is_whole(source, target):
            continue
        start = first_write[source.buffer]
        writer = calls[start]
        if all(
            index < start or (index == start and exact and _replaces(writer, place, source.buffer))
            for buffer, exact in {target.buffer: True, **overlaps.get(target.buffer, {})}.items()
            for index, place in reads[buffer]
        ):
            homes[source.buffer] = target.buffer
            dropped.add(delivery)
    return [call for call in calls if call not in dropped], homes


def _is_whole(source: Place, target: Place) -> bool:
    order = target.order
    fills = source.byte_offset == 0 and source.buffer.size == source._replace(offset=source.size).byte_offset
    return fills and source.is_dense(order) and target.is_dense(order) and target.alignment == FULL_ALIGNMENT


def _replaces(call: Call, read: Place, written: Buffer) -> bool:
    """Whether each element of `read` is used only for the element that overwrites it."""
    if (read, written) in call.replaced:
        return True
    if len(call.writes) != 1 or read not in call.elementwise:
        return False
    write = call.writes[0]
    same = (read.shape, read.dtype, read.offset) == (write.shape, write.dtype, write.offset)
    return same and read.is_dense(write.order) and write.is_dense(write.order)


def assign_offsets(calls: Sequence[Call], shared: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Offsets in one arena for the `shared` buffers and the workspaces, and its size."""
    last_use = {place.buffer: index for index, call in enumerate(calls) for place in call.reads + call.writes}
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int]] = []  # start and end, sorted
    ending: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    total = 0
    for index, call in enumerate(calls):
        for buffer in [*(place.buffer for place in call.writes if place.buffer in shared), call.scratch]:
            if buffer.size and buffer not in offsets:
                size, start = rounded(buffer.size), 0
                for begin, end in live:
                    if begin - start >= size:
                        break
                    start = end
                offsets[buffer] = start
                bisect.insort(live, (start, start + size))
                ending[last_use.get(buffer, index)].append((start, start + size))
                total = max(total, start + size)
        for interval in ending.pop(index, ()):
            live.pop(bisect.bisect_left(live, interval))
    return offsets, total


def rounded(size: int) -> int:
    return -(-size // GRANULE) * GRANULE
