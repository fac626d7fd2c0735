"""The generic elementwise kernel, for what cuDNN has no route for. Sizes and strides are arguments, not source."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from importlib.resources import files

from cudnn_cy._compiler import places
from cudnn_cy._compiler.calls import KernelCall
from cudnn_cy._compiler.places import FULL_ALIGNMENT, Order, Place
from cudnn_cy._core import dtypes
from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Node, Shape, Value

THREADS = 256
MAX_BLOCKS = 1 << 16
MAX_LANES = 8
MAX_UNROLLED = 96  # lines of all lanes; a longer body is bound by arithmetic, and slow to compile
LARGE = 1 << 18  # elements; below, the GPU is not full, and lanes only take longer to compile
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
    """A thread takes several lanes at once, neighbours along the fastest axis, where the arrays allow it."""

    def __init__(self, shape: Shape, order: Order, dynamic: bool) -> None:
        self.shape = shape
        self.order = order
        self.dynamic = dynamic
        self.fastest = next((axis for axis in reversed(order) if shape[axis] != 1), None)
        self.numbers: list[int] = []  # the bits of those that are arguments
        self.operands: list[Place] = []
        self.loads: list[str] = []
        self.lines: list[str] = []  # for one lane
        self.stores: list[str] = []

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
        name, address = self._operand(place)
        moves = self._step(self.operands[-1]) != 0
        self.loads.append(f"const auto {name} = {f'load({address}, is_packed)' if moves else f'*({address})'};")
        return self.define(place.dtype, f"widen({name}.of[lane])" if moves else f"widen({name})")

    def store(self, place: Place, expression: str) -> None:
        name, address = self._operand(place)
        self.loads.append(f"Lanes<{_TYPES[place.dtype]}> {name};")
        self.lines.append(f"{name}.of[lane] = narrow<{_TYPES[place.dtype]}>({expression});")
        self.stores.append(f"store({address}, {name}, is_packed);")

    def define(self, dtype: str, expression: str) -> str:
        self.lines.append(f"const {_register(dtype)} v{len(self.lines)} = {expression};")
        return f"v{len(self.lines) - 1}"

    def _operand(self, place: Place) -> tuple[str, str]:
        """A name for its elements, and the address of the first."""
        index = len(self.operands)
        self.operands.append(place.broadcast(self.shape))
        return f"a{index}", f"({_TYPES[place.dtype]}*)p.data[{index}] + offset(at, p.strides[{index}])"

    def _step(self, place: Place) -> int:
        return 0 if self.fastest is None else place.strides[self.fastest]

    def _lanes(self, writes: list[Place]) -> int:
        """It is part of the source, so where sizes vary it depends on none."""
        is_worth_it = self.dynamic or math.prod(self.shape) >= LARGE
        moving = [place for place in self.operands if self._step(place)]
        if not is_worth_it or any(self._step(place) != 1 for place in (*moving, *writes)):
            return 1
        lanes = min(MAX_LANES, FULL_ALIGNMENT // max(dtypes.itemsize(place.dtype) for place in moving))
        while lanes > 1 and lanes * len(self.lines) > MAX_UNROLLED:
            lanes //= 2
        return lanes

    def call(self, reads: list[Place], writes: list[Place]) -> KernelCall:
        sizes, strides = places.collapse(self.shape, [place.strides for place in self.operands], self.order)
        sizes, strides = sizes or [1], [row or [0] for row in strides]
        lanes = self._lanes(writes)
        is_packed = sizes[-1] % lanes == 0 and all(
            place.alignment % (lanes * dtypes.itemsize(place.dtype)) == 0 and math.gcd(*outer) % lanes == 0
            for place, (*outer, step) in zip(self.operands, strides, strict=True)
            if step
        )
        is_small = max(math.prod(sizes), *(place.span for place in self.operands)) < 2**30
        if is_packed:
            sizes[-1] //= lanes
            strides = [[*outer, step * lanes] for *outer, step in strides]
        count = math.prod(sizes)
        numbers = self.numbers or [0]
        defines = {
            "RANK": len(sizes),
            "OPERANDS": len(self.operands),
            "NUMBERS": len(numbers),
            "INDEX": "int" if is_small else "long long",
            "LANES": lanes,
            "LOADS": " ".join(self.loads),
            "BODY": " ".join(self.lines),
            "STORES": " ".join(self.stores),
        }
        words = [count, is_packed, *sizes, *(stride for row in strides for stride in row)]
        return KernelCall(
            reads=reads,
            writes=writes,
            elementwise=reads,
            source="".join(f"#define {name} {value}\n" for name, value in defines.items()) + _PRELUDE,
            operands=self.operands,
            constants=struct.pack(f"{len(words)}q{len(numbers)}Q", *words, *numbers),
            blocks=min(-(-count // THREADS), MAX_BLOCKS),
            threads=THREADS,
        )


def copy(source: Place, target: Place) -> KernelCall:
    kernel = _Kernel(target.shape, target.order, dynamic=True)
    if source.buffer.on_host:
        kernel.store(target, kernel.load(source))
    else:  # the bits, whatever they mean
        plain = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}[dtypes.itemsize(target.dtype)]
        kernel.store(target._replace(dtype=plain), kernel.load(source._replace(dtype=plain)))
    return kernel.call([source], [target])


def elementwise(
    nodes: Sequence[Node], operands: Mapping[Value, Place], results: Mapping[Value, Place], order: Order, dynamic: bool
) -> KernelCall:
    kernel = _Kernel(nodes[-1].output.shape, order, dynamic)
    names = {value: kernel.load(place) for value, place in operands.items()}
    for node in nodes:
        names[node.output] = kernel.define(
            node.output.dtype, _expression(kernel, node, [names[x] for x in node.inputs])
        )
    for value, place in results.items():
        kernel.store(place, names[value])
    return kernel.call(list(operands.values()), list(results.values()))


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
