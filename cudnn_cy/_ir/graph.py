"""Values, the nodes that compute them, and programs. A node never changes, so a graph is just its results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from cudnn_cy._core.shapes import MAX_ELEMENTS, check_limits
from cudnn_cy._core.shapes import MAX_RANK as MAX_RANK

Shape: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Value | bool | int | float"
GradientRule: TypeAlias = Callable[..., Sequence["Value | None"]]

_serials = itertools.count()
PRIMITIVES: dict[str, Primitive] = {}


def next_serial() -> int:
    """A number above the serial of every node so far, and below those to come."""
    return next(_serials)


class Primitive:
    """An operation that the compiler knows.

    `shape_rule(*inputs, **params)` gives the shape and dtype of each output. The gradient rule is called with the node
    and one cotangent for each output (None if it is unused), and gives one for each input (None if it has none). Its
    results may still be broadcast or of another float type: `gradients.backward` mends that.
    """

    def __init__(
        self, name: str, shape_rule: Callable[..., Sequence[tuple[Shape, str]]], *, effect: bool = False
    ) -> None:
        self.name = name
        self.shape_rule = shape_rule
        self.effect = effect  # such a node is never dropped, merged, repeated or folded
        self.gradient_rule: GradientRule | None = None
        PRIMITIVES[name] = self

    def gradient(self, rule: GradientRule) -> GradientRule:
        """Decorates the gradient rule."""
        self.gradient_rule = rule
        return rule

    def apply(self, *inputs: Value, **params: Any) -> tuple[Value, ...]:
        """Adds a node. The parameters must be hashable, and compare equal when they mean the same."""
        return Node(self, inputs, params).outputs

    def __call__(self, *inputs: Value, **params: Any) -> Value:
        return Node(self, inputs, params).outputs[0]

    def __repr__(self) -> str:
        return self.name


class Node:
    __slots__ = ("constant", "inputs", "op", "origin", "outputs", "params", "serial")

    def __init__(self, op: Primitive, inputs: tuple[Value, ...], params: Mapping[str, Any]) -> None:
        self.op = op
        self.inputs = inputs
        self.params = params
        self.origin = ""  # the name of the operation that the compiler has broken up into this node and others
        # Known before any call, so that it can be computed once.
        self.constant: bool = not op.effect and (
            all(value.node.constant for value in inputs) if inputs else op.name in ("literal", "constant", "iota")
        )
        self.serial = next(_serials)  # inputs exist first, so this order is topological
        self.outputs = tuple([Value(self, shape, dtype) for shape, dtype in op.shape_rule(*inputs, **params)])

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def name(self) -> str:
        """What users call it."""
        return str(self.params.get("mode", self.op.name))

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.inputs))})"


class Value:
    """One array in a graph. It compares by identity; its arithmetic operators add nodes."""

    __slots__ = ("dtype", "node", "shape", "size")

    def __init__(self, node: Node, shape: Shape, dtype: str) -> None:
        self.node = node
        self.shape = shape
        self.dtype = dtype
        self.size = math.prod(shape)
        if len(shape) > MAX_RANK or self.size > MAX_ELEMENTS:
            check_limits(node.name, shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def op(self) -> Primitive:
        return self.node.op

    @property
    def weak(self) -> bool:
        """A Python number, or arithmetic on nothing else: it takes the type of the array it meets."""
        return bool(self.node.params.get("weak"))

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    def __add__(self, other: Operand) -> Value:
        return _pointwise("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return _pointwise("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return _pointwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _pointwise("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return _pointwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return _pointwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return _pointwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _pointwise("div", other, self)

    def __neg__(self) -> Value:
        return _pointwise("neg", self)


def _pointwise(mode: str, *operands: Operand) -> Value:
    from cudnn_cy._ir.pointwise import pointwise  # which is built on this module

    return pointwise(mode, *operands)


@dataclass(frozen=True)
class Program:
    """A whole call. Every read sees the inputs as they were before it; the stores take effect at its end."""

    inputs: tuple[Value, ...]  # INPUT nodes, one for each array that is passed
    outputs: tuple[Value, ...]  # each is returned in a new array
    scalars: tuple[Value, ...] = ()  # SCALAR nodes, one for each float that is passed
    stores: tuple[tuple[int, Value], ...] = ()  # an index into `inputs`, and the value of its type that overwrites it
    effects: tuple[Value, ...] = ()  # computed even if nothing uses them
    any_layout: frozenset[int] = field(default_factory=frozenset)  # the outputs whose strides the compiler may choose

    @property
    def results(self) -> list[Value]:
        return [*self.outputs, *(value for _, value in self.stores), *self.effects]

    def nodes(self) -> list[Node]:
        return ancestors(self.results)

    def with_results(self, results: Iterable[Value]) -> Program:
        """With another value for each of its own `results`."""
        remaining = iter(results)
        return replace(
            self,
            outputs=tuple(next(remaining) for _ in self.outputs),
            stores=tuple((slot, next(remaining)) for slot, _ in self.stores),
            effects=tuple(remaining),
        )


def ancestors(values: Iterable[Value], stop: Callable[[Value], bool] = lambda value: False) -> list[Node]:
    """The nodes that `values` depend on, in the order of their creation. It does not go behind a value to `stop` at."""
    seen: set[Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.node not in seen and not stop(value):
            seen.add(value.node)
            pending.extend(value.node.inputs)
    return sorted(seen, key=lambda node: node.serial)


def made_since(values: Iterable[Value], serial: int) -> list[Node]:
    """Those of the `ancestors` that are not older than `serial`."""
    return ancestors(values, stop=lambda value: value.node.serial < serial)


def substitute(values: Sequence[Value], mapping: Mapping[Value, Value]) -> list[Value]:
    """`values` computed from the replacements in `mapping`, which have the shapes and dtypes of what they replace."""
    new = dict(mapping)
    for node in ancestors(values, stop=mapping.__contains__):
        inputs = tuple(new[value] for value in node.inputs)
        # Always a copy, so that the nodes keep their order.
        copy = Node(node.op, inputs, node.params) if inputs else node
        for old, made in zip(node.outputs, copy.outputs, strict=True):
            new.setdefault(old, made)
    return [new[value] for value in values]
