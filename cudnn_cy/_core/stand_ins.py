"""The arrays without memory that PyTorch's and JAX's transformations pass through a function."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from cudnn_cy._core import dtypes

_PROXIES = "torch.fx.experimental.proxy_tensor"


class StandIn(NamedTuple):
    framework: str
    shape: tuple[int, ...]
    dtype: str


def of(array: Any) -> StandIn | None:
    """Reading a symbolic size binds PyTorch's trace to its present value."""
    if (jax := sys.modules.get("jax")) and isinstance(array, jax.core.Tracer):
        framework = "jax"
    elif (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor) and _is_traced(torch, array):
        framework = "torch"
    else:
        return None
    return StandIn(framework, tuple(map(int, array.shape)), str(dtypes.canonical(array.dtype)))


def _is_traced(torch: Any, tensor: Any) -> bool:
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return True
    return is_recording(torch) and bool(torch._subclasses.fake_tensor.is_fake(tensor))


def is_recording(torch: Any) -> bool:
    """Whether torch.compile, torch.export or make_fx is tracing in this thread."""
    return has_proxies(torch) or torch._guards.TracingContext.try_get() is not None


def has_proxies(torch: Any) -> bool:
    return torch.fx.experimental.proxy_tensor.get_proxy_mode() is not None if _PROXIES in sys.modules else False
