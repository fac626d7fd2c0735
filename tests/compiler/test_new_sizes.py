"""One graph in many sizes: through cuDNN's kernel cache, or with dynamic=True on steps that serve every size."""

import pickle
from functools import partial

import numpy as np
import pytest
from support.machine import calls_of
from support.running import Array, array, check, execute, interpret, normal, plan

import cudnn_cy as dnn
from cudnn_cy._compiler import preferences, sharing, versions


def with_gradients(function):
    def both(*operands):
        y, pullback = dnn.vjp(function, *operands)
        return y, *pullback(dnn.cos(y))

    return both


def attention(x, w, bias):
    heads = (x + bias).reshape(*x.shape[:2], -1, 16).transpose(1, 2)
    return dnn.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


# Each takes a batch of sequences, a square matrix and a vector.
SHARED = {
    "matmul": lambda x, w, bias: dnn.gelu(dnn.linear(x, w, bias)) + x,
    "linear": lambda x, w, bias: dnn.relu(dnn.linear(x, w, bias)),
    "gaps": lambda x, w, bias: dnn.sigmoid(dnn.linear(x[..., :32], w[:, :32])) * x,
    "layer_norm": lambda x, w, bias: dnn.layer_norm(x, x.shape[-1:], bias, bias),
    "rms_norm": lambda x, w, bias: dnn.rms_norm(x, x.shape[-1:], bias),
}
WORK = {
    **SHARED,
    "pointwise": lambda x, w, bias: dnn.gelu(x + bias) / x.shape[1],
    "convolution": lambda x, w, bias: dnn.gelu(dnn.conv1d(x.mT, w[:, :, None], bias)),
    "transposed": lambda x, w, bias: dnn.tanh(dnn.conv_transpose1d(x.mT, w[:, :, None], bias, stride=2)),
    "batched": lambda x, w, bias: dnn.tanh(x @ x.mT),
    "batch_norm": lambda x, w, bias: dnn.silu(dnn.batch_norm(x.mT, None, None, bias, bias, training=True)),
    "instance_norm": lambda x, w, bias: dnn.instance_norm(x.mT, weight=bias, bias=bias),
    "attention": attention,
}


def operands(batch, length, width=64):
    rng = np.random.default_rng(length)
    return [normal(rng, shape, "float16", scale=0.3) for shape in ((batch, length, width), (width, width), (width,))]


def agrees(function, arrays):
    expected = [y.values for y in interpret(function, *arrays)]
    check(execute(function, *arrays), expected, "float16", tolerance=0.01)


