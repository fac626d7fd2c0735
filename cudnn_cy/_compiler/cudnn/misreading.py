"""Products that cuDNN's engines accept and then read wrongly, or crash on."""

from __future__ import annotations

from collections.abc import Set

from cudnn_cy import bindings as b
from cudnn_cy._compiler.cudnn.descriptions import Description, Operations


def fault(graph: Operations, notes: Set[b.BackendNumericalNote]) -> str | None:
    """What an engine that compiles at run time, and has these notes, would do wrong."""
    first, geometry = graph[0], graph[0].get("conv_desc")
    has_tensor_cores = b.BackendNumericalNote.TENSOR_CORE in notes
    if first.kind == "OperationMatmul" and not has_tensor_cores and _selects(graph):
        return "some engines end the process while they write a selection into their kernel"
    if geometry is None:
        return None
    is_transposed = first.kind.endswith("BackwardData")
    if geometry.get("conv_mode") == b.ConvolutionMode.CONVOLUTION:
        return "some engines do not flip the filter"
    if is_transposed and geometry.get("pre_paddings") != geometry.get("post_paddings"):
        return "some engines ignore uneven padding"
    if len(graph) == 1 and not has_tensor_cores:
        return None
    # Those for fusion tell the layout by the result alone, and one of a single pixel is in both. Those for a lone
    # gradient accept channels first, and get some sizes wrong.
    if not all(map(_has_channels_last, first.tensors.values())):
        return "some engines are right only if every operand has its channels last"
    if not has_tensor_cores and (is_transposed or _reads_an_image(graph)):
        return "some engines read an operand of the pointwise work one pixel off"
    return None


def _has_channels_last(tensor: Description) -> bool:
    """Also by the stride of a last axis of size 1, which they take for that of the batch if it has one pixel."""
    strides = tensor.get("strides")
    return bool(strides[1] == 1 and strides[-1] == tensor.get("dimensions")[1])


def _selects(graph: Operations) -> bool:
    return any(operation.get("tdesc") for operation in graph)


def _reads_an_image(graph: Operations) -> bool:
    """Whether the pointwise work after the convolution has an operand in memory that differs from pixel to pixel."""
    known = set(graph[0].tensors.values())
    for operation in graph[1:]:
        known.add(operation.get("ydesc") or operation.get("dxdesc"))
        for tensor in set(operation.tensors.values()) - known:
            batch, _, *image = tensor.get("dimensions")
            if max(batch, *image) > 1:
                return True
    return False
