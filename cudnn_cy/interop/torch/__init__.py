"""PyTorch's models on cudnn-cy, and fused functions in PyTorch's models. Only their use imports PyTorch."""

import typing as _typing
from importlib import import_module as _import_module

__all__ = ["autograd", "convert", "load_exported"]

if _typing.TYPE_CHECKING:
    from cudnn_cy.interop.torch._autograd import autograd as autograd
    from cudnn_cy.interop.torch._convert import convert as convert
    from cudnn_cy.interop.torch._load_exported import load_exported as load_exported
else:
    # A converted layer runs from this package in a process that has no PyTorch.
    def __getattr__(name: str) -> object:
        if name in __all__:
            return getattr(_import_module(f"{__name__}._{name}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
