"""Inputs at which a route could lose its digits, its value or its time."""

import math

import numpy as np
import pytest
from support import reference
from support.running import Array, array, check, execute, interpret, normal, plan

import cudnn_cy as dnn
from cudnn_cy import layers
from cudnn_cy._compiler.cudnn import recurrent
from cudnn_cy._ir import attention


def with_gradients(function, count=None):
    def both(*xs):
        y, pullback = dnn.vjp(lambda *varying: function(*varying, *xs[len(varying) :]), *xs[:count])
        return [y, *pullback(dnn.cos(y * 3))]

    return both


def agrees(run, function, *arrays, **limits):
    expected = interpret(function, *arrays)
    check(run(function, *arrays), [y.values for y in expected], [y.dtype for y in expected], **limits)


def planned(function, *shapes, dtype="float32"):
    return dnn.fuse(function).compile(*(dnn.Spec(shape, dtype) for shape in shapes), target="h100")


@pytest.mark.parametrize("name", ["sin", "cos", "tan", "log"])
def test_a_function_keeps_the_digits_of_any_argument(run, name):
    x = array([1e-7, 1 + 2**-20, math.pi, math.pi / 2, 1e12, 1e20], "float32")
    np.testing.assert_allclose(run(getattr(dnn, name), x).values, getattr(np, name)(x.values), rtol=6e-7)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_number_is_compared_in_the_array_s_type(run, dtype):
    results = run(lambda x: [x == 0.1, x <= 0.1, x >= 0.1, x != 0.1], array([0.1], dtype))
    assert [y.values.item() for y in results] == [True, True, True, False]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_so_is_a_value_that_was_never_stored(run, dtype):
    results = run(lambda x: [dnn.masked_fill(x, x > 0, 0.1) == 0.1, dnn.clamp(x, max=0.1) <= 0.1], array([2], dtype))
    assert [y.values.item() for y in results] == [True, True]


@pytest.mark.gpu
def test_so_is_a_float_argument():
    assert dnn.fuse(lambda x, limit: x == limit)(np.float16([0.1, 0.2]), 0.1).tolist() == [True, False]


@pytest.mark.gpu
def test_the_gradient_of_a_grouped_transposed_filter_is_exact(rng):
    x, w, dy = (
        array(rng.integers(-2, 3, s), "float32") for s in ((1, 32, 224, 224), (32, 17, 3, 3), (1, 68, 224, 222))
    )
    (dw,) = execute(
        lambda x, w, dy: dnn.vjp(lambda w: dnn.conv_transpose2d(x, w, padding=(1, 2), groups=4), w)[1](dy), x, w, dy
    )
    expected = reference.conv_backward_filter(dy.values, w.shape, x.values, padding=(1, 2), groups=4)
    assert np.array_equal(dw.values, expected)


@pytest.mark.parametrize("lowest", [-200, -math.inf])
def test_ctc_takes_any_log_probability(run, lowest):
    y = run(
        lambda x, labels: dnn.ctc_loss(x, labels, (1,), (1,)), array([[[0, lowest]]], "float32"), array([[1]], "int64")
    )
    assert y.values == -lowest


@pytest.mark.parametrize(("frames", "length", "spread"), [(60, 9, 20), (700, 300, 1)])
def test_ctc_of_sharp_or_long_sequences(run, rng, frames, length, spread):
    x = array(reference.log_softmax(rng.standard_normal((frames, 2, 7)) * spread, 2), "float32")
    labels = array(rng.integers(1, 7, (2, length)), "int64")

    def loss(x, labels):
        y, pullback = dnn.vjp(lambda x: dnn.ctc_loss(x, labels, (frames, frames - 5), (length, 4), reduction="none"), x)
        return [y, *pullback(1.0)]

    agrees(run, loss, x, labels)
    assert len(plan(loss, x, labels).steps) < 10


OUT_OF_RANGE = {
    "one_hot": lambda x, labels: dnn.one_hot(labels, 3),
    "nll_loss": dnn.nll_loss,
    "cross_entropy": lambda x, labels: dnn.vjp(lambda x: dnn.cross_entropy(x, labels), x)[1](1.0)[0],
    "ctc_loss": lambda x, labels: dnn.ctc_loss(x, labels, 4, 2),
}


@pytest.mark.parametrize("label", [3, -1, 2**40])
@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_is_an_error(run, rng, name, label):
    x = normal(rng, (4, 3), "float32")
    with pytest.raises(IndexError, match=name):
        run(OUT_OF_RANGE[name], x, array([1, label, 1, 2], "int64"))
    assert np.isfinite(run(OUT_OF_RANGE[name], x, array([1, 2, 1, 2], "int64")).values).all()


def test_but_not_one_that_only_padding_would_read(run):
    y = run(lambda labels: dnn.pad(dnn.one_hot(labels - 1, 2), (0, 0, 1, 1)), array([1, 2], "int64"))
    assert y.values.tolist() == [[0, 0], [1, 0], [0, 1], [0, 0]]


