"""LSTM, GRU and RNN, with the arguments, weights and results of their namesakes in torch.nn."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cudnn_cy._ir.recurrent import Network
from cudnn_cy._ops import checks
from cudnn_cy._ops.recurrent import recurrent
from cudnn_cy._tracing import Traced
from cudnn_cy._tracing.trace import active_trace
from cudnn_cy.bindings import NotSupportedError
from cudnn_cy.layers._base import Layer
from cudnn_cy.layers._stored import owned_copy


class _Recurrent(Layer):
    @property
    def _mode(self) -> str:
        return "lstm" if isinstance(self, LSTM) else "gru" if isinstance(self, GRU) else str(self.nonlinearity)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: object = None,
        dtype: object = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        for argument, size in {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}.items():
            if checks.integer(name, argument, size) < 1:
                raise ValueError(f"{name}: {argument} must be at least 1, not {size}")
        if not 0 <= checks.integer(name, "proj_size", proj_size) < hidden_size:
            raise ValueError(f"{name}: proj_size must be at least 0 and below hidden_size, not {proj_size}")
        if proj_size and self._mode != "lstm":
            raise ValueError(f"{name}: only an LSTM takes proj_size")
        if not 0 <= checks.number(name, "dropout", dropout) <= 1:
            raise ValueError(f"{name}: dropout must be between 0 and 1, not {dropout}")
        if device is not None and str(device) != "cuda":
            raise NotSupportedError(f"{name}: device must be None or 'cuda', the current GPU, not {device!r}")
        kind = "float32" if dtype is None else checks.dtype(name, "dtype", dtype)
        checks.choice(name, "dtype", kind, ("float16", "bfloat16", "float32", "float64"))
        self.input_size, self.hidden_size, self.num_layers = int(input_size), int(hidden_size), int(num_layers)
        self.bias, self.batch_first, self.dropout = bool(bias), bool(batch_first), float(dropout)
        self.bidirectional, self.proj_size = bool(bidirectional), int(proj_size)
        rng, bound = np.random.default_rng(), hidden_size**-0.5
        for key, shape in self._network().weight_shapes(self.input_size).items():
            self.register_parameter(key, owned_copy(rng.uniform(-bound, bound, shape), key, kind))

    def _network(self) -> Network:
        return Network(self._mode, self.hidden_size, self.num_layers, 1 + self.bidirectional, self.bias, self.proj_size)

    def forward(self, input: Any, hx: Any = None, *, lengths: Any = None) -> Any:
        """Returns the output and the final state. The initial one, `hx`, is zero by default.

        `lengths` has the number of steps of each sequence. Past those the input is ignored and the output is zero.
        cuDNN needs them on the host, so each new list compiles anew. Inside a graph they may be an array instead; the
        network is then unrolled into several steps for each time step.
        """
        network, dropout = self._network(), self.dropout if self.training else 0.0
        weights = [getattr(self, key) for key in network.weight_shapes(self.input_size)]
        return recurrent(type(self).__name__, network, input, hx, weights, lengths, self.batch_first, dropout)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **_with_host_lengths(kwargs))

    def vjp(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
        return super().vjp(*args, **_with_host_lengths(kwargs))


def _with_host_lengths(kwargs: dict[str, Any]) -> dict[str, Any]:
    lengths = kwargs.get("lengths")
    if lengths is None or active_trace() is not None or isinstance(lengths, Traced) or not hasattr(lengths, "tolist"):
        return kwargs
    return {**kwargs, "lengths": lengths.tolist()}


class LSTM(_Recurrent):
    """`output, (h_n, c_n) = layer(input, (h_0, c_0), lengths=...)`. `load_state_dict` takes PyTorch's weights."""


class GRU(_Recurrent):
    """`output, h_n = layer(input, h_0, lengths=...)`. `load_state_dict` takes PyTorch's weights."""


class RNN(_Recurrent):
    """An Elman network, called as `GRU` is. `nonlinearity` is "tanh" or "relu"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: object = None,
        dtype: object = None,
    ) -> None:
        checks.choice("RNN", "nonlinearity", nonlinearity, ("tanh", "relu"))
        vars(self)["nonlinearity"] = nonlinearity  # the base class needs it to make the weights
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        )
