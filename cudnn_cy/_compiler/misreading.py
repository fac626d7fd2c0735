"""Convolutions that the engines which compile at run time accept, and then read wrongly."""

from __future__ import annotations

from collections.abc import Set

from cudnn_cy import bindings as b
from cudnn_cy._compiler.descriptions import Graph


def fault(graph: Graph, notes: Set[b.BackendNumericalNote]) -> str | None:
    """What such an engine, with these notes, would do wrong."""
    first, is_fused = graph[0], len(graph) > 1
    if not first.kind.startswith("OperationConvolution"):
        return None
    if first.get("conv_desc").get("conv_mode") == b.ConvolutionMode.CONVOLUTION:
        return "some engines do not flip the filter"
    # They tell the layout by the result alone, and one of a single pixel is in both.
    tensors = [value for _, value in first.attributes if getattr(value, "kind", "") == "Tensor"]
    if is_fused and any(tensor.get("strides")[1] != 1 for tensor in tensors):
        return "some engines take every operand to have its channels last"
    if is_fused and first.kind.endswith("BackwardData") and b.BackendNumericalNote.TENSOR_CORE not in notes:
        return "some engines misread operands after a transposed convolution"
    return None
