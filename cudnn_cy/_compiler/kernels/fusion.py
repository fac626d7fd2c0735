"""Builds a kernel's loop IR from the graph, one stage at a time.

A stage is a value that may need memory of its own. Whatever lies between two stages is computed where it is read.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cudnn_cy._compiler import primitives
from cudnn_cy._compiler.kernels import index as ix
from cudnn_cy._compiler.kernels import loops, maps, schedules
from cudnn_cy._compiler.kernels.arithmetic import ACCUMULATORS, Arithmetic
from cudnn_cy._compiler.kernels.index import ZERO, Coordinates, Index, Lookup, Loop, Mask
from cudnn_cy._compiler.kernels.loops import Access, Expression, Kernel, Store, steps_of
from cudnn_cy._compiler.places import Place, dense_strides
from cudnn_cy._core import dtypes, mailbox
from cudnn_cy._ir import indexing, leaves, scattering, views
from cudnn_cy._ir.graph import Node, Value
from cudnn_cy._ir.pointwise import POINTWISE
from cudnn_cy._ir.promotion import accumulator

MOST_EXPRESSIONS = 320
MOST_RESULTS = 128  # each is an argument of the launch, even if they share one expression
LONGEST_RESIDENT_ROW = 1 << 14  # up to this, a second pass over a row costs less than a rule for one pass
_ONE_TO_ONE = (POINTWISE, views.RESHAPE, views.PERMUTE, views.ARRANGE, primitives.COPY)


class Storage(NamedTuple):
    """What the passes before have decided about each value."""

    places: Mapping[Value, Place]
    sources: Mapping[Value, Value]  # for each value that can be loaded, the one in memory that it is, or is a view of
    rounded: Collection[Value]  # to their dtype, even where they are not stored
    read_once: Collection[Value]


class Unfusable(Exception):
    """A stage cannot be part of a kernel; the message says why."""


class Elements:
    """Makes the expression of a value's element, from the values in memory."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.members: dict[Value, Expression] = {}
        self.extent = 0  # of the largest value that it indexes
        self._math = Arithmetic()
        self._known: dict[tuple[Value, Coordinates, Mask], Expression] = {}
        self._visited: list[Node] = []
        # The values of which each step of the loops meets another element, and which.
        self._positions: dict[Value, Coordinates] = {}

    def _access(self, value: Value, at: Coordinates, mask: Mask = ()) -> Access:
        place = self.storage.places[value]
        whole = self.storage.places[self.storage.sources.get(value, value)]
        return Access(whole, ix.weighted(at, place.strides, place.offset - whole.offset), mask)

    def _at(self, value: Value, at: Sequence[Index], mask: Mask) -> Expression:
        """The element of `value` at these coordinates. Where the mask is false, it may be anything."""
        at = maps.broadcast(at, value.shape)
        if value in self.members:
            if at != self._positions[value]:
                raise Unfusable("it reads elements that other threads compute")
            return self.members[value]
        if (value, at, mask) not in self._known:
            source, place = self.storage.sources.get(value), self.storage.places[value]
            if source is None or source in self.members:
                self._visited.append(value.node)
                found = self._compute(value.node, at, mask)
                found = self._math.round(found, value.dtype) if value in self.storage.rounded else found
            elif place.buffer.kind == "literal":
                found = self._math.number(place.buffer.data, value.dtype)
            elif place.buffer.kind == "scalar":
                found = self._math.make("scalar", value.dtype, (), self.storage.places[source])
            else:
                found = self._math.make("load", value.dtype, (), self._access(value, at, mask))
            self._known[value, at, mask] = found
        return self._known[value, at, mask]

    def _compute(self, node: Node, at: Coordinates, mask: Mask) -> Expression:
        op, y, math = node.op, node.output, self._math
        self.extent = max(self.extent, y.size)
        if node.name == "checked":
            own, is_wrong = (self._at(each, at, mask) for each in node.inputs)
            return self._reported(node, own, is_wrong, mask)
        if op is POINTWISE:
            return self._pointwise(node, [self._at(x, at, mask) for x in node.inputs])
        if op in maps.DIRECT:
            return self._at(node.inputs[0], maps.DIRECT[op](node, at), mask)
        if op in maps.FILLED:
            (inner, inside), fill = maps.FILLED[op](node, at), math.number(node.params["fill"], y.dtype)
            if inside is None:
                return fill
            part = self._at(node.inputs[0], inner, mask + inside)
            is_masked = part.op == "load" and part.detail.mask == mask + inside
            return part if is_masked and repr(fill.detail) in ("0", "0.0") else math.select(inside, part, fill)
        if op is views.CAT:
            return self._cat(node, at, mask)
        if op is indexing.IOTA:
            return math.make("position", y.dtype, (), ix.weighted(at, dense_strides(y.shape)))
        if op is indexing.GATHER:
            (x, positions), axis = node.inputs, node.params["axis"]
            looked_up = ix.of(Lookup(self._at(positions, at, mask), x.shape[axis]))
            return self._at(x, (*at[:axis], looked_up, *at[axis + 1 :]), mask)
        if op is scattering.TAKE:
            found, is_wrong = self._looked_up(node, node.inputs[1:], at, mask)
            own = self._at(node.inputs[0], [found.get(axis, index) for axis, index in enumerate(at)], mask)
            return self._reported(node, own, is_wrong, mask)
        assert op is primitives.COMBINE, op
        return self._combine(node, at, mask)

    def _reported(self, node: Node, own: Expression, is_wrong: Expression, mask: Mask) -> Expression:
        math = self._math
        code = math.number(mailbox.code_of(node.params["operation"]), "int64")
        return math.make("report", own.dtype, [own, math.select(mask, is_wrong, math.number(0, "bool")), code])

    def _looked_up(
        self, node: Node, positions: Sequence[Value], at: Coordinates, mask: Mask
    ) -> tuple[dict[int, Index], Expression]:
        """The coordinate along each axis that a TAKE or a WRITE indexes, and whether any is out of range."""
        math, found, faults = self._math, {}, []
        for axis, value in zip(node.params["axes"], positions, strict=True):
            position, size = math.convert(self._at(value, at, mask), "int64"), node.inputs[0].shape[axis]
            found[axis], self.extent = ix.of(Lookup(position, size)), max(self.extent, size)
            # Not `math.number`, which would make one argument of two sizes that happen to be equal.
            limits = (Expression("number", "int64", (), limit) for limit in (0, size))
            faults += [math.make(op, "bool", [position, n]) for op, n in zip(("lt", "ge"), limits, strict=True)]
        return found, functools.reduce(lambda a, b: math.make("logical_or", "bool", [a, b]), faults)

    def _pointwise(self, node: Node, operands: Sequence[Expression]) -> Expression:
        compute = accumulator(node.params["compute"])
        if node.name in ("add", "sub") and dtypes.is_floating(compute):
            for number, (x, found) in enumerate(zip(node.inputs, operands, strict=True)):
                is_inline = x.node.name == "mul" and x in self.storage.read_once and x not in self.storage.sources
                if is_inline and (found.op, found.dtype) == ("mul", compute):
                    return self._math.add(node, operands, number)
        return self._math.pointwise(node, operands)

    def _cat(self, node: Node, at: Coordinates, mask: Mask) -> Expression:
        axis, end, result = node.params["axis"], node.output.shape[node.params["axis"]], None
        for x in reversed(node.inputs):
            end -= x.shape[axis]
            if (inside := ix.within(at[axis] - end, x.shape[axis])) is not None:
                part = self._at(x, (*at[:axis], at[axis] - end, *at[axis + 1 :]), mask + inside)
                result = part if result is None else self._math.select(inside, part, result)
        return result or self._math.number(0, node.output.dtype)

    def _combine(self, node: Node, at: Coordinates, mask: Mask) -> Expression:
        (x,), axes, math = node.inputs, node.params["axes"], self._math
        choices = [[ZERO + tap for tap in range(x.shape[a])] if a in axes else [at[a]] for a in range(x.ndim)]
        terms = [math.term(node, self._at(x, tap, mask)) for tap in itertools.product(*choices)]
        is_masked = x.node.name == "where" and leaves.literal_value(x.node.inputs[2]) == 0
        is_product = (x.node.inputs[1] if is_masked else x).node.name == "mul" and dtypes.is_floating(x.dtype)

        def combined(total: Expression, term: Expression) -> Expression:
            product = term.operands[1] if is_masked and term.op == "where" else term
            if not (node.name == "sum" and is_product and product.op == "mul"):
                return math.make(ACCUMULATORS[node.name][1], term.dtype, [total, term])
            added = math.make("fma", term.dtype, [*product.operands, total])
            if product is term:
                return added
            return math.make("where", term.dtype, [term.operands[0], added, total], term.detail)  # a predicated fma

        return math.finish(node, functools.reduce(combined, terms))


