"""Matrix products, against float64."""

import numpy as np
import pytest
from support.running import FLOATS, array, check, fetch, normal

import cudnn_cy as dnn


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shapes", [((32, 64), (64, 16)), ((3, 5, 7), (3, 7, 9))], ids=str)
def test_types(run, rng, shapes, dtype):
    a, b = (normal(rng, shape, dtype) for shape in shapes)
    check(run(dnn.matmul, a, b), a.values @ b.values, dtype)


@pytest.mark.parametrize(
    "shapes",
    [
        ((7,), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 3, 7), (7,)),
        ((2, 1, 3, 4), (5, 4, 6)),
        ((2, 1, 2, 1, 2, 1, 3, 4), (3, 2, 2, 1, 2, 4, 2)),
        ((5, 1), (1, 6)),
        ((3, 0), (0, 4)),
        ((0, 3), (3, 4)),
    ],
    ids=str,
)
def test_vectors_and_batches(run, rng, shapes):
    a, b = (normal(rng, shape, "float32") for shape in shapes)
    check(run(lambda a, b: a @ b, a, b), a.values @ b.values, "float32")


def test_transposed_operands(run, rng):
    a, b = normal(rng, (2, 24, 8), "float16"), array(rng.standard_normal((2, 24, 16)), "float16", (2, 0, 1))
    check(run(lambda a, b: a.mT @ b, a, b), a.values.swapaxes(1, 2) @ b.values, "float16")


@pytest.mark.parametrize(
    ("shape", "dtype"), [((4, 32), "bfloat16"), ((2, 5, 16), "float16"), ((7,), "float32"), ((2, 3, 2, 5), "float64")]
)
def test_linear(run, rng, shape, dtype):
    x, w, bias = (normal(rng, each, dtype) for each in [shape, (24, shape[-1]), 24])
    check(run(dnn.linear, x, w, bias), x.values @ w.values.T + bias.values, dtype)


def test_half_accumulates_in_float32(run, rng):
    a, b = array(rng.random((8, 8192)), "float16"), array(rng.random((8192, 8)), "float16")
    actual = run(lambda a, b: [a @ b, dnn.matmul(a, b, out_dtype="float32")], a, b)
    check(actual[0], a.values @ b.values, "float16", tolerance=1e-3)
    check(actual[1], a.values @ b.values, "float32", tolerance=1e-4)


def test_int8_is_exact(run, rng):
    x, w = (array(rng.integers(-128, 128, shape), "int8") for shape in [(32, 64), (16, 64)])
    check(run(dnn.linear, x, w), x.values.astype(int) @ w.values.T, "int32")


@pytest.mark.parametrize("shapes", [((32, 64), (64, 16)), ((5, 7), (7, 3))], ids=str)
def test_fp8_gives_float32(run, rng, shapes):
    a, b = (normal(rng, shape, "float8_e4m3fn") for shape in shapes)
    # The tensor cores keep fewer bits of a sum of fp8 products than float32 has.
    check(run(dnn.matmul, a, b), a.values @ b.values, "float32", tolerance=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("beta", [0.0, -1.5])
def test_blending_into_out(rng, dtype, beta):
    a, b = normal(rng, (8, 16), dtype), normal(rng, (16, 24), dtype)
    before = normal(rng, (8, 24), dtype, scale=1 if beta else np.nan)
    out = before.on_gpu()
    assert dnn.matmul(a.on_gpu(), b.on_gpu(), alpha=0.5, beta=beta, out=out) is out
    check(fetch(out), a.values @ b.values / 2 + (beta * before.values if beta else 0), dtype)


def test_selecting_rows_of_a_widened_product(run, rng):
    a, b = normal(rng, (2, 4, 20, 64), "float16"), normal(rng, (2, 4, 64, 6), "float16")
    rows = array(np.arange(20)[:, None] < 8, "bool")
    actual = run(lambda a, b, rows: dnn.where(rows, (a @ b).to("float32"), 0), a, b, rows)
    check(actual, np.where(rows.values, a.values @ b.values, 0), "float32", tolerance=2e-3)
