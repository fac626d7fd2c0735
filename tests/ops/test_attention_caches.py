"""Attention on fp8 arrays and on a growing slice of a cache, against NumPy in float64."""

import numpy as np
import pytest
from support.attention import LIMITS, differentiated, operands, reference, spoil, values
from support.running import array, check, fetch

import cudnn_cy as dnn
from cudnn_cy._tracing import signature_tables

attention = dnn.scaled_dot_product_attention
FP8, SCALES = "float8_e4m3fn", (0.02, 0.03, 0.5)


def quantized(rng, queries=150, keys=200, **sizes):
    """q, k and v in fp8, and what they stand for with SCALES, followed by a cotangent."""
    *arrays, dy = operands(rng, queries, keys, "bfloat16", **sizes)
    arrays = [array(x.values / scale, FP8) for x, scale in zip(arrays, SCALES, strict=True)]
    return arrays, [*(x.values * scale for x, scale in zip(arrays, SCALES, strict=True)), dy.values]


def scaled(q, k, v, scales, **options):
    return attention(
        q, k, v, enable_gqa=True, query_scale=scales[0], key_scale=scales[1], value_scale=SCALES[2], **options
    )


@pytest.mark.parametrize(
    ("queries", "features", "options"),
    [
        (150, 64, {}),
        (200, 128, {"is_causal": True}),
        (1, 128, {}),
        (150, 64, {"window": (20, 0)}),
        (70, 64, {"is_causal": True, "align": "bottom_right"}),
        (9, 24, {}),
    ],
)
@pytest.mark.parametrize("output_scale", [None, 0.125])
def test_fp8(run, rng, queries, features, options, output_scale):
    arrays, real = quantized(rng, queries, features=features)
    y = run(lambda *xs: scaled(*xs, output_scale=output_scale, **options), *arrays, array(SCALES, "float32"))
    check(y, reference(*real, **options)[0] / (output_scale or 1), FP8 if output_scale else "bfloat16", tolerance=0.1)


def test_a_wide_result_keeps_averages_that_are_too_small_for_fp8(run, rng):
    q, k, v, dy = operands(rng, 16, 2048, batch=1)
    q, k, v = (array(x.values * size, FP8) for x, size in ((q, 0.5), (k, 0.5), (v, 0.03)))
    y = run(lambda *xs: attention(*xs, enable_gqa=True), q, k, v)
    check(y, reference(*values([q, k, v, dy]))[0], "bfloat16", tolerance=0.1)


@pytest.mark.planning
@pytest.mark.since("9.14")
def test_memory_follows_the_tokens_and_pages_in_use():
    tokens, edges = dnn.Spec((8192, 16, 128), "bfloat16"), dnn.Spec((65,), "int32")
    gradient = dnn.grad(lambda x, edges: dnn.varlen_attn(x, x, x, edges, edges, 4096, 4096).sum())
    assert gradient.compile(tokens, edges, target="h100").memory < 400 << 20
    decode = dnn.fuse(lambda q, pool, table: attention(q, pool, pool, page_table=table))
    operands = dnn.Spec((1, 8, 1, 128), "bfloat16"), dnn.Spec((8192, 8, 16, 128), FP8), dnn.Spec((1, 16), "int32")
    assert decode.compile(*operands, target="h100").memory < 4 << 20


def test_fp8_with_lengths(run, rng):
    (arrays, real), queries, keys = quantized(rng), [150, 31, 70], [200, 0, 77]
    spoil(arrays, queries, keys)
    given = array(SCALES, "float32"), array(queries, "int32"), array(keys, "int32")
    y = run(lambda *xs: scaled(*xs[:4], query_lengths=xs[4], key_lengths=xs[5]), *arrays, *given)
    check(y, reference(*real, queries, keys)[0], "bfloat16", tolerance=0.1)


def test_gradients_of_fp8_operands_and_of_their_scales(run, rng):
    arrays, real = quantized(rng, 64, 128)
    found = run(
        lambda dy, *xs: differentiated(scaled, dy, *xs)[1:],
        array(real[3] * 64, "bfloat16"),
        *arrays,
        array(SCALES, "float32"),
    )
    wanted = [x * 64 for x in reference(*real)[1:4]]
    check(found[:3], [x * scale for x, scale in zip(wanted, SCALES, strict=True)], FP8, tolerance=0.1)
    terms = [x * q.values for x, q in zip(wanted[:2], arrays, strict=False)]
    assert found[3].values[:2] == pytest.approx([x.sum() for x in terms], abs=0.05 * np.linalg.norm(terms[0]))


