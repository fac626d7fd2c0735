"""Attention with lengths, pages, packed sequences, score_mod and sinks, against NumPy in float64."""

import pickle

import numpy as np
import pytest
from support import interpreter, running
from support.attention import LIMITS, differentiated, one_sequence, operands, reference, spoil, values
from support.running import array, check, fetch

import cudnn_cy as dnn
from cudnn_cy._compiler.passes import costs
from cudnn_cy._compiler.tuning.engines import can_be_timed
from cudnn_cy._ir import attention as ir

attention = dnn.scaled_dot_product_attention


def with_lengths(**options):
    def function(q, k, v, dy, queries, keys):
        lengths = {"query_lengths": queries, "key_lengths": keys}
        return differentiated(lambda *xs: attention(*xs, enable_gqa=True, **lengths, **options), dy, q, k, v)

    return function


BANDS = {
    "plain": {},
    "causal": {"is_causal": True},
    "bottom right": {"is_causal": True, "align": "bottom_right"},
    "window": {"window": (20, 3)},
    "window at the bottom right": {"window": (20, 3), "align": "bottom_right"},
}


@pytest.mark.parametrize(("band", "dtype"), [*((band, "float16") for band in BANDS), ("bottom right", "float64")])
def test_padding_is_never_read(run, rng, band, dtype):
    arrays, queries, keys = operands(rng, dtype=dtype, batch=5), [150, 31, 70, 0, 9], [200, 129, 8, 50, 0]
    spoil(arrays, queries, keys)
    actual = run(with_lengths(**BANDS[band]), *arrays, array(queries, "int32"), array(keys, "int64"))
    check(actual, reference(*values(arrays), queries, keys, **BANDS[band])[:4], dtype, tolerance=LIMITS[dtype])


@pytest.mark.parametrize("is_packed", [False, True])
def test_large_results_are_cleared_in_place(run, rng, monkeypatch, is_packed):
    monkeypatch.setattr(costs, "is_worth_clearing_in_place", lambda value: True)
    if is_packed:
        test_packed_sequences(run, rng, (-1, 0), "float16")
    else:
        test_padding_is_never_read(run, rng, "bottom right", "float16")


def test_lengths_of_an_empty_batch(run, rng):
    arrays, none = operands(rng, 3, 4, batch=0), array([], "int32")
    check(run(with_lengths(), *arrays, none, none), reference(*values(arrays))[:4], "float16")


def test_lengths_where_every_engine_refuses(run, rng):
    arrays, queries, keys = operands(rng, 9, 12, features=5), [9, 4, 2], [3, 12, 0]
    spoil(arrays, queries, keys)
    actual = run(with_lengths(), *arrays, array(queries, "int32"), array(keys, "int32"))
    check(actual, reference(*values(arrays), queries, keys)[:4], "float16", tolerance=LIMITS["float16"])


@pytest.mark.gpu
def test_verify_passes_what_lies_past_a_length(rng):
    arrays, queries, keys = operands(rng, 40, 72), [40, 4, 20], [30, 72, 0]
    with dnn.options(verify=True):
        actual = running.execute(with_lengths(), *arrays, array(queries, "int32"), array(keys, "int32"))
    check(actual, reference(*values(arrays), queries, keys)[:4], "float16", tolerance=LIMITS["float16"])


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [(70, 200, {"is_causal": True}), (200, 70, {"is_causal": True}), (1, 200, {"window": (30, 0)})],
)
def test_bottom_right_without_lengths(run, rng, queries, keys, options):
    arrays, options = operands(rng, queries, keys, "bfloat16"), {**options, "align": "bottom_right"}

    def function(q, k, v, dy):
        return differentiated(lambda *xs: attention(*xs, enable_gqa=True, **options), dy, q, k, v)

    check(run(function, *arrays), reference(*values(arrays), **options)[:4], "bfloat16", tolerance=LIMITS["bfloat16"])


