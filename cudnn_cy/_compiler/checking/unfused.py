"""What one step should compute, as a program in float64, and how far from that a right engine may be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudnn_cy._compiler.primitives import SPECIAL_MATMULS
from cudnn_cy._core import dtypes
from cudnn_cy._ir import attention, leaves, linear, pointwise
from cudnn_cy._ir.graph import Node, Program, Value
from cudnn_cy._ir.pointwise import POINTWISE, cast

Array = NDArray[Any]


class _Type(NamedTuple):
    precision: float  # a few of its roundings
    smallest: float  # of its normal numbers
    largest: float


_TYPES = {
    "float64": _Type(1e-11, 2.0**-1022, 1.7e308),
    "float32": _Type(2e-5, 2.0**-126, 3.4e38),
    "float16": _Type(1e-3, 2.0**-14, 65504),
    "bfloat16": _Type(8e-3, 2.0**-126, 3.3e38),
    "float8_e4m3fn": _Type(1 / 16, 2.0**-9, math.inf),
    "float8_e5m2": _Type(1 / 8, 2.0**-14, math.inf),
}
# Near their zeros these have an absolute error, not a relative one.
_APPROXIMATED = pointwise.REAL - {"div", "reciprocal", "sqrt", "rsqrt", "exp", "leaky_relu"}
_APPROXIMATION = 4e-6
_EXACT = ("abs", "ceil", "floor", "maximum", "minimum", "neg", "relu", "relu_backward", "where")
_OUTLIERS = 0.02
UNCHECKED = (attention.KEPT,)  # a random mask


def reference(
    nodes: Sequence[Node], operands: Sequence[Value], results: Sequence[Value]
) -> tuple[Program, list[Value]]:
    """The program of `nodes`, and those of `results` that it gives.

    Its inputs are `operands`, with floats widened, and then a number by about which every pointwise result is scaled
    off, to stand for its rounding.
    """
    inputs = [leaves.input_array(value.shape, _wide(value.dtype)) for value in operands]
    new = dict(zip(operands, inputs, strict=True))
    rounding = leaves.input_array((), "float64")
    for number, node in enumerate(nodes):
        made = _widened(node, [new[value] for value in node.inputs])
        if node.op is POINTWISE and (y := made[0]) and y.dtype == "float64" and node.name not in _EXACT:
            made = [y * (rounding * ((-1) ** number * (1 + number * 0.618 % 1)) + 1)]  # so that no two cancel
        new.update({old: value for old, value in zip(node.outputs, made, strict=False) if value is not None})
    given = [value for value in results if value in new]
    return Program((*inputs, rounding), tuple(new[value] for value in given)), given


def _wide(dtype: str) -> str:
    return "float64" if dtypes.is_floating(dtype) else dtype


def _widened(node: Node, inputs: Sequence[Value]) -> Sequence[Value | None]:
    """Leaves out the results that only another step can make sense of."""
    params = dict(node.params)
    if node.op in (attention.ATTENTION, attention.ATTENTION_BACKWARD):
        settings = params["settings"]
        inputs, settings = attention.without_scales(inputs, settings) if settings.has_scales else (inputs, settings)
        x = attention.Operands.of(inputs, settings)
        if settings.longest:
            results = attention.through_padding(node.op, inputs, settings)[: len(attention.sides_of(node.op))]
        elif node.op is attention.ATTENTION:
            results = [attention.composed(x, settings)]
        else:
            results = attention.composed_backward(inputs, settings, True)
        pairs = zip(attention.defined(x, settings, node.op), results, strict=False)
        return [attention.only(at, y, math.nan) for at, y in pairs]  # a NaN is not compared
    if node.op in (*linear.CONVOLUTIONS, linear.MATMUL):
        params.pop("packing", None)  # a NaN that its zeros spread is not compared
        return node.op.apply(*(cast(value, "float64") for value in inputs), **params | {"dtype": "float64"})
    if node.op is POINTWISE and node.name == "cast":
        return [cast(cast(inputs[0], node.output.dtype), _wide(node.output.dtype))]
    params |= {name: _wide(params[name]) for name in ("dtype", "compute") if name in params}
    return node.op.apply(*inputs, **params | ({"weak": False} if node.op is POINTWISE else {}))


class Tolerance:
    """An error counts against how much the result moves when operands and intermediates move by their last digits.

    That covers cancellation, poles and thresholds, which no fixed tolerance does.
    """

    def __init__(self, nodes: Sequence[Node], allow_tf32: bool) -> None:
        operands = [value.dtype for node in nodes for value in node.inputs if not value.weak]
        types = {node.output.dtype for node in nodes} | {name for name in operands if "float8" not in name}
        if allow_tf32 and "float32" in types and any(node.op is not POINTWISE for node in nodes):
            types.add("float16")
        self.is_double = "float64" in types and "float32" not in types
        self.precision = max((_TYPES[name].precision for name in types & _TYPES.keys()), default=2e-5)
        self.rounding = 2.0**-49 if self.is_double else 2.0**-20
        terms = max(map(_terms, nodes))
        self._relative = 2 * self.precision + math.sqrt(terms) * (2.0**-52 if self.is_double else 2.0**-23)
        self._absolute = _APPROXIMATION * (not self.is_double and any(n.name in _APPROXIMATED for n in nodes))

    def fault(self, actual: Array, expected: Array, moved: Sequence[Array], dtype: str) -> str | None:
        """How `actual` is wrong, or None. Elements that are not finite, or overflow, in the reference do not count."""
        kind = _TYPES.get(dtype, _Type(0, 0, math.inf))
        with np.errstate(all="ignore"):
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            spread = np.maximum.reduce([np.abs(each.astype(np.float64) - expected) for each in moved])
            counted = np.abs(expected) * (1 + self._relative) + 4 * spread < kind.largest
            if not counted.any():
                return None
            error, spread = np.abs(actual - expected)[counted], spread[counted]
            size, least = np.abs(expected[counted]), self._absolute + kind.smallest
            # An integer is exact unless it lies at a threshold, and then it moves.
            relative, outliers = (self._relative, _OUTLIERS * size.size) if kind.precision else (0, spread.sum() / 10)
            own = relative * (size + _typical(size)) + 4 * (spread + _typical(spread) * bool(kind.precision))
            wrong = ~(error <= least + own)
            # A few may be further off by chance, but by no more than some other element could be.
            if wrong.sum() <= 2 + min(outliers, _OUTLIERS * size.size):
                wrong = ~(error <= least + self._relative * size.max() + 4 * spread.max())
        if not wrong.any():
            return None
        worst = np.flatnonzero(counted)[np.argmax(np.where(wrong, np.nan_to_num(error, nan=np.inf), -1))]
        index = tuple(map(int, np.unravel_index(worst, expected.shape)))
        return (
            f"{wrong.sum():,} of {expected.size:,} elements are wrong; at {index} it gives {actual[index]:.6g} "
            f"instead of {expected[index]:.6g}"
        )


def _typical(sizes: Array) -> float:
    """A low one, since zeros and the huge numbers of a mask may each be the majority."""
    return float(np.quantile(sizes[sizes > 0], 0.25)) if sizes.any() else 0


def _terms(node: Node) -> int:
    """How many are summed for one result, at most."""
    if node.op in (linear.MATMUL, *SPECIAL_MATMULS):
        return node.inputs[0].shape[-1]
    if node.op in linear.CONVOLUTIONS:
        return node.inputs[1].size // node.inputs[1].shape[node.op is not linear.CONV]
    return max(value.size for value in node.inputs) // max(min(value.size for value in node.outputs), 1)