class Scatter(Elements):
    """The kernel of a WRITE. It runs over the source, which it computes, and no other stage joins it."""

    def __init__(self, node: Node, storage: Storage) -> None:
        super().__init__(storage)
        (_, source, is_written, *positions), params, math = node.inputs, node.params, self._math
        place = storage.places[node.output]
        at = tuple(ix.of(Loop(size)) if size != 1 else ZERO for size in source.shape)
        sliced = [i * step + start for i, start, step in zip(at, params["starts"], params["steps"], strict=True)]
        looked_up: dict[int, Index] = {}
        condition = self._at(is_written, at, ())
        if positions:
            looked_up, is_wrong = self._looked_up(node, positions, at, ())
            is_valid = math.make("logical_not", "bool", [self._reported(node, is_wrong, is_wrong, ())])
            condition = math.make("logical_and", "bool", [is_valid, condition])
        address = ix.weighted([looked_up.get(axis, own) for axis, own in enumerate(sliced)], place.strides)
        store = Store(
            Access(place, address), math.round(self._at(source, at, ()), place.dtype), condition, params["adds"]
        )
        model = Access(place, ix.weighted(at, dense_strides(source.shape, place.order)))
        self.kernel = Kernel([index.atom for index in at if isinstance(index.atom, Loop)], [], [store], model)
        self.nodes = list(dict.fromkeys([*self._visited, node]))


