"""Each schedule of a generated kernel gives NumPy's numbers, in every class of size."""

import numpy as np
import pytest
from support import reference
from support.running import array, calls_of, check, normal, plan

import cudnn_cy as dnn
from cudnn_cy._compiler.target import Target


def kinds(function, *arrays):
    return [step.engine_kind.split()[1] for step in plan(function, *arrays).steps]


# A shape, the axes to reduce, and the kernels that it takes.
REDUCTIONS = [
    ((70, 3), (1,), ["rows"]),
    ((37, 197), (1,), ["rows"]),
    ((9, 768), (1,), ["rows"]),
    ((3, 5000), (1,), ["rows"]),
    ((2, 20001), (1,), ["rows"]),
    ((2, 40000), (1,), ["rows", "columns"]),
    ((70001,), (0,), ["rows", "rows"]),
    ((5, 6, 49), (0, 2), ["rows"]),
    ((40, 3, 1024), (0, 2), ["rows", "columns"]),
    ((3, 40), (0,), ["columns"]),
    ((300, 96), (0,), ["columns"]),
    ((7, 50, 21), (1,), ["columns"]),
    ((3000, 3), (0,), ["columns", "columns"]),
    ((2, 900, 144), (1,), ["columns", "columns"]),
    ((4, 5, 6, 8), (0, 2), ["columns"]),
]


@pytest.mark.planning
@pytest.mark.parametrize(("shape", "axes", "expected"), REDUCTIONS)
def test_the_cases_reach_each_schedule(rng, shape, axes, expected):
    assert kinds(lambda x: x.sum(axes), normal(rng, shape, "float16")) == expected


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize(("shape", "axes"), [case[:2] for case in REDUCTIONS])
def test_reductions(run, rng, shape, axes, dtype):
    x = array(rng.standard_normal(shape) + 3, dtype)
    results = run(lambda x: [x.mean(axes), x.var(axes), x.amin(axes), x.argmax(axes[-1]), x - x.amax(axes, True)], x)
    v = x.values
    expected = [v.mean(axes), v.var(axes, ddof=1), v.min(axes), v.argmax(axes[-1]), v - v.max(axes, keepdims=True)]
    check(results, expected, [dtype, dtype, dtype, "int64", dtype])


@pytest.mark.parametrize(("shape", "axes"), [case[:2] for case in REDUCTIONS])
def test_softmax_and_its_gradient(run, rng, shape, axes):
    x, dy, axis = normal(rng, shape, "float32", scale=3), normal(rng, shape, "float32"), axes[-1]

    def both(x, dy):
        y, pullback = dnn.vjp(lambda x: dnn.softmax(x, axis), x)
        return [y, *pullback(dy)]

    y = reference.softmax(x.values, axis)
    check(run(both, x, dy), [y, y * (dy.values - (y * dy.values).sum(axis, keepdims=True))], "float32")


@pytest.mark.parametrize("shape", [(3000, 8), (2, 50000)])
def test_a_variance_keeps_its_digits_beside_a_large_mean_and_an_outlier(run, rng, shape):
    values, axis = rng.standard_normal(shape) + 1000, int(shape[1] > shape[0])
    values[0, 0] = 0
    x = array(values, "float32")
    check(run(lambda x: x.var(axis), x), x.values.var(axis, ddof=1), "float32", tolerance=1e-4, floor=0)


@pytest.mark.parametrize("shape", [(3, 40000), (4, 100), (900, 8)])
def test_argmax_takes_the_first_nan_or_else_the_first_maximum(run, rng, shape):
    values = rng.integers(0, 3, shape).astype(float)
    values[0], values[1, -3:], values[-3:, 1] = -np.inf, np.nan, np.nan
    results = run(lambda x: [x.argmax(0), x.argmax(1), x.argmin(1), x.argmax()], array(values, "float32"))
    check(results, [values.argmax(0), values.argmax(1), values.argmin(1), values.argmax()], "int64")


TRANSPOSES = [
    ((2, 64, 128), (0, 2, 1)),
    ((3, 197, 33), (0, 2, 1)),
    ((2, 24, 7, 7), (0, 2, 3, 1)),
    ((17, 3, 40), (2, 1, 0)),
]


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("shape", "order"), TRANSPOSES)
def test_transposes(run, rng, shape, order, dtype):
    x = array(rng.integers(-9, 9, shape), dtype)
    other = array(rng.integers(-9, 9, np.take(shape, order)), dtype)
    check(run(lambda x, y: y + x.permute(order) * 2, x, other), other.values + x.values.transpose(order) * 2, dtype)