@pytest.mark.gpu
def test_a_later_call_reports_it_once():
    labels = dnn.asarray([5])
    dnn.one_hot(labels, 3)
    dnn._core.driver.synchronize()
    with pytest.raises(IndexError, match="one_hot"):
        dnn.neg(labels)
    assert dnn.neg(labels).tolist() == [-5]


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("dtype", "hidden"), [("bfloat16", -3.38e38), ("bfloat16", -1e30), ("float32", -1e9)])
def test_a_finite_mask_that_hides_a_row(rng, dtype, hidden, is_causal):
    """In float32 the mask absorbs the scores. The reference gets one that does so in float64."""
    mask = rng.standard_normal((2, 1, 384, 384))
    mask[0, :, 5::7], mask[1, :, :, :100] = hidden, hidden
    heads = [normal(rng, (2, 4, 384, 64), "bfloat16") for _ in range(3)]
    function = with_gradients(lambda *xs: dnn.scaled_dot_product_attention(*xs, is_causal=is_causal), 3)
    unfused = with_gradients(lambda q, k, v, m: dnn.softmax(q @ k.mT / 8 + m, 3) @ v, 3)
    absorbing = np.where(
        np.tri(384, dtype=bool) | (not is_causal), np.where(mask == hidden, -1e30, array(mask, dtype).values), -np.inf
    )
    expected = interpret(unfused, *heads, Array(absorbing, "bfloat16"))
    check(execute(function, *heads, array(mask, dtype)), [y.values for y in expected], "bfloat16", tolerance=4e-2)


@pytest.mark.parametrize("how", [{}, {"is_causal": True}, {"window": (9, 3)}, {"enable_gqa": True}], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_unfused_attention_in_blocks(run, rng, dtype, how, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 1000)
    q, mask = normal(rng, (2, 4, 30, 12), dtype), normal(rng, (1, 4, 30, 40), dtype)
    k, v = (normal(rng, (2, 2 if "enable_gqa" in how else 4, 40, 12), dtype) for _ in range(2))
    function = with_gradients(lambda *xs: dnn.scaled_dot_product_attention(*xs, **how))
    agrees(run, function, q, k, v, mask, tolerance=1e-2 if dtype == "float16" else 1e-10)


@pytest.mark.planning
@pytest.mark.parametrize(("length", "dtype"), [(16384, "bfloat16"), (8192, "float32")])
def test_it_holds_few_scores_at_a_time(length, dtype):
    shapes, causal = [(1, 8, length, 512)] * 3, lambda *xs: dnn.scaled_dot_product_attention(*xs, is_causal=True)
    operand = math.prod(shapes[0]) * 4
    assert planned(causal, *shapes, dtype=dtype).memory <= (256 << 20) + operand // 2
    assert planned(with_gradients(causal), *shapes, dtype=dtype).memory <= (256 << 20) + 5 * operand
    dropping = planned(lambda *xs: dnn.scaled_dot_product_attention(*xs, dropout_p=0.1), *shapes, dtype=dtype)
    assert dropping.memory <= (256 << 20) + operand // 2


@pytest.mark.parametrize("lengths", [None, (11, 4, 7)])
@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_a_long_sequence_in_pieces(run, rng, kind, lengths, monkeypatch):
    monkeypatch.setattr(recurrent, "most_steps", lambda network, shape: 4)
    layer = kind(5, 6, num_layers=2, bidirectional=True, dtype="float64")
    names, weights = zip(
        *((name, normal(rng, w.shape, scale=0.4)) for name, w in layer.named_parameters()), strict=True
    )

    def function(x, *ws):
        y, states = layer._with(
            x, dict(zip(names, ws, strict=True)), kwargs={"lengths": lengths}, buffers={}, mode=True
        )
        return y + (states[1] if kind is layers.LSTM else states).sum(0).reshape(3, 6).mean(1, keepdim=True)

    def traced(*xs):
        with xs[0].trace.active():
            return with_gradients(function)(*xs)

    agrees(run, traced, normal(rng, (11, 3, 5)), *weights)


@pytest.mark.planning
def test_65536_steps_are_a_few_calls():
    assert len(layers.LSTM(8, 8, num_layers=3).compile(dnn.Spec((65536, 2, 8), "float32"), target="h100").steps) < 40


def writes(x):
    y = x * 0
    for row in range(len(x)):
        y[row] = x[row] * row
    return y


def recurrence(x):
    y = x.clone()
    for row in range(1, len(x)):
        y[row] = y[row] + dnn.tanh(y[row - 1])
    return y


def scattered(x):
    y = x.clone()
    for row in range(len(x) - 1):
        y[row : row + 2, row % 5 : 6] = x[row, :1] + row
    y[1, 1] = 7
    return y


def slices(x):
    return dnn.stack([dnn.sin(x[row : row + 2].sum(0)) for row in range(len(x))])


@pytest.mark.parametrize("function", [writes, recurrence, scattered, slices])
def test_many_writes_and_slices(run, rng, function):
    agrees(run, with_gradients(function), normal(rng, (12, 8)))


@pytest.mark.planning
@pytest.mark.parametrize("function", [writes, recurrence, slices])
def test_they_pass_over_the_whole_array_only_a_few_times(function):
    steps = planned(with_gradients(function), (300, 64)).steps
    assert sum("[300,64]" in name for step in steps for name in step.outputs) <= 6
