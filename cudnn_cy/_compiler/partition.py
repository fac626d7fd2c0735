"""Gathers nodes into the largest groups that might run as one step. Whether one does is for cuDNN to say."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from cudnn_cy._core import dtypes
from cudnn_cy._ir import leaves, linear, views
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._ir.pointwise import POINTWISE

ANCHORS = (*linear.CONVOLUTIONS, linear.MATMUL)  # pointwise work can follow these in the same step
MAX_NODES = 32
MAX_OPERANDS = 20
_UNREADABLE = ("float64", "int64", "int16")


@dataclass(eq=False)
class Group:
    nodes: list[Node]
    anchor: Node | None = None
    operands: set[Value] = field(default_factory=set)
    reasons: list[str] = field(default_factory=list)  # why it is not fused with what it reads

    @property
    def last(self) -> Node:
        return self.nodes[-1]


class Uses:
    """Who reads each value."""

    def __init__(self, nodes: Sequence[Node], results: Collection[Value]) -> None:
        self.results = set(results)
        self.readers: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in nodes:
            for value in node.inputs:
                self.readers[value].append(node)

    def escaping(self, nodes: Collection[Node]) -> list[Value]:
        """The outputs of `nodes` that are needed outside them."""
        inside = set(nodes)
        return [v for n in nodes for v in n.outputs if v in self.results or not inside.issuperset(self.readers[v])]


def has_engine(node: Node) -> bool:
    """Whether cuDNN's pointwise engine can do it. That engine computes in float32 alone."""
    compute, result = node.params["compute"], node.output.dtype
    if any(value.dtype in _UNREADABLE and not value.weak for value in node.inputs):
        return False
    if node.name == "cast":
        return result == "int8" or (dtypes.is_floating(result) and result != "float64")
    return compute == "bool" or (dtypes.is_floating(compute) and compute != "float64")


def partition(nodes: Sequence[Node], uses: Uses) -> list[Group]:
    """The groups, in an order in which they can run.

    A group stays open to new members until something outside reads one of its values, and runs when it closes. So no
    group ever waits for itself.
    """
    closed: list[Group] = []
    open_by_node: dict[Node, Group] = {}
    open_by_operand: dict[Value, Group] = {}
    done: set[Node] = set()

    def close(group: Group) -> None:
        closed.append(group)
        done.update(group.nodes)
        for member in group.nodes:
            open_by_node.pop(member, None)

    for node in nodes:
        if node.op in leaves.LEAVES:
            continue
        group = Group([node], node if node.op in ANCHORS else None, _operands(node))
        sources = list(dict.fromkeys(open_by_node[v.node] for v in node.inputs if v.node in open_by_node))
        for source in sorted(sources, key=lambda source: source.anchor is None):
            reason = _obstacle(source, group, uses)
            if reason is None:
                _absorb(group, source)
                continue
            close(source)
            if reason:
                group.reasons.append(f"{node.name} is not fused with {source.last.name}: {reason}")
        if node.op not in views.VIEWS:
            group.reasons += _earlier_reasons(node, done, [n for source in sources for n in source.nodes])
        if node.op is POINTWISE and group.anchor is None:  # siblings that read the same array read it once
            for value in node.inputs:
                sibling = open_by_operand.get(value)
                is_open = sibling and open_by_node.get(sibling.last) is sibling and sibling.last not in group.nodes
                is_alike = sibling and value.shape == node.output.shape == sibling.last.output.shape
                if sibling and is_open and is_alike and _obstacle(sibling, group, uses) is None:
                    _absorb(group, sibling)
            open_by_operand.update(dict.fromkeys((value for value in group.operands if value.ndim), group))
        open_by_node.update(dict.fromkeys(group.nodes, group))
        # A product that nothing reads, such as a weight's gradient, would otherwise hold its operands to the end.
        is_final = group.anchor and all(set(uses.readers[n.output]) <= set(group.nodes) for n in group.nodes)
        if is_final or (node.op is not POINTWISE and node.op not in ANCHORS):
            close(group)
    for group in list(dict.fromkeys(open_by_node.values())):
        close(group)
    return closed


def _operands(node: Node) -> set[Value]:
    return {value for value in node.inputs if value.op is not leaves.LITERAL}


def _absorb(group: Group, other: Group) -> None:
    group.nodes = sorted(group.nodes + other.nodes, key=lambda node: node.serial)
    group.anchor = group.anchor or other.anchor
    group.operands = (group.operands | other.operands) - {node.output for node in group.nodes}
    group.reasons = other.reasons + group.reasons


def _obstacle(source: Group, group: Group, uses: Uses) -> str | None:
    """Why `source` cannot join `group`, whose last node reads it; "" if that is not worth a word."""
    node, producer = group.last, source.last
    if node.op in views.VIEWS or producer.constant != node.constant:
        return ""
    if source.anchor and group.anchor:
        return "an engine takes one convolution or matmul at a time"
    if node.op is not POINTWISE:
        return f"{node.name} reads its operands from memory"
    if len(source.nodes) + len(group.nodes) > MAX_NODES or len(source.operands | group.operands) > MAX_OPERANDS:
        return f"a step holds at most {MAX_NODES} operations on {MAX_OPERANDS} arrays"
    if producer.output.shape != node.output.shape:
        fused = [*source.nodes, node]
        if source.anchor or group.anchor or set(uses.escaping(fused)) - {node.output}:
            return "its result is broadcast to a larger shape"
    anchor = source.anchor or group.anchor
    pointwise = [member for member in source.nodes + group.nodes if member.op is POINTWISE]
    if len({has_engine(member) for member in pointwise}) > 1:
        return "cuDNN's pointwise engine does not compute in float64 or on integers"
    if anchor and any(member.output.shape != node.output.shape for member in pointwise):
        return "its operands are computed in a smaller shape"
    return None


def _earlier_reasons(node: Node, done: set[Node], considered: Collection[Node]) -> list[str]:
    """For the operands whose groups had closed before `node` came."""
    reasons = []
    for value in node.inputs:
        source = value.node
        while source.op in views.VIEWS:
            source = source.inputs[0].node
        if source in done and source not in considered and not source.constant:
            if source.op is not POINTWISE and source.op not in ANCHORS:
                why = f"{source.name} runs as a step of its own"
            elif source is not value.node:
                why = f"a {value.node.name} stands between them"
            else:
                why = "an earlier step needs that result in memory"
            reasons.append(f"{node.name} is not fused with {source.name}: {why}")
    return reasons
