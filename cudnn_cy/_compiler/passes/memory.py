"""Passes over the calls: drop the unread, write results in place, and share memory between steps."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cudnn_cy._compiler.calls import Call
from cudnn_cy._compiler.places import FULL_ALIGNMENT, Buffer, Place, rounded

LOOKAHEADS = (6, 3)  # steps
SPARE_SHARE, SPARE_BYTES = 0.02, 32 << 20  # what running steps side by side may add to an arena, or make it


def drop_unread(calls: Sequence[Call], deliveries: Sequence[Call]) -> list[Call]:
    """`deliveries` are the copies of the results to the caller's arrays, which follow the calls."""
    needed = {place.buffer for call in deliveries for place in call.reads}
    kept = []
    for call in reversed(calls):
        if any(place.buffer in needed or place.buffer.kind == "input" for place in call.writes):
            kept.append(call)
            needed.update(place.buffer for place in call.reads)
    return kept[::-1]


def write_in_place(
    calls: Sequence[Call], deliveries: Sequence[Call], overlaps: Mapping[Buffer, Mapping[Buffer, bool]]
) -> tuple[list[Call], dict[Buffer, Buffer]]:
    """Drops each delivery whose source can be computed where it is wanted.

    `overlaps` gives, for an input that is stored to, the other inputs that share its memory and whether exactly.
    Returns the other deliveries, and the buffer that each such temporary is to be.
    """
    first_write: dict[Buffer, int] = {}
    last_read: dict[Buffer, int] = {}
    for index, call in enumerate([*calls, *deliveries]):
        last_read.update({place.buffer: index for place in call.reads})
        for place in call.writes:
            first_write.setdefault(place.buffer, index)
    homes: dict[Buffer, Buffer] = {}
    kept = []
    for delivery in deliveries:
        source, (target,) = next(iter(delivery.reads), None), delivery.writes
        if source and source.buffer.kind == "temporary" and source.buffer not in homes and _is_whole(source, target):
            start = first_write[source.buffer]
            if all(
                last_read.get(buffer, -1) < start + (exact and (buffer, source.buffer) in calls[start].in_place)
                for buffer, exact in {target.buffer: True, **overlaps.get(target.buffer, {})}.items()
            ):
                homes[source.buffer] = target.buffer
                continue
        kept.append(delivery)
    return kept, homes


def reuse_operands(calls: Sequence[Call], deliveries: Sequence[Call], homes: dict[Buffer, Buffer]) -> None:
    """Has a step write over a temporary that it is the last to read. That halves what it needs of the L2 cache."""
    last_read = {place.buffer: call for call in [*calls, *deliveries] for place in call.reads}
    writers = Counter(buffer for call in calls for buffer in {place.buffer for place in call.writes})
    for call in reversed(calls):
        free = list(
            dict.fromkeys(x.buffer for x in call.reads if x.buffer.kind == "temporary" and last_read[x.buffer] is call)
        )
        for new in dict.fromkeys(place.buffer for place in call.writes):
            old = next(
                (old for old in free if (old, new) in call.in_place and old.size == new.size and old not in homes), None
            )
            if old and writers[new] == 1 and homes.get(new, new).kind != "input":
                homes[old] = homes.get(new, new)


def _is_whole(source: Place, target: Place) -> bool:
    order = target.order
    fills = source.byte_offset == 0 and source.buffer.size == source._replace(offset=source.size).byte_offset
    return fills and source.is_dense(order) and target.is_dense(order) and target.alignment == FULL_ALIGNMENT


def assign_offsets(
    calls: Sequence[Call], shared: Collection[Buffer], homes: Mapping[Buffer, Buffer]
) -> tuple[dict[Buffer, int], int]:
    """Offsets in one arena for the `shared` buffers and the workspaces, and its size.

    A step whose results are not read at once could run beside the next few, unless those reuse its memory. So that is
    kept from them where it costs little.
    """
    steps = [
        _Buffers(
            [homes.get(x.buffer, x.buffer) for x in call.reads],
            [homes.get(x.buffer, x.buffer) for x in call.writes],
            call.scratch,
        )
        for call in calls
    ]
    tight = _packed(steps, shared, 0)
    limit = max(tight[1] * (1 + SPARE_SHARE), min(2 * tight[1], SPARE_BYTES))
    return next((loose for n in LOOKAHEADS if (loose := _packed(steps, shared, n))[1] <= limit), tight)


class _Buffers(NamedTuple):
    reads: list[Buffer]
    writes: list[Buffer]
    scratch: Buffer


def _last_uses(steps: Sequence[_Buffers], lookahead: int) -> dict[Buffer, int]:
    last_use: dict[Buffer, int] = {}
    next_read: dict[Buffer, int] = {}
    for index, (reads, writes, scratch) in reversed(list(enumerate(steps))):
        awaited = min((next_read.get(buffer, len(steps)) for buffer in writes), default=len(steps))
        for buffer in (*reads, *writes, scratch):
            last_use[buffer] = max(last_use.get(buffer, 0), min(awaited - 1, index + lookahead))
        next_read.update(dict.fromkeys(reads, index))
    return last_use


def _packed(steps: Sequence[_Buffers], shared: Collection[Buffer], lookahead: int) -> tuple[dict[Buffer, int], int]:
    """Each buffer takes the first gap that it fits."""
    last_use = _last_uses(steps, lookahead)
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int]] = []  # start and end, sorted
    ending: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    total = 0
    for index, step in enumerate(steps):
        for buffer in [*(each for each in step.writes if each in shared), step.scratch]:
            if buffer.size and buffer not in offsets:
                size, start = rounded(buffer.size), 0
                for begin, end in live:
                    if begin - start >= size:
                        break
                    start = end
                offsets[buffer] = start
                bisect.insort(live, (start, start + size))
                ending[last_use[buffer]].append((start, start + size))
                total = max(total, start + size)
        for interval in ending.pop(index, ()):
            live.pop(bisect.bisect_left(live, interval))
    return offsets, total
