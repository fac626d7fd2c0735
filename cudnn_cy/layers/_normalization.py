"""The normalizations. Each serves inputs of any number of spatial dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnn_cy._core import inspection
from cudnn_cy._ops import exports as functions
from cudnn_cy.bindings.errors import NotSupportedError
from cudnn_cy.layers._base import Layer


def _check_shapes(layer: Layer, shape: tuple[int, ...] | None = None) -> None:
    """All the layer's arrays have `shape`, or else one number for each channel."""
    shapes = {name: stored.shape for name, stored in layer._arrays.items() if stored is not None}
    for name, own in shapes.items():
        if shape is None and len(own) != 1:
            raise ValueError(f"{type(layer).__name__}: {name} must be an array of one dimension, not of shape {own}.")
        shape = own if shape is None else shape
        if own != shape:
            raise ValueError(f"{type(layer).__name__}: {name} has the shape {own}, but needs {shape}.")


class _WithStatistics(Layer):
    _optional = ("num_batches_tracked",)

    def __init__(
        self,
        running_mean: Any = None,
        running_var: Any = None,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if (running_mean is None) != (running_var is None):
            raise ValueError(f"{name}: give both running_mean and running_var, as arrays, or neither.")
        if momentum is None:
            raise NotSupportedError(f"{name}: momentum=None, a cumulative average, is not supported. Give a number.")
        self.register_parameter("weight", weight)
        self.register_parameter("bias", bias)
        self.register_buffer("running_mean", running_mean)
        self.register_buffer("running_var", running_var)
        _check_shapes(self)
        self.register_buffer("num_batches_tracked", None if running_mean is None else np.zeros((), np.int64))
        self.eps, self.momentum = eps, momentum

    def _arguments(self) -> tuple[Any, ...]:
        measures = self.training or self.running_mean is None
        return self.running_mean, self.running_var, self.weight, self.bias, measures, self.momentum, self.eps


class BatchNorm(_WithStatistics):
    """`batch_norm`. Training mode normalizes with the batch's statistics and updates the running ones.

    Eval mode uses the running ones, if there are any, and is folded into a convolution that comes just before.
    """

    def forward(self, input: Any) -> Any:
        result = functions.batch_norm(input, *self._arguments())
        if self.training and self.num_batches_tracked is not None:
            functions.add(self.num_batches_tracked, 1, out=self.num_batches_tracked)
        return result


class InstanceNorm(_WithStatistics):
    """`instance_norm`, of a batch. Running statistics, if given, are updated in training mode and used in eval mode."""

    def forward(self, input: Any) -> Any:
        return functions.instance_norm(input, *self._arguments())


def _normalized_shape(name: str, given: Any) -> tuple[int, ...]:
    if inspection.is_array(given):
        raise TypeError(f"{name}: the first argument is normalized_shape, an int or a tuple. The weight comes second.")
    return tuple(given) if isinstance(given, Sequence) else (given,)


class LayerNorm(Layer):
    """`layer_norm` over the last dimensions."""

    def __init__(
        self, normalized_shape: int | Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = _normalized_shape("LayerNorm", normalized_shape), eps
        self.register_parameter("weight", weight)
        self.register_parameter("bias", bias)
        _check_shapes(self, self.normalized_shape)

    def forward(self, input: Any) -> Any:
        return functions.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Layer):
    """`rms_norm` over the last dimensions."""

    def __init__(self, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None) -> None:
        super().__init__()
        self.normalized_shape, self.eps = _normalized_shape("RMSNorm", normalized_shape), eps
        self.register_parameter("weight", weight)
        _check_shapes(self, self.normalized_shape)

    def forward(self, input: Any) -> Any:
        return functions.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Layer):
    """`group_norm`."""

    def __init__(self, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> None:
        super().__init__()
        self.num_groups, self.eps = num_groups, eps
        self.register_parameter("weight", weight)
        self.register_parameter("bias", bias)
        _check_shapes(self)

    def forward(self, input: Any) -> Any:
        return functions.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LocalResponseNorm(Layer):
    """`local_response_norm`."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def forward(self, input: Any) -> Any:
        return functions.local_response_norm(input, self.size, self.alpha, self.beta, self.k)