def test_lengths_with_a_mask(run, rng):
    arrays, queries, keys = operands(rng, 64, 72), [64, 20, 5], [72, 40, 66]
    mask = array(rng.standard_normal((3, 1, 64, 72)), "float32")
    mask.values[1, :, :, :40] -= 2.0**12  # only keys past the length are higher
    mask = array(mask.values, "float32")

    def function(q, k, v, dy, mask, queries, keys):
        lengths = {"query_lengths": queries, "key_lengths": keys}
        return differentiated(lambda *xs: attention(*xs, enable_gqa=True, **lengths), dy, q, k, v, mask)

    def add(_, score, b, h, i, j):
        return score + mask.values[b, 0, i, j] + 2.0**12 * (b == 1)

    *wanted, _, ds = reference(*values(arrays), queries, keys, add)
    actual = run(function, *arrays, mask, array(queries, "int32"), array(keys, "int32"))
    check(actual, [*wanted, ds.sum(1, keepdims=True)], ["float16"] * 4 + ["float32"], tolerance=LIMITS["float16"])


def paged(rng, arrays, keys, size):
    """The keys and values in shuffled pages of NaN, and a table with -1 for the pages that no sequence uses."""
    batch, heads, capacity, features = arrays[1].shape
    table = rng.permutation(batch * capacity // size + 2)[2:].reshape(batch, -1)
    pools = [np.full((table.size + 2, heads, size, features), np.nan) for _ in range(2)]
    for pool, x in zip(pools, arrays[1:3], strict=True):
        pool[table] = x.values.reshape(batch, heads, -1, size, features).swapaxes(1, 2)
    return [array(pool, arrays[1].dtype) for pool in pools], table, np.arange(0, capacity, size) < np.c_[keys]


@pytest.mark.parametrize(
    ("queries", "size", "dtype"),
    [(1, 16, "bfloat16"), (40, 64, "float16"), (1, 1, "float16"), (3, 12, "float16"), (3, 16, "float32")],
)
def test_a_paged_cache(run, rng, queries, size, dtype):
    arrays, keys, options = operands(rng, queries, 192, dtype), [192, 0, 77], BANDS["bottom right"]
    spoil(arrays, [queries] * 3, keys)
    pools, table, is_used = paged(rng, arrays, keys, size)

    def function(q, k, v, dy, table, keys):
        where = {"page_table": table, "key_lengths": keys}
        return differentiated(lambda *xs: attention(*xs, enable_gqa=True, **where, **options), dy, q, k, v)

    y, dq, *others = reference(*values(arrays), None, keys, **options)[:4]
    gradients = [np.zeros(pool.shape) for pool in pools]
    for pool, x in zip(gradients, others, strict=True):
        pool[table] = x.reshape(3, 2, -1, size, 64).swapaxes(1, 2)
    given = array(np.where(is_used, table, -1), "int32"), array(keys, "int32")
    check(run(function, arrays[0], *pools, arrays[3], *given), [y, dq, *gradients], dtype, tolerance=LIMITS[dtype])


@pytest.mark.parametrize(("window", "dtype"), [((-1, -1), "float16"), ((-1, 0), "bfloat16"), ((5, 2), "float32")])
def test_packed_sequences(run, rng, window, dtype):
    edges = np.array([[0, 70, 70, 75, 140, 150], [0, 90, 100, 100, 165, 168]])
    arrays = [
        array(rng.standard_normal((n, heads, 64)), dtype) for n, heads in ((153, 4), (170, 2), (170, 2), (153, 4))
    ]
    wanted = [np.zeros(arrays[role].shape) for role in (3, 0, 1, 2)]
    for x, end in zip(arrays, (150, 168, 168, 150), strict=True):
        x.values[end:] = np.nan
    for i in range(5):
        own, other = (slice(*side[i : i + 2]) for side in edges)
        parts = (x.values[at].swapaxes(0, 1) for x, at in zip(arrays, (own, other, other, own), strict=True))
        found = one_sequence(*parts, window=[None if side < 0 else side for side in window], align="bottom_right")
        for result, at, each in zip(wanted, (own, own, other, other), found, strict=False):
            result[at] = each.swapaxes(0, 1)

    def function(q, k, v, dy, *edges):
        options = {"window_size": window, "enable_gqa": True}
        return differentiated(lambda *xs: dnn.varlen_attn(*xs, *edges, 70, 96, **options), dy, q, k, v)

    check(run(function, *arrays, *(array(side, "int32") for side in edges)), wanted, dtype, tolerance=LIMITS[dtype])


SLOPES = np.float32([0.5, 0.25, 0.125, 0.0625])
DOCUMENTS = np.repeat(np.arange(4), [50, 3, 97, 50])
RELATIVE = np.cos(np.arange(400)).astype(np.float16)


def taken(library, table, index):
    return table[index] if library is np else dnn.constant(table)[index]


# Each takes NumPy or cudnn_cy first.
MODIFIERS = {
    "soft cap": lambda f, s, b, h, i, j: 2 * f.tanh(s / 2),
    "ALiBi": lambda f, s, b, h, i, j: s - taken(f, SLOPES, h) * f.abs(i - j),
    "documents": lambda f, s, b, h, i, j: f.where(
        taken(f, DOCUMENTS.astype("int32"), i) == taken(f, DOCUMENTS.astype("int32"), j), s, -np.inf
    ),
    "documents in int64": lambda f, s, b, h, i, j: f.where(
        taken(f, DOCUMENTS << 33, i) != taken(f, DOCUMENTS << 33, j), -np.inf, s
    ),
    "relative positions": lambda f, s, b, h, i, j: s + taken(f, RELATIVE, i - j + 200),
    "a prefix, and a row that sees nothing": lambda f, s, b, h, i, j: f.where(
        ((j <= i) | (j < 10 * b)) & (i != 7), s, -np.inf
    ),
    "arrays like the score": lambda f, s, b, h, i, j: f.where(i >= j, s + f.ones_like(s), f.full_like(s, -np.inf)),
    "a sine": lambda f, s, b, h, i, j: f.sin(s) * (h + 1),
    "no score": lambda f, s, b, h, i, j: (j - i) * 0.01,
}


def modified(name, **options):
    def function(q, k, v, dy):
        def score_mod(*arguments):
            return MODIFIERS[name](dnn, *arguments)

        return differentiated(lambda *xs: attention(*xs, enable_gqa=True, score_mod=score_mod, **options), dy, q, k, v)

    return function


@pytest.mark.parametrize(
    ("name", "band", "dtype"),
    [
        *((name, "plain", "float16") for name in MODIFIERS),
        ("soft cap", "causal", "bfloat16"),
        ("ALiBi", "causal", "float32"),
    ],
)
def test_score_mod(run, rng, name, band, dtype):
    arrays = operands(rng, dtype=dtype)
    wanted = reference(*values(arrays), score_mod=lambda *xs: MODIFIERS[name](*xs) + 0 * xs[1], **BANDS[band])
    check(run(modified(name, **BANDS[band]), *arrays), wanted[:4], dtype, tolerance=2 * LIMITS[dtype])


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_gradients_of_sinks_and_of_what_score_mod_reads(run, rng, dtype):
    arrays, queries, keys = operands(rng, 40, 72, dtype), [40, 11, 30], [72, 0, 33]
    wide = "float64" if dtype == "float64" else "float32"
    sinks, slopes = array([3, 0, -np.inf, 1], wide), array(SLOPES / 4, wide)
    spoil(arrays, queries, keys)

    def function(q, k, v, dy, sinks, slopes, queries, keys):
        def layer(q, k, v, sinks, slopes):
            options = {"query_lengths": queries, "key_lengths": keys, "sinks": sinks, "enable_gqa": True}
            return attention(q, k, v, score_mod=lambda s, b, h, i, j: s + slopes[h] * (j - i), **options)

        return differentiated(layer, dy, q, k, v, sinks, slopes)

    def alibi(_, s, b, h, i, j):
        return s + slopes.values[h] * (j - i)

    *wanted, dsinks, ds = reference(*values(arrays), queries, keys, alibi, sinks=sinks.values)
    wanted += [dsinks.sum(0), (ds * (np.arange(72) - np.arange(40)[:, None])).sum((0, 2, 3))]
    actual = run(function, *arrays, sinks, slopes, array(queries, "int32"), array(keys, "int32"))
    check(actual[:4], wanted[:4], dtype, tolerance=LIMITS[dtype])
    check(actual[4:], wanted[4:], wide, tolerance=8 * LIMITS[dtype])


@pytest.mark.parametrize("queries", [1, 150])
def test_sinks(run, rng, queries):
    arrays, sinks = operands(rng, queries, dtype="bfloat16"), array([5, 0, -2, 3], "bfloat16")

    def function(q, k, v, dy, sinks):
        def layer(q, k, v, sinks):
            return attention(q, k, v, enable_gqa=True, sinks=sinks, **BANDS["bottom right"])

        return differentiated(layer, dy, q, k, v, sinks)

    *wanted, dsinks, _ = reference(*values(arrays), sinks=sinks.values, **BANDS["bottom right"])
    check(run(function, *arrays, sinks), [*wanted, dsinks.sum(0)], "bfloat16", tolerance=LIMITS["bfloat16"])


@pytest.mark.parametrize("dtype", ["float32", "bool"])
def test_a_sink_outweighs_a_row_that_a_mask_lowers(run, rng, dtype):
    arrays, mask = operands(rng, 8, 16)[:3], np.ones((8, 16))
    mask[3] = -1e4 * (dtype != "bool")
    y = run(
        lambda *xs: attention(*xs[:4], enable_gqa=True, sinks=xs[4]),
        *arrays,
        array(mask, dtype),
        array([0] * 4, "float32"),
    )
    assert not y.values[:, :, 3].any()
    assert y.values[:, :, 2].all()


@pytest.mark.planning
def test_the_unfused_route_in_blocks(rng, monkeypatch):
    monkeypatch.setattr(ir, "BLOCK", 600)
    arrays, queries, keys = operands(rng, 24, 30, "float32", 2, (2, 1), 8), [24, 13], [17, 30]
    spoil(arrays, queries, keys)
    options = {"window": (9, 2), "align": "bottom_right"}
    function = with_lengths(score_mod=lambda *xs: MODIFIERS["ALiBi"](dnn, *xs), **options)
    actual = running.on_the_cpu(function, *arrays, array(queries, "int32"), array(keys, "int32"))
    check(
        actual, reference(*values(arrays), queries, keys, MODIFIERS["ALiBi"], **options)[:4], "float32", tolerance=2e-5
    )


@pytest.mark.planning
@pytest.mark.since("9.14")
@pytest.mark.parametrize("name", list(MODIFIERS)[:-2])
def test_score_mod_is_fused_each_way(rng, name):
    steps = running.plan(modified(name, is_causal=True), *operands(rng)).steps
    assert [step.operations for step in steps if step.kind == "backend"] == [("attention",), ("attention_backward",)]


def capped(q, k, v, dy, mask):
    def layer(*xs):
        return attention(*xs, mask, enable_gqa=True, score_mod=lambda score, *_: 2 * dnn.tanh(score / 2))

    return differentiated(layer, dy, q, k, v)


def test_a_finite_mask_that_hides_a_row_beside_score_mod(run, rng):
    arrays, mask = operands(rng, 16, 24, "bfloat16"), np.zeros((16, 24))
    mask[3] = -3e38
    y, _, _, dv = run(capped, *arrays, array(mask, "bfloat16"))
    wanted = reference(*values(arrays), score_mod=lambda f, s, b, h, i, j: f.where(i == 3, 0, 2 * f.tanh(s / 2)))
    check([y, dv], [wanted[0], wanted[3]], "bfloat16", tolerance=LIMITS["bfloat16"])


@pytest.mark.planning
@pytest.mark.since("9.14")
@pytest.mark.parametrize(("dtype", "fused"), [("bool", 2), ("bfloat16", 0), ("float32", 0)])
def test_a_mask_that_could_do_so_is_kept_from_the_engines(rng, dtype, fused):
    steps = running.plan(capped, *operands(rng, 16, 24, "bfloat16"), array(np.ones((16, 24)), dtype)).steps
    assert sum(step.kind == "backend" for step in steps) == fused


@pytest.mark.planning
@pytest.mark.since("9.14")
def test_decoding_does_not_copy_the_cache():
    def decode(q, k, v, table, keys):
        return attention(q, k, v, enable_gqa=True, page_table=table, key_lengths=keys, **BANDS["bottom right"])

    pool, indices = dnn.Spec((2048, 8, 64, 128), "bfloat16"), (dnn.Spec(shape, "int32") for shape in ((32, 64), (32,)))
    plan = dnn.fuse(decode).compile(dnn.Spec((32, 32, 1, 128), "bfloat16"), pool, pool, *indices, target="h100")
    assert plan.memory < 16 << 20


@pytest.mark.planning
@pytest.mark.since("9.14")
def test_autotune_does_not_race_engines_on_empty_sequences(rng):
    def both(q, k, v, keys):
        return [attention(q, k, v, enable_gqa=True, key_lengths=lengths) for lengths in (None, keys)]

    calls = running.calls_of(both, [*operands(rng)[:3], array([1, 2, 3], "int32")])
    assert [can_be_timed(call) for call in calls if call.kind == "backend"] == [True, False]


@pytest.mark.planning
def test_a_graph_with_a_score_mod_pickles(rng):
    arrays, graph = operands(rng, 5, 6, features=8), dnn.Graph()
    graph.output(*modified("ALiBi")(*(graph.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays))))
    wanted = reference(*values(arrays), score_mod=MODIFIERS["ALiBi"])[:4]
    program = pickle.loads(pickle.dumps(graph)).compile(target="h100")._recording.program
    actual = interpreter.evaluate(program.outputs, dict(zip(program.inputs, values(arrays), strict=True)))
    check([array(y, "float16") for y in actual], wanted, "float16", tolerance=LIMITS["float16"])


