"""The layer that looks up rows of a table."""

from __future__ import annotations

from typing import Any

from cudnn_cy._ops import gathering
from cudnn_cy.layers._base import Layer


class Embedding(Layer):
    """`embedding` with a weight of (num_embeddings, embedding_dim)."""

    def __init__(
        self,
        weight: Any,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        if weight is None or isinstance(weight, int):
            raise TypeError(f"Embedding: it takes its weight as an array, not {weight!r}.")
        self.register_parameter("weight", weight)
        if len(shape := self.weight.shape) != 2:
            raise ValueError(f"Embedding: weight must have 2 dimensions, but has the shape {shape}.")
        self.padding_idx = gathering.padding_row("Embedding", padding_idx, shape[0])
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse

    def forward(self, input: Any) -> Any:
        return gathering.embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )
