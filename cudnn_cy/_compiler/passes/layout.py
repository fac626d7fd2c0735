"""Gives every value its place, and adds a COPY wherever a library or the caller needs another layout.

Orders flow forward from the inputs. Where an operation has a choice, it takes the order that its readers prefer.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from cudnn_cy._compiler import matrices, places, primitives
from cudnn_cy._compiler.context import Context
from cudnn_cy._compiler.cudnn import attention as cudnn_attention
from cudnn_cy._compiler.passes import costs, orders
from cudnn_cy._compiler.passes.alignment import ROUND, Padding
from cudnn_cy._compiler.passes.orders import Orders
from cudnn_cy._compiler.places import FULL_ALIGNMENT, Buffer, Order, Place
from cudnn_cy._compiler.primitives import COPY, JOINED
from cudnn_cy._core import dtypes
from cudnn_cy._ir import attention, leaves, linear, views
from cudnn_cy._ir.graph import Node, Program, Shape, Value
from cudnn_cy._ir.pointwise import POINTWISE
from cudnn_cy._ir.reduction import REDUCE

SHORTEST_ROW = 32  # that a reduction would like to be contiguous: an element for each thread of a warp
LEAST_BATCHED_ROWS = 128  # fewer leave most of a tile empty, so a batch of them is better made into one matrix


def lay_out(
    program: Program,
    inputs: Mapping[Value, Place],
    wanted: Sequence[Order | None],
    context: Context,
    writable: Collection[Buffer] = (),
    copying: Collection[int] = (),
) -> tuple[Program, dict[Value, Place]]:
    """`wanted` has an order for each of the program's results, or None if any will do.

    A WRITE may overwrite a temporary or a `writable` input, unless its number among the WRITEs is in `copying`.
    """
    nodes = program.nodes()
    preferred = _preferences(nodes, Orders(inputs, context), dict(zip(program.results, wanted, strict=True)))
    layout = _Layout(nodes, Orders(inputs, context), preferred, context)
    writes = {node: number for number, node in enumerate(node for node in nodes if node.op is primitives.WRITE)}
    for node in nodes:
        if node in writes:
            layout.add_write(node, writable, writes[node] in copying)
        else:
            layout.add(node)
    results = [layout.result(layout.new[value], order) for value, order in zip(program.results, wanted, strict=True)]
    return program.with_results(results), layout.orders.places


def _preferences(nodes: Sequence[Node], plain: Orders, wanted: Mapping[Value, Order | None]) -> dict[Value, Order]:
    """The order in which each value's readers would like it. A convolution has the last word."""
    for node in nodes:
        plain.add(node)
    preferred = {value: order for value, order in wanted.items() if order}
    for node in reversed(nodes):
        order = preferred.get(node.output)
        if node.op in linear.CONVOLUTIONS:
            preferred.update(dict.fromkeys(node.inputs, plain.order(node, [plain[x] for x in node.inputs])))
            continue
        if node.op in (primitives.MOMENTS, REDUCE) and _is_of_long_rows(node):
            (x,), last = node.inputs, node.inputs[0].ndim - 1
            preferred[x] = (*(axis for axis in plain[x].order if axis != last), last)
        if node.op is views.PERMUTE:
            order = order and tuple(node.params["order"][axis] for axis in order)
        elif node.op in (POINTWISE, views.ARRANGE):
            order = order if order and node.op is POINTWISE else plain[node.output].order
        elif node.op not in (views.CAT, views.EMBED, views.SLICE, primitives.PIECES):
            continue
        for x in node.inputs:
            if order and x.ndim == len(order) and (node.op is not POINTWISE or x.size == node.output.size):
                preferred.setdefault(x, order)
    return preferred


def _is_of_long_rows(reduction: Node) -> bool:
    """Such as a layer norm's. It is one kernel if they are contiguous, and otherwise three."""
    x = reduction.inputs[0]
    return tuple(reduction.params["axes"]) == (x.ndim - 1,) and x.shape[-1] >= SHORTEST_ROW


def _by_columns(rank: int) -> Order:
    return (*range(rank - 2), rank - 1, rank - 2)


def _strided(value: Value, strides: Shape) -> Place:
    size = max((n * stride for n, stride in zip(value.shape, strides, strict=True)), default=1)
    buffer = Buffer("constant" if value.node.constant else "temporary", size * dtypes.itemsize(value.dtype))
    return Place(buffer, value.shape, strides, value.dtype)


