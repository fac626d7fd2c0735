"""Programs whose plan, or the time to make it, could grow far beyond the work."""

import numpy as np
import pytest
from support import reference
from support.running import array, calls_of, check, interpret, normal, plan

import cudnn_cy as dnn
from cudnn_cy._compiler.passes import windows


def agrees(run, function, *arrays):
    check(run(function, *arrays), interpret(function, *arrays).values, arrays[0].dtype)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: dnn.cat([x * 2, x.sum(1, keepdim=True)], 1)[:, :8] + x,
        lambda x: dnn.pad(x.softmax(1), (8, 0))[:, :8] + x,
        lambda x: dnn.cat([x[:, :1] * 2, x.sum(1, keepdim=True)], 1)[:, :1] + 1,
    ],
)
def test_a_reduction_that_is_sliced_away(run, rng, function):
    agrees(run, function, normal(rng, (4, 8), "float32"))


@pytest.mark.parametrize(
    "link",
    [
        lambda x: dnn.cat([x[3:], x[:3]]),
        lambda x: dnn.pad(x[None], (2, 3), "reflect")[0, 1:-4],
        lambda x: x.reshape(6, 35).T.reshape(14, 15).T.reshape(210),
    ],
)
def test_a_long_chain_of_index_maps(run, rng, link):
    def chain(x):
        for _ in range(24):
            x = link(x)
        return x

    agrees(run, chain, normal(rng, (210,), "float32"))


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize("window", [(5, 1, 2), (5, 2, 1), (2, 3, 0), ((40, 1), 3, 0)])
def test_the_gradient_of_long_windows_needs_no_table(run, rng, name, window, monkeypatch):
    def gradient(x):
        y, pullback = dnn.vjp(lambda x: getattr(dnn, name)(x, *window, ceil_mode=True), x)
        return pullback(dnn.cos(y))[0]

    monkeypatch.setattr(windows, "MOST_TABULATED", 0)
    agrees(run, gradient, normal(rng, (2, 3, 50, 9), "float32"))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: dnn.pad(x, (1, 1, 1, 1), "reflect"),
        lambda x: dnn.interpolate(x, scale_factor=2.0),
        lambda x: dnn.max_pool2d(x, 2),
        lambda x: x.flip(3),
        lambda x: x[..., ::2],
    ],
)
def test_a_change_of_layout_after_an_index_map_has_a_tile(run, rng, function):
    def turned(x):
        return function(x).contiguous("channels_last")

    x = normal(rng, (2, 24, 4, 40), "float16")
    agrees(run, turned, x)
    assert [step.engine_kind for step in plan(turned, x).steps] == ["generated transpose kernel"]


def test_a_sum_over_short_runs_reads_whole_sectors(run, rng):
    x = normal(rng, (100, 64, 2), "float16")
    agrees(run, lambda x: x.sum((0, 2)), x)
    assert [call.schedule for call in calls_of(lambda x: x.sum((0, 2)), [x])] == ["columns"]


def test_grouped_queries_do_not_repeat_their_keys(run, rng):
    q, k = normal(rng, (2, 3, 4, 1, 16), "float16"), normal(rng, (2, 3, 1, 16, 40), "float16")
    check(run(dnn.matmul, q, k), q.values @ k.values, "float16")
    assert [step.title for step in plan(dnn.matmul, q, k).steps] == ["matmul"]


def test_a_tiny_scale_is_not_folded_into_float16_weights(run, rng):
    x, w = normal(rng, (2, 16, 6, 6), "float16", scale=300), normal(rng, (16, 16, 3, 3), "float16", scale=0.02)
    mean, variance, weight = (dnn.constant(np.full(16, value, np.float32)) for value in (0, 1e4, 1e-3))
    filters = dnn.constant(w.values.astype(np.float16))
    y = run(lambda x: dnn.batch_norm(dnn.conv2d(x, filters), mean, variance, weight), x)
    check(y, reference.conv(x.values, w.values) * 1e-5, "float16")


def test_nor_an_infinite_one_into_any(run, rng):
    x, w, scale = normal(rng, (4, 8), "float32"), rng.standard_normal((8, 8), np.float32), np.ones(8, np.float32)
    scale[0], weights = np.inf, dnn.constant(w)
    factors = dnn.constant(scale)
    check(run(lambda x: (x @ weights) * factors, x), array(x.values @ w * scale, "float32").values, "float32")
