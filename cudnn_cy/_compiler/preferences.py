"""Where measurements speak for another engine than the first of cuDNN's heuristics. docs/performance.md has them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cudnn_cy import bindings as b
from cudnn_cy._compiler.descriptions import Graph
from cudnn_cy._compiler.target import Target

if TYPE_CHECKING:
    from cudnn_cy._compiler.engines import Candidate

_THROUGH_CUBLAS_LT = (58, 63)  # of the engines for a lone convolution; no note tells them
# Up to these, any engine finishes a convolution before the host has queued the next.
_SMALL_RESULT, _SMALL_DEPTH, _SMALL_PRODUCTS = 1 << 17, 128, 1 << 22
# An engine of cuDNN 9.19, and its knobs KERNEL_CFG, OCCUPANCY, SPLIT_COLS, TILE_ROWS, TILE_COLS, LOAD_SIZE.
_FASTEST_RMS_NORM = 4, {24: 2, 30: 0, 33: 0, 34: 1, 35: 1, 36: 3}


def reordered(graph: Graph, target: Target, candidates: Iterator[Candidate]) -> Iterator[Candidate]:
    if _is_small_convolution(graph):
        return _cheapest_launch_first(candidates)
    if target.capability == (9, 0) and b.get_version() // 100 == 919 and _is_large_rms_norm(graph):
        return iter(sorted(candidates, key=lambda each: (each.index, each.knobs) != _FASTEST_RMS_NORM))
    return candidates


def _is_small_convolution(graph: Graph) -> bool:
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


def _is_large_rms_norm(graph: Graph) -> bool:
    """In bfloat16, and for longer rows, the heuristics' own choice is faster."""
    first = graph[0]
    if len(graph) > 1 or first.kind != "OperationNormForward" or first.get("mode").name != "RMS_NORM":
        return False
    x = first.get("xdesc")
    rows, length, *_ = x.get("dimensions")
    is_measured = first.get("phase").name == "INFERENCE" and x.get("data_type").name in ("HALF", "FLOAT")
    return bool(is_measured and rows >= 1024 and 1024 <= length <= 8192)
