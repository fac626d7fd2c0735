"""The description of an array that does not exist yet."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsIndex

from cudnn_cy._core import dtypes, shapes
from cudnn_cy._ir.graph import Shape
from cudnn_cy._tracing.recording import normal_strides


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """The shape, dtype and layout of an array.

    `layout` is "contiguous", the default, or "channels_last". Any other is given by `strides`, in elements.
    """

    __module__ = "cudnn_cy"

    shape: Shape
    dtype: str
    strides: Shape

    def __init__(
        self,
        shape: SupportsIndex | Iterable[SupportsIndex],
        dtype: Any,
        layout: str | None = None,
        strides: Iterable[SupportsIndex] | None = None,
    ) -> None:
        sizes = shapes.integers("Spec: shape", shape)
        if any(size < 0 for size in sizes):
            raise ValueError(f"Spec: the shape {sizes} has a negative size.")
        shapes.check_limits("Spec", sizes)
        if layout not in (None, "contiguous", "channels_last"):
            raise ValueError(f"Spec: layout must be 'contiguous' or 'channels_last', not {layout!r}.")
        if layout is not None and strides is not None:
            raise ValueError("Spec: give layout or strides, not both.")
        if layout == "channels_last" and len(sizes) < 3:
            raise ValueError(f"Spec: channels_last needs a batch, channels and a spatial axis, not the shape {sizes}.")
        is_last = layout == "channels_last"
        steps = _dense(sizes, is_last) if strides is None else shapes.integers("Spec: strides", strides)
        if len(steps) != len(sizes):
            raise ValueError(f"Spec: the strides {steps} do not match the shape {sizes}.")
        if sum(abs(step) * (size - 1) for size, step in zip(sizes, steps, strict=True)) > shapes.MAX_ELEMENTS:
            raise ValueError(f"Spec: the strides {steps} reach over more than 2**48 elements.")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", dtypes.canonical(dtype))
        object.__setattr__(self, "strides", normal_strides(sizes, steps))

    @property
    def layout(self) -> str | None:
        """The name of the layout, or None if it has none."""
        if self.strides == _dense(self.shape, False):
            return "contiguous"
        return "channels_last" if len(self.shape) >= 3 and self.strides == _dense(self.shape, True) else None

    def __repr__(self) -> str:
        rest = {"contiguous": "", "channels_last": ", layout='channels_last'", None: f", strides={self.strides}"}
        return f"Spec({self.shape}, {self.dtype!r}{rest[self.layout]})"


def _dense(shape: Shape, channels_last: bool) -> Shape:
    return normal_strides(
        shape, shapes.dense_strides(shape, shapes.channels_last(len(shape)) if channels_last else None)
    )
