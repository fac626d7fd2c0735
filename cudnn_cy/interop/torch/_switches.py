"""PyTorch's global switches for TF32 and determinism, as our options."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import torch

from cudnn_cy.interop.torch._table import CONVOLUTIONS, MATMULS, RECURRENTS, WHOLES
from cudnn_cy.interop.torch._translation import name_of, tensors_in, value_of

_FAMILIES = dict.fromkeys(CONVOLUTIONS, "conv") | dict.fromkeys(MATMULS, "matmul") | dict.fromkeys(RECURRENTS, "rnn")


def tf32_family(node: Any) -> str | None:
    """Which of PyTorch's three switches governs the node, if it is a product of float32."""
    name = name_of(node.target)
    family = _FAMILIES.get(json.loads(node.args[0])[0] if name in WHOLES else name)
    operands = tensors_in([value_of(x) for x in node.all_input_nodes]) if family else []
    return family if operands and operands[0].dtype == torch.float32 else None


def allows_tf32(families: Iterable[str]) -> bool:
    backends = torch.backends
    switches = [backends.cuda.matmul if each == "matmul" else getattr(backends.cudnn, each) for each in families]
    return bool(switches) and all(switch.fp32_precision == "tf32" for switch in switches)


def is_deterministic() -> bool:
    return bool(torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic)
