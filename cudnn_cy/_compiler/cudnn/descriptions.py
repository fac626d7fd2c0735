"""Backend graphs as plain, hashable data. A description is both how a graph is built and its key in the cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cudnn_cy import bindings as b
from cudnn_cy._compiler.context import Refused
from cudnn_cy._compiler.places import FULL_ALIGNMENT, Buffer, Order, Place, dense_strides, row_major
from cudnn_cy._ir.graph import Shape

_DATA_TYPES = {
    "float16": "HALF",
    "bfloat16": "BFLOAT16",
    "float32": "FLOAT",
    "float64": "DOUBLE",
    "int8": "INT8",
    "uint8": "UINT8",
    "int32": "INT32",
    "int64": "INT64",
    "bool": "INT8",  # cuDNN's own booleans are bits, and ours are bytes
    "float8_e4m3fn": "FP8_E4M3",
    "float8_e5m2": "FP8_E5M2",
}
_PRODUCTS = ("OperationConvolution", "OperationMatmul")


class Description(NamedTuple):
    kind: str  # a class in bindings.backend
    attributes: tuple[tuple[str, Any], ...]

    def get(self, name: str) -> Any:
        return dict(self.attributes).get(name)

    @property
    def tensors(self) -> dict[str, Description]:
        """The operands and results of an operation, by their roles."""
        return {name: x for name, x in self.attributes if isinstance(x, Description) and x.kind == "Tensor"}


Operations = tuple[Description, ...]  # a backend graph


def describe(kind: str, **attributes: Any) -> Description:
    return Description(kind, tuple((name, value) for name, value in attributes.items() if value is not None))


def data_type(dtype: str) -> b.DataType:
    if dtype not in _DATA_TYPES:
        raise Refused(f"cuDNN has no type {dtype}")
    return b.DataType[_DATA_TYPES[dtype]]


def tidy_strides(shape: Sequence[int], strides: Sequence[int], order: Order) -> Shape:
    """cuDNN tells a layout by its strides, so an axis of size 1 gets the one that `order` would give it."""
    tidy, inner = list(strides), 1
    for axis in reversed(order):
        if shape[axis] == 1:
            tidy[axis] = inner
        inner = max(inner, tidy[axis] * shape[axis])
    return tuple(tidy)


class Builder:
    """Collects the operations of one graph, and the place of each tensor that is not virtual."""

    def __init__(self) -> None:
        self.operations: list[Description] = []
        self.bound: dict[int, Place] = {}  # by uid
        self.written: list[Place] = []
        self._count = 0

    @property
    def graph(self) -> Operations:
        return tuple(self.operations)

    def add(self, kind: str, **attributes: Any) -> None:
        self.operations.append(describe(kind, **attributes))

    def virtual(self, shape: Shape, dtype: str | b.DataType = "float32", order: Order | None = None) -> Description:
        return self._tensor(dtype, shape, dense_strides(shape, order), FULL_ALIGNMENT, is_virtual=True)

    def read(self, place: Place, order: Order | None = None) -> Description:
        """An array, or a number that is passed by value: in float32, unless its place says float64 or int32.

        Each call gives a new tensor. Engines find their operands by uid, and lose one if two roles share it.
        """
        place = place.compact()
        strides = tidy_strides(place.shape, place.strides, row_major(len(place.shape)) if order is None else order)
        tensor = self._tensor(
            place.dtype, place.shape, strides, place.alignment, is_by_value=place.buffer.on_host or None
        )
        self.bound[self._count] = place
        return tensor

    def read_packed(self, place: Place, shape: Shape, strides: Shape, offsets: Place) -> Description:
        """An array that is shown as a padded batch of `shape`, whose entries begin at `offsets`."""
        tensor = self._tensor(place.dtype, shape, strides, place.alignment, ragged_offset_desc=self.read(offsets))
        self.bound[self._count] = place
        return tensor

    def write(self, place: Place, order: Order | None = None) -> Description:
        self.written.append(place)
        return self.read(place, order)

    def redirect(self, place: Place, order: Order) -> None:
        """Has the last operation write its result, which is the newest virtual tensor, to `place`."""
        last = self.operations.pop()
        virtual = {name: x for name, x in last.tensors.items() if x.get("is_virtual")}
        role = max(virtual, key=lambda name: virtual[name].get("unique_id"))
        self.add(last.kind, **{**dict(last.attributes), role: self.write(place, order)})

    def number(self, value: float, rank: int, dtype: str = "float32") -> Description:
        return self.read(Place(Buffer("literal", data=value), (1,) * rank, (0,) * rank, dtype))

    def pointwise(
        self, mode: str, y: Description, *operands: Description, precision: str = "float32", **settings: Any
    ) -> Description:
        """Adds y = mode(operands), and returns y. A backward mode takes x and dy; a select the condition last."""
        scales = {name: settings.pop(name) for name in ("alpha1", "alpha2") if name in settings}
        inner = describe("Pointwise", mode=b.PointwiseMode[mode], math_prec=data_type(precision), **settings)
        names = ("dxdesc", "xdesc", "dydesc") if mode.endswith("_BWD") else ("ydesc", "xdesc", "bdesc", "tdesc")
        self.add("OperationPointwise", pw_descriptor=inner, **dict(zip(names, (y, *operands), strict=False)), **scales)
        return y

    def test(self, mode: str, shape: Shape, x: Description, other: Description) -> Description:
        """Adds a comparison or a logical operation, and returns its virtual result in cuDNN's one-bit booleans."""
        y = self.virtual(shape, b.DataType.BOOLEAN)
        inner = describe("Pointwise", mode=b.PointwiseMode[mode], math_prec=b.DataType.BOOLEAN)
        self.add("OperationPointwise", pw_descriptor=inner, ydesc=y, xdesc=x, bdesc=other)
        return y

    def _tensor(
        self, dtype: str | b.DataType, shape: Shape, strides: Shape, alignment: int, **flags: Any
    ) -> Description:
        self._count += 1
        return describe(
            "Tensor",
            data_type=data_type(dtype) if isinstance(dtype, str) else dtype,
            dimensions=tuple(shape),
            strides=strides,
            unique_id=self._count,
            byte_alignment=alignment,
            **flags,
        )


def multiplied_type(graph: Operations) -> b.DataType | None:
    """That of the first convolution's or matmul's operands."""
    operands = {"Forward": "x", "BackwardData": "dy", "BackwardFilter": "x", "": "adesc"}
    for operation in graph:
        if operation.kind.startswith(_PRODUCTS):
            direction = operation.kind.removeprefix(_PRODUCTS[0]).removeprefix(_PRODUCTS[1])
            return b.DataType(operation.get(operands[direction]).get("data_type"))
    return None


def summary(graph: Operations) -> str:
    """A few words by which a person can tell graphs apart."""
    names = [op.get("pw_descriptor").get("mode").name if op.get("pw_descriptor") else op.kind for op in graph]
    first = next(iter(graph[0].tensors.values()))
    shown = " + ".join(name.removeprefix("Operation") for name in names[:6]) + " + ..." * (len(names) > 6)
    return f"{shown} of {first.get('data_type').name}{list(first.get('dimensions'))}"


def build(graph: Operations, **attributes: Any) -> b.backend.OperationGraph:
    built: dict[int, Any] = {}

    def make(value: Any) -> Any:
        if not isinstance(value, Description):
            return value
        if id(value) not in built:
            built[id(value)] = getattr(b.backend, value.kind)(**{k: make(v) for k, v in value.attributes}).finalize()
        return built[id(value)]

    return b.backend.OperationGraph(ops=[make(operation) for operation in graph], **attributes).finalize()
