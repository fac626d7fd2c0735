"""Attention and its gradients against PyTorch in float64, and the routes that they take."""

import numpy as np
import pytest
from support import running
from support.running import array, check, fetch, normal

import cudnn_cy as dnn
from cudnn_cy._compiler.passes.random import kept_by_draw
from cudnn_cy._core.shapes import dense_strides
from cudnn_cy._tracing.trace import new_tensor

attention = dnn.scaled_dot_product_attention
BSHD = (0, 2, 1, 3)
# The weights are rounded to the dtype between the two products.
LIMITS = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-12}


def with_gradients(differentiate_mask=True, **options):
    def function(dy, *operands):
        y, pullback = dnn.vjp(lambda *xs: attention(*xs, **options), *operands)
        return [y, *(each for each in pullback(dy)[: 3 + differentiate_mask] if each is not None)]

    return function


def expected(dy, *operands, window=None, is_causal=False, **options):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x.values.copy(), requires_grad=x.dtype != "bool") for x in operands]
    q, k, v, *masks = tensors
    left, right = (window - 1, 0) if isinstance(window, int) else window or (None, None)
    seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool)
    seen = seen if left is None else seen.triu(-left)
    seen = seen.tril(0) if is_causal else seen if right is None else seen.tril(right)
    for mask in masks:
        seen = mask & seen if mask.dtype == torch.bool else mask.masked_fill(~seen, -np.inf)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, **options)
    gradients = torch.autograd.grad(y, [x for x in tensors if x.requires_grad], torch.tensor(dy.values.copy()))
    return [x.detach().numpy() for x in (y, *gradients)]


def compare(run, dy, *operands, limit=None, **options):
    dtypes = [dy.dtype, *(x.dtype for x in operands if x.dtype != "bool")]
    actual = run(with_gradients(**options), dy, *operands)
    check(actual, expected(dy, *operands, **options), dtypes, tolerance=limit or LIMITS[dy.dtype])


def operands(rng, queries=128, keys=128, dtype="float16", batch=2, heads=(4, 4, 4), features=(64, 64), order=None):
    """dy, q, k and v."""
    (hq, hk, hv), (d, dv) = heads, features
    shapes = [(hq, queries, dv), (hq, queries, d), (hk, keys, d), (hv, keys, dv)]
    return [array(rng.standard_normal((batch, *shape)), dtype, order) for shape in shapes]


CASES = {
    "plain": ({}, {}),
    "causal in (B,S,H,D)": ({"queries": 256, "keys": 256, "order": BSHD}, {"is_causal": True}),
    "causal with more queries": ({"queries": 150, "keys": 70, "dtype": "bfloat16"}, {"is_causal": True}),
    "odd sizes": ({"queries": 37, "keys": 99, "features": (24, 40), "order": (2, 0, 1, 3)}, {"scale": 0.3}),
    "negative scale": ({"queries": 37, "keys": 99}, {"scale": -0.2, "is_causal": True}),
    "zero scale": ({"queries": 37, "keys": 99}, {"scale": 0.0, "is_causal": True}),
    "grouped": ({"heads": (4, 2, 1), "keys": 192}, {"enable_gqa": True}),
    "wide": ({"features": (256, 256), "batch": 1, "heads": (1, 1, 1)}, {}),
    "window": ({"queries": 300, "keys": 300}, {"window": 40}),
    "window on both sides": ({"queries": 200, "keys": 320}, {"window": (5, 70)}),
    "window open to the right": ({"queries": 200, "keys": 200}, {"window": (17, None)}),
    "window past the keys": ({"queries": 20, "keys": 6}, {"window": 3}),
    "one query": ({"queries": 1, "batch": 1, "heads": (1, 1, 1), "dtype": "bfloat16"}, {}),
    "features that no engine takes": ({"queries": 9, "keys": 11, "features": (5, 3)}, {}),
    "float32": ({"queries": 9, "keys": 11, "heads": (4, 2, 2), "dtype": "float32"}, {"enable_gqa": True, "window": 4}),
    "float64": ({"queries": 9, "keys": 11, "features": (5, 3), "dtype": "float64"}, {"is_causal": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(run, rng, case):
    sizes, options = CASES[case]
    compare(run, *operands(rng, **sizes), **options)


@pytest.mark.parametrize(
    ("queries", "keys", "shape", "dtype", "causal"),
    [
        (64, 64, (64, 64), "bool", False),
        (50, 77, (2, 1, 1, 77), "bool", False),
        (50, 77, (2, 1, 50, 77), "bool", True),
        (128, 128, (4, 128, 128), "float16", False),
        (256, 256, (2, 4, 256, 256), "float16", True),
        (40, 72, (2, 1, 1, 72), "float32", False),
        (20, 21, (20, 21), "float16", False),
    ],
    ids=str,
)
def test_masks_with_a_row_that_sees_nothing(run, rng, queries, keys, shape, dtype, causal):
    seen = rng.random(shape) < 0.7
    seen.reshape(-1, keys)[1] = False
    mask = array(seen if dtype == "bool" else np.where(seen, rng.standard_normal(shape), -np.inf), dtype)
    compare(run, *operands(rng, queries, keys), mask, is_causal=causal)


@pytest.mark.parametrize(
    "shapes",
    [
        [(16, 8), (24, 8), (24, 8), (24,)],
        [(3, 16, 8), (1, 24, 8), (24, 8), (3, 1, 24)],
        [(2, 3, 1, 16, 8), (3, 2, 24, 8), (2, 1, 2, 24, 8), (3, 1, 16, 24)],
    ],
    ids=str,
)
def test_batches_broadcast(run, rng, shapes):
    dy = normal(rng, (*np.broadcast_shapes(*(shape[:-2] for shape in shapes)), 16, 8), "float16")
    compare(run, dy, *(normal(rng, shape, "float16") for shape in shapes))


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}], ids=str)
def test_empty(run, rng, sizes):
    dy, *inputs = operands(rng, **sizes)
    check(run(with_gradients(), dy, *inputs), [np.zeros(x.shape) for x in (dy, *inputs)], "float16")