@pytest.mark.gpu
def test_one_plan_serves_every_length(rng):
    arrays = operands(rng, 1, 256)
    q, k, v = (x.on_gpu() for x in arrays[:3])
    lengths, out = dnn.asarray(np.int32([1, 1, 1])), dnn.empty(q.shape, q.dtype)
    plan = dnn.fuse(lambda n: attention(q, k, v, enable_gqa=True, key_lengths=n)).compile(lengths)
    replay = plan.capture(lengths, out=out)
    for keys in ([1, 256, 129], [0, 64, 200]):
        dnn.add(dnn.asarray(np.int32(keys)), 0, out=lengths)
        replay()
        check(fetch(out), reference(*values(arrays), None, keys)[0], "float16", tolerance=LIMITS["float16"])


@pytest.mark.gpu
def test_an_eager_call_follows_what_score_mod_reads(rng):
    arrays, settings = operands(rng, 8, 8, "float32", features=8), {}

    def capped(score, *_):
        return dnn.tanh(score / settings["cap"]) * settings["cap"]

    for cap in (1.0, 3.0):
        settings["cap"] = cap
        y = attention(*(x.on_gpu() for x in arrays[:3]), enable_gqa=True, score_mod=capped)
        wanted = reference(*values(arrays), score_mod=lambda f, s, *_, cap=cap: f.tanh(s / cap) * cap)[0]
        check(fetch(y), wanted, "float32", tolerance=LIMITS["float32"])


