"""The graphs that cuDNN's fused attention engines recognise. They match the operations and their order exactly."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cudnn_cy import bindings as b
from cudnn_cy._compiler import places
from cudnn_cy._compiler.cudnn.descriptions import Builder, Description, describe, tidy_strides
from cudnn_cy._compiler.cudnn.score_modifiers import Translation
from cudnn_cy._compiler.places import Place
from cudnn_cy._ir.attention import Settings
from cudnn_cy._ir.graph import Shape

SWAPPED = (0, 1, 3, 2)
FIXED_SCALES = (1.0, 256.0, 1 / 256)  # for fp8: none, and what brings weights of up to 1 into its range and back


class Inputs(NamedTuple):
    scores_shape: Shape
    q: Place
    k: Place
    v: Place
    bias: Place | None = None
    draw: Place | None = None
    lengths: Sequence[Place] = ()  # the number of queries and that of keys, for each batch entry
    page_table: Place | None = None
    extras: Sequence[Place] = ()
    sinks: Place | None = None
    scales: Sequence[Place] = ()  # for fp8: that of the scores, that of the result, and FIXED_SCALES
    # For packed sequences: given a side, 0 for queries and 1 for keys, and an array's strides, where each begins.
    offsets: Callable[[int, Shape], Place] | None = None


def _shape(tensor: Description) -> Shape:
    return tuple(tensor.get("dimensions"))


class AttentionBuilder(Builder):
    def __init__(self, inputs: Inputs, settings: Settings) -> None:
        super().__init__()
        self.inputs, self.settings, self.dtype = inputs, settings, inputs.q.dtype
        self.scores_shape, self.rows_shape = inputs.scores_shape, (*inputs.scores_shape[:3], 1)
        lengths: list[Description | None] = [*map(self._array, inputs.lengths)] or [None, None]
        self.queries, self.keys = lengths
        self.modifier = Translation(self, settings.modifier, inputs.extras, self._array) if settings.modifier else None

    def forward(self, y: Place, log_sum_exp: Place | None = None, kept: Place | None = None) -> None:
        q, k = self._array(self.inputs.q, side=0), self._cached(self.inputs.k, swapped=True)
        scores = self._banded(self._scores(q, k, padding=0.0 if self.keys else None))
        top = self._reduce("MAX", scores, self.virtual(self.rows_shape))
        sinks = self.inputs.sinks and self._array(self.inputs.sinks)
        top = self._apply("MAX", top, sinks) if sinks else top
        powers = self._apply("EXP", self._apply("SUB", scores, top))
        total = self._reduce("ADD", powers, self.virtual(self.rows_shape))
        if sinks:
            own = self.pointwise("SUB", self.virtual(self.rows_shape), sinks, top)
            total = self._apply("ADD", total, self._apply("EXP", own))
        # The pattern includes the log-sum-exp even where nothing reads it.
        statistics = self._result(log_sum_exp) if log_sum_exp else self.virtual(self.rows_shape)
        self.pointwise("ADD", statistics, top, self._apply("LOG", total))
        if self.inputs.scales:
            return self._in_fp8(self._apply("DIV", powers, total), y)
        weights = self._apply("DIV", powers, total, dtype="float32" if self.settings.dropout else self.dtype)
        if self.settings.dropout:
            weights = self._apply("MUL", weights, self._kept(kept))
            weights = self._apply("MUL", weights, self.number(1 / (1 - self.settings.dropout), 4), dtype=self.dtype)
        self._product(weights, self._cached(self.inputs.v), self._result(y, 0), m=self.queries, k=self.keys)
        return None

    def _in_fp8(self, weights: Description, y: Place) -> None:
        """The pattern includes the largest weight and the largest result, which nothing reads."""

        def largest(x: Description) -> None:
            self._reduce("AMAX", x, self._result(places.new_place(y.buffer.kind, (1,) * 4, "float32")))

        _, of_result, one, up, down = self.inputs.scales
        largest(weights)
        weights = self._apply("MUL", weights, self._array(up), dtype=self.dtype)
        total = self._product(weights, self._cached(self.inputs.v), self.virtual(y.shape), m=self.queries, k=self.keys)
        total = self._apply("MUL", self._apply("MUL", total, self._array(down)), self._array(one))
        self.pointwise("MUL", self._result(y, 0), total, self._array(of_result))
        largest(total)

    def backward(self, results: Sequence[Place], gradients: Sequence[Place], deterministic: bool) -> None:
        """`results` are y, the log-sum-exp and dy; `gradients` those of q, k, v and perhaps the scores."""
        dropout, (dq, dk, dv, *dscores) = self.settings.dropout, gradients
        y, log_sum_exp, dy = (self._array(x, side=side) for x, side in zip(results, (0, None, 0), strict=True))
        q = self._array(self.inputs.q, side=0)
        k, v = (self._array(x, swapped=True, side=1) for x in (self.inputs.k, self.inputs.v))
        queries, keys = self.queries, self.keys

        def scratch(shape: Shape) -> Description:
            return self._result(places.new_place(dq.buffer.kind, shape, "float32"))

        kept = self._kept() if dropout else None
        row_sums = self._reduce("ADD", self._apply("MUL", dy, y), self.virtual(self.rows_shape))
        row_sums = self.pointwise("MUL", scratch(self.rows_shape), row_sums, self.number(1 - dropout, 4))

        scores = self._scores(q, k)
        weights = self._apply("EXP", self._banded(self._apply("SUB", scores, log_sum_exp)))
        boost = self.number(1 / (1 - dropout), 4) if dropout else None
        dropped = self._apply("MUL", self._apply("MUL", weights, kept), boost) if kept and boost else weights
        self._per_key(dropped, dy, dv, m=keys, k=queries)

        ds = self._product(dy, v, self.virtual(self.scores_shape), m=queries, n=keys)
        ds = self._apply("MUL", ds, kept) if kept else ds
        ds = self._apply("MUL", self._apply("SUB", ds, row_sums), weights)
        ds = self._apply("MUL", ds, boost) if boost else ds
        for place in dscores:
            self._reduce("ADD", ds, self._result(place))
        ds = self.modifier.backward(ds) if self.modifier else ds
        ds = self._apply("MUL", ds, self.number(self.settings.scale, 4))
        self._per_key(ds, q, dk, m=keys, k=queries)

        shape, strides = (tuple(k.get(name)[axis] for axis in SWAPPED) for name in ("dimensions", "strides"))
        flags = {"is_virtual": True, "ragged_offset_desc": k.get("ragged_offset_desc")}
        upright = self._tensor("float32", shape, strides, places.FULL_ALIGNMENT, **flags)
        self.add("OperationReshape", xdesc=k, ydesc=upright)
        if dscores or deterministic:
            self._product(ds, upright, self._result(dq, 0), m=queries, k=keys)
        else:  # a float32 array to add into selects the faster kernel, which uses atomics
            # A packed one is wrong unless the features are a multiple of 16.
            is_packed = dq.shape != _shape(q) and dq.shape[3] % 16 == self.inputs.v.shape[3] % 16 == 0
            packed = places.new_place(dq.buffer.kind, dq.shape, "float32", (0, 2, 1, 3))
            sums = self._result(packed, 0) if is_packed else scratch(_shape(q))
            total = self._product(ds, upright, sums, m=queries, k=keys)
            self.pointwise("IDENTITY", self._result(dq, 0), total)

    def _array(self, place: Place, swapped: bool = False, side: int | None = None) -> Description:
        """`side` is 0 if it has a row for each query, and 1 if for each key."""
        order = (*place.slice((0,) * 4, (*place.shape[:3], 1), (1,) * 4).order[:3], 3)
        if side is not None and self.inputs.offsets:
            strides = tidy_strides(place.shape, place.strides, (0, 2, 1, 3) if place.shape[0] == 1 else order)
            offsets = self.inputs.offsets(side, strides)
            shape: Shape = self.scores_shape[0], place.shape[1], self.scores_shape[2 + side], place.shape[3]
            strides = strides if shape[2] == place.shape[2] else (shape[2] * strides[2], *strides[1:])
            shape, strides = (tuple(x[axis] for axis in SWAPPED) if swapped else x for x in (shape, strides))
            return self.read_packed(place, shape, strides, offsets)
        if swapped:
            return self.read(place.permute(SWAPPED), tuple(SWAPPED[axis] for axis in order))
        return self.read(place, order)

    def _cached(self, place: Place, swapped: bool = False) -> Description:
        """The keys or values, which may be in pages."""
        if not self.inputs.page_table:
            return self._array(place, swapped, 1)
        shape = (self.scores_shape[0], place.shape[1], self.scores_shape[3], place.shape[3])
        order = SWAPPED if swapped else places.row_major(4)
        loaded = self.virtual(tuple(shape[axis] for axis in order), self.dtype, order)
        operands = {"container_desc": self._array(place), "page_table_desc": self._array(self.inputs.page_table)}
        self.add("OperationPagedCacheLoad", **operands, sequence_desc=self.keys, ydesc=loaded)
        return loaded

    def _result(self, place: Place, side: int | None = None) -> Description:
        self.written.append(place)
        return self._array(place, side=side)

    def _apply(self, mode: str, *operands: Description, dtype: str = "float32", **settings: Any) -> Description:
        return self.pointwise(mode, self.virtual(_shape(operands[0]), dtype), *operands, **settings)

    def _test(self, mode: str, *operands: Description) -> Description:
        return self.test(mode, self.scores_shape, *operands)

    def _index(self, scores: Description, axis: int, dtype: str = "int32") -> Description:
        return self._apply("GEN_INDEX", scores, dtype=dtype, axis=axis)

    def _reduce(self, operator: str, x: Description, y: Description) -> Description:
        inner = describe("Reduction", operator=b.ReduceTensorOp[operator], comp_type=b.DataType.FLOAT)
        self.add("OperationReduction", xdesc=x, ydesc=y, desc=inner)
        return y

    def _product(
        self, x: Description, w: Description, y: Description, padding: float | None = None, **sizes: Description | None
    ) -> Description:
        overrides = {f"gemm_{name}_override_desc": size for name, size in sizes.items()}
        inner = describe("Matmul", comp_type=b.DataType.FLOAT, padding_value=padding)
        self.add("OperationMatmul", adesc=x, bdesc=w, cdesc=y, desc=inner, **overrides)
        return y

    def _per_key(self, weights: Description, x: Description, result: Place, **sizes: Description | None) -> None:
        """result = weights.mT @ x, summed over the heads that share a key."""
        batch, heads, queries, keys = self.scores_shape
        turned = self.virtual((batch, heads, keys, queries), self.dtype, SWAPPED)
        self.add("OperationReshape", xdesc=weights, ydesc=turned)
        if result.shape[1] == heads:
            self._product(turned, x, self._result(result, 1), None, **sizes)
        else:
            each = self._product(
                turned, x, self.virtual((batch, heads, keys, result.shape[3]), self.dtype), None, **sizes
            )
            self._reduce("ADD", each, self._result(result, 1))

    def _scores(self, q: Description, k: Description, padding: float | None = None) -> Description:
        scores = self._product(q, k, self.virtual(self.scores_shape), padding, m=self.queries, n=self.keys)
        scores = self._apply("MUL", scores, self.number(self.settings.scale, 4))
        for scale in self.inputs.scales[:3:2]:  # those of q and k
            scores = self._apply("MUL", scores, self._array(scale))
        scores = self.modifier.forward(scores) if self.modifier else scores
        scores = self._apply("ADD", scores, self._array(self.inputs.bias)) if self.inputs.bias else scores
        if not (self.queries and self.keys):
            return scores
        inside = [self._test("CMP_LT", self._index(scores, axis), n) for axis, n in ((2, self.queries), (3, self.keys))]
        return self._masked(scores, self._test("LOGICAL_AND", *inside))

    def _masked(self, scores: Description, seen: Description) -> Description:
        lowest = -math.inf if b.get_version() >= 91000 else float(np.finfo(np.float32).min)
        return self._apply("BINARY_SELECT", scores, self.number(lowest, 4), seen)

    def _banded(self, scores: Description) -> Description:
        """Only in these forms do the engines see a band, and skip the tiles outside it."""
        left, right = self.settings.left, self.settings.right
        lengths = (self.keys, self.queries) if self.settings.is_bottom_right else (None, None)

        def moved(x: Description, *terms: tuple[str, Description | None]) -> Description:
            for mode, term in terms:
                x = self._apply(mode, x, term, dtype="int32", precision="int32") if term else x
            return x

        if right is not None:
            rows, columns = self._index(scores, 2), self._index(scores, 3)
            shift = self.number(right, 4, "int32") if right else None
            rows = moved(rows, ("ADD", lengths[0]), ("SUB", lengths[1]), ("ADD", shift))
            scores = self._masked(scores, self._test("CMP_GE", rows, columns))
        if left is not None and self.settings.is_bottom_right:
            rows, columns, width = self._index(scores, 2), self._index(scores, 3), self.number(left + 1, 4, "int32")
            reach = moved(columns, ("ADD", width), ("SUB", lengths[0]), ("ADD", lengths[1]))
            scores = self._masked(scores, self._test("CMP_GT", reach, rows))
        elif left is not None:
            rows, columns = self._index(scores, 2, "float32"), self._index(scores, 3, "float32")
            reach = self._apply("ADD", columns, self.number(left + 1.0, 4))
            scores = self._masked(scores, self._test("CMP_GT", reach, rows))
        return scores

    def _kept(self, dump: Place | None = None) -> Description:
        draw = self.inputs.draw
        assert draw is not None
        seed, offset = (self._array(Place(draw.buffer, (1,) * 4, (1,) * 4, "int64", draw.offset + i)) for i in range(2))
        kept = self._result(dump) if dump else self.virtual(self.scores_shape)
        rule = describe(
            "Rng", distribution=b.RngDistribution.BERNOULLI, bernoulli_dist_probability=1 - self.settings.dropout
        )
        self.add("OperationRng", ydesc=kept, seed=seed, offset_desc=offset, desc=rule)
        return kept