@pytest.mark.parametrize(
    ("queries", "keys", "masked"), [(704, 704, True), (192, 192, False), (2, 128, False), (70, 100, False)]
)
def test_very_negative_scores(run, rng, queries, keys, masked):
    dy, q, k, v = operands(rng, queries, keys, "bfloat16", batch=1, heads=(1, 1, 1))
    q.values[..., 0], k.values[..., 0] = 1, -960
    inputs = [dy, q, k, v, *[array(np.tri(queries), "bool")] * masked]
    actual, wanted = run(with_gradients(), *inputs), expected(*inputs)
    assert np.isfinite(actual[1].values).all()
    # This gradient is 960 times a sum that cancels, so it has only rounding errors.
    actual[1].values[..., 0] = wanted[1][..., 0] = 0
    check(actual, wanted, "bfloat16", tolerance=LIMITS["bfloat16"])


def test_a_mask_for_the_keys_on_whole_tiles(run, rng):
    compare(run, *operands(rng, 256, 256), array(np.arange(256) < np.reshape([200, 17], (2, 1, 1, 1)), "bool"))


def test_gradient_in_another_layout(run, rng):
    dy, *inputs = operands(rng)
    compare(run, array(dy.values, "float16", BSHD), *inputs)


def test_one_array_for_all_three_and_a_number_as_cotangent(run, rng):
    x = normal(rng, (2, 4, 128, 64), "float16", scale=0.5)
    y, *parts = expected(array(np.ones(x.shape), "float16"), x, x, x)

    def function(x):
        y, pullback = dnn.vjp(lambda x: attention(x, x, x), x)
        return [y, *pullback(1.0)]

    check(run(function, x), [y, sum(parts)], "float16", tolerance=LIMITS["float16"])


@pytest.mark.gpu
def test_misaligned_operands(rng):
    dy, q, k, v = operands(rng, batch=1, heads=(2, 2, 2))
    wanted, keys, values = expected(dy, q, k, v)[0], k.on_gpu(), v.on_gpu()
    gapped = dnn.asarray(np.pad(q.values, [(0, 0)] * 3 + [(0, 1)]), "float16")[..., :64]
    shifted = dnn.asarray(np.pad(q.values.ravel(), (1, 0)), "float16")[1:].reshape(q.shape)
    for query in (q.on_gpu(), gapped, shifted):
        check(fetch(attention(query, keys, values)), wanted, "float16", tolerance=LIMITS["float16"])


