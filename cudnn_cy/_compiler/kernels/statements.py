"""Expressions and indices as CUDA statements. Every size, stride and literal becomes an argument of the kernel."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from cudnn_cy._compiler.kernels.index import Atom, Either, Index, Lookup, Loop, Mask, Quotient, Within
from cudnn_cy._compiler.kernels.lanes import Lanes
from cudnn_cy._compiler.kernels.loops import Access, Expression, Store
from cudnn_cy._compiler.places import MAILBOX, Place
from cudnn_cy._core import host

TYPES = {"float64": "double", "float32": "float", "bool": "bool", "int64": "long long", "int32": "int"}
TYPES |= {"int16": "short", "int8": "signed char", "uint8": "unsigned char"}
TYPES |= {"float16": "Half", "bfloat16": "BFloat16", "float8_e4m3fn": "E4M3", "float8_e5m2": "E5M2"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "logical_and": "&&", "logical_or": "||"}
_OPERATORS |= {"eq": "==", "ne": "!=", "gt": ">", "ge": ">=", "lt": "<", "le": "<="}
_FORMS = {mode: f"{{0}} {operator} {{1}}" for mode, operator in _OPERATORS.items()}
_FORMS |= {"neg": "-{0}", "logical_not": "!{0}", "where": "{0} ? {1} : {2}"}
_ROUGH = ("exp", "sigmoid", "silu", "gelu", "gelu_tanh")  # the functions that prelude.cuh has a faster version of


class Arguments:
    """The arrays and numbers of one launch, and the names of the kernel's variables."""

    def __init__(self, is_wide: bool) -> None:
        self.is_wide = is_wide  # indices have 64 bits
        self.arrays: dict[Place, int] = {}
        self.fields: list[str] = []
        self.numbers = bytearray()
        self._literals: dict[Hashable, str] = {}
        self._variables = 0

    def array(self, place: Place) -> str:
        return f"data[{self.arrays.setdefault(place, len(self.arrays))}]"

    def word(self, number: int) -> str:
        size = 8 if self.is_wide else 4
        return self._field("Index", (number % (1 << 8 * size)).to_bytes(size, "little"), size)

    def divisor(self, number: int) -> str:
        """With 32 bits, it is a multiplier and a shift that divide any number below 2**31."""
        if self.is_wide:
            return self.word(number)
        shift = (number - 1).bit_length()
        return self._field("Divisor", struct.pack("II", (((1 << shift) - number) << 32) // number + 1, shift), 4)

    def literal(self, expression: Expression) -> str:
        if expression not in self._literals:
            with np.errstate(all="ignore"):
                number = np.array(expression.detail)
                is_native = host.storage_dtype(expression.dtype).name == expression.dtype
                stored = number.astype(expression.dtype) if is_native else host.to_storage(number, expression.dtype)[0]
            self._literals[expression] = self._field(TYPES[expression.dtype], stored.tobytes(), stored.itemsize)
        return self._literals[expression]

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def _field(self, kind: str, content: bytes, alignment: int) -> str:
        self.numbers += bytes(-len(self.numbers) % alignment) + content
        self.fields.append(f"{kind} n{len(self.fields)};")
        return f"p.n{len(self.fields) - 1}"


def _written(store: Store, pointer: str, value: str) -> str:
    if not store.adds:
        return f"*({pointer}) = {value}"
    dtype = store.access.place.dtype
    kind = "unsigned long long" if dtype == "int64" else TYPES[dtype]
    return f"atomicAdd(({kind}*)({pointer}), ({kind}){value})"


class Scope:
    """The statements for one position of a thread: those that its lanes share, then a loop over the lanes.

    `counters` names the variable that holds each counter's value for the first lane. What does not depend on the loops
    `inner` is left to the scope `outer`, whose variables outlive the loop over the lanes.
    """

    def __init__(
        self,
        arguments: Arguments,
        lanes: Lanes,
        counters: Mapping[Loop, str],
        outer: Scope | None = None,
        inner: frozenset[Loop] = frozenset(),
    ) -> None:
        self.arguments, self.lanes, self.counters, self.outer, self.inner = arguments, lanes, counters, outer, inner
        self.known: dict[Hashable, str] = {}
        self.shared: list[str] = []
        self.per_lane: list[str] = []
        self.after: list[str] = []

    def flush(self) -> list[str]:
        """The statements since the last call."""
        loop = [f"UNROLLED for (int l = 0; l < {self.lanes.width}; l++) {{", *self.per_lane, "}"]
        lines = self.shared + loop * bool(self.per_lane) + self.after
        self.shared, self.per_lane, self.after = [], [], []
        return lines

    def value(self, expression: Expression) -> str:
        pending = [expression]
        while pending:
            if (last := pending[-1]) in self.known:
                pending.pop()
            elif self.outer and self.inner.isdisjoint(last.loops):
                self.known[last] = self.outer.value(last)
            elif missing := [x for x in last.operands if x not in self.known]:
                pending += reversed(missing)
            else:
                self.known[last] = self._computed(last)
        return self.known[expression]

    def load(self, access: Access, valid: str = "") -> str:
        """A vector, if the lanes allow one, and otherwise one lane's element."""
        kind, is_vector = TYPES[access.place.dtype], self.lanes.is_vector(access)
        condition = " && ".join(filter(None, [valid, self._mask(access.mask, not is_vector)])) or "true"
        pointer = self._pointer(access, not is_vector)
        return (
            f"load<{self.lanes.width}>({pointer}, {condition})"
            if is_vector
            else f"{condition} ? *({pointer}) : zero<{kind}>()"
        )

    def store(self, store: Store, condition: str = "true") -> None:
        access, value = store.access, self.value(store.expression)
        if store.condition:
            condition = self.value(store.condition)
        if store.condition and (store.adds or self.lanes.varies(store.condition) or not self.lanes.is_vector(access)):
            self.per_lane.append(f"if ({condition}) {_written(store, self._pointer(access, True), value)};")
        elif self.lanes.is_vector(access):
            name = self.arguments.variable()
            self.shared.append(f"Vector<{TYPES[access.place.dtype]}, {self.lanes.width}> {name};")
            self.per_lane.append(f"{name}.of[l] = {value};")
            self.after.append(f"if ({condition}) store({self._pointer(access, False)}, {name});")
        elif self.lanes.progression(self.lanes.counters.resolved(access.address)).step == 0:
            self.after.append(f"if ({condition}) *({self._pointer(access, False)}) = {value};")
        else:  # after every lane's loads, which the compiler could not move across a store
            name = self.arguments.variable()
            kind, width = TYPES[access.place.dtype], self.lanes.width
            self.shared.append(f"{kind} {name}[{width}], *{name}_at[{width}];")
            self.per_lane.append(f"{name}[l] = {value}, {name}_at[l] = {self._pointer(access, True)};")
            self.after.append(f"UNROLLED for (int l = 0; l < {width}; l++) if ({condition}) *{name}_at[l] = {name}[l];")

    def _computed(self, expression: Expression) -> str:
        op, detail, kind = expression.op, expression.detail, TYPES[expression.dtype]
        if op == "number":
            return self.arguments.literal(expression)
        if op == "constant":
            return f"({kind}){detail}LL"
        if op == "scalar":
            return f"bits<{kind}>({self.arguments.array(detail)})"
        operands, varies = [self.known[x] for x in expression.operands], self.lanes.varies(expression)
        if op == "field":
            return f"{operands[0]}.{detail}"
        if op == "load" and self.lanes.is_vector(detail):
            return self._define("auto", self.load(detail), False) + ".of[l]"
        if op == "load":
            text = self.load(detail)
        elif op == "position":
            text = f"(Offset){self._index(self.lanes.counters.resolved(detail), True)}"
        elif op == "select":
            text = f"{self._mask(detail, True)} ? {operands[0]} : {operands[1]}"
        elif op == "report":
            if expression.operands[1].level:  # a thread without a result has reduced nothing, so its index is no index
                operands[1] = f"has_result && {operands[1]}"
            text = f"op::report({', '.join(operands)}, {self.arguments.array(MAILBOX)})"
        elif op == "convert":
            text = f"({kind})widen({operands[0]})"
        elif op == "round":
            text = f"narrow<{kind}>(widen({operands[0]}))"
        elif op in _FORMS:
            text = _FORMS[op].format(*operands)
        else:
            text = f"{'rough' if detail and op in _ROUGH else 'op'}::{op}({', '.join(operands)})"
        return self._define(kind, text, varies)

    def _define(self, kind: str, text: str, varies: bool) -> str:
        name = self.arguments.variable()
        if varies and self.outer is None:
            self.shared.append(f"{kind} {name}[{self.lanes.width}];")
            self.per_lane.append(f"{name}[l] = {text};")
            return f"{name}[l]"
        (self.per_lane if varies else self.shared).append(f"const {kind} {name} = {text};")
        return name

    def _once(self, key: Hashable, kind: str, text: Callable[[], str], varies: bool) -> str:
        if (key, varies) not in self.known:
            self.known[key, varies] = self._define(kind, text(), varies)
        return self.known[key, varies]

    def _pointer(self, access: Access, per_lane: bool) -> str:
        address = self.lanes.counters.resolved(access.address)
        is_consecutive = per_lane and self.lanes.progression(address).step == 1
        offset = self._index(address, per_lane and not is_consecutive)
        return (
            f"at<{TYPES[access.place.dtype]}>({self.arguments.array(access.place)}, {offset})" + " + l" * is_consecutive
        )

    def _mask(self, mask: Mask, per_lane: bool) -> str:
        return " && ".join(self._condition(self.lanes.counters.condition(each), per_lane) for each in mask)

    def _condition(self, condition: Within, per_lane: bool) -> str:
        varies = per_lane and not self.lanes.is_uniform(condition)
        position, word = condition.position, self.arguments.word
        return self._once(
            ("within", condition), "bool", lambda: f"{self._index(position, varies)} < {word(condition.size)}", varies
        )

    def _index(self, index: Index, per_lane: bool) -> str:
        """Indices are unsigned, so that a term may wrap around where the sum does not."""
        varies, word = per_lane and self.lanes.progression(index).step != 0, self.arguments.word

        def text() -> str:
            if index.constant and index.terms:  # the taps of a window share the rest
                return f"{self._index(Index(index.terms), varies)} + {word(index.constant)}"
            terms = [self._atom(atom, varies) + (f" * {word(n)}" if n != 1 else "") for atom, n in index.terms.items()]
            return " + ".join(terms) or (word(index.constant) if index.constant else "0")

        return self._once(index, "Index", text, varies)

    def _atom(self, atom: Atom, per_lane: bool) -> str:
        varies = per_lane and self.lanes.of_atom(atom).step != 0
        if isinstance(atom, Loop):
            return f"({self.counters[atom]} + l)" if varies else self.counters[atom]

        def text() -> str:
            if isinstance(atom, Quotient):
                return f"{self._index(atom.dividend, varies)} / {self.arguments.divisor(atom.divisor)}"
            if isinstance(atom, Either):
                choices = self._index(atom.then, varies), self._index(atom.otherwise, varies)
                return f"{self._condition(atom.condition, varies)} ? {choices[0]} : {choices[1]}"
            assert isinstance(atom, Lookup)
            return f"op::minimum((Index){self.value(atom.expression)}, {self.arguments.word(atom.size - 1)})"

        return self._once(("atom", atom), "Index", text, varies)
