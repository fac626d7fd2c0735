"""Runs a function on random operands, and compares it with float64."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cudnn_cy as dnn
from cudnn_cy._compiler.cudnn.faults.record import Operand
from cudnn_cy._core import dtypes, host, shapes
from cudnn_cy._numerics.graphs import TOLERANCES, RandomGraph
from cudnn_cy._tracing import nests

Numbers = NDArray[np.float64]
Function = Callable[..., Any]  # of a module and the arrays


def drawn(operands: Sequence[Operand], integers: bool = False) -> list[Numbers]:
    """Values that the operands' dtypes hold exactly, in their layouts."""
    rng, found = np.random.default_rng(0), []
    for shape, dtype, is_last, scale, value in operands:
        order = shapes.channels_last(len(shape)) if is_last and len(shape) > 2 else tuple(range(len(shape)))
        stored = [shape[axis] for axis in order]
        is_whole = integers or dtypes.itemsize(dtype) == 1
        unscaled = rng.integers(-1, 2, stored) if is_whole else rng.standard_normal(stored, np.float32)
        values = unscaled * np.float64(scale) if value is None else np.full(stored, float(value))
        found.append(host.convert(host.to_storage(values, dtype)[0], dtype, "float64").transpose(np.argsort(order)))
    return found


def results_of(
    function: Function, values: Sequence[Numbers], names: Sequence[str], constants: Collection[int] = ()
) -> list[Any]:
    """With the arrays in these dtypes."""
    arrays = [dnn.asarray(x, name) for x, name in zip(values, names, strict=True)]
    arrays = [dnn.constant(x) if number in constants else x for number, x in enumerate(arrays)]
    return nests.leaves(dnn.fuse(lambda *xs: function(dnn, *xs))(*arrays))


def numbers(array: Any) -> Numbers:
    return np.asarray(array.numpy(), np.float64)


def in_float64(function: Function, values: Sequence[Numbers]) -> list[Numbers]:
    """It takes other engines and kernels than any narrower type does."""
    return [numbers(y) for y in results_of(function, values, ["float64"] * len(values))]


def difference(actual: Numbers, expected: Numbers, tolerance: float, least: float = 0) -> str | None:
    """The tolerance is a share of the largest element, or of `least` if that is more."""
    is_finite = np.isfinite(expected)
    if actual.shape != expected.shape or (np.isfinite(actual) != is_finite).any():
        return "its shape, or where it is finite, differs"
    error, size = (
        np.abs(actual[is_finite] - expected[is_finite]).max(initial=0),
        np.abs(expected[is_finite]).max(initial=least),
    )
    return f"it is off by {error:.2g} in values of up to {size:.2g}" if error > tolerance * size else None


def judged(graph: RandomGraph, actual: Sequence[Numbers], expected: Sequence[Numbers]) -> str | None:
    """A gradient that cancels to nothing is measured by the size that a sum of its terms has."""
    terms = max(y.size for y in expected)
    for number, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        least = 0.5 * (terms / wanted.size) ** 0.5 if number >= len(graph.kept) else 0.25
        if text := difference(found, wanted, TOLERANCES[graph.dtype], least):
            return f"result {number}: {text}"
    return None


def fault_of(
    graph: RandomGraph, reference: Callable[[Function, Sequence[Numbers]], list[Numbers]] = in_float64
) -> str | None:
    values = drawn(graph.operands, graph.has_integers)
    actual = results_of(graph.function, values, [graph.dtype] * len(values), graph.weights)
    return judged(graph, list(map(numbers, actual)), reference(graph.function, values))
