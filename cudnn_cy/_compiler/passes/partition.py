"""Gathers the stages into groups, each of which becomes one step, or two if its reduction is split."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cudnn_cy._compiler import primitives
from cudnn_cy._compiler.context import Context
from cudnn_cy._compiler.epilogues import Epilogue
from cudnn_cy._compiler.kernels.fusion import Fusion, Scatter, Storage, Unfusable
from cudnn_cy._compiler.passes import costs, routes, stages
from cudnn_cy._compiler.passes.sweep import Uses
from cudnn_cy._compiler.places import Place
from cudnn_cy._ir import leaves
from cudnn_cy._ir.graph import Node, Program, Value

# A stage that joins a kernel further back than this many groups would hold its memory for too long, unless it is small.
NEAR = 4
MOST_ATTEMPTS = 4


@dataclass(eq=False)
class Group:
    nodes: list[Node]  # of a kernel, its stages
    position: int
    epilogue: Epilogue | None = None  # of a product
    fusion: Fusion | None = None  # of a kernel
    scatter: Scatter | None = None  # of a WRITE
    reads: dict[Value, None] = field(default_factory=dict)
    is_read: bool = False  # by another group, so it can no longer move behind those that follow it
    reasons: list[str] = field(default_factory=list)  # why it is not fused with what it reads

    @property
    def name(self) -> str:
        return self.nodes[-1].origin or self.nodes[-1].name


class Partition(NamedTuple):
    groups: list[Group]  # in an order in which they can run
    needed: set[Value]  # the values that must be in memory


def partition(program: Program, places: Mapping[Value, Place], context: Context) -> Partition:
    nodes = program.nodes()
    uses, base = Uses(nodes, program.results), stages.bases(nodes, places)
    stored = stages.find_stages(nodes, uses, places)
    epilogues = {each.nodes[-1]: each for each in routes.Router(uses, places, base, stored, context).choose(nodes)}
    sources = {value: found for value, found in base.items() if found in stored}
    read_once = {value for value in base if uses.only_reader(value)}
    grouping = _Grouping(Storage(places, sources, stages.find_rounded(nodes), read_once), context)
    for node in nodes:
        if node in epilogues:
            grouping.start(Group(list(epilogues[node].nodes), 0, epilogues[node]))
        elif node.output in stored and node.op not in leaves.LEAVES and any(y.size for y in node.outputs):
            if node.op in (*primitives.STANDALONE, primitives.JOINED):
                grouping.start(Group([node], 0))
            elif node.op is primitives.WRITE:
                grouping.overwrite(node)
            else:
                grouping.fuse(node)
    groups = sorted(grouping.groups, key=lambda group: group.position)
    needed = {x for group in groups for x in group.reads if grouping.owners.get(x) is not group}
    return Partition(groups, needed | {sources[value] for value in program.results})


class _Grouping:
    """A stage joins a kernel that has all its operands ready, or one that nothing reads yet, which can wait."""

    def __init__(self, storage: Storage, context: Context) -> None:
        self.storage, self.context = storage, context
        self.groups: list[Group] = []
        self.owners: dict[Value, Group] = {}
        self._last_reader: dict[Value, Group] = {}  # among the kernels
        self._positions = itertools.count()
        self._end = 0

    def start(self, group: Group) -> None:
        inner = {y for node in group.nodes for y in node.outputs}
        self._move_to_end(group)
        self.groups.append(group)
        self._record(
            group, group.nodes, self._sources(x for node in group.nodes for x in node.inputs if x not in inner)
        )

    def overwrite(self, node: Node) -> None:
        """Whatever reads the old contents stays before it."""
        old = self.storage.sources[node.inputs[0]]
        for group in self.groups:
            group.is_read |= old in group.reads
        self.start(Group([node], 0, scatter=Scatter(node, self.storage)))

    def fuse(self, stage: Node) -> None:
        reads, reasons = self._sources(stage.inputs), []
        producers = sorted({self.owners[x] for x in reads if x in self.owners}, key=lambda group: -group.position)
        largest = max(map(costs.nbytes, reads), default=0)
        siblings = [self._last_reader[x] for x in reads if x in self._last_reader and 4 * costs.nbytes(x) >= largest]
        is_small = 4 * costs.nbytes(stage.output) <= largest
        for group in list(dict.fromkeys([*(g for g in producers if g.fusion), *siblings]))[:MOST_ATTEMPTS]:
            if group.nodes[0].constant != stage.constant:
                continue
            is_ready = all(other is group or other.position < group.position for other in producers)
            is_near = self._end - group.position <= NEAR or (is_ready and (is_small or self._is_finish(group, stage)))
            try:
                if not is_near or (group.is_read and not is_ready):
                    raise Unfusable("another step stands between them")
                assert group.fusion is not None
                group.fusion.add(stage)
            except Unfusable as reason:
                if group in producers:
                    reasons.append(f"{stage.origin or stage.name} is not fused with {group.name}: {reason}")
                continue
            if not is_ready:
                self._move_to_end(group)
            group.nodes.append(stage)
            return self._record(group, [stage], reads)
        for group in producers:
            if group.epilogue and group.nodes[0].constant == stage.constant:
                name, product = stage.origin or stage.name, group.nodes[0].name
                why = group.epilogue.obstacle or "a kernel of its own is faster"
                reasons.append(f"{name} is not fused with {product}: {why}")
        return self.start(
            Group([stage], 0, fusion=Fusion(stage, self.storage, self.context.target.multiprocessors), reasons=reasons)
        )

    @staticmethod
    def _is_finish(group: Group, stage: Node) -> bool:
        """Whether the stage has no more elements than the results of the group's reduction."""
        return any(node.op in primitives.REDUCTIONS and node.output.size >= stage.output.size for node in group.nodes)

    def _move_to_end(self, group: Group) -> None:
        self._end = group.position = next(self._positions)

    def _record(self, group: Group, nodes: Sequence[Node], reads: Sequence[Value]) -> None:
        self.owners.update({y: group for node in nodes for y in node.outputs})
        group.reads.update(dict.fromkeys(reads))
        for value in reads:
            if (owner := self.owners.get(value, group)) is not group:
                owner.is_read = True
            if group.fusion and not self.storage.places[value].buffer.on_host:
                self._last_reader[value] = group

    def _sources(self, operands: Iterable[Value]) -> list[Value]:
        """The values in memory from which these are computed."""
        found: dict[Value, None] = {}
        pending, seen = list(operands)[::-1], set()
        while pending:
            value = pending.pop()
            if value in self.storage.sources:
                found[self.storage.sources[value]] = None
            elif value not in seen:
                seen.add(value)
                pending += value.node.inputs[::-1]
        return list(found)