def test_second_derivative(rng):
    dy, q, k, v = operands(rng, 5, 6, features=(8, 8))

    def curvature(dtype):
        def function(*xs):
            dy, q, k, v = (x.to(dtype) for x in xs)
            _, pullback = dnn.vjp(lambda q, k, v: with_gradients(is_causal=True)(dy, q, k, v)[1], q, k, v)
            return list(pullback(dy))

        return running.interpret(function, dy, q, k, v)

    check(curvature("float16"), [x.values for x in curvature("float64")], "float16")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "dtype", "causal", "seed"),
    [
        (128, "float16", False, None),
        (200, "float16", True, 7),
        (1, "float16", False, None),
        (16, "float32", False, None),
    ],
)
def test_dropout_and_its_pullback_share_a_draw(rng, queries, dtype, causal, seed):
    dy, q, k, _ = operands(rng, queries, 128, dtype, features=(128, 128))
    v = array(np.broadcast_to(np.eye(128), k.shape), dtype)  # so the result is the weights themselves
    weights = expected(dy, q, k, v, is_causal=causal)[0]

    def function(q, k, v):
        return attention(q, k, v, dropout_p=0.25, is_causal=causal, seed=seed)

    inputs = [x.on_gpu() for x in (q, k, v)]
    y, pullback = dnn.vjp(function, *inputs)
    again, _ = dnn.vjp(function, *inputs)
    kept = fetch(y).values != 0
    assert kept[weights > 0].mean() == pytest.approx(0.75, abs=0.05)
    assert np.array_equal(fetch(again).values != 0, kept) == (seed is not None)
    dropped, dweights = weights * kept / 0.75, dy.values * kept / 0.75
    ds = weights * (dweights - (weights * dweights).sum(3, keepdims=True)) / np.sqrt(128)
    wanted = [dropped, ds @ k.values, ds.swapaxes(2, 3) @ q.values, dropped.swapaxes(2, 3) @ dy.values]
    check([fetch(x) for x in (y, *pullback(dy.on_gpu()))], wanted, dtype, tolerance=LIMITS[dtype])


@pytest.mark.gpu
def test_each_replay_draws_anew(rng):
    out, *inputs = (x.on_gpu() for x in operands(rng))
    replay = dnn.fuse(lambda *xs: attention(*xs, dropout_p=0.25)).compile(*inputs).capture(*inputs, out=out)
    replay()
    first = out.numpy()
    replay()
    assert not np.array_equal(first, out.numpy())


@pytest.mark.planning
def test_the_unfused_mask_is_even_and_follows_the_draw():
    def mask(draw):
        return new_tensor(kept_by_draw(draw.value, (2, 2, 128, 128), 0.25), draw.trace)

    pairs = [(4, 8), (4, 12), (8, 8)]
    masks = [running.on_the_cpu(mask, running.array(np.array(pair)[:, None], "int64")).values for pair in pairs]
    assert [mask.mean() for mask in masks] == pytest.approx([0.75] * 3, abs=0.01)
    related = [*masks, np.roll(masks[0], 1, 2), np.roll(masks[0], 1, 3)]
    assert np.abs(np.corrcoef([mask.ravel() for mask in related]) - np.eye(5)).max() < 0.02


@pytest.mark.gpu
def test_deterministic_gradient(rng):
    inputs = operands(rng, 512, 512, batch=1)
    with dnn.options(deterministic=True):
        first, second = (running.execute(with_gradients(), *inputs) for _ in range(2))
    check(first, expected(*inputs), "float16", tolerance=LIMITS["float16"])
    assert all(np.array_equal(a.values, b.values) for a, b in zip(first, second, strict=True))


@pytest.mark.planning
@pytest.mark.parametrize("order", [None, BSHD])
def test_causal_attention_is_one_step_each_way(order):
    shape = (4, 16, 4096, 128)
    spec = dnn.Spec(shape, "float16", strides=dense_strides(shape, order))
    plan = dnn.fuse(with_gradients(is_causal=True)).compile(*[spec] * 4, target="h100")
    assert [step.operations for step in plan.steps] == [("attention",), ("attention_backward",)]


@pytest.mark.planning
def test_explain_says_why_attention_is_not_fused(rng):
    assert "multiples of 8 features" in running.plan(attention, *operands(rng, features=(5, 5))[1:]).explain()


@pytest.mark.parametrize(
    ("sizes", "options", "error", "message"),
    [
        ({"heads": (4, 2, 2)}, {}, ValueError, "enable_gqa=True"),
        ({"heads": (4, 3, 3)}, {"enable_gqa": True}, ValueError, "must divide"),
        ({"dtype": "int32"}, {}, TypeError, "query must be of a floating-point dtype"),
        ({}, {"window": 0}, ValueError, "window must be at least 1"),
        ({}, {"window": (-1, 0)}, ValueError, "sides of window"),
        ({}, {"dropout_p": 1.5}, ValueError, "dropout_p"),
        ({}, {"attn_mask": np.ones((3, 4), bool)}, ValueError, "does not broadcast"),
        ({}, {"attn_mask": np.ones((4, 4), np.int32)}, TypeError, "attn_mask must be bool"),
    ],
)
def test_invalid_calls(rng, sizes, options, error, message):
    with pytest.raises(error, match=message):
        running.trace(lambda *xs: attention(*xs, **options), operands(rng, 4, 4, **sizes)[1:])
