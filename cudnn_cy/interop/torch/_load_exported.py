"""Exported programs that hold our calls."""

from __future__ import annotations

import importlib
from typing import Any

import torch


def load_exported(file: Any) -> Any:
    """`torch.export.load`, after defining the operator that stands for our calls."""
    importlib.import_module("cudnn_cy.interop.torch._calls")
    return torch.export.load(file)
