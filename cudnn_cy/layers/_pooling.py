"""The pooling layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cudnn_cy._ops import exports as functions
from cudnn_cy.layers._base import Layer

Sizes = int | Sequence[int]


class _MaxPool(Layer):
    _dimensions: int

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.dilation, self.return_indices, self.ceil_mode = dilation, return_indices, ceil_mode

    def forward(self, input: Any) -> Any:
        function = (functions.max_pool1d, functions.max_pool2d, functions.max_pool3d)[self._dimensions - 1]
        windows = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return function(input, *windows, self.return_indices)


class _AvgPool(Layer):
    _dimensions: int

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.ceil_mode, self.count_include_pad, self.divisor_override = ceil_mode, count_include_pad, divisor_override

    def forward(self, input: Any) -> Any:
        function = (functions.avg_pool1d, functions.avg_pool2d, functions.avg_pool3d)[self._dimensions - 1]
        windows = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return function(input, *windows, self.count_include_pad, self.divisor_override)


class MaxPool1d(_MaxPool):
    """`max_pool1d`."""

    _dimensions = 1


class MaxPool2d(_MaxPool):
    """`max_pool2d`."""

    _dimensions = 2


class MaxPool3d(_MaxPool):
    """`max_pool3d`."""

    _dimensions = 3


class AvgPool1d(_AvgPool):
    """`avg_pool1d`."""

    _dimensions = 1


class AvgPool2d(_AvgPool):
    """`avg_pool2d`."""

    _dimensions = 2


class AvgPool3d(_AvgPool):
    """`avg_pool3d`."""

    _dimensions = 3


class _AdaptiveAvgPool(Layer):
    _dimensions: int

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Any) -> Any:
        pools = functions.adaptive_avg_pool1d, functions.adaptive_avg_pool2d, functions.adaptive_avg_pool3d
        return pools[self._dimensions - 1](input, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`adaptive_avg_pool1d`."""

    _dimensions = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`adaptive_avg_pool2d`."""

    _dimensions = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`adaptive_avg_pool3d`."""

    _dimensions = 3
