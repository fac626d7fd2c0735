"""Checks the writes in place. The layout pass gives a WRITE its operand's memory before the steps have an order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from cudnn_cy._compiler.passes import stages
from cudnn_cy._compiler.passes.partition import Partition
from cudnn_cy._compiler.places import Buffer, Place
from cudnn_cy._compiler.primitives import WRITE
from cudnn_cy._ir.graph import Node, Program, Value


def too_early(program: Program, partition: Partition, places: Mapping[Value, Place]) -> set[int]:
    """The WRITEs that destroy what is still read, numbered in the program's order. Each needs a copy to write to."""
    if not any(group.scatter for group in partition.groups):
        return set()
    nodes = program.nodes()
    writes: defaultdict[Buffer, list[Node]] = defaultdict(list)
    found: set[Node] = set()

    def read(values: Iterable[Value]) -> None:
        for value in values:
            earlier = writes[places[value].buffer]
            following = earlier.index(value.node) + 1 if value.node in earlier else 0
            found.update(earlier[following : following + 1])

    for group in partition.groups:
        read(group.reads)
        if group.scatter:
            buffer = places[group.nodes[0].output].buffer
            writes[buffer].append(group.nodes[0])
            if any(load.detail.place.buffer is buffer for load in group.scatter.kernel.loads):
                found.add(group.nodes[0])
    base = stages.bases(nodes, places)
    read(base[value] for value in program.results)
    return {number for number, node in enumerate(node for node in nodes if node.op is WRITE) if node in found}
