"""Where values lie in memory. A view of a place is another place, so it costs nothing when the plan runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cudnn_cy._core import dtypes
from cudnn_cy._core.shapes import channels_last as channels_last
from cudnn_cy._core.shapes import dense_strides as dense_strides
from cudnn_cy._ir import leaves, views
from cudnn_cy._ir.graph import Node, Shape, Value

Order = tuple[int, ...]  # axes, from the slowest to the fastest
Kind = Literal["input", "output", "temporary", "constant", "scalar", "literal", "runtime"]
FULL_ALIGNMENT = 16
INDEX_LIMIT = 2**31  # the fixed-function calls and cuBLASLt count elements in 32 bits


@dataclass(eq=False)
class Buffer:
    kind: Kind
    size: int = 0  # bytes
    index: int = 0  # of an input, an output or a scalar
    alignment: int = FULL_ALIGNMENT
    data: Any = None  # a literal's value, or the array of a constant that is not computed

    @property
    def on_host(self) -> bool:
        return self.kind in ("scalar", "literal")

    @property
    def constant(self) -> bool:
        return self.kind in ("constant", "literal")


class Place(NamedTuple):
    buffer: Buffer
    shape: Shape
    strides: Shape  # in elements
    dtype: str
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Elements from its lowest address to its highest."""
        return 1 + sum((size - 1) * abs(stride) for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def byte_offset(self) -> int:
        return self.offset * dtypes.itemsize(self.dtype)

    @property
    def alignment(self) -> int:
        return math.gcd(self.buffer.alignment, self.byte_offset)

    @property
    def moving_axes(self) -> list[int]:
        """The axes along which the address changes."""
        return [axis for axis, size in enumerate(self.shape) if size != 1 and self.strides[axis]]

    @property
    def order(self) -> Order:
        """Axes that do not move keep their own position."""
        moving = self.moving_axes
        by_stride = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(by_stride) if axis in moving else axis for axis in range(len(self.shape)))

    @property
    def fastest_axis(self) -> int | None:
        return min(self.moving_axes, key=lambda axis: abs(self.strides[axis]), default=None)

    @property
    def is_channels_last(self) -> bool:
        """False where both layouts are the same memory."""
        moving = self.moving_axes
        spatial = [abs(self.strides[axis]) for axis in moving if axis > 1]
        return 1 in moving and bool(spatial) and abs(self.strides[1]) < min(spatial)

    @property
    def is_broadcast(self) -> bool:
        return any(size != 1 and not stride for size, stride in zip(self.shape, self.strides, strict=True))

    def is_dense(self, order: Order) -> bool:
        wanted = dense_strides(self.shape, order)
        pairs = zip(self.shape, self.strides, wanted, strict=True)
        return not self.buffer.on_host and all(size == 1 or have == want for size, have, want in pairs)

    def descends(self, order: Order) -> bool:
        """Whether the moving axes are nested in `order`, with positive strides. Gaps are allowed."""
        inner = 1
        for axis in reversed(order):
            if self.shape[axis] != 1 and self.strides[axis]:
                if self.strides[axis] < inner:
                    return False
                inner = self.strides[axis] * self.shape[axis]
        return True

    def compact(self) -> Place:
        """Without its broadcasting."""
        return self._replace(shape=tuple(n if s else 1 for n, s in zip(self.shape, self.strides, strict=True)))

    def broadcast(self, shape: Shape) -> Place:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(strides)) + tuple(strides))

    def permute(self, order: Sequence[int]) -> Place:
        return self._replace(shape=tuple(self.shape[a] for a in order), strides=tuple(self.strides[a] for a in order))

    def slice(self, starts: Shape, shape: Shape, steps: Shape) -> Place:
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = tuple(stride * step for stride, step in zip(self.strides, steps, strict=True))
        return self._replace(shape=shape, strides=strides, offset=offset)

    def _runs(self) -> tuple[list[int], list[int]]:
        """The sizes and strides of the fewest axes that walk it in row-major order."""
        sizes: list[int] = []
        steps: list[int] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size != 1 and sizes and steps[-1] == stride * size:
                sizes[-1], steps[-1] = sizes[-1] * size, stride
            elif size != 1:
                sizes.append(size)
                steps.append(stride)
        return sizes, steps

    def reshape(self, shape: Shape) -> Place | None:
        """None if no strides give the elements in that shape."""
        if self.size == 0:
            return self._replace(shape=shape, strides=dense_strides(shape))
        sizes, steps = self._runs()
        strides: list[int] = []
        left, step = 1, 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, step = sizes.pop(), steps.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return self._replace(shape=shape, strides=tuple(reversed(strides)))


def rounded(size: int) -> int:
    """Bytes, up to the alignment of a buffer."""
    return -(-size // 256) * 256


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def new_place(kind: Kind, shape: Shape, dtype: str, order: Order | None = None, index: int = 0) -> Place:
    buffer = Buffer(kind, math.prod(shape) * dtypes.itemsize(dtype), index)
    return Place(buffer, shape, dense_strides(shape, order), dtype)


def allocated(value: Value, order: Order | None = None) -> Place:
    return new_place("constant" if value.node.constant else "temporary", value.shape, value.dtype, order)


def number(value: float, dtype: str) -> Place:
    return Place(Buffer("literal", data=value), (), (), dtype)


def of_leaf(node: Node) -> Place:
    """Of a literal or a constant."""
    value = node.output
    if node.op is leaves.LITERAL:
        return number(node.params["value"], value.dtype)
    array = node.params["data"].array
    strides = array.strides if hasattr(array, "ptr") else dense_strides(value.shape)
    return Place(Buffer("constant", array.nbytes, data=array), value.shape, strides, value.dtype)


def view(node: Node, source: Place) -> Place | None:
    """The place of a view's result; None for a reshape that needs a copy first."""
    params = node.params
    if node.op is views.PERMUTE:
        return source.permute(params["order"])
    if node.op is views.BROADCAST:
        return source.broadcast(params["shape"])
    if node.op is views.SLICE:
        return source.slice(params["starts"], params["shape"], params["steps"])
    return source.reshape(params["shape"])


# Memory of the runtime's, which generated kernels may use: a call's random key from the caller's library, or a null
# address; the seed and the counter of our own generator; and where an index out of range is reported.
GIVEN_KEY, GENERATOR, MAILBOX = (Place(Buffer("runtime"), (size,), (1,), "int64") for size in (1, 2, 1))
