"""A step that a rewrite has made gives way to another route if a library refuses it, as any other step does."""

import numpy as np
import pytest
from support import reference
from support.running import array, check, interpret, normal

import cudnn_cy as dnn


@pytest.fixture
def refuse():
    added = []
    yield lambda *operations, **conditions: added.append(dnn.errata.add("it is wrong", operations, **conditions))
    for erratum in added:
        dnn.errata.remove(erratum)


def test_packed_groups_with_a_wider_result_and_uneven_padding(run, rng):
    shape, how = (8, 170, 13, 13), {"padding": ((6, 1), (2, 1)), "dilation": (1, 2), "groups": 17}
    w, dy = (normal(rng, each, "float16", "channels_last") for each in ((102, 10, 3, 3), (8, 102, 18, 12)))
    dx = run(lambda w, dy: dnn.conv_backward_data(shape, w, dy, **how, out_dtype="float32"), w, dy)
    check(dx, reference.conv_backward_data(shape, w.values, dy.values, **how), "float32")


@pytest.mark.parametrize(("channels", "groups"), [(20, 1), (96, 32)], ids=["padded channels", "packed groups"])
def test_convolutions(run, rng, refuse, channels, groups):
    refuse("conv", dtypes="float16")
    x = normal(rng, (8, channels, 24, 24), "float16", "channels_last")
    w = normal(rng, (channels, channels // groups, 3, 3), "float16", scale=0.1)

    def thrice(conv):
        return lambda x, w: conv(conv(conv(x, w, groups=groups), w, groups=groups), w, groups=groups)

    check(run(thrice(dnn.conv2d), x, w), thrice(reference.conv)(x.values, w.values), "float16", tolerance=3e-3)


def test_merged_linear_layers(run, rng, refuse):
    refuse("matmul")
    x, weights = normal(rng, (8, 32), "float32"), rng.standard_normal((3, 16, 32)).astype(np.float32)
    constants = list(map(dnn.constant, weights))
    check(run(lambda x: [dnn.linear(x, w) for w in constants], x), [x.values @ w.T for w in weights], "float32")


def test_a_matmul_whose_operand_is_repeated(run, rng, refuse):
    refuse("matmul", dtypes="float16")
    a, b = (normal(rng, shape, "float16") for shape in ((2, 3, 40, 16), (1, 3, 16, 24)))
    check(run(dnn.matmul, a, b), a.values @ b.values, "float16")


@pytest.mark.parametrize("features", [20, 32])
def test_causal_attention_with_an_additive_mask_of_the_keys(run, rng, refuse, features):
    if features % 8 == 0:  # cuDNN refuses the others by itself
        refuse("attention", "attention_backward")
    q, k, v = (normal(rng, (2, 2, 24, features), "bfloat16") for _ in range(3))
    mask = array(rng.standard_normal((2, 1, 1, 24)), "bfloat16")

    def function(q, k, v, mask):
        y, pullback = dnn.vjp(lambda *xs: dnn.scaled_dot_product_attention(*xs, mask, is_causal=True), q, k, v)
        return [y, *pullback(v)]

    expected = [y.values for y in interpret(function, q, k, v, mask)]
    check(run(function, q, k, v, mask), expected, "bfloat16", tolerance=3e-2)