class _Layout:
    def __init__(
        self, nodes: Sequence[Node], found: Orders, preferred: Mapping[Value, Order], context: Context
    ) -> None:
        self.orders, self.places, self.preferred, self.context = found, found.places, preferred, context
        self.new: dict[Value, Value] = {}
        self._copies: dict[tuple[Value, Shape], Value] = {}
        self._padding = Padding(self.places)
        # A cat that another extends, as in a densely connected block, is a slice of that one.
        self._longest: dict[tuple[Value, int], Node] = {}
        for node in sorted((node for node in nodes if node.op is views.CAT), key=lambda node: len(node.inputs)):
            self._longest[node.inputs[0], node.params["axis"]] = node
        self._joined: dict[Node, tuple[Place, list[Value]]] = {}

    def add(self, old: Node) -> None:
        node, order = old, None
        if old.op not in leaves.LEAVES:
            node = Node(old.op, tuple(self.new[x] for x in old.inputs), old.params)
        if old.output in self.preferred:
            self.orders.preferred = {node.output: self.preferred[old.output]}
        operands: Sequence[Value] = node.inputs
        if node.op in linear.CONVOLUTIONS:
            order = self.orders.order(node, [self.places[x] for x in operands])
            operands = [self._dense(x, order) for x in operands]
        elif node.op is linear.MATMUL:
            operands, order = self._matmul(node, self.preferred.get(old.output))
        elif node.op in primitives.ATTENTIONS:
            roles = [0, 1, 2, len(operands) - 3, len(operands) - 1][: 3 if node.op is attention.ATTENTION else 5]
            is_packed = bool(node.params["settings"].longest)
            operands = [self._for_attention(x, is_packed) if role in roles else x for role, x in enumerate(operands)]
        elif node.op in primitives.RECURRENTS:  # the weights, which are no sequences or states, are packed later
            operands = [self._dense(x, places.row_major(3)) if x.ndim == 3 else x for x in operands]
        elif node.op in primitives.ORDERINGS:
            operands = [self._dense(x, places.row_major(x.ndim)) for x in operands]
        elif node.op is views.CAT and (joined := self._join(old, node)):
            self.new[old.output] = joined
            return
        if operands is not node.inputs:
            node = Node(node.op, tuple(operands), node.params)
            self.context.pass_back(node, old)
        node.origin = old.origin
        self.orders.add(node, order)
        if node.op in primitives.ATTENTIONS:  # the statistics are row-major, and each gradient is like its operand
            for number, y in enumerate(node.outputs):
                is_like = number < (1 if node.op is attention.ATTENTION else 3)
                like = (
                    self.preferred.get(old.outputs[number]) or self.places[operands[number]].order if is_like else None
                )
                like = cudnn_attention.BY_TOKEN if is_like and node.params["settings"].longest else like
                self.places[y] = places.allocated(y, orders.features_last(like))
        self.new.update(zip(old.outputs, node.outputs, strict=True))
        if node.output.shape != old.output.shape:  # a padded matmul
            cut = views.strided_slice(node.output, (0,) * node.output.ndim, old.output.shape)
            self.new[old.output] = self._placed(cut)

    def add_write(self, old: Node, writable: Collection[Buffer], must_copy: bool) -> None:
        x, *others = (self.new[value] for value in old.inputs)
        place = self.places[x]
        is_own = place.buffer.kind == "temporary" and place.buffer.size == costs.nbytes(x)
        if must_copy or place.is_broadcast or not (is_own or place.buffer in writable):
            x = COPY(x)
            x.node.constant = old.constant
            place = self.places[x] = places.allocated(x, self.preferred.get(old.output, place.order))
        for number, other in enumerate(others):
            if self.places[other].buffer is place.buffer:
                others[number] = self._copy(other, places.dense_strides(other.shape))
        y = self.new[old.output] = primitives.WRITE(x, *others, **old.params)
        y.node.origin, y.node.constant, self.places[y] = old.origin, old.constant, place

    def result(self, value: Value, order: Order | None) -> Value:
        """One that is computed anyway is computed in the order in which it is delivered."""
        place = self.places[value]
        is_whole = place.is_dense(order or place.order) and place.buffer.size == costs.nbytes(value)
        if is_whole or place.buffer.kind != "temporary" or not value.size:
            return value
        return self._copy(value, places.dense_strides(value.shape, order or place.order))

    def _copy(self, value: Value, strides: Shape) -> Value:
        if (value, strides) not in self._copies:
            made = self._copies[value, strides] = COPY(value)
            self.places[made] = _strided(value, strides)
        return self._copies[value, strides]

    def _dense(self, value: Value, order: Order) -> Value:
        place = self.places[value]
        is_ready = place.is_dense(order) and place.alignment == FULL_ALIGNMENT
        return value if is_ready else self._copy(value, places.dense_strides(value.shape, order))

    def _for_attention(self, value: Value, is_packed: bool) -> Value:
        place = self.places[value]
        order = cudnn_attention.BY_TOKEN if is_packed else orders.features_last(place.order)
        return value if cudnn_attention.is_readable(place) else self._dense(value, order)

    def _matmul(self, node: Node, preferred: Order | None) -> tuple[list[Value], Order]:
        """Either operand and the result may be stored by rows or by columns, so a transpose costs nothing."""
        y, rank = node.output, node.output.ndim
        (rows, columns), batch = y.shape[-2:], y.shape[:-2]
        is_stacked = math.prod(node.inputs[1].shape[:-2]) == 1 and math.prod(batch) > 1 and rows < LEAST_BATCHED_ROWS
        is_free = self._is_free(node)
        wants_columns = preferred is not None and preferred[-1] == rank - 2 and (rows % ROUND == 0 or columns % ROUND)
        order = _by_columns(rank) if is_free and wants_columns and not is_stacked else places.row_major(rank)
        a, b = self._padding.operands(node, order[-1] - rank if is_free else None)
        aligns_a, aligns_b = (costs.is_worth_aligning(node, x) for x in node.inputs)
        return [self._matrices(a, batch, aligns_a, is_stacked), self._matrices(b, batch, aligns_b)], order

    def _matrices(self, x: Value, batch: Shape, aligns: bool, is_stacked: bool = False) -> Value:
        """A copy, if the product cannot read `x`, or if it `aligns` and some order has aligned rows that `x` lacks."""
        place, by_rows = self.orders[x], places.row_major(x.ndim)
        choices = [by_rows] if is_stacked else [by_rows, _by_columns(x.ndim)]
        choices = choices[:: -1 if place.fastest_axis == x.ndim - 2 else 1]
        aligned = [order for order in choices if aligns and x.shape[order[-1]] % ROUND == 0]
        seen = matrices.stacked(place) if is_stacked else matrices.batched(place, batch)
        is_fast = not aligned or (aligned[0] == choices[0] and seen is not None and matrices.is_aligned(seen))
        if matrices.is_readable(seen) and is_fast:
            return x
        x = x if math.prod(x.shape[:-2]) == 1 else self._placed(views.broadcast_to(x, batch + x.shape[-2:]))
        return self._copy(x, places.dense_strides(x.shape, (aligned or choices)[0]))

    def _is_free(self, matmul: Node) -> bool:
        """Whether it runs on cuBLASLt, which writes any matrix. cuDNN's result is dense and by rows."""
        is_usual = self.context.policy.engine is None and not self.context.strategy.compiled_epilogues
        return is_usual and dtypes.itemsize(matmul.inputs[0].dtype) > 1

    def _placed(self, value: Value) -> Value:
        self.orders[value]
        return value

    def _join(self, old: Node, node: Node) -> Value | None:
        axis = old.params["axis"]
        longest = self._longest.get((old.inputs[0], axis))
        if longest is None or longest.inputs[: len(old.inputs)] != old.inputs or longest.constant != old.constant:
            longest = old
        if longest not in self._joined:
            whole = places.allocated(longest.output, self.orders.order(node, [self.places[x] for x in node.inputs]))
            if len(longest.inputs) <= costs.most_selected(longest, whole):
                return None
            self._joined[longest] = whole, []
        (whole, parts), ones = self._joined[longest], (1,) * old.output.ndim
        start = sum(part.shape[axis] for part in parts)
        for x in node.inputs[len(parts) :]:
            parts.append(COPY(x))
            parts[-1].node.constant = old.constant  # a constant part of a whole that is not is written in each call
            self.places[parts[-1]] = whole.slice(views.with_axis((0,) * x.ndim, axis, start), x.shape, ones)
            start += x.shape[axis]
        joined = JOINED(*parts[: len(old.inputs)], axis=axis)
        self.places[joined] = whole.slice((0,) * joined.ndim, joined.shape, ones)
        return joined
