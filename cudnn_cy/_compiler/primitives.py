"""Primitives that only the compiler makes, after every gradient has been taken. No pickle holds them."""

from __future__ import annotations

from collections.abc import Sequence

from cudnn_cy._ir import attention, ctc, linear, promotion, recurrent, sampling, segments, sorting, views
from cudnn_cy._ir.graph import Primitive, Shape, Value
from cudnn_cy._ir.pooling import Windows
from cudnn_cy._ir.reduction import REDUCE


def _unfolded_shape(x: Value, windows: Windows, fill: float) -> list[tuple[Shape, str]]:
    pairs = zip(windows.size, windows.counts, strict=True)
    return [((*x.shape[:2], *(length for pair in pairs for length in pair)), x.dtype)]


def _joined_shape(x: Value, axis: int, pieces: Sequence[tuple[int, int, int]]) -> list[tuple[Shape, str]]:
    return [(views.with_axis(x.shape, axis, sum(size for size, _, _ in pieces)), x.dtype)]


# x, in memory of its own. The layout pass gives it its place.
COPY = Primitive("copy", lambda x: [(x.shape, x.dtype)])
# A cat that costs no step: each part is a COPY whose place is within that of the whole.
JOINED = Primitive("joined", views.CAT.shape_rule)
# A cat of slices of one array, each given as (size, start, step). Padding by reflection and rolling are such.
PIECES = Primitive("pieces", _joined_shape)
# The windows of (N, C, *spatial): each spatial axis becomes two, the position in a window and the window.
UNFOLD = Primitive("unfold", _unfolded_shape)
# A reduction that is unrolled, and so is pointwise work. It is for windows, whose size does not vary between calls.
COMBINE = Primitive("combine", REDUCE.shape_rule)
# The mean, and the sum of the squared deviations from it.
MOMENTS = Primitive("moments", lambda x, axes: [*REDUCE.shape_rule(x, "", axes, promotion.accumulator(x.dtype))] * 2)
# The maximum, and the sum of exp(x - maximum). With `is_rough`, that has the digits of a half type.
POWERS = Primitive("powers", lambda x, axes, is_rough: MOMENTS.shape_rule(x, axes))
# x, as if it were not constant. What is computed from it is then not kept in the plan's memory.
RUN_TIME = Primitive("run_time", COPY.shape_rule, effect=True)
# x (rows, K) times the transpose of the dequantized (N, K) weights and their scales.
QUANTIZED_MATMUL = Primitive("quantized_matmul", lambda x, w, scales, block, dtype: [((x.shape[0], w.shape[0]), dtype)])
# A grouped product that is given where each group starts. The last runs to the end.
EXPERT_MATMUL = Primitive("expert_matmul", segments.GROUPED.shape_rule)
# 64 new random bits in each call.
RANDOM_KEY = Primitive("random_key", lambda: [((), "int64")], effect=True)
# (x, source, is_written, *positions): a PUT of the elements where `is_written` holds, in the memory of x. It adds by
# atomics. The layout pass gives it a copy of x if that must be kept.
WRITE = Primitive("write", lambda x, *_, **params: [(x.shape, x.dtype)])

REDUCTIONS = (REDUCE, MOMENTS, POWERS)
PRODUCTS = (*linear.CONVOLUTIONS, linear.MATMUL)
SPECIAL_MATMULS = (QUANTIZED_MATMUL, EXPERT_MATMUL)
ATTENTIONS = (attention.ATTENTION, attention.ATTENTION_BACKWARD)
RECURRENTS = (recurrent.RECURRENT, recurrent.RECURRENT_BACKWARD)
ORDERINGS = (sorting.SORT, sorting.SCAN, sorting.SEARCH)  # their arrays are dense and row-major
# These are steps of their own, which read their operands from memory. All else is part of a generated kernel.
STANDALONE = {*PRODUCTS, *ATTENTIONS, *RECURRENTS, attention.KEPT, ctc.CTC, sampling.SAMPLE_BACKWARD, RANDOM_KEY}
STANDALONE.update(ORDERINGS, SPECIAL_MATMULS)
