"""Applies a table of rules to a program. Work that no result depends on is never part of a program to begin with."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property

from cudnn_cy._compiler.context import Context
from cudnn_cy._compiler.passes.orders import Orders
from cudnn_cy._compiler.places import Place
from cudnn_cy._ir import leaves
from cudnn_cy._ir.graph import Node, Primitive, Program, Value, made_since, next_serial

# Gives the values that replace a node's outputs, or None to keep it. Its operands are already rewritten.
Rule = Callable[[Node, "Sweep"], Sequence[Value] | Value | None]
Table = Sequence[tuple[Sequence[Primitive] | None, Rule]]  # None stands for every primitive


def parts_of(made: Sequence[Value] | Value | None, since: int) -> list[Node]:
    """The new nodes behind a rule's result. `since` is `next_serial()` from before the rule ran."""
    return made_since([made] if isinstance(made, Value) else made or (), since)


class Uses:
    """Who reads each value."""

    def __init__(self, nodes: Sequence[Node], results: Collection[Value]) -> None:
        self.results = set(results)
        self.readers: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in nodes:
            for value in dict.fromkeys(node.inputs):
                self.readers[value].append(node)

    def only_reader(self, value: Value) -> Node | None:
        return self.readers[value][0] if len(self.readers[value]) == 1 and value not in self.results else None


class Sweep:
    """One pass over the nodes, and what a rule may ask meanwhile."""

    def __init__(self, program: Program, context: Context, inputs: Mapping[Value, Place]) -> None:
        self.program, self.context, self._inputs = program, context, inputs
        self.nodes = program.nodes()
        self.original = self.nodes[0] if self.nodes else None  # of the node that a rule is shown
        self.shared: dict[Hashable, Value | None] = {}  # for rules that replace several nodes by one
        self.hulls: dict[Value, tuple[tuple[range, ...], Value]] = {}  # for patches.py
        self._reads: Counter[Value] = Counter()

    @cached_property
    def uses(self) -> Uses:
        """Among the original nodes."""
        return Uses(self.nodes, self.program.results)

    @cached_property
    def orders(self) -> Orders:
        return Orders(self._inputs, self.context)

    def once(self, value: Value) -> bool:
        return self._reads[value] <= 1

    def apply(self, table: Table) -> Program:
        """The first rule that applies to a node replaces it. With none, the result is the same program."""
        present = {node.op for node in self.nodes}
        rules = {op: [rule for ops, rule in table if ops is None or op in ops] for op in present}
        reads = Counter([*self.program.results, *(value for node in self.nodes for value in node.inputs)])
        new: dict[Value, Value] = {}
        has_changed = False
        for old in self.nodes:
            node = self.original = old
            if has_changed and old.op not in leaves.LEAVES:  # a copy, so that the nodes keep their order
                node = Node(old.op, tuple(new[value] for value in old.inputs), old.params)
                node.origin = old.origin
            since = next_serial()
            made = next((made for rule in rules[node.op] if (made := rule(node, self)) is not None), None)
            if made is not None:
                has_changed, made = True, [made] if isinstance(made, Value) else made
                for part in parts_of(made, since):
                    part.origin = part.origin or node.origin
            for before, after in zip(old.outputs, made or node.outputs, strict=True):
                new[before] = after
                self._reads[after] += reads[before]
        return self.program.with_results(map(new.__getitem__, self.program.results)) if has_changed else self.program


def exhaustively(program: Program, table: Table, context: Context, inputs: Mapping[Value, Place]) -> Program:
    while (result := Sweep(program, context, inputs).apply(table)) is not program:
        program = result
    return program


def merge_repeats(program: Program) -> Program:
    seen: dict[Hashable, Node] = {}
    new: dict[Value, Value] = {}
    for node in program.nodes():
        inputs = tuple(new[value] for value in node.inputs)
        if node.op.effect or node.op in (leaves.INPUT, leaves.SCALAR):
            key: Hashable = node
        elif node.op is leaves.CONSTANT:
            key = id(node.params["data"].array)
        else:  # repr, because 1, 1.0 and True are equal, and so are 0.0 and -0.0
            key = (
                node.op,
                inputs,
                *((k, repr(v) if isinstance(v, int | float) else v) for k, v in sorted(node.params.items())),
            )
        if key not in seen:
            seen[key] = node if node.op in leaves.LEAVES else Node(node.op, inputs, node.params)
            seen[key].origin = node.origin
        new.update(zip(node.outputs, seen[key].outputs, strict=True))
    return program.with_results(map(new.__getitem__, program.results))