@pytest.mark.parametrize(("table", "length"), [([0, 1], 9), ([0, 1], -1), ([0, 2], 5), ([-1, 0], 1)])
def test_lengths_and_pages_out_of_range(run, rng, table, length):
    q, k, v, _ = operands(rng, 1, 4, batch=2, heads=(1, 1))
    with pytest.raises(IndexError):
        run(
            lambda q, k, v, table, keys: attention(q[:1], k, v, page_table=table, key_lengths=keys),
            *(q, k, v, array([table], "int32"), array([length], "int32")),
        )


@pytest.mark.parametrize("edges", [[0, 5, 3], [0, 2, 9], [0, 7, 8]])
def test_bad_boundaries_of_packed_sequences(run, rng, edges):
    x = array(rng.standard_normal((8, 1, 8)), "float32")
    with pytest.raises(IndexError):
        run(lambda x, edges: dnn.varlen_attn(x, x, x, edges, edges, 6, 6), x, array(edges, "int32"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key_lengths": np.ones(2, "int32")}, ValueError, r"shape of the batch, \(3,\)"),
        ({"query_lengths": np.ones(3, "float32")}, TypeError, "query_lengths must be int32 or int64"),
        ({"align": "bottom"}, ValueError, "align must be one of"),
        ({"page_table": np.zeros((2, 4), "int32")}, ValueError, r"page_table of \(batch, pages"),
        ({"sinks": np.ones(3, "float32")}, ValueError, "one element for each head"),
        ({"score_mod": 3}, TypeError, "must be a function"),
        ({"score_mod": lambda s, *_: s - s.amax(3, True)}, ValueError, "only elementwise functions"),
        ({"score_mod": lambda *_: None}, TypeError, "the result of score_mod"),
    ],
)
def test_invalid_calls(rng, options, error, message):
    with pytest.raises(error, match=message):
        running.trace(lambda *xs: attention(*xs, enable_gqa=True, **options), operands(rng, 4, 4)[:3])
