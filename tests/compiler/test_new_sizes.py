"""One graph in many sizes."""

import pickle

import numpy as np
import pytest
from support.running import array, calls_of, check, execute, interpret, normal, plan

import cudnn_cy as dnn


def with_gradients(function):
    def both(*operands):
        y, pullback = dnn.vjp(function, *operands)
        return y, *pullback(dnn.cos(y))

    return both


def attention(x, w, bias):
    heads = (x + bias).reshape(*x.shape[:2], -1, 16).transpose(1, 2)
    return dnn.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


# Each takes a batch of sequences, a square matrix and a vector.
WORK = {
    "matmul": lambda x, w, bias: dnn.gelu(dnn.linear(x, w, bias)) + x,
    "linear": lambda x, w, bias: dnn.relu(dnn.linear(x, w, bias)),
    "gaps": lambda x, w, bias: dnn.sigmoid(dnn.linear(x[..., :32], w[:, :32])) * x,
    "layer_norm": lambda x, w, bias: dnn.layer_norm(x, x.shape[-1:], bias, bias),
    "rms_norm": lambda x, w, bias: dnn.rms_norm(x, x.shape[-1:], bias),
    "pointwise": lambda x, w, bias: dnn.gelu(x + bias) / x.shape[1],
    "convolution": lambda x, w, bias: dnn.gelu(dnn.conv1d(x.mT, w[:, :, None], bias)),
    "transposed": lambda x, w, bias: dnn.tanh(dnn.conv_transpose1d(x.mT, w[:, :, None], bias, stride=2)),
    "batched": lambda x, w, bias: dnn.tanh(x @ x.mT / 8),
    "batch_norm": lambda x, w, bias: dnn.silu(dnn.batch_norm(x.mT, None, None, bias, bias, training=True)),
    "instance_norm": lambda x, w, bias: dnn.instance_norm(x.mT, weight=bias, bias=bias),
    "attention": attention,
}


def operands(batch, length, width=64):
    rng = np.random.default_rng(length)
    return [normal(rng, shape, "float16", scale=0.3) for shape in ((batch, length, width), (width, width), (width,))]


@pytest.mark.parametrize("name", WORK)
def test_each_size_is_right(run, name):
    function = with_gradients(WORK[name])
    for sizes in ((2, 10), (1, 1), (3, 57), (2, 9, 48)):
        arrays = operands(*sizes)
        if sizes[1] > 1 or not name.endswith(("batch_norm", "instance_norm")):
            check(run(function, *arrays), [y.values for y in interpret(function, *arrays)], "float16", tolerance=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8", "float8_e4m3fn"])
def test_products_of_other_types(dtype, dynamic):
    def function(x, w):
        return dnn.cast(dnn.relu(dnn.linear(x, w) * 0.25), "float16")

    rng = np.random.default_rng(0)
    for rows in (80, 171, 66):
        x, w = (array(rng.integers(-2, 3, shape), dtype) for shape in ((rows, 64), (32, 64)))
        with dnn.options(allow_tf32=True, dynamic=dynamic):
            check(execute(function, x, w), np.maximum(x.values.astype(float) @ w.values.T / 4, 0), "float16")


@pytest.mark.planning
@pytest.mark.parametrize("name", sorted(set(WORK) - {"attention"}))
def test_a_new_size_needs_no_new_kernel(name):
    def sources(*sizes):
        calls = calls_of(with_gradients(WORK[name]), operands(*sizes))
        assert not any(call.engine_kind in ("generic fusion", "specialized runtime") for call in calls)
        return {call.source for call in calls if call.kind == "generic"}

    assert sources(3, 57) == sources(3, 59) == sources(4, 41)


@pytest.mark.planning
def test_dynamic_still_fuses_what_would_compile_alone():
    x, w = (dnn.Spec(shape, "int8", layout="channels_last") for shape in ((2, 32, 8, 8), (32, 32, 3, 3)))
    block = dnn.fuse(lambda x, w: dnn.cast(dnn.relu(dnn.conv2d(x, w) * 0.01), "int8"), dynamic=True)
    assert len(block.compile(x, w, target="h100").steps) == 1


@pytest.mark.planning
def test_dynamic_holds_for_the_whole_graph_and_its_pickle():
    inner = dnn.fuse(dnn.erf, dynamic=True)
    planned = plan(lambda x: inner(x) * x, operands(2, 8)[0])
    for each in (planned, pickle.loads(pickle.dumps(planned))):
        assert [step.kind for step in each.steps] == ["generic"]