@pytest.mark.gpu
@pytest.mark.skipif(not versions.has(versions.KERNEL_CACHE), reason="needs cuDNN's kernel cache")
@pytest.mark.parametrize("name", ["matmul", "layer_norm", "rms_norm"])
def test_the_kernel_cache_is_used(name, monkeypatch):
    monkeypatch.setenv("CUDNN_CY_CACHE_DIR", "off")
    real, caches = sharing.kernel_cache, []
    monkeypatch.setattr(sharing, "kernel_cache", lambda *key: caches.append(real(*key)) or caches[-1])
    for length in range(300, 304):
        dnn.fuse(SHARED[name]).compile(*(x.spec() for x in operands(3, length, 320)))
    assert len(caches) == 4 > len(set(map(id, caches)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("length", [1024, 1032, 4096])
def test_a_large_rms_norm(dtype, length):
    rng = np.random.default_rng(0)
    for rows in (1024, 1501, 1027, 9):
        x, weight = normal(rng, (rows, length), dtype), normal(rng, (length,), dtype)
        y = dnn.rms_norm(x.on_gpu(), (length,), weight.on_gpu(), 1e-5)
        expected = x.values / np.sqrt(np.mean(x.values**2, -1, keepdims=True) + 1e-5) * weight.values
        check(Array(y.numpy(), dtype), expected, dtype)


@pytest.mark.gpu
def test_it_gets_the_configuration_that_is_measured_to_be_fastest(monkeypatch):
    monkeypatch.setenv("CUDNN_CY_CACHE_DIR", "off")
    dnn.cache.clear(disk=False)
    arrays = [Array(np.zeros(shape), "float16") for shape in ((16384, 4096), (4096,))]
    (call,) = calls_of(lambda x, weight: dnn.rms_norm(x, (4096,), weight, 1e-5), arrays, target=None)
    if (dnn.bindings.get_version() // 100, call.choice.target.capability) != (919, (9, 0)):
        pytest.skip("it is measured for cuDNN 9.19 at compute capability 9.0")
    assert (call.choice.candidate.index, call.choice.candidate.knobs) == preferences._FASTEST_RMS_NORM


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHARED)
def test_the_kernel_cache(name):
    for sizes in ((1, 8), (1, 13), (1, 1), (2, 100), (3, 700), (2, 9), (1, 13, 48), (1, 13, 256), (5, 7, 256)):
        arrays = operands(*sizes)
        check(execute(SHARED[name], *arrays), interpret(SHARED[name], *arrays).values, "float16")


UNARY = "abs neg ceil floor exp cos sin erf relu leaky_relu elu gelu silu softplus sigmoid tanh logical_not sign"
BINARY = "add sub mul div maximum minimum atan2 gt le ne logical_and relu_backward gelu_backward"
FORMS = {
    UNARY: lambda f, y, x: (f(y), f(x) * y),
    BINARY: lambda f, y, x: (f(y, x), f(x, y)),
    "log sqrt rsqrt": lambda f, y, x: (f(y * y + 1), f(x.abs() + 1) * y),
}
# Between them, every role of an operation is in memory, and every kind of operand and result.
EPILOGUES = {name: partial(form, getattr(dnn, name)) for names, form in FORMS.items() for name in names.split()}
EPILOGUES |= {
    "where": lambda y, x: (dnn.where(y > 0, x, y),),
    "product": lambda y, x: (y, dnn.exp(y) * x),
    "rows": lambda y, x: (dnn.exp(y) * x[..., :1],),
    "columns": lambda y, x: (dnn.exp(y) * x[0, 0],),
    "element": lambda y, x: (dnn.exp(y) * x[0, 0, 0],),
    "casts": lambda y, x: (dnn.cast(y * x, "float32"), dnn.cast(y * 16, "int8"), dnn.cast(y + x, "bfloat16")),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", EPILOGUES)
def test_the_kernel_cache_with_every_epilogue(name):
    def function(x, w, other):
        return [*EPILOGUES[name](dnn.linear(x, w), other)]

    rng = np.random.default_rng(0)
    for shape in ((2, 40, 64), (3, 57, 64), (2, 33, 64), (3, 60, 32)):
        # The products are exact, so that no comparison or rounding can fall either way.
        x, w, other = (array(rng.integers(-2, 3, s) / 4, "float16") for s in (shape, shape[-1:] * 2, shape))
        other.values[other.values == 0] = 0.75
        expected = interpret(function, x, w, other)
        check(execute(function, x, w, other), [y.values for y in expected], [y.dtype for y in expected])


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


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "attention", "linear"])
def test_what_the_kernel_cache_would_get_wrong(name):
    for sizes in ((2, 10), (2, 12), (4, 89), (3, 90)):
        agrees(with_gradients(WORK[name]), operands(*sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("name", WORK)
def test_dynamic(name):
    with dnn.options(dynamic=True):
        for sizes in ((2, 40), (3, 57), (5, 128), (1, 33)):
            agrees(with_gradients(WORK[name]), operands(*sizes))


PLANNED = {
    **WORK,
    "large_instance_norm": lambda x, w, bias: dnn.instance_norm(x.mT[..., None].expand(-1, -1, -1, 1024) * bias[0]),
    "fill": lambda x, w, bias: x * dnn.pad(x.long(), (1, 0), value=x.shape[1])[..., :-1].half(),
}


@pytest.mark.planning
@pytest.mark.parametrize("name", PLANNED)
def test_dynamic_needs_no_new_kernel(name):
    def compiled(sizes, dynamic):
        """The generic kernels' sources, and the operations of the steps that cuDNN compiles."""
        calls = calls_of(with_gradients(PLANNED[name]), operands(*sizes), dynamic=dynamic)
        sources = {call.source for call in calls if call.kind == "generic"}
        return sources, {call.operations for call in calls if call.kind == "backend" and call.is_slow_to_build}

    cached = {(name,), ("attention_backward",)} if name in ("layer_norm", "rms_norm", "attention") else set()
    cached.add(("matmul",))  # it has a precompiled engine only on a GPU
    sources, operations = compiled((3, 57), True)
    assert sources == compiled((2, 40), True)[0]
    assert operations <= cached
    assert compiled((3, 57), False)[1] - cached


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
