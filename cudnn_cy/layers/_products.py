"""Convolutions and the linear layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cudnn_cy._ops import checks, convolution, product
from cudnn_cy._ops.padding import pad
from cudnn_cy.layers._base import Layer

Sizes = int | Sequence[int]
Padding = Sizes | str | Sequence[Sequence[int]]


class _Product(Layer):
    _rank: int  # of the weight

    def _take(self, weight: Any, bias: Any, outputs_axis: int = 0, groups: int = 1) -> None:
        name = type(self).__name__
        if weight is None or isinstance(weight, int):
            raise TypeError(f"{name}: it takes its weight as an array, not {weight!r}.")
        self.register_parameter("weight", weight)
        self.register_parameter("bias", bias)
        shape = self.weight.shape
        if len(shape) != self._rank:
            raise ValueError(f"{name}: weight must have {self._rank} dimensions, but has the shape {shape}.")
        if bias is not None and self.bias.shape != (outputs := (shape[outputs_axis] * groups,)):
            raise ValueError(f"{name}: bias has the shape {self.bias.shape}, but the weight needs {outputs}.")


class Linear(_Product):
    """`linear` with a weight of (out_features, in_features)."""

    _rank = 2

    def __init__(self, weight: Any, bias: Any = None) -> None:
        super().__init__()
        self._take(weight, bias)

    def forward(self, input: Any) -> Any:
        return product.linear(input, self.weight, self.bias)


class _Convolution(_Product):
    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__()
        checks.choice(type(self).__name__, "padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        self._take(weight, bias)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        self.padding_mode = padding_mode

    def forward(self, input: Any) -> Any:
        function = (convolution.conv1d, convolution.conv2d, convolution.conv3d)[self._rank - 3]
        padding = self.padding
        if self.padding_mode != "zeros":
            amounts = convolution.margins(type(self).__name__, self.weight.shape, self.stride, padding, self.dilation)
            input, padding = pad(input, amounts, self.padding_mode), 0
        return function(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Convolution):
    """`conv1d` with a weight of (out_channels, in_channels / groups, length)."""

    _rank = 3


class Conv2d(_Convolution):
    """`conv2d` with a weight of (out_channels, in_channels / groups, height, width)."""

    _rank = 4


class Conv3d(_Convolution):
    """`conv3d` with a weight of (out_channels, in_channels / groups, depth, height, width)."""

    _rank = 5


class _Transposed(_Product):
    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> None:
        super().__init__()
        self._take(weight, bias, 1, groups)
        self.stride, self.padding, self.output_padding = stride, padding, output_padding
        self.groups, self.dilation = groups, dilation

    def forward(self, input: Any) -> Any:
        functions = convolution.conv_transpose1d, convolution.conv_transpose2d, convolution.conv_transpose3d
        return functions[self._rank - 3](
            input, self.weight, self.bias, self.stride, self.padding, self.output_padding, self.groups, self.dilation
        )


class ConvTranspose1d(_Transposed):
    """`conv_transpose1d` with a weight of (in_channels, out_channels / groups, length)."""

    _rank = 3


class ConvTranspose2d(_Transposed):
    """`conv_transpose2d` with a weight of (in_channels, out_channels / groups, height, width)."""

    _rank = 4


class ConvTranspose3d(_Transposed):
    """`conv_transpose3d` with a weight of (in_channels, out_channels / groups, depth, height, width)."""

    _rank = 5
