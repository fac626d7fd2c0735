"""Pads matrices with zeros, so that the axis along which each is contiguous has a multiple of 8 elements.

Otherwise cuBLASLt takes kernels that are up to eight times as slow, even if a gap aligns each row.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from cudnn_cy._compiler.passes import costs
from cudnn_cy._compiler.places import Place
from cudnn_cy._ir import views
from cudnn_cy._ir.graph import Node, Value

ROUND = 8  # elements of a half type
_ROWS, _DEPTH, _COLUMNS = range(3)
_SIDES = (_ROWS, _DEPTH), (_DEPTH, _COLUMNS)  # of each operand


class Padding:
    def __init__(self, places: Mapping[Value, Place]) -> None:
        self._places = places
        self._padded: dict[tuple[Value, int], Value] = {}

    def operands(self, matmul: Node, result_axis: int | None) -> list[Value]:
        """`result_axis` is the result's fastest, as -2 or -1. None if its shape must stay."""
        sides = self._odd_sides(matmul, result_axis)
        found = []
        for x, own in zip(matmul.inputs, _SIDES, strict=True):
            for axis, side in enumerate(own, x.ndim - 2):
                x = self._rounded(x, axis) if side in sides else x
            found.append(x)
        return found

    def _odd_sides(self, matmul: Node, result_axis: int | None) -> set[int]:
        if not costs.is_worth_padding_matrices(matmul):
            return set()
        sides = set() if result_axis is None else {(_ROWS, _COLUMNS)[result_axis]}
        for x, own in zip(matmul.inputs, _SIDES, strict=True):
            is_turned = self._places[x].fastest_axis == x.ndim - 2
            side, may_turn = own[not is_turned], x.shape[-2 + is_turned] % ROUND == 0
            if not (may_turn and costs.is_better_transposed(matmul, x, pads_result=side != _DEPTH)):
                sides.add(side)
        for x, own in zip(matmul.inputs, _SIDES, strict=True):
            if not costs.is_worth_aligning(matmul, x):
                sides -= set(own)
        return sides

    def _rounded(self, x: Value, axis: int) -> Value:
        """Views of one array share its copy, as the two gradients of a linear layer do."""
        length = x.shape[axis]
        if length % ROUND and (x, axis) not in self._padded:
            shape = views.with_axis(x.shape, axis, length + -length % ROUND)
            if (inner := _axis_of_source(x, axis)) is None:
                made = views.embed(x, shape, (0,) * x.ndim)
            else:
                source = self._rounded(x.node.inputs[0], inner)
                made = views.reshape(source, shape) if x.op is views.RESHAPE else x.op(source, **x.node.params)
            self._padded[x, axis] = made
        return self._padded.get((x, axis), x)


def _axis_of_source(x: Value, axis: int) -> int | None:
    """The same axis in the array that `x` is a permutation or a reshape of."""
    if x.op is views.PERMUTE:
        return int(x.node.params["order"][axis])
    shape = x.node.inputs[0].shape if x.op is views.RESHAPE else ()
    run = x.shape[axis], math.prod(x.shape[axis:])
    return next((inner for inner, size in enumerate(shape) if (size, math.prod(shape[inner:])) == run), None)
