"""What a lowering works with: it turns one group of nodes into calls, or raises Refused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from cudnn_cy._compiler import errata, places, primitives
from cudnn_cy._compiler.calls import Call
from cudnn_cy._compiler.context import Context, Refused
from cudnn_cy._compiler.kernels import calls as kernel_calls
from cudnn_cy._compiler.places import FULL_ALIGNMENT, Buffer, Order, Place
from cudnn_cy._ir.graph import Node, Value


class Lowering:
    """Calls whose results end up unread are dropped, so an attempt that is refused needs no undoing."""

    def __init__(self, context: Context, known: Mapping[Value, Place], needed: Collection[Value]) -> None:
        self.context, self.policy, self.target = context, context.policy, context.target
        self.places = known
        self.needed = needed  # the values that are read from memory
        self.calls: list[Call] = []
        self.ruled_out: list[str] = []  # by the errata, for the group that is being lowered
        self._copies: dict[tuple[Place, Order], Place] = {}
        self._copiers: defaultdict[Buffer, list[Call]] = defaultdict(list)

    def copy(self, source: Place, target: Place, times: int = 1) -> None:
        """`source` may be a number on the host, or of a shape that broadcasts."""
        if target.size:
            self.calls.append(kernel_calls.copy(source.broadcast(target.shape), target, self.target, times))
            self._copiers[target.buffer].append(self.calls[-1])

    def copies_for(self, reads: Sequence[Place], given: Collection[Buffer]) -> list[Call]:
        """The calls of `copy` that make these places of the `given` buffers, in order."""
        copiers = [call for x in reads if x.buffer not in given for call in self._copiers.get(x.buffer, ())]
        return [each for call in copiers for each in (*self.copies_for(call.reads, given), call)]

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

    def forget_copies(self, buffer: Buffer) -> None:
        """Of a buffer that has been overwritten."""
        self._copies = {key: made for key, made in self._copies.items() if key[0].buffer is not buffer}

    def check_errata(self, nodes: Sequence[Node], function: str | None = None) -> list[errata.Erratum]:
        """Raises Refused if they rule out this step, or its fixed function. Returns those that name some engines."""
        is_named = type(self.policy.engine) is int or (function or "").startswith("cudnn")
        if nodes[0].op in primitives.PRODUCTS and is_named:  # the caller asked for it
            return []
        found = [each for each in self.context.errata if errata.matches(each, nodes)]
        for erratum in found:
            if not erratum.engines or (function and {function, *function.split()} & set(erratum.engines)):
                self.ruled_out.append(f"{function or 'its own engine'} is avoided: {erratum.reason}")
                raise Refused(erratum.reason)
        return found

    def add(self, call: Call, nodes: Sequence[Node], results: Mapping[Value, Place]) -> None:
        """For a library's call."""
        made = {value for node in nodes for value in node.outputs}
        call.nodes = nodes
        call.values = {x: self.places[x] for node in nodes for x in node.inputs if x not in made} | dict(results)
        call.reasons += self.ruled_out
        self.calls.append(call)
