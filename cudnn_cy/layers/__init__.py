"""Layers, which hold their parameters on the GPU, and the Pipeline that chains them."""

from cudnn_cy.layers._base import Layer

__all__ = ["Layer"]
