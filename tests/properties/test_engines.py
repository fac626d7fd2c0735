"""Each engine that autotuning may pick for a convolution, against float64.

The other tests meet only the heuristics' first choice for their small sizes. At a network's sizes, another comes first.
"""

import functools
import math
import random

import numpy as np
import pytest
from support import reference
from support.calls.searching import EFFORT, SEED
from support.running import calls_of, execute, mismatch, normal

import cudnn_cy as dnn
from cudnn_cy._compiler import compile
from cudnn_cy._compiler.context import Strategy

WIDTHS = (1, 2, 3, 4, 8, 8, 16, 24, 32, 64, 72, 128)
# For the sizes of an image, of a filter and of a stride. The second has what engines take shortcuts for.
USUAL, DEGENERATE = ((2, 5, 7, 8, 14, 17, 28), (1, 2, 3, 3, 3, 5, 7), (1, 1, 1, 2, 3)), ((1, 1, 2), (1, 1, 3), (1, 2))
# Each takes the library, the geometry, and the arrays: an input, a filter, and one like the result.
WORK = {
    "forward": lambda f, how, x, w, y: f.conv(x, w, **how),
    "skip and ReLU": lambda f, how, x, w, y: f.relu(f.conv(x, w, **how) + y),
    "abs": lambda f, how, x, w, y: abs(f.conv(x, w, **how)),
    "data": lambda f, how, x, w, y: f.conv_backward_data(x.shape, w, y, **how),
    "data and abs": lambda f, how, x, w, y: abs(f.conv_backward_data(x.shape, w, y, **how)),
    "filter": lambda f, how, x, w, y: f.conv_backward_filter(x, w.shape, y, **how),
}


class Ours:
    relu, conv_backward_data, conv_backward_filter = dnn.relu, dnn.conv_backward_data, dnn.conv_backward_filter

    @staticmethod
    def conv(x, w, **how):
        return getattr(dnn, f"conv{x.ndim - 2}d")(x, w, **how)


def drawn(seed):
    """The geometry, and the arrays."""
    rng = random.Random(seed)
    one, rank, choices = rng.choice, rng.choice((1, 2, 2, 2, 2, 3)), rng.choice((USUAL, USUAL, DEGENERATE))

    def per_axis(options):
        return (one(options),) * rank if rng.random() < 0.7 else tuple(one(options) for _ in range(rank))

    while True:
        image, kernel, stride, dilation = map(per_axis, (*choices, (1, 1, 1, 1, 2)))
        padding = one((tuple(size // 2 for size in kernel), (0,) * rank, per_axis((0, 1, 2))))
        axes = zip(image, kernel, stride, dilation, padding, strict=True)
        result = tuple((n + 2 * p - gap * (size - 1) - 1) // step + 1 for n, size, step, gap, p in axes)
        groups, channels, filters = one([(1, one(WIDTHS), one(WIDTHS))] * 4 + [(one(WIDTHS), 1, 1), (2, 8, 16)])
        batch = one((1, 2, 3, 8, 32))
        shapes = [(batch, groups * channels, *image), (groups * filters, channels, *kernel)]
        shapes.append((batch, groups * filters, *result))
        if min(result) > 0 and math.prod(shapes[2]) * math.prod(shapes[1][1:]) < 3e7 and math.prod(shapes[0]) < 3e5:
            break
    dtype, layout = one(("float16", "float16", "bfloat16", "float32")), one(("contiguous", "channels_last"))
    values = np.random.default_rng(rng.getrandbits(32))
    how = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return how, [normal(values, shape, dtype, layout) for shape in shapes]


@pytest.mark.gpu
@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("number", range(12 * EFFORT))
def test_every_engine_agrees_with_float64(work, number, monkeypatch):
    how, arrays = drawn(f"{work}{number}{SEED}")
    function = functools.partial(WORK[work], Ours, how)
    expected = WORK[work](reference, how, *(x.values for x in arrays))
    usual = compile.usual_strategy
    monkeypatch.setenv("CUDNN_CY_CACHE_DIR", "off")
    monkeypatch.setattr(compile, "usual_strategy", lambda program: usual(program)._replace(compiled_epilogues=True))
    calls = calls_of(function, arrays, target=None, strategy=Strategy(compiled_epilogues=True))
    faults = {None: mismatch(execute(function, *arrays), expected, arrays[0].dtype)}
    for choice in [call.choice for call in calls if call.kind == "backend"]:
        first = choice.built
        for rival in {rival.index: rival for rival in reversed(choice.rivals())}.values():
            if built := choice.attempt(rival):
                choice.adopt(built)  # the next plan finds this choice in the cache
                faults[rival.index] = mismatch(execute(function, *arrays), expected, arrays[0].dtype)
        choice.adopt(first)
    assert not any(faults.values()), (how, [x.spec() for x in arrays], faults)
