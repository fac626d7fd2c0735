"""The operators that stand for our calls in a graph that PyTorch has traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from cudnn_cy._compiler.places import allocated
from cudnn_cy._tracing.staged import restored
from cudnn_cy.interop.torch._segment import natural_orders

_SCHEMA = "(str program, Tensor[] tensors, float[] floats) -> Tensor[]"


def _run(program: str, tensors: Sequence[Any], floats: Sequence[float]) -> Any:
    staged = restored(program)
    with torch.no_grad():
        return staged(*tensors, *floats[: len(staged.program.scalars)])


def _shapes(program: str, tensors: Sequence[Any], floats: Sequence[float]) -> list[Any]:
    found, device = restored(program).program, tensors[0].device
    orders = natural_orders(found, [[*map(int, x.stride())] for x in tensors])
    places = (allocated(y, orders[y].order) for y in found.outputs)
    return [torch.empty_strided(y.shape, y.strides, dtype=getattr(torch, y.dtype), device=device) for y in places]


def _defined(name: str, *tags: Any) -> Any:
    torch.library.define(f"cudnn_cy::{name}", _SCHEMA, tags=(torch.Tag.needs_exact_strides, *tags))
    torch.library.impl(f"cudnn_cy::{name}", "default", _run)
    torch.library.register_fake(f"cudnn_cy::{name}", _shapes)
    return getattr(torch.ops.cudnn_cy, name).default


CALL = _defined("call", torch.Tag.pt2_compliant_tag)
RANDOM_CALL = _defined("random_call", torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded)
