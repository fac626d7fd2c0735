"""The generic elementwise kernel, for what cuDNN has no route for. Sizes and strides are arguments, not source."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from importlib.resources import files

from cudnn_cy._compiler import places
from cudnn_cy._compiler.calls import KernelCall
from cudnn_cy._compiler.places import Order, Place
from cudnn_cy._core import dtypes
from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Node, Shape, Value

THREADS = 256
MAX_BLOCKS = 1 << 16
MAX_NUMBERS = 32  # what the largest group leaves of a kernel's arguments
_PRELUDE = (files("cudnn_cy") / "_compiler" / "generic.cuh").read_text()

_TYPES = {"float64": "double", "float32": "float", "bool": "bool", "int64": "long long", "int32": "int"}
_TYPES |= {"int16": "short", "int8": "signed char", "uint8": "unsigned char"}
_TYPES |= {"float16": "Half", "bfloat16": "BFloat16", "float8_e4m3fn": "E4M3", "float8_e5m2": "E5M2"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "logical_and": "&&", "logical_or": "||"}
_OPERATORS |= {"eq": "==", "ne": "!=", "gt": ">", "ge": ">=", "lt": "<", "le": "<="}
_FORMS = {mode: f"{{0}} {operator} {{1}}" for mode, operator in _OPERATORS.items()}
_FORMS |= {"neg": "-{0}", "logical_not": "!{0}", "reciprocal": "1 / {0}", "where": "{0} ? {1} : {2}", "wrap": "{0}"}


def _register(dtype: str) -> str:
    return _TYPES[promotion.accumulator(dtype)]


class _Kernel:
    def __init__(self, shape: Shape, dynamic: bool) -> None:
        self.shape = shape
        self.dynamic = dynamic
        self.numbers: list[int] = []  # the bits of those that are arguments
        self.operands: list[Place] = []
        self.lines: list[str] = []

    def number(self, value: float) -> str:
        """Where sizes vary it is an argument, since it may be a count of elements."""
        is_real = isinstance(value, float)
        bits = struct.unpack("Q", struct.pack("d", value))[0] if is_real else int(value) % 2**64
        word = f"{bits}ULL"
        if self.dynamic and len(self.numbers) < MAX_NUMBERS:
            word = f"p.numbers[{len(self.numbers)}]"
            self.numbers.append(bits)
        return f"__longlong_as_double({word})" if is_real else f"(long long){word}"

    def load(self, place: Place) -> str:
        if place.buffer.kind == "literal":
            return f"({_register(place.dtype)}){self.number(place.buffer.data)}"
        if place.buffer.on_host:
            self.operands.append(place.broadcast(self.shape)._replace(dtype="float64"))
            return f"__longlong_as_double((long long)p.data[{len(self.operands) - 1}])"
        return self.define(place.dtype, f"widen({self._element(place)})")

    def store(self, place: Place, expression: str) -> None:
        self.lines.append(f"{self._element(place)} = narrow<{_TYPES[place.dtype]}>({expression});")

    def define(self, dtype: str, expression: str) -> str:
        self.lines.append(f"const {_register(dtype)} v{len(self.lines)} = {expression};")
        return f"v{len(self.lines) - 1}"

    def _element(self, place: Place) -> str:
        index = len(self.operands)
        self.operands.append(place.broadcast(self.shape))
        return f"(({_TYPES[place.dtype]}*)p.data[{index}])[offset(at, p.strides[{index}])]"

    def call(self, order: Order, reads: list[Place], writes: list[Place]) -> KernelCall:
        sizes, strides = places.collapse(self.shape, [place.strides for place in self.operands], order)
        sizes, strides = sizes or [1], [row or [0] for row in strides]
        count = math.prod(sizes)
        is_small = max(count, *(place.span for place in self.operands)) < 2**30
        numbers = self.numbers or [0]
        defines = {
            "RANK": len(sizes),
            "OPERANDS": len(self.operands),
            "NUMBERS": len(numbers),
            "INDEX": "int" if is_small else "long long",
        }
        source = "".join(f"#define {name} {value}\n" for name, value in defines.items())
        words = [count, *sizes, *(stride for row in strides for stride in row)]
        return KernelCall(
            reads=reads,
            writes=writes,
            elementwise=reads,
            source=source + _PRELUDE.replace("BODY", "\n        ".join(self.lines)),
            operands=self.operands,
            constants=struct.pack(f"{len(words)}q{len(numbers)}Q", *words, *numbers),
            blocks=min(-(-count // THREADS), MAX_BLOCKS),
            threads=THREADS,
        )


def copy(source: Place, target: Place) -> KernelCall:
    kernel = _Kernel(target.shape, dynamic=True)
    if source.buffer.on_host:
        kernel.store(target, kernel.load(source))
    else:  # the bits, whatever they mean
        plain = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}[dtypes.itemsize(target.dtype)]
        kernel.store(target._replace(dtype=plain), kernel.load(source._replace(dtype=plain)))
    return kernel.call(target.order, [source], [target])


def elementwise(
    nodes: Sequence[Node], operands: Mapping[Value, Place], results: Mapping[Value, Place], order: Order, dynamic: bool
) -> KernelCall:
    kernel = _Kernel(nodes[-1].output.shape, dynamic)
    names = {value: kernel.load(place) for value, place in operands.items()}
    for node in nodes:
        names[node.output] = kernel.define(
            node.output.dtype, _expression(kernel, node, [names[x] for x in node.inputs])
        )
    for value, place in results.items():
        kernel.store(place, names[value])
    return kernel.call(order, list(operands.values()), list(results.values()))


def _expression(kernel: _Kernel, node: Node, operands: list[str]) -> str:
    mode, compute = node.name, _register(node.params["compute"])
    if mode == "cast":
        return f"widen(narrow<{_TYPES[node.output.dtype]}>({operands[0]}))"
    arguments = [f"(({compute}){operand})" for operand in operands]
    if mode == "where":
        arguments[0] = operands[0]
    if "factor" in node.params:
        arguments.append(f"({compute}){kernel.number(node.params['factor'])}")
    return _FORMS[mode].format(*arguments) if mode in _FORMS else f"op::{mode}({', '.join(arguments)})"
