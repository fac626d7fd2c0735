"""Each family of functions against PyTorch in float64, over seeded random shapes, arguments, layouts and dtypes."""

import pytest
from support.calls.random_calls import FAMILIES, random_call
from support.peers.namesakes import agree
from support.running import array, check, execute, interpret, normal, on_the_cpu, trace

import cudnn_cy as dnn


def assert_agrees(run, name, seeds, slack=1):
    for seed in seeds:
        call, arrays, gradients = random_call(name, seed)
        print(f"seed {seed}: {[(x.shape, x.dtype) for x in arrays]}")
        agree(run, call, *arrays, gradients=gradients, slack=slack, floor=1)


@pytest.mark.parametrize("name", FAMILIES)
def test_values_and_gradients(name):
    assert_agrees(interpret, name, range(100))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", FAMILIES)
def test_values_and_gradients_on_the_gpu(name, seed):
    assert_agrees(execute, name, [seed], slack=4)  # a composed gradient rounds after each of its steps


# The call for CTC has no interpreter rule.
@pytest.mark.planning
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "ctc_loss"])
def test_the_planned_calls_compute_them(name):
    assert_agrees(on_the_cpu, name, range(4, 8))


@pytest.mark.planning
@pytest.mark.parametrize(
    "call",
    [lambda x: dnn.batch_norm(x, None, None, training=True), lambda x: dnn.local_response_norm(x, 3)],
    ids=["batch_norm", "local_response_norm"],
)
def test_float8_goes_around_the_fixed_function_calls(rng, call):
    x = normal(rng, (2, 4, 4, 4), "float8_e4m3fn")
    check(on_the_cpu(lambda x: [call(x)], x), interpret(call, x).values, x.dtype)


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda x, flag: dnn.scaled_dot_product_attention(x, x, x, is_causal=flag), "is_causal"),
        (lambda x, flag: dnn.dropout(x, training=flag), "training"),
        (lambda x, flag: dnn.batch_norm(x, None, None, training=flag), "training"),
        (lambda x, flag: dnn.max_pool2d(x, 2, ceil_mode=flag), "ceil_mode"),
        (lambda x, flag: dnn.avg_pool2d(x, 2, count_include_pad=flag), "count_include_pad"),
        (lambda x, flag: dnn.interpolate(x, 2, mode="bilinear", align_corners=flag), "align_corners"),
        (lambda x, flag: dnn.argmax(x, 1, flag), "keepdim"),
    ],
)
def test_an_array_is_no_flag(rng, call, argument):
    with pytest.raises(TypeError, match=f"{argument} must be True or False"):
        trace(call, [normal(rng, (2, 2, 3, 3)), array(False, "bool")])
