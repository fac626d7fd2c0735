"""Activations, and the other layers that have no arrays and no window."""

from __future__ import annotations

from typing import Any

from cudnn_cy._ops import exports as functions
from cudnn_cy.layers._base import Layer


class _InPlace(Layer):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class ReLU(_InPlace):
    """`relu`."""

    def forward(self, input: Any) -> Any:
        return functions.relu(input, inplace=self.inplace)


class ReLU6(_InPlace):
    """`relu6`."""

    def forward(self, input: Any) -> Any:
        return functions.relu6(input, inplace=self.inplace)


class LeakyReLU(_InPlace):
    """`leaky_relu`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope

    def forward(self, input: Any) -> Any:
        return functions.leaky_relu(input, self.negative_slope, inplace=self.inplace)


class ELU(_InPlace):
    """`elu`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Any) -> Any:
        return functions.elu(input, self.alpha, inplace=self.inplace)


class GELU(Layer):
    """`gelu`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Any) -> Any:
        return functions.gelu(input, self.approximate)


class SiLU(_InPlace):
    """`silu`."""

    def forward(self, input: Any) -> Any:
        return functions.silu(input, inplace=self.inplace)


class Sigmoid(Layer):
    """`sigmoid`."""

    def forward(self, input: Any) -> Any:
        return functions.sigmoid(input)


class Tanh(Layer):
    """`tanh`."""

    def forward(self, input: Any) -> Any:
        return functions.tanh(input)


class Softplus(Layer):
    """`softplus`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Any) -> Any:
        return functions.softplus(input, self.beta, self.threshold)


class Hardtanh(_InPlace):
    """`hardtanh`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val, self.max_val = min_val, max_val

    def forward(self, input: Any) -> Any:
        return functions.hardtanh(input, self.min_val, self.max_val, inplace=self.inplace)


class Hardsigmoid(_InPlace):
    """`hardsigmoid`."""

    def forward(self, input: Any) -> Any:
        return functions.hardsigmoid(input, inplace=self.inplace)


class Hardswish(_InPlace):
    """`hardswish`."""

    def forward(self, input: Any) -> Any:
        return functions.hardswish(input, inplace=self.inplace)


class Softmax(Layer):
    """`softmax`."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Any) -> Any:
        return functions.softmax(input, self.dim)


class LogSoftmax(Layer):
    """`log_softmax`."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Any) -> Any:
        return functions.log_softmax(input, self.dim)


class Flatten(Layer):
    """`flatten`, by default of all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Any) -> Any:
        return functions.flatten(input, self.start_dim, self.end_dim)


class Dropout(_InPlace):
    """`dropout` in training mode, with a new mask for each call. In eval mode it does nothing."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(inplace)
        if not 0 <= p <= 1:
            raise ValueError(f"Dropout: p must be between 0 and 1, not {p}.")
        self.p = p

    def forward(self, input: Any) -> Any:
        return functions.dropout(input, self.p, inplace=self.inplace) if self.training else input


class Identity(Layer):
    """Gives its input."""

    def forward(self, input: Any) -> Any:
        return input
