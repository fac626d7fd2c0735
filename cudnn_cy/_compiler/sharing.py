"""Which compiled kernels serve a graph in other sizes too."""

from __future__ import annotations

import itertools
from typing import Any

from cudnn_cy import bindings as b
from cudnn_cy._compiler import cache, versions
from cudnn_cy._compiler.descriptions import Description, Graph
from cudnn_cy._compiler.policy import Policy
from cudnn_cy._compiler.target import Target

_PRODUCTS = ("OperationConvolution", "OperationMatmul")
_BYTES = (b.DataType.INT8, b.DataType.UINT8, b.DataType.FP8_E4M3, b.DataType.FP8_E5M2)
# Each plan of a norm makes the next lookup some milliseconds slower, so after these many its cache starts anew.
NORMS_IN_A_CACHE = 16
# A matmul's shared kernel is slower than its own. From this many products on, compiling soon pays.
LARGE_MATMUL = 2**35


def is_shared(graph: Graph, policy: Policy) -> bool:
    """Whether cuDNN's kernel cache may serve this graph.

    It accepts attention, the gradient of a norm and a backward mode after a matmul, and then runs them wrongly in every
    size but the first. It makes a convolution up to three times as slow. The other engines refuse to take part.
    """
    first = graph[0]
    # A kernel for one size is faster, which is what autotuning is asked for.
    if not versions.has(versions.KERNEL_CACHE) or (policy.autotune and not policy.dynamic):
        return False
    if first.kind == "OperationNormForward":
        return len(graph) == 1 and first.get("mode").name in ("LAYER_NORM", "RMS_NORM")
    if first.kind != "OperationMatmul" or not all(map(_is_plain_pointwise, graph[1:])):
        return False
    # Apart it is as fast, and the heuristics ask for no new kernels.
    if len(graph) == 1 or (policy.dynamic and not is_worth_compiling(graph)):
        return False
    (batch, rows, depth), columns = first.get("adesc").get("dimensions"), first.get("cdesc").get("dimensions")[-1]
    is_regular = batch == 1 and depth % 16 == 0 and columns % 16 == 0 and first.get("adesc").get("strides")[-1] == 1
    return bool(is_regular and rows * depth * columns < LARGE_MATMUL)


def _is_plain_pointwise(operation: Description) -> bool:
    return operation.kind == "OperationPointwise" and not (operation.get("dxdesc") or operation.get("tdesc"))


def is_worth_compiling(graph: Graph) -> bool:
    """Even for each size: attention and a lone product have no other good route, and one of bytes always compiles."""
    products = sum(operation.kind.startswith(_PRODUCTS) for operation in graph)
    return products > 1 or products == len(graph) or multiplied_type(graph) in _BYTES


def multiplied_type(graph: Graph) -> b.DataType | None:
    """That of the first convolution's or matmul's operands."""
    operands = {"Forward": "x", "BackwardData": "dy", "BackwardFilter": "x", "": "adesc"}
    for operation in graph:
        if operation.kind.startswith(_PRODUCTS):
            direction = operation.kind.removeprefix(_PRODUCTS[0]).removeprefix(_PRODUCTS[1])
            return b.DataType(operation.get(operands[direction]).get("data_type"))
    return None


def kernel_cache(
    graph: Graph, operations: b.backend.OperationGraph, engine: str, target: Target
) -> b.backend.KernelCache:
    """For one more plan of that engine configuration."""
    key: tuple[object, ...] = ("kernels", _topology(graph), engine, target)
    if graph[0].kind == "OperationNormForward":
        key += (graph[0].get("xdesc").get("dimensions")[1],)  # its kernels are made for one length of row
        key += (next(cache.cached(key, itertools.count)) // NORMS_IN_A_CACHE,)
    return cache.cached(key, lambda: b.backend.KernelCache(operation_graph=operations).finalize())


def _topology(value: Any) -> Any:
    """A graph without its sizes: of each tensor it keeps which axes have size 1, and the order of the strides."""
    if isinstance(value, Description) and value.kind == "Tensor":
        shape, strides = value.get("dimensions"), value.get("strides")
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        rest = tuple(item for item in value.attributes if item[0] not in ("dimensions", "strides"))
        return tuple(size == 1 for size in shape), tuple(order), rest
    return tuple(map(_topology, value)) if isinstance(value, tuple) else value
