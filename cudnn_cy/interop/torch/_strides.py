"""The strides that PyTorch expects of a tensor, on which its views and its users rely."""

from __future__ import annotations

from typing import Any

import torch

from cudnn_cy._core.shapes import dense_strides
from cudnn_cy.interop.torch._translation import hint


class Expected:
    """The layout of a fake tensor, at any size."""

    def __init__(self, fake: Any) -> None:
        shape, strides = tuple(map(hint, fake.shape)), tuple(map(hint, fake.stride()))
        self.order = tuple(sorted(range(fake.ndim), key=lambda axis: (-strides[axis], shape[axis] == 1)))
        dense = dense_strides(shape, self.order)
        self.is_dense = hint(fake.storage_offset()) == 0 and _agree(shape, strides, dense)
        is_static = all(isinstance(each, int) for each in (*fake.shape, *fake.stride()))
        self._strides = (strides if self.is_dense else dense) if is_static else None

    def of_new(self, x: Any) -> Any:
        """`x`, which nothing else refers to, in this layout."""
        strides = self._strides or dense_strides(tuple(x.shape), self.order)
        if x.stride() == strides:
            return x
        return x.as_strided_(x.shape, strides) if _agree(x.shape, x.stride(), strides) else _copy(x, strides)

    def of(self, x: Any) -> Any:
        """Any tensor in this layout."""
        strides = self._strides or dense_strides(tuple(x.shape), self.order)
        if x.stride() == strides:
            return x
        return x.as_strided(x.shape, strides) if _agree(x.shape, x.stride(), strides) else _copy(x, strides)


def dense_layout(fake: Any) -> Expected | None:
    """None for anything but a dense tensor of known sizes."""
    if not isinstance(fake, torch.Tensor) or fake.layout != torch.strided:
        return None
    try:
        expected = Expected(fake)
    except ValueError:
        return None
    return expected if expected.is_dense else None


def _agree(shape: Any, a: Any, b: Any) -> bool:
    return 0 in shape or all(size == 1 or x == y for size, x, y in zip(shape, a, b, strict=True))


def _copy(x: Any, strides: tuple[int, ...]) -> Any:
    return x.new_empty_strided(x.shape, strides).copy_(x)
