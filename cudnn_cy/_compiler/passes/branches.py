"""Finds which steps must wait for which. A CUDA graph runs the others side by side."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from cudnn_cy._compiler.calls import Call
from cudnn_cy._compiler.places import Buffer

WINDOW = 256  # a wait that another implies is dropped, as far back as this many steps


def predecessors(
    calls: Sequence[Call], offsets: Mapping[Buffer, int], homes: Mapping[Buffer, Buffer], overlaps: Iterable[Buffer]
) -> list[list[int]] | None:
    """The steps that each must wait for; None if that is always the one before.

    `overlaps` are the inputs that share memory with another. They count as one buffer.
    """
    shared = set(overlaps)
    writer: dict[Hashable, int] = {}
    readers: defaultdict[Hashable, list[int]] = defaultdict(list)
    arena = _Arena()
    found: list[list[int]] = []
    implied: list[int] = []  # for each step, bit n is set if it waits for the step n before it

    def memory(buffer: Buffer) -> Hashable:
        return "shared" if (buffer := homes.get(buffer, buffer)) in shared else buffer

    for index, call in enumerate(calls):
        written = [*(homes.get(place.buffer, place.buffer) for place in call.writes), call.scratch]
        earlier = [
            old for new in written if new in offsets and new not in writer for old in arena.occupy(new, offsets[new])
        ]
        reads, writes = [memory(x.buffer) for x in call.reads], [*map(memory, written), *["handle"] * call.is_exclusive]
        waits = {writer[each] for each in (*reads, *writes, *earlier) if each in writer}
        waits.update(reader for each in (*writes, *earlier) for reader in readers[each])
        direct, bits = [], 0
        for other in sorted(waits, reverse=True):
            if not bits >> (index - other) & 1:
                direct.append(other)
                bits |= (implied[other] | 1) << min(index - other, WINDOW) & (1 << WINDOW) - 1
        found.append(direct)
        implied.append(bits)
        for each in reads:
            readers[each].append(index)
        for each in writes:
            writer[each], readers[each] = index, []
    return None if all(index - 1 in direct for index, direct in enumerate(found) if index) else found


class _Arena:
    """Which buffer was the last in each stretch of memory."""

    def __init__(self) -> None:
        self.starts: list[int] = [0]
        self.owners: list[Buffer | None] = [None]

    def occupy(self, buffer: Buffer, start: int) -> list[Buffer]:
        """Returns those whose memory it takes."""
        end = start + buffer.size
        first, last = bisect.bisect_right(self.starts, start) - 1, bisect.bisect_right(self.starts, end) - 1
        taken = self.owners[first : last + (self.starts[last] < end)]
        keep = first + (self.starts[first] < start)
        self.starts[keep : last + 1], self.owners[keep : last + 1] = [start, end], [buffer, self.owners[last]]
        return [old for old in taken if old is not None and old is not buffer]
