"""Bridges to frameworks. Each imports its framework, and so is itself imported only when it is used."""

import typing as _typing
from importlib import import_module as _import_module

if _typing.TYPE_CHECKING:
    from cudnn_cy.interop import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name == "torch":
            return _import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
