"""Turns groups of nodes into calls. The lowerings, one file a family, are written against this class."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cudnn_cy import bindings as b
from cudnn_cy._compiler import engines, errata, movement, places
from cudnn_cy._compiler.calls import BackendCall, Call, FixedCall
from cudnn_cy._compiler.descriptions import Builder, Refused
from cudnn_cy._compiler.partition import Group, Uses, partition
from cudnn_cy._compiler.places import FULL_ALIGNMENT, Buffer, Order, Place
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._ir import leaves, linear
from cudnn_cy._ir.graph import Node, Primitive, Value, ancestors

# A lowering adds the calls of a group and gives its results their places, or raises Refused. It is found by the
# group's anchor, or else its last node. Calls whose results end up unread are dropped, so an attempt needs no undoing.
Lowering = Callable[["Schedule", Group], None]
LOWERINGS: dict[Primitive, Lowering] = {}


def lowers(*primitives: Primitive) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(primitives, lowering))
        return lowering

    return register


def leaf_place(node: Node) -> Place:
    """Of a literal or a constant."""
    value = node.output
    if node.op is leaves.LITERAL:
        return Place(Buffer("literal", data=node.params["value"]), (), (), value.dtype)
    array = node.params["data"].array
    on_gpu = hasattr(array, "ptr")
    buffer = Buffer("constant", array.nbytes, data=array)
    return Place(buffer, value.shape, array.strides if on_gpu else places.dense_strides(value.shape), value.dtype)


class Strategy(NamedTuple):
    """Choices for the whole graph, which only a measurement can settle."""

    channels_last: bool = False  # for every convolution on tensor cores, whatever its operands' layout
    compiled_epilogues: bool = True  # fuse after a convolution or matmul also where that needs a runtime engine
    padded_channels: bool = False  # give a convolution of fewer than four input channels zeros up to four


class Schedule:
    def __init__(
        self,
        known: Mapping[Value, Place],
        policy: Policy,
        target: Target,
        strategy: Strategy,
        more_errata: Sequence[errata.Erratum] = (),
    ) -> None:
        self.places = dict(known)
        self.policy = policy
        self.target = target
        self.calls: list[Call] = []
        self.wanted: dict[Value, Order] = {}  # how results are to be returned or stored
        self.strategy = strategy
        self.uses = Uses([], [])
        self._errata = [each for each in (*errata.entries(), *more_errata) if errata.concerns(each, target)]
        self._ruled_out: list[str] = []  # by the errata, for the group that is being lowered
        self._copies: dict[tuple[Place, Order], Place] = {}

    def compute(self, results: Sequence[Value]) -> None:
        """Adds the calls for all that `results` depend on and that has no place yet."""
        nodes = ancestors(results, stop=self.places.__contains__)
        self.places.update({node.output: leaf_place(node) for node in nodes if node.op in leaves.LEAVES})
        outer, self.uses = self.uses, Uses(nodes, results)
        try:
            self.lower_all(nodes)
        finally:
            self.uses = outer

    def lower_all(self, nodes: Sequence[Node], reason: str = "") -> None:
        for group in partition(nodes, self.uses):
            if reason:
                group.reasons.insert(0, reason)
                reason = ""
            self.lower(group)

    def lower(self, group: Group) -> None:
        node, start = group.anchor or group.last, len(self.calls)
        if not any(value.size for value in group.last.outputs):
            self.places.update({value: self.allocate(value) for n in group.nodes for value in n.outputs})
            return
        outer, self._ruled_out = self._ruled_out, []
        try:
            LOWERINGS[node.op](self, group)
            if last := next((call for call in reversed(self.calls[start:]) if call.nodes), None):
                last.reasons += self._ruled_out
        except Refused as refusal:
            operands = " and ".join(map(repr, node.inputs))
            where = f"cuDNN {b.get_version()} on {self.target.name}"
            raise b.NotSupportedError(f"{node.name} of {operands} cannot run with {where}: {refusal}") from None
        finally:
            self._ruled_out = outer
        for call in self.calls[start:]:
            if call.nodes:
                call.reasons = group.reasons + call.reasons
                break

    def replace(self, node: Node, *outputs: Value) -> None:
        """Computes a node's results from other primitives, applied to the node's own operands."""
        self.wanted.update(
            {new: self.wanted[old] for old, new in zip(node.outputs, outputs, strict=True) if old in self.wanted}
        )
        needed = set(self.uses.escaping([node]))
        pairs = [(old, new) for old, new in zip(node.outputs, outputs, strict=True) if old in needed]
        self.compute([new for _, new in pairs])
        self.places.update({old: self.places[new] for old, new in pairs})

    def allocate(self, value: Value, order: Order | None = None) -> Place:
        return places.new_place("constant" if value.node.constant else "temporary", value.shape, value.dtype, order)

    def copy(self, source: Place, target: Place) -> None:
        """`source` may be a host number, or of a shape that broadcasts."""
        if target.size:
            self.calls.append(movement.copy(source.broadcast(target.shape), target))

    def dense(self, place: Place, order: Order | None = None) -> Place:
        """The same elements with no gaps, fully aligned and in `order` (by default row-major); copied if need be."""
        order = places.row_major(len(place.shape)) if order is None else order
        if place.is_dense(order) and place.alignment == FULL_ALIGNMENT:
            return place._replace(strides=places.dense_strides(place.shape, order))
        if (place, order) not in self._copies:
            made = places.new_place(
                "constant" if place.buffer.constant else "temporary", place.shape, place.dtype, order
            )
            self.copy(place, made)
            self._copies[place, order] = made
        return self._copies[place, order]

    def check_errata(self, nodes: Sequence[Node], function: str | None = None) -> list[errata.Erratum]:
        """Raises Refused if they rule out this step, or its fixed function. Returns those that name some engines."""
        is_product = any(node.op in (*linear.CONVOLUTIONS, linear.MATMUL) for node in nodes)
        if is_product and (type(self.policy.engine) is int or function is not None):  # the caller asked for it
            return []
        found = [each for each in self._errata if errata.matches(each, nodes)]
        for erratum in found:
            if not erratum.engines or (function and {function, *function.split()} & set(erratum.engines)):
                self._ruled_out.append(f"{function or 'its own engine'} is avoided: {erratum.reason}")
                raise Refused(erratum.reason)
        return found

    def backend(
        self,
        nodes: Sequence[Node],
        builder: Builder,
        results: Mapping[Value, Place],
        *,
        specialized: bool,
        **fields: Any,
    ) -> None:
        """Adds a backend graph, if cuDNN has an engine for it; otherwise raises Refused."""
        found = self.check_errata(nodes)
        avoided = {engine: erratum.reason for erratum in found for engine in erratum.engines if type(engine) is int}
        choice = engines.choose(builder.graph, self.policy, self.target, tuple(sorted(avoided)))
        written = {place.buffer for place in builder.written}
        reads = [place for place in builder.bound.values() if place.buffer not in written]
        call = BackendCall(
            reads=reads, writes=builder.written, choice=choice, bound=builder.bound, specialized=specialized, **fields
        )
        call.scratch.size = choice.workspace
        call.reasons += [f"engine {engine} is avoided: {avoided[engine]}" for engine in choice.passed_over]
        self.add(call, nodes, results)

    def fixed(self, nodes: Sequence[Node], results: Mapping[Value, Place], workspace: int = 0, **fields: Any) -> None:
        """Adds a FixedCall. It writes the places of `results`, and reads its other operands."""
        self.check_errata(nodes, fields["function"])
        limit = self.policy.workspace_limit
        if limit is not None and workspace > limit:
            raise Refused(f"it needs {workspace} bytes of workspace, more than workspace_limit={limit}")
        written = {place.buffer for place in results.values()}
        reads = [place for place in fields["operands"] if place and place.buffer not in written]
        call = FixedCall(reads=reads, writes=list(results.values()), **fields)
        call.scratch.size = workspace
        self.add(call, nodes, results)

    def add(self, call: Call, nodes: Sequence[Node], results: Mapping[Value, Place]) -> None:
        self.places.update(results)
        call.nodes = nodes
        call.values = {v: self.places[v] for node in nodes for v in (*node.inputs, *node.outputs) if v in self.places}
        self.calls.append(call)
