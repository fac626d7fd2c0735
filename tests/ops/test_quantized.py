"""Quantized weights, alone and inside each route of a product, against float64."""

import numpy as np
import pytest
from support.rules.rules_products import packed, spread
from support.running import array, calls_of, check, normal, plan, trace

import cudnn_cy as dnn
from cudnn_cy._compiler.kernels.calls import KernelCall
from cudnn_cy._compiler.target import Target


def weights(rng, kind, shape, block, dtype):
    """The stored weights, their scales, and the matrix that they stand for."""
    if kind == "int4":
        numbers = rng.integers(-8, 8, shape)
        stored = array(packed(numbers), "uint8")
    else:
        stored = array(rng.integers(-128, 128, shape) if kind == "int8" else rng.standard_normal(shape) * 8, kind)
        numbers = stored.values
    block = (1,) * (len(shape) - np.size(block)) + tuple(np.atleast_1d(block))
    scales = normal(rng, [-(-length // size) for length, size in zip(shape, block, strict=True)], dtype, scale=1 / 16)
    return stored, scales, numbers * spread(scales.values, block, shape)


def linear(block):
    return lambda x, w, scales: dnn.linear(x, dnn.dequantize(w, scales, block, dtype=x.dtype))


def test_the_order_of_the_halves_of_a_byte(run):
    actual = run(lambda w, s: dnn.dequantize(w, s, 2), array([0x21, 0x8F], "uint8"), array([1, 10], "float32"))
    check(actual, np.array([1, 2, -10, -80]), "float32")


@pytest.mark.parametrize(
    ("kind", "shape", "block", "dtype"),
    [
        ("int4", (3, 5, 22), 3, "float16"),
        ("int8", (7, 9), (4, 1), "float64"),
        ("float8_e4m3fn", (2, 10, 12), (4, 8), "bfloat16"),
        ("float8_e5m2", (4, 6), 100, "float32"),
    ],
)
def test_alone(run, rng, kind, shape, block, dtype):
    w, scales, expected = weights(rng, kind, shape, block, dtype)
    check(run(lambda w, s: dnn.dequantize(w, s, block), w, scales), expected, dtype, floor=1e-3)


@pytest.mark.parametrize(
    ("kind", "rows", "shape", "block", "dtype", "scales_dtype"),
    [
        ("int4", 1, (10, 4224), 128, "bfloat16", "bfloat16"),
        ("int4", 2, (3, 48), 32, "float32", "float64"),
        ("int4", 13, (9, 1040), 16, "float16", "float16"),
        ("int8", 3, (6, 2064), 2064, "float32", "float16"),
        ("float8_e4m3fn", 1, (37, 512), (16, 128), "bfloat16", "float32"),
        ("float8_e5m2", 8, (4, 64), 64, "float32", "float32"),
        ("int4", 2, (5, 30), 6, "float32", "float32"),  # a generated reduction
        ("int8", 1, (5, 32), 16, "float64", "float64"),
        ("int4", 20, (24, 64), 32, "bfloat16", "bfloat16"),  # a matmul of weights that are written out
    ],
)
def test_in_a_product(run, rng, kind, rows, shape, block, dtype, scales_dtype):
    (w, scales, matrix), x = weights(rng, kind, shape, block, scales_dtype), normal(rng, (rows, shape[1]), dtype)
    check(run(linear(block), x, w, scales), x.values @ matrix.T, dtype)


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_either_side_transposed_or_not(run, rng, kind):
    (w, scales, matrix), x = weights(rng, kind, (32, 32), (16, 16), "float32"), normal(rng, (2, 3, 32), "float32")

    def products(x, w, scales):
        m = dnn.dequantize(w, scales, (16, 16))
        return [x @ m, x @ m.T, m @ x.mT, m.T @ x[0, 0], x[:, :, :16] @ m.reshape(16, 64), x @ m.T.T[None]]

    v, m = x.values, matrix
    expected = [v @ m, v @ m.T, m @ v.swapaxes(1, 2), m.T @ v[0, 0], v[:, :, :16] @ m.reshape(16, 64), v @ m]
    check(run(products, x, w, scales), expected, "float32")


def test_gradients(run, rng):
    w, scales, matrix = weights(rng, "int4", (6, 48), 32, "float32")
    x, dy = normal(rng, (3, 48), "float32"), normal(rng, (3, 6), "float32")
    actual = run(lambda dy, *xs: dnn.vjp(linear(32), *xs)[1](dy)[::2], dy, x, w, scales)
    terms = dy.values.T @ x.values * matrix / spread(scales.values, (1, 32), matrix.shape)
    check(actual, [dy.values @ matrix, np.add.reduceat(terms, [0, 32], 1)], "float32")


@pytest.mark.planning
@pytest.mark.parametrize("rows", [1, 4096])
def test_constant_weights_stay_quantized(rng, rows):
    w, scales = dnn.constant(np.ones((256, 256), np.uint8)), dnn.constant(np.ones((256, 4), np.float16))
    made = plan(lambda x: linear(128)(x, w, scales), array(np.ones((rows, 512)), "float16"))
    assert "ran once" not in made.explain()
    assert (len(made.steps), made.memory == 0) == ((1, True) if rows == 1 else (2, False))


@pytest.mark.planning
@pytest.mark.parametrize("gpu", ["a100", "h100", "b200"])
@pytest.mark.parametrize(("kind", "rows"), [("int4", 1), ("float8_e4m3fn", 16)])
def test_the_kernel_compiles(rng, gpu, kind, rows):
    w, scales, _ = weights(rng, kind, (8, 4096), 128, "bfloat16")
    (call,) = calls_of(linear(128), [normal(rng, (rows, 4096), "bfloat16"), w, scales], gpu)
    assert isinstance(call, KernelCall) and call.cubin(Target.resolve(gpu))


@pytest.mark.parametrize(
    ("kind", "block", "dtype"),
    [("int4", 128, "bfloat16"), ("int8", 1024, "float16"), ("float8_e4m3fn", (128, 128), "bfloat16")],
)
def test_many_rows_and_large_weights(run, rng, kind, block, dtype):
    (w, scales, matrix), x = weights(rng, kind, (1024, 1024), block, dtype), normal(rng, (40, 1024), dtype)
    check(run(linear(block), x, w, scales), x.values @ matrix.T, dtype)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w, s: dnn.dequantize(s, s, 1), TypeError, "weight must be int8, fp8, or uint8"),
        (lambda w, s: dnn.dequantize(w, w, 1), TypeError, "scales must be of a floating-point dtype"),
        (lambda w, s: dnn.dequantize(w, s, 4), ValueError, r"\(3, 16\) int4 weights .* need scales of \(3, 4\)"),
        (lambda w, s: dnn.dequantize(w, s, 0), ValueError, "positive sizes"),
        (lambda w, s: dnn.dequantize(w, s, (1, 1, 8)), ValueError, "positive sizes"),
        (lambda w, s: dnn.dequantize(w, s, 8, dtype="int8"), ValueError, "dtype must be one of"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        trace(call, [array(np.ones((3, 8)), "uint8"), array(np.ones((3, 2)), "float32")])
