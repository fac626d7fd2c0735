"""Where measurements speak for another engine than the first of cuDNN's heuristics. docs/performance.md has them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Set
from typing import Protocol, TypeVar

from cudnn_cy import bindings as b
from cudnn_cy._compiler.cudnn.descriptions import Operations, multiplied_type

_FLOATS = (b.DataType.HALF, b.DataType.BFLOAT16, b.DataType.FLOAT, b.DataType.DOUBLE)
_THROUGH_CUBLAS_LT = (58, 63)  # of the engines for a lone convolution; no note tells them
# Up to these, any engine finishes a convolution before the host has queued the next.
_SMALL_RESULT, _SMALL_DEPTH, _SMALL_PRODUCTS = 1 << 17, 128, 1 << 22


class _Ranked(Protocol):
    index: int
    compiled_at_run_time: bool
    notes: frozenset[b.BackendNumericalNote]


Candidate = TypeVar("Candidate", bound=_Ranked)


def reordered(graph: Operations, candidates: Iterator[Candidate]) -> Iterator[Candidate]:
    return _cheapest_launch_first(candidates) if _is_small_convolution(graph) else candidates


def cliff(graph: Operations, notes: Set[b.BackendNumericalNote], is_compiled: bool) -> str | None:
    """Why an engine for a convolution with a bias would be slower than the convolution alone and a kernel."""
    if graph[0].kind != "OperationConvolutionForward" or (dtype := multiplied_type(graph)) not in _FLOATS:
        return None
    if is_compiled:
        return "some engines compile for each size"
    is_half = dtype in (b.DataType.HALF, b.DataType.BFLOAT16)
    return (
        "some engines do not use the tensor cores"
        if is_half and b.BackendNumericalNote.TENSOR_CORE not in notes
        else None
    )


def _is_small_convolution(graph: Operations) -> bool:
    if len(graph) > 1 or graph[0].kind != "OperationConvolutionForward":
        return False
    depth = math.prod(graph[0].get("w").get("dimensions")[1:])
    size = math.prod(graph[0].get("y").get("dimensions"))
    return size <= _SMALL_RESULT and depth <= _SMALL_DEPTH and depth * size <= _SMALL_PRODUCTS


def _cheapest_launch_first(candidates: Iterator[Candidate]) -> Iterator[Candidate]:
    """The heuristics rank by GPU time alone, and a launch through cuBLASLt takes the host a quarter longer."""
    passed_over: list[Candidate] = []
    for candidate in candidates:
        is_alike = not passed_over or (candidate.notes == passed_over[0].notes and not candidate.compiled_at_run_time)
        if is_alike and candidate.index not in _THROUGH_CUBLAS_LT:
            yield candidate
            break
        passed_over.append(candidate)
    yield from passed_over
    yield from candidates
