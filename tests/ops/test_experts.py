"""grouped_mm on each of its routes, against float64."""

import numpy as np
import pytest
from support.rules.rules_products import grouped, grouped_outer
from support.running import array, check, fetch, interpret, normal, on_the_cpu, plan, trace

import cudnn_cy as dnn


def product(a, b, ends):
    return dnn.grouped_mm(a, b, offs=ends)


def operands(rng, rows, ends, dtype, depth=16, columns=24):
    matrices = array(rng.standard_normal((len(ends), depth, columns)) / depth**0.5, dtype, (0, 2, 1))
    return normal(rng, (rows, depth), dtype), matrices, array(ends, "int32")


@pytest.mark.parametrize(
    ("rows", "ends", "dtype"),
    [
        (5, [0, 2, 2, 4], "float16"),  # a reduction
        (70, [0, 1, 1, 41, 66], "bfloat16"),  # tiles
        (70, [0, 0, 0, 0, 70], "float32"),
        (37, [9, 18, 28, 37], "float64"),
        (9, [7], "float32"),
        (30, [0, 0], "float32"),
    ],
    ids=str,
)
def test_values_and_gradients(run, rng, rows, ends, dtype):
    def both(dy, *xs):
        y, pullback = dnn.vjp(product, *xs)
        return [y, *pullback(dy)[:2]]

    (a, b, offs), dy = operands(rng, rows, ends, dtype), normal(rng, (rows, 24), dtype)
    a.values[ends[-1] :] = dy.values[ends[-1] :] = np.nan  # what follows the last group is ignored
    expected = [grouped(a.values, b.values, ends), grouped(dy.values, b.values.swapaxes(1, 2), ends)]
    check(run(both, dy, a, b, offs), [*expected, grouped_outer(a.values, dy.values, ends)], dtype)


def test_the_reference_by_hand():
    a, b = np.array([[1.0], [2], [3], [4]]), np.array([[[10.0]], [[0]], [[100]]])
    assert grouped(a, b, [1, 1, 3]).ravel().tolist() == [10, 200, 300, 0]
    assert grouped_outer(a, a, [1, 1, 3]).ravel().tolist() == [1, 0, 13]


def test_the_other_forms(run, rng):
    ends = [3, 3, 20]
    a, b, _ = operands(rng, 21, ends, "float32")

    def forms(a, b, ends):
        outer, pullback = dnn.vjp(product, a.T, a[:, :5], ends)
        return [product(b.mT, a.T, ends), dnn.grouped_mm(b.mT, b), outer, *pullback(b[:, :, :5])[:2]]

    x, w = a.values, b.values
    expected = [grouped(x, w, ends).T, w.swapaxes(1, 2) @ w, grouped_outer(x, x[:, :5], ends)]
    expected += [grouped(x[:, :5], w[:, :, :5].swapaxes(1, 2), ends).T, grouped(x, w[:, :, :5], ends)]
    check(run(forms, a, b, array(ends, "int64")), expected, "float32")


@pytest.mark.parametrize("rows", [4, 40])
@pytest.mark.parametrize(("dtype", "result"), [("int8", "int32"), ("float8_e4m3fn", "float32")])
def test_bytes_give_their_accumulator(rng, run, rows, dtype, result):
    a, b = (array(rng.integers(-7, 8, shape), dtype) for shape in ((rows, 16), (2, 16, 16)))
    check(run(product, a, b, array([1, rows], "int32")), grouped(a.values, b.values, [1, rows]), result)


def test_quantized_experts(run, rng):
    a, w, scales = (
        normal(rng, (3, 32), "float32"),
        rng.integers(-128, 128, (4, 8, 32)),
        normal(rng, (4, 8, 2), "float32"),
    )
    actual = run(
        lambda a, w, s, ends: product(a, dnn.dequantize(w, s, 16).mT, ends),
        *(a, array(w, "int8"), scales, array([1, 1, 2, 3], "int32")),
    )
    check(actual, grouped(a.values, (w * scales.values.repeat(16, 2)).swapaxes(1, 2), [1, 1, 2, 3]), "float32")


