"""Picks the fastest strategy for a whole program."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cudnn_cy._compiler.caching import disk, process
from cudnn_cy._compiler.context import Strategy
from cudnn_cy._compiler.cudnn.calls import BackendCall
from cudnn_cy._compiler.planning import Planned
from cudnn_cy._ir.graph import Program


def fastest(
    program: Program,
    usual: Strategy,
    planned_by: Callable[[Strategy], Planned],
    race: Callable[[Sequence[Strategy]], int],
    circumstances: object,
) -> Strategy:
    """Of the usual strategy and those that differ from it in one choice, and give other steps."""
    if any("int" in value.dtype and value.dtype != "int8" for value in program.inputs):
        return usual  # lengths and indices cannot be made up
    rivals: dict[str, Strategy] = {}
    for strategy in (usual, *(usual._replace(**{name: not value}) for name, value in usual._asdict().items())):
        calls = planned_by(strategy).calls
        steps = [
            (c.operations, c.choice.graph if isinstance(c, BackendCall) else [x[1:] for x in c.reads]) for c in calls
        ]
        rivals.setdefault(repr(steps), strategy)
    strategies, key = list(rivals.values()), ("strategy", list(rivals), circumstances)
    if len(strategies) == 1:
        return usual

    def winner() -> int:
        stored = disk.load(key)
        index = race(strategies) if stored is None else int(stored)
        if stored is None:
            disk.store(key, "strategy", repr(strategies[index]), str(index).encode())
        return index

    return strategies[process.cached(repr(key), winner)]
