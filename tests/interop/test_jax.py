"""Our functions within jit, grad, vmap and scan. Without a GPU, the interpreter runs in place of the custom call."""

import numpy as np
import pytest
from support import interpreter

import cudnn_cy as dnn

jax = pytest.importorskip("jax")
jnp = jax.numpy


def interpreted(staged, inputs, floats):
    from cudnn_cy.interop.jax import _calls

    dtypes = [*map(_calls._dtype, (*staged.program.inputs, *staged.program.outputs))]
    program = _calls.in_types(staged, dtypes).program

    def run(*arrays):
        arrays = [
            np.asarray(x, interpreter.carrier(value.dtype)) for x, value in zip(arrays, program.inputs, strict=True)
        ]
        known = dict(zip((*program.inputs, *program.scalars), (*arrays, *floats), strict=True))
        pairs = zip(interpreter.evaluate(program.outputs, known), program.outputs, strict=True)
        return [np.asarray(found, jnp.dtype(y.dtype)) for found, y in pairs]

    types = [jax.ShapeDtypeStruct(y.shape, jnp.dtype(y.dtype)) for y in program.outputs]
    return jax.pure_callback(run, types, *inputs, vmap_method="sequential")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def normal(request, monkeypatch):
    from cudnn_cy.interop.jax import _calls

    if request.param == "cpu":
        monkeypatch.setattr(_calls, "launch", interpreted)
    rng = np.random.default_rng(0)
    jax.clear_caches()
    with jax.default_device(jax.devices(request.param)[0]), jax.default_matmul_precision("highest"):
        yield lambda *shapes: [jnp.asarray(rng.standard_normal(shape) / 2, "float32") for shape in shapes]


@dnn.fuse
def ours(x, w, b, gain=1.5):
    return dnn.silu(dnn.conv2d(x, w, b, padding=1)) * gain


def twin(x, w, b, gain=1.5):
    return jax.nn.silu(jax.lax.conv(x, w, (1, 1), "SAME") + b[:, None, None]) * gain


def assert_close(actual, expected):
    for found, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found, wanted, atol=2e-5 * float(abs(wanted).max()))


def summed(f):
    return lambda *xs: jnp.sin(f(*xs)).sum()


TRANSFORMATIONS = {
    "jit": lambda f, x, w, b: jax.jit(f)(x[0], w, b),
    "a traced float": lambda f, x, w, b: jax.jit(f)(x[0], w, b, 0.25),
    "grad": lambda f, x, w, b: jax.grad(summed(f), (0, 1, 2))(x[0], w, b),
    "closed-over tracers": lambda f, x, w, b: jax.jit(jax.grad(lambda w: summed(f)(x[0], w, b)))(w),
    "vmap of grad": lambda f, x, w, b: jax.jit(jax.vmap(jax.grad(summed(f), 1), (0, None, None)))(x, w, b),
    "grad of vmap": lambda f, x, w, b: jax.grad(summed(jax.vmap(f, (1, None, None))), 2)(x, w, b),
    "scan": lambda f, x, w, b: jax.jit(
        jax.value_and_grad(lambda w: jax.lax.scan(lambda h, each: (f(h + each, w, b), None), x[0], x)[0].sum())
    )(w),
    "checkpoint": lambda f, x, w, b: jax.jit(jax.grad(summed(jax.checkpoint(f)), 1))(x[0], w, b),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_transformation(normal, name):
    arrays = normal((3, 2, 4, 6, 6), (4, 4, 3, 3), (4,))
    assert_close(*(TRANSFORMATIONS[name](f, *arrays) for f in (ours, twin)))


def test_a_tracer_in_a_closure_is_not_kept(normal):
    x, w = normal((3, 4), (5, 4))
    state = {"w": w}
    layer = dnn.fuse(lambda x: x @ state["w"].T)

    def loss(w):
        state["w"] = w
        return layer(x).sum()

    for _ in range(2):
        assert_close(jax.jit(jax.grad(loss))(w), jnp.broadcast_to(x.sum(0), w.shape))


def test_integers_have_the_width_that_jax_allows(normal):
    (x,) = normal((3, 9))
    labels = jnp.array([1, 0, 8])
    assert_close(jax.jit(lambda x: dnn.argmax(x, 1))(x), x.argmax(1))
    assert_close(jax.grad(lambda x: dnn.topk(x, 1)[0].sum())(x), jax.grad(lambda x: x.max(1).sum())(x))
    plain = jax.grad(lambda x: -jax.nn.log_softmax(x)[jnp.arange(3), labels].mean())(x)
    assert_close(jax.jit(jax.grad(dnn.cross_entropy))(x, labels), plain)


def test_a_network_trains_as_its_twin_does(normal):
    x, target, *start = normal((8, 4, 6, 6), (8, 3), (8, 4, 3, 3), (8,), (8, 8, 3, 3), (8,), (8, 3))

    def trained(block):
        def loss(p):
            return jnp.square(block(block(x, *p[:2]), *p[2:4]).mean((2, 3)) @ p[4] - target).mean()

        step, p = jax.jit(lambda p: jax.tree.map(lambda w, dw: w - 0.002 * dw, p, jax.grad(loss)(p))), start
        for _ in range(10):
            p = step(p)
        assert jax.jit(loss)(p) < jax.jit(loss)(start) / 2
        return p

    assert_close(trained(ours), trained(twin))


def test_shard_map_sums_the_gradient_of_a_shared_weight_once(normal):
    x, w = normal((4, 3), (3,))
    mesh = jax.sharding.Mesh(jax.devices(x.device.platform)[:2], "batch")

    def gradients(multiply):
        sharded = jax.shard_map(multiply, mesh=mesh, in_specs=(jax.P("batch"), jax.P()), out_specs=jax.P("batch"))
        return jax.jit(jax.grad(summed(sharded), (0, 1)))(x, w)

    assert_close(gradients(dnn.mul), gradients(jnp.multiply))


def test_what_is_not_pure_is_refused(normal):
    (x,) = normal((4,))
    with pytest.raises(ValueError, match=r"jax\.random"):
        jax.jit(dnn.dropout)(x)
    with pytest.raises(ValueError, match="is written to"):
        jax.jit(lambda x: dnn.relu(x, inplace=True))(x)


def test_xla_gets_the_handler_s_error():
    from cudnn_cy.interop.jax import _handler

    jax.ffi.register_ffi_target("cudnn_cy on the host", _handler.capsule(), platform="cpu")
    call = jax.ffi.ffi_call("cudnn_cy on the host", [jax.ShapeDtypeStruct((1,), "uint8")])
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="has not traced the call"):
        jax.block_until_ready(call(jnp.ones(1), numbers=np.zeros(1), token=np.int64(5)))


@pytest.mark.gpu
def test_a_jitted_call_is_one_custom_call_and_reports_a_bad_index():
    table, rows = jnp.ones((4, 8)), jnp.array([1, 4])
    looked_up = jax.jit(lambda rows, table: dnn.embedding(rows, table) * 2)
    assert looked_up.lower(rows, table).as_text().count("custom_call @cudnn_cy") == 1
    looked_up(rows, table).block_until_ready()
    with pytest.raises(Exception, match="out of range"):
        looked_up(rows % 4, table).block_until_ready()
