"""What tracing one signature leaves behind, and how that is compiled for the arrays of a call."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudnn_cy._compiler.compile import Compiled, compile_program
from cudnn_cy._compiler.planning import Layout, Overlap
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target
from cudnn_cy._core import dtypes, inspection
from cudnn_cy._ir.graph import Program, Shape, Value

# An input that is written, another whose span of memory meets its own, and the bytes from the first to the second.
Offset: TypeAlias = tuple[int, int, int]

_MAX_OVERLAP_WORK = 100_000
_MAX_COMPILED = 32
_compiling = threading.RLock()


@dataclass
class Recording:
    name: str
    program: Program  # its inputs are the arguments, then `closed`
    policy: Policy
    result: Any  # the nest that a call returns, with a Ref for each array
    closed: tuple[Any, ...]  # the closed-over arrays
    guards: tuple[int, ...]  # the float arguments whose values the program depends on
    device: int | None  # where its constants are
    read_at: tuple[float, ...]  # for each input, when the function last read it
    written_at: tuple[float, ...]  # and when it first wrote it
    # For each input and each scalar, its place among the call's arrays and floats; None if that is its own.
    order: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    conditions: tuple[Callable[[], bool], ...] = ()  # the function is traced again when one of them fails
    # PyTorch's gradients stop at these values, though ours do not. Those of a write go on to what it replaced.
    untracked: dict[Value, Value | None] = field(default_factory=dict)
    has_buffers: bool = False  # a written tensor that needs no gradient stays out of autograd
    # By id, the views in `closed` that the function took of tensors, and whether autograd saw that.
    tracks: dict[int, bool] = field(default_factory=dict)
    viewer: Callable[[Program, Any], Any] | None = None  # see aliases.py
    staged: Any = field(default=None, init=False)  # see staged.py
    _strides: list[Shape] = field(default_factory=list, init=False)
    _compiled: dict[object, Compiled] = field(default_factory=dict, init=False)

    @property
    def written(self) -> tuple[int, ...]:
        return tuple(index for index, _ in self.program.stores)

    @functools.cached_property
    def written_untracked(self) -> set[int]:
        """The inputs whose every write is untracked."""

        def earliest(value: Value) -> Value:
            while earlier := self.untracked.get(value):
                value = earlier
            return value

        return {slot for slot, value in self.program.stores if earliest(value) is self.program.inputs[slot]}

    def input_name(self, index: int) -> str:
        return str(self.program.inputs[index].node.params["name"])

    def check(self, arrays: Sequence[object]) -> None:
        """Refuses inputs that are in the wrong place, or cannot be written. All that it reads is in the signature."""
        first = None if self.device is None else ("its plan or a constant", self.device)
        self._strides = []
        for index, array in enumerate(arrays):
            view, name = inspection.describe(array), self.input_name(index)
            self._strides.append(view["strides"])
            if view["device"] >= 0:
                first = first or (name, view["device"])
                if view["device"] != first[1]:
                    raise ValueError(
                        f"{self.name}: {name} is on GPU {view['device']}, but {first[0]} is on GPU {first[1]}."
                    )
            elif view["library"] != "numpy":
                raise ValueError(
                    f"{self.name}: {name} is a {type(array).__name__} on the CPU. Move it to the GPU; only NumPy's "
                    "arrays are copied there and back."
                )
            if index in self.written:
                if view["read_only"]:
                    raise ValueError(f"{self.name}: {name} is written to, but is read-only.")
                if _overlaps_itself(view["shape"], view["strides"]):
                    raise ValueError(
                        f"{self.name}: {name} is written to, but its elements share memory (shape {view['shape']}, "
                        f"strides {view['strides']})."
                    )

    def layouts(self, given: Sequence[tuple[Shape, int]]) -> tuple[Layout, ...]:
        return tuple(
            Layout(normal_strides(value.shape, strides), alignment)
            for value, (strides, alignment) in zip(self.program.inputs, given, strict=True)
        )

    def compile(
        self, layouts: Sequence[Layout], target: Target, row_major: bool = False, offsets: Sequence[Offset] = ()
    ) -> Compiled:
        overlaps = self.overlaps(offsets)
        key = tuple(layouts), target.device, row_major, overlaps
        with _compiling:
            if key not in self._compiled:
                if len(self._compiled) >= _MAX_COMPILED:
                    self._compiled.clear()
                self._compiled[key] = compile_program(
                    self.program, layouts, self.policy, target, overlaps=overlaps, row_major=row_major
                )
            return self._compiled[key]

    def overlaps(self, offsets: Sequence[Offset]) -> tuple[Overlap, ...]:
        """Those of `offsets` where elements really are shared, as they are not by two interleaved slices."""
        found = []
        for written, other, offset in offsets:
            a, b = self.program.inputs[written], self.program.inputs[other]
            strides = [normal_strides(a.shape, self._strides[written]), normal_strides(b.shape, self._strides[other])]
            identical = offset == 0 and (a.shape, a.dtype, strides[0]) == (b.shape, b.dtype, strides[1])
            if not identical and not _share(_phantom(a, strides[0], 0), _phantom(b, strides[1], offset)):
                continue
            names = f"{self.name}: {self.input_name(written)} and {self.input_name(other)} share memory"
            if other in self.written:
                raise ValueError(f"{names}, and both are written to.")
            if self.read_at[other] > self.written_at[written]:
                raise ValueError(f"{names}, and the second is read after the first is written. Pass a copy of one.")
            found.append(Overlap(written, other, identical))
        return tuple(found)


def normal_strides(shape: Shape, strides: Sequence[int]) -> Shape:
    """`strides` with those that mean nothing, of an axis of size 1 or of an empty array, made row-major."""
    result, step = [], 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        result.append(stride if size > 1 and 0 not in shape else step)
        step = max(abs(result[-1]) * size, 1)
    return tuple(reversed(result))


def _phantom(value: Value, strides: Shape, offset: int) -> NDArray[Any]:
    """An array at an address that is never read, for NumPy to reason about."""
    return _phantom_of(value.shape, strides, dtypes.itemsize(value.dtype), offset)


def _phantom_of(shape: Shape, strides: Shape, itemsize: int, offset: int) -> NDArray[Any]:
    interface = {
        "version": 3,
        "data": ((1 << 60) + offset, True),
        "shape": shape,
        "strides": tuple(stride * itemsize for stride in strides),
        "typestr": f"|V{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return bool(np.may_share_memory(a, b, max_work=_MAX_OVERLAP_WORK))  # type: ignore[arg-type,unused-ignore]


def _overlaps_itself(shape: Shape, strides: Shape) -> bool:
    if math.prod(shape) == 0:
        return False
    reach = 0
    for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, shape, strict=True) if size > 1):
        if stride <= reach:
            break
        reach += stride * (size - 1)
    else:
        return False
    # Two elements that coincide first differ along some axis, and may be moved so that one of them is at index 0.
    array = _phantom_of(shape, strides, 1, 0)
    for size in shape:
        if size > 1 and _share(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False