def test_a_cache_of_fp8_with_a_scale_for_each_head(run, rng):
    (q, _, _, dy), (_, k, v) = operands(rng, 5), quantized(rng)[0]
    scales = array(np.reshape([0.03, 0.01], (2, 1, 1)), "float32")
    y = run(lambda q, k, v, s: attention(q, k, v, enable_gqa=True, key_scale=s, value_scale=s), q, k, v, scales)
    wanted = reference(q.values, k.values * scales.values, v.values * scales.values, dy.values)[0]
    check(y, wanted, "float16", tolerance=LIMITS["float16"])


def test_a_scale_may_be_zero_but_not_negative(run, rng):
    arrays, real = quantized(rng, 128, 128)
    y = run(lambda *xs: scaled(*xs, is_causal=True), *arrays, array([0, 1], "float32"))
    check(y, reference(real[0] * 0, *real[1:], is_causal=True)[0], "bfloat16", tolerance=0.1)
    with pytest.raises(IndexError, match="fp8 attention"):
        run(scaled, *arrays, array([-1, 1], "float32"))


@pytest.mark.planning
@pytest.mark.since("9.14")
def test_fp8_and_packed_sequences_are_read_where_they_are():
    heads, edges = dnn.Spec((4, 16, 4096, 128), FP8), dnn.Spec((65,), "int32")
    plan = dnn.fuse(lambda x: attention(x, x, x, is_causal=True, output_scale=0.5)).compile(heads, target="h100")
    assert plan.memory < 1 << 20
    packed = dnn.fuse(lambda x, edges: dnn.varlen_attn(*x.unbind(1), edges, edges, 4096, 4096, window_size=(-1, 0)))
    assert packed.compile(dnn.Spec((8192, 3, 16, 128), "bfloat16"), edges, target="h100").memory < 1 << 20


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("library", "dtype", "queries", "by_token"),
    [
        ("torch", "bfloat16", 1, False),
        ("torch", "float16", 3, True),
        ("cupy", "float32", 1, True),
        (None, "float16", 1, False),
    ],
)
def test_a_growing_slice_needs_one_plan(rng, library, dtype, queries, by_token):
    arrays, options = (
        operands(rng, queries, 96, dtype, batch=1 + (not by_token)),
        {"is_causal": True, "align": "bottom_right"},
    )
    module = library and pytest.importorskip(library)

    def convert(x):
        """CuPy knows the extent only of memory that it has allocated."""
        return module.array(module.from_dlpack(x)) if library == "cupy" else module.from_dlpack(x) if library else x

    q = convert(arrays[0].on_gpu())
    for length in (4, 5, 64, 95, 96):
        stored = [
            array(
                np.where(np.arange(96)[:, None] < length, x.values, np.nan), dtype, (0, 2, 1, 3) if by_token else None
            )
            for x in arrays[1:3]
        ]
        caches, signatures = [convert(x.on_gpu()) for x in stored], signature_tables.size()
        k, v = (x[:, :, :length] for x in caches)
        y = attention(q, k, v, enable_gqa=True, **options)
        assert length == 4 or signature_tables.size() <= signatures
        wanted = reference(*values(arrays), None, [length] * len(arrays[0].values), **options)[0]
        check(fetch(dnn.asarray(y)), wanted, dtype, tolerance=LIMITS[dtype])


@pytest.mark.gpu
def test_a_time_major_cache_with_a_scale_for_each_token(rng):
    arrays, scales = operands(rng, 1, 96), array(rng.uniform(0.5, 1, (96, 1)), "float32")
    q, k, v = (array(x.values, "float16", (2, 0, 1, 3)).on_gpu() for x in arrays[:3])
    for length in (30, 31):
        signatures = signature_tables.size()
        plain = attention(q, k[:, :, :length], v[:, :, :length], enable_gqa=True)
        assert length == 30 or signature_tables.size() <= signatures
        y = attention(q, k[:, :, :length], v[:, :, :length], enable_gqa=True, key_scale=scales.on_gpu()[:length])
        for result, factors in ((plain, 1), (y, scales.values)):
            wanted = reference(arrays[0].values, arrays[1].values * factors, *values(arrays[2:]), None, [length] * 3)
            check(fetch(result), wanted[0], "float16", tolerance=LIMITS["float16"])


@pytest.mark.gpu
def test_a_slice_at_the_end_of_its_memory_is_not_extended(rng):
    arrays = operands(rng, 1, 96)
    q, k, v = (x.on_gpu() for x in arrays[:3])
    y = attention(q, k[:, :, 40:], v[:, :, 40:], enable_gqa=True)
    wanted = reference(*(x.values[:, :, -56:] for x in arrays))[0]
    check(fetch(y), wanted, "float16", tolerance=LIMITS["float16"])
