"""Gives independent kernels that have the same code one launch, as for the many small updates of an optimizer."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Sequence

from cudnn_cy._compiler.calls import Call
from cudnn_cy._compiler.kernels.calls import KernelCall
from cudnn_cy._compiler.places import Buffer

MOST_HELD = 16 << 20  # bytes of temporaries that a batch may keep alive while it waits for more members


@dataclasses.dataclass(eq=False)
class _Batch:
    members: list[KernelCall]
    held: int = 0
    is_open: bool = True


def batch(calls: Sequence[Call]) -> list[Call]:
    """A batch runs where its last member would, so it closes once anything reads a member's result.

    It also closes once a scatter overwrites a member's operand.
    """
    waiting: dict[Hashable, _Batch] = {}
    writers: dict[Buffer, list[_Batch]] = {}
    readers: dict[Buffer, list[_Batch]] = {}
    batches: dict[Call, _Batch] = {}
    previous: Call | None = None
    for call in calls:
        for place in call.reads:
            for writer in writers.pop(place.buffer, ()):
                writer.is_open = False
        for place in call.writes:
            for reader in readers.pop(place.buffer, ()) if place in call.reads else ():
                reader.is_open = False
        if isinstance(call, KernelCall) and call.is_batchable:
            key = call.body, call.name, call.threads, call.is_setup
            found = waiting.get(key)
            is_in_reach = found and (found.held <= MOST_HELD or found.members[-1] is previous)
            if not (found and found.is_open and is_in_reach and len(found.members) < call.capacity):
                found = waiting[key] = _Batch([])
            found.members.append(call)
            found.held += sum(place.buffer.size for place in call.reads if place.buffer.kind == "temporary")
            batches[call] = found
            for place in call.writes:
                writers.setdefault(place.buffer, []).append(found)
            for place in call.reads:
                readers.setdefault(place.buffer, []).append(found)
        previous = call
    last = [call for call in calls if call not in batches or batches[call].members[-1] is call]
    return [_merged(batches[call].members) if call in batches else call for call in last]


def _merged(members: Sequence[KernelCall]) -> KernelCall:
    if len(members) == 1:
        return members[0]
    readers = Counter(buffer for call in members for buffer in {place.buffer for place in call.reads})
    return dataclasses.replace(
        members[0],
        reads=[place for call in members for place in call.reads],
        writes=[place for call in members for place in call.writes],
        in_place={pair for call in members for pair in call.in_place if readers[pair[0]] == 1},
        jobs=[job for call in members for job in call.jobs],
    )