@pytest.mark.planning
@pytest.mark.parametrize(("shape", "order"), TRANSPOSES)
def test_they_go_through_a_tile(rng, shape, order):
    assert kinds(lambda x: x.permute(order).contiguous(), normal(rng, shape, "float16")) == ["transpose"]


@pytest.mark.parametrize("length", [8, 12, 13, 49])
def test_index_maps_with_and_without_vectors(run, rng, length):
    x, bias = normal(rng, (4, 6, length), "float16"), normal(rng, (6, 1), "float16")

    def function(x, bias):
        rolled = dnn.cat([x[..., 3:], x[..., :3]], 2)
        return [x + bias, rolled, dnn.pad(x, (2, 6), "reflect"), dnn.pad(x * 2, (8, 0), value=1), x[..., ::-2] + 1]

    v, margins = x.values, [(0, 0), (0, 0)]
    expected = [v + bias.values, np.roll(v, -3, 2), np.pad(v, [*margins, (2, 6)], "reflect")]
    check(
        run(function, x, bias),
        [*expected, np.pad(v * 2, [*margins, (8, 0)], constant_values=1), v[..., ::-2] + 1],
        "float16",
    )


def test_an_extreme_is_found_among_the_values_that_other_kernels_compute(run, rng):
    """The product is not stored, so each of its readers must round it alike."""
    x, y = (normal(rng, (2, 40000), "bfloat16") for _ in range(2))

    def hits(x, y):
        product = x * y
        return (product == product.amax(1, True)).sum(1) > 0

    check(run(hits, x, y), np.ones(2, bool), "bool")


def test_softmax_of_scaled_masks_does_not_overflow(run):
    """Contracted into the subtraction, the product's rounding error would be the exponent."""
    x = array(np.full((2, 40000), -1.2345e30), "float32")
    check(run(lambda x: dnn.softmax(x * 0.3, 1), x), np.full(x.shape, 1 / 40000), "float32")


def test_many_updates_in_one_launch(run, rng):
    sizes = [8 * n for n in (1, 300, 2, 77, 1000)] * 16
    arrays = [normal(rng, (size,), "float32") for size in sizes]
    check(run(lambda *xs: [x * 0.5 + 1 for x in xs], *arrays), [x.values * 0.5 + 1 for x in arrays], "float32")


def test_indices_of_64_bits(run, rng, monkeypatch):
    monkeypatch.setattr("cudnn_cy._compiler.kernels.render.NARROW_LIMIT", 0)
    x = normal(rng, (3, 20, 24), "float32")
    results = run(lambda x: [x.flip(1).sum(0), x.mT.contiguous(), dnn.max_pool1d(x, 3, 2, 1)], x)
    check(
        results,
        [x.values[:, ::-1].sum(0), x.values.swapaxes(1, 2), reference.max_pool(x.values, (3,), (2,), (1,))],
        "float32",
    )


def everything(x, labels):
    y, pullback = dnn.vjp(lambda x: dnn.max_pool2d(dnn.gelu(dnn.batch_norm(x, None, None, training=True)), 3, 2), x)
    rows = dnn.dropout(dnn.layer_norm(x, x.shape[2:])).flatten(1)
    narrow = dnn.cast(dnn.silu(x), "float8_e4m3fn").mT.contiguous()
    return [*pullback(y), dnn.cross_entropy(rows, labels), rows.argmax(0), narrow, x[0] + 1, x[1] + 1]


@pytest.mark.planning
@pytest.mark.parametrize(("dtype", "capability"), [("float16", (7, 5)), ("bfloat16", (9, 0)), ("float64", (8, 0))])
def test_nvrtc_compiles_them(rng, dtype, capability):
    calls = calls_of(everything, [normal(rng, (4, 16, 24, 24), dtype, "channels_last"), array(np.arange(4), "int64")])
    assert {call.schedule for call in calls} == {"elementwise", "transpose", "rows", "columns", "scalar"}
    for call in calls:
        assert call.cubin(Target("a GPU", capability, None, Target.resolve("h100").description)).startswith(b"\x7fELF")
