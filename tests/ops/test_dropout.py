"""Dropout: its statistics, and when its mask is new."""

import numpy as np
import pytest
from support.running import FLOATS, array, check, execute, interpret, normal

import cudnn_cy as dnn


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_mask_is_fair_and_the_pullback_reuses_it(run, rng, dtype, seed):
    def both(x):
        y, pullback = dnn.vjp(lambda x: dnn.dropout(x, 0.3, seed=seed), x)
        return dnn.stack([y, pullback(x)[0]])

    x = array(rng.uniform(1, 2, (4, 8, 45, 47)), dtype, (0, 2, 3, 1))
    result = run(both, x)
    kept = result.values[0] != 0
    assert kept.mean() == pytest.approx(0.7, abs=0.009)  # five standard deviations
    check(result, np.stack([x.values * kept / 0.7] * 2), dtype)


def test_seeded_masks_are_uncorrelated():
    ones = array(np.ones((256, 4096)), "float32")
    first, second = (interpret(lambda x, seed=seed: dnn.dropout(x, seed=seed), ones).values - 1 for seed in (0, 1))
    beside, below = first * np.roll(first, 1, 1), first * np.roll(first, 1, 0)
    for product in (first, first * second, beside, below, beside * np.roll(beside, 1, 0)):
        assert abs(product.mean()) < 5 / 1024
    assert first.mean(0).std() == pytest.approx(1 / 16, rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_seed_gives_the_same_mask_anywhere(rng, layout):
    x = normal(rng, (2, 8, 20, 21), "float32", layout)
    expected = interpret(lambda x: dnn.dropout(x, seed=3), x).values
    for _ in range(2):
        check(execute(lambda x: dnn.dropout(x, seed=3), x), expected, "float32")


@pytest.mark.gpu
def test_each_call_and_each_replay_draws_anew():
    x, out = dnn.asarray(np.ones(1001), "float32"), dnn.empty((1001,), "float32")
    masks = [dnn.dropout(x).numpy() for _ in range(2)]
    masks += [each.numpy() for each in dnn.fuse(lambda x: (dnn.dropout(x), dnn.dropout(x)))(x)]
    replay = dnn.fuse(lambda x: dnn.dropout(x)).compile(x).capture(x, out=out)
    for _ in range(2):
        replay()
        masks.append(out.numpy())
    assert len({mask.tobytes() for mask in masks}) == 6


@pytest.mark.parametrize(("keywords", "factor"), [({"p": 0}, 1), ({"p": 1}, 0), ({"training": False}, 1)])
def test_certain_outcomes(run, rng, keywords, factor):
    x = normal(rng, (3, 4), "float32")
    check(run(lambda x: dnn.dropout(x, **keywords), x), x.values * factor, "float32")


def test_p_is_a_probability():
    with pytest.raises(ValueError, match="p must be between 0 and 1"):
        dnn.dropout(dnn.Graph().input("x", (3,), "float32"), 1.5)