class Fusion(Elements):
    def __init__(self, stage: Node, storage: Storage, multiprocessors: int) -> None:
        super().__init__(storage)
        self.multiprocessors = multiprocessors
        self.nodes: dict[Node, None] = {}
        self.reduced: frozenset[Loop] = frozenset()
        self.is_split = False
        finest = self._finest(stage)
        self._positions[finest] = tuple(ix.of(Loop(size)) if size != 1 else ZERO for size in finest.shape)
        self.loops = [index.atom for index in self._positions[finest] if isinstance(index.atom, Loop)]
        self.model: Access | None = None
        self.add(stage)

    def kernel(self, needed: Collection[Value]) -> Kernel:
        stores = [Store(self._access(y, self._positions[y]), x) for y, x in self.members.items() if y in needed]
        kept, reduced = ([loop for loop in self.loops if (loop in self.reduced) == flag] for flag in (False, True))
        assert self.model is not None
        kernel = Kernel(kept, reduced, stores, self.model)
        is_sliced_away = not kernel.reductions and all(map(kernel.is_per_element, stores))
        return Kernel(self.loops, [], stores, self.model) if is_sliced_away else kernel

    def add(self, stage: Node) -> None:
        """Raises Unfusable, and is then as it was."""
        domain = _domain(stage)
        at = self._find(domain, domain is stage.output, set())
        if at is None or None in at:  # any order will do that agrees with what it reads, which is checked below
            at = next((known for value, known in self._positions.items() if value.shape == domain.shape), None)
        if at is None:
            raise Unfusable("they run over different elements")
        at = tuple(index or ZERO for index in at)
        own = frozenset().union(*(index.loops() for index in at))
        is_per_element = len(own) == len(self.loops)
        if steps_of(own) != domain.size or not (is_per_element or own == set(self.loops) - self.reduced):
            raise Unfusable("they run over different elements")
        if self.members and len(self._math.made) > MOST_EXPRESSIONS:
            raise Unfusable(f"a kernel holds about {MOST_EXPRESSIONS} operations")
        if len(self.members) >= MOST_RESULTS:
            raise Unfusable(f"a kernel has at most {MOST_RESULTS} results")
        if domain is not stage.output and not is_per_element:
            raise Unfusable("it reduces the results of a reduction")
        known, self._visited = dict(self._known), [stage]
        try:
            self._add_values(stage, at, is_per_element) if domain is stage.output else self._add_reduction(stage, at)
        except Unfusable:
            self._known = known
            raise
        self.nodes.update(dict.fromkeys(self._visited))
        if is_per_element:
            self._positions[domain] = at
            if domain is stage.output or not self._is_loaded(domain):
                self._locate_operands(domain.node, at)

    def _add_values(self, stage: Node, at: Coordinates, is_per_element: bool) -> None:
        y = stage.output
        expression, access = self._math.round(self._compute(stage, at, ()), y.dtype), self._access(y, at)
        if self.is_split and any(x.level for x in ([expression] if is_per_element else _lookups(expression))):
            raise Unfusable("that reduction is split over the whole GPU")
        if self.model and is_per_element:
            self._check_order([access], [expression] if self.reduced else [], self.model)
        self.model = self.model or access
        self.members[y], self._positions[y] = expression, at

    def _add_reduction(self, stage: Node, at: Coordinates) -> None:
        (x,), axes, math = stage.inputs, stage.params["axes"], self._math
        kept = maps.broadcast(at, stage.output.shape)
        reduced, others = (frozenset().union(*(i.loops() for i in part)) for part in ([at[a] for a in axes], kept))
        if reduced & others or self.reduced not in (reduced, frozenset()):
            raise Unfusable("it reduces along other axes")
        term = math.term(stage, self._at(x, at, ()))
        streamed = [e.detail for e in loops.reachable([term]) if e.op == "load" and len(e.loops) == len(self.loops)]
        model = self.model or max(streamed, key=lambda access: access.itemsize, default=self._access(x, at))
        if self.model:
            self._check_order([], [term, *self.members.values()], model)
        kept_loops = [loop for loop in self.loops if loop not in reduced]
        is_split = schedules.is_split(model, kept_loops, reduced, self.multiprocessors)
        if is_split and term.level:
            raise Unfusable("that reduction is split over the whole GPU")
        is_resident = schedules.is_along_rows(model, reduced) and steps_of(reduced) <= LONGEST_RESIDENT_ROW
        if stage.op is primitives.MOMENTS:
            results = math.moments(term, reduced, is_resident)
        elif stage.op is primitives.POWERS:
            results = math.powers(term, reduced, is_resident, stage.params["is_rough"])
        elif stage.name.startswith("arg"):
            position = ix.weighted([at[a] for a in axes], dense_strides([x.shape[a] for a in axes]))
            numbered = math.make("position", "int32" if steps_of(reduced) < 2**31 else "int64", (), position)
            results = [math.field(ACCUMULATORS[stage.name][0], [term, numbered], reduced, "position")]
        else:
            results = [math.finish(stage, math.field(ACCUMULATORS[stage.name][0], [term], reduced))]
        self.reduced, self.is_split, self.model = reduced, is_split, model
        for y, expression in zip(stage.outputs, results, strict=True):
            self.members[y], self._positions[y] = math.round(expression, y.dtype), kept

    def _check_order(self, stores: Sequence[Access], reduced_with: Sequence[Expression], model: Access) -> None:
        """A reduction has no tiles, so it takes nothing that would need one."""
        loads = [x for x in loops.reachable(reduced_with) if x.op == "load"]
        is_crossed = any(schedules.fastest_loop(store) is not schedules.fastest_loop(model) for store in stores)
        if is_crossed or schedules.turned_loads(loads, model)[0]:
            raise Unfusable("their arrays have different layouts")

    def _is_loaded(self, value: Value) -> bool:
        return self.storage.sources.get(value) is value

    def _finest(self, stage: Node) -> Value:
        """A reshape that needs a copy is best run over in the shape of its operand, where nothing needs dividing."""
        value, places, sources = _domain(stage), self.storage.places, self.storage.sources
        while value.op in _ONE_TO_ONE and (value is stage.output or value not in sources):
            operands = [x for x in value.node.inputs if x.size == value.size]
            if value.op is views.RESHAPE and places[value].buffer is not places[operands[0]].buffer:
                return _domain(stage) if stage.op in primitives.REDUCTIONS else operands[0]
            if not (computed := [x for x in operands if x not in sources]):
                break
            value = computed[0]
        return _domain(stage)

    def _locate_operands(self, node: Node, at: Coordinates) -> None:
        """Notes the positions of the operands of which one element is read for each of the node's own."""
        if node.op in _ONE_TO_ONE:
            inner = at if node.op is POINTWISE else maps.DIRECT[node.op](node, at)
            for x in node.inputs:
                if x.size == node.output.size and x not in self._positions:
                    self._positions[x] = maps.broadcast(inner, x.shape)
                    if not self._is_loaded(x):
                        self._locate_operands(x.node, self._positions[x])

    def _find(self, value: Value, is_stage: bool, failed: set[Value]) -> Sequence[Index | None] | None:
        """The positions of `value`, from those of its operands. None stands for an axis that is broadcast."""
        if value in self._positions:
            return self._positions[value]
        node = value.node
        if value in failed or (self._is_loaded(value) and not is_stage):
            return None
        failed.add(value)
        if node.op not in (*_ONE_TO_ONE, indexing.GATHER, scattering.TAKE, primitives.COMBINE):
            return None
        best = None
        for x in node.inputs:
            if (at := self._find(x, False, failed)) is None or (x.ndim != value.ndim and node.op is not views.RESHAPE):
                continue
            if node.op is views.RESHAPE:
                return None if None in at else maps.reshaped(tuple(i or ZERO for i in at), x.shape, value.shape)
            if node.op is views.PERMUTE:
                return [at[axis] for axis in node.params["order"]]
            best = [
                ZERO if n == 1 else i if n == own else None for i, own, n in zip(at, x.shape, value.shape, strict=True)
            ]
            if None not in best:
                break
        return best


def _domain(stage: Node) -> Value:
    """The value over whose elements a stage runs."""
    return stage.inputs[0] if stage.op in primitives.REDUCTIONS else stage.output


def _lookups(expression: Expression) -> list[Expression]:
    return [lookup for each in loops.reachable([expression], stop_at_reductions=True) for lookup in each.lookups]