def test_a_nan_stays_in_its_group(run, rng):
    a, b, ends = operands(rng, 60, [20, 45, 60], "float32")
    a.values[25, 3] = b.values[0, 1, 2] = np.nan
    actual = run(lambda a, b, ends: [product(a, b, ends), product(a.T, a, ends)], a, b, ends)
    check(actual, [grouped(a.values, b.values, ends.values), grouped_outer(a.values, a.values, ends.values)], "float32")


@pytest.mark.planning
def test_hundreds_of_groups(rng):
    ends = np.sort(rng.integers(0, 700, 300))
    a, b, offs = operands(rng, 700, ends, "float32", 2, 3)
    check(on_the_cpu(product, a, b, offs), grouped(a.values, b.values, ends), "float32")


LARGE = (300, [0, 130, 130, 131, 290], "bfloat16", 128, 136)


@pytest.mark.planning
@pytest.mark.since("9.18")
def test_many_rows_of_a_half_type_are_a_step_of_cudnn(rng):
    a, b, ends = arrays = operands(rng, *LARGE)
    assert [step.operations for step in plan(product, *arrays).steps if step.kind == "backend"] == [("expert_matmul",)]
    expected = grouped(a.values, b.values, ends.values)
    check(on_the_cpu(product, *arrays), expected, "bfloat16")
    erratum = dnn.errata.add("a test avoids it", "expert_matmul")
    try:
        assert "grouped_mm is not one step: a test avoids it" in plan(product, *arrays).explain()
        check(on_the_cpu(product, *arrays), expected, "bfloat16")
    finally:
        dnn.errata.remove(erratum)


@pytest.mark.gpu
@pytest.mark.since("9.18")
def test_one_plan_serves_any_offsets_and_passes_its_check(rng):
    a, b, ends = operands(rng, *LARGE)
    given = a.on_gpu(), b.on_gpu()
    made = dnn.fuse(product).compile(*given, ends.on_gpu())
    for cuts in (ends.values, [300] * 5, [0, 0, 0, 0, 300], [1, 2, 3, 4, 5]):
        check(fetch(made(*given, dnn.asarray(cuts, "int32"))), grouped(a.values, b.values, cuts), "bfloat16")
    assert "failed its check" not in made.explain()


@pytest.mark.parametrize("rows", [4, 40])
def test_bad_offsets_are_an_error(run, rng, rows):
    a, b, _ = operands(rng, rows, [0] * 3, "float32")
    for ends in ([-1, 2, 3], [3, 2, 4], [1, 2, rows + 1], [1, 2, 2**32 + 3]):
        with pytest.raises(IndexError, match="grouped_mm"):
            run(product, a, b, array(ends, "int64"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a, b, ends: dnn.grouped_mm(a, b), ValueError, "needs offs"),
        (lambda a, b, ends: product(a, b, ends[:1]), ValueError, r"offs must have the shape \(2,\)"),
        (lambda a, b, ends: product(a, b, ends.float()), TypeError, "offs must be of an integer dtype"),
        (lambda a, b, ends: product(a, b.mT, ends), ValueError, "the operands must be"),
        (lambda a, b, ends: product(a.half(), b, ends), TypeError, "the same dtype"),
        (lambda a, b, ends: product(b, b.mT, ends), ValueError, "and no offs"),
        (lambda a, b, ends: dnn.grouped_mm(a, b, offs=ends, bias=a), dnn.NotSupportedError, "add it to the result"),
    ],
)
def test_errors(rng, call, error, message):
    with pytest.raises(error, match=message):
        trace(call, operands(rng, 4, [1, 4], "float32"))


def test_no_elements(rng):
    a, b, ends = operands(rng, 0, [0, 0], "float32")
    actual = interpret(lambda a, b, ends: [product(a, b, ends), product(a.T, a, ends)], a, b, ends)
    check(actual, [np.zeros((0, 24)), np.zeros((2, 16, 16))], "float32")
