"""Values, gradients and running statistics against PyTorch in float64."""

import numpy as np
import pytest
from support.running import FLOATS, array, check, fetch, interpret, normal
from support.tolerance import TOLERANCES

import cudnn_cy as dnn

torch = pytest.importorskip("torch")
F = torch.nn.functional

FIRST, LAST = "contiguous", "channels_last"


def compare(run, call, arrays, statistics=(), dy_layout=FIRST):
    """`call(library, *arrays, *statistics)` has the shape and dtype of the first array."""
    dy = normal(np.random.default_rng(1), arrays[0].shape, arrays[0].dtype, dy_layout)

    def ours(dy, *xs):
        state = xs[len(arrays) :]
        y, pullback = dnn.vjp(lambda *varying: call(dnn, *varying, *state), *xs[: len(arrays)])
        return [y, *pullback(dy), *(value * 1 for value in state)]

    tensors = [torch.tensor(x.values).contiguous().requires_grad_() for x in arrays]
    state = [torch.tensor(x.values) for x in statistics]
    y = call(F, *tensors, *state)
    expected = [y, *torch.autograd.grad(y, tensors, torch.tensor(dy.values).contiguous()), *state]
    check(
        run(ours, dy, *arrays, *statistics),
        [tensor.detach().numpy() for tensor in expected],
        [x.dtype for x in (arrays[0], *arrays, *statistics)],
        tolerance=2 * TOLERANCES[arrays[0].dtype],
    )


def image(rng, shape, dtype, layout=FIRST):
    """Off centre, so that a forgotten mean shows."""
    order = (0, *range(2, len(shape)), 1) if layout == LAST else None
    return array(rng.standard_normal(shape) * 2 + 1, dtype, order)


def pair(rng, shape, dtype):
    return [normal(rng, shape, dtype) for _ in range(2)]


def running(rng, channels, dtype):
    return [normal(rng, channels, dtype), array(rng.uniform(0.5, 2, channels), dtype)]


@pytest.fixture
def eager():
    """As `run`, but the forward and the backward program are compiled apart."""
    return lambda function, *arrays: [fetch(result) for result in function(*(x.on_gpu() for x in arrays))]


# The shape, layout and dtype of the input, and the dtype of everything else.
IMAGES = [
    ((4, 16, 5, 7), LAST, "float16", "float32"),
    ((4, 16, 5, 7), FIRST, "float16", "float16"),
    ((3, 24, 2, 3, 4), LAST, "bfloat16", "bfloat16"),
    ((5, 8, 33), FIRST, "float32", "float32"),
    ((3, 6, 4, 5), LAST, "float32", "float32"),
    ((3, 6, 4, 5), FIRST, "float64", "float64"),
]


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "other"),
    [
        *IMAGES,
        ((70000, 8), FIRST, "float32", "float32"),
        ((1, 8, 3), FIRST, "float32", "float32"),
        ((4, 10), FIRST, "float32", "float32"),
        ((2, 3, 70000), FIRST, "float16", "float32"),
        ((3, 5, 2, 3, 4), LAST, "float16", "float16"),
        ((3, 5, 4), FIRST, "bfloat16", "float32"),
    ],
    ids=str,
)
def test_batch_norm_training(run, rng, shape, layout, dtype, other):
    arrays = [image(rng, shape, dtype, layout), *pair(rng, shape[1], other)]
    compare(run, lambda f, x, w, b, m, v: f.batch_norm(x, m, v, w, b, True, 0.3), arrays, running(rng, shape[1], other))


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "other"), [IMAGES[0], IMAGES[5], ((70000, 1, 2), FIRST, "float32", "float32")], ids=str
)
def test_batch_norm_inference(run, rng, shape, layout, dtype, other):
    arrays = [image(rng, shape, dtype, layout), *pair(rng, shape[1], other)]
    compare(run, lambda f, x, w, b, m, v: f.batch_norm(x, m, v, w, b, eps=0.1), arrays, running(rng, shape[1], other))


FUSED = {
    "relu": lambda f, x, z, w, b, m, v: f.relu(f.batch_norm(x, m, v, w, b, True)) + z,
    "add": lambda f, x, z, w, b, m, v: f.relu(z + f.batch_norm(x, m, v, w, b, True)),
    "two": lambda f, x, z, w, b, m, v: f.relu(
        f.batch_norm(x, m, v, w, b, True) + f.batch_norm(z, None, None, b, w, True)
    ),
    "shared": lambda f, x, z, w, b, m, v: f.relu((y := f.batch_norm(x, m, v, w, b, True)) + z) + y,
}


def fused_case(run, rng, name, shape, layout, dtype, other):
    arrays = [image(rng, shape, dtype, layout), normal(rng, shape, dtype, layout), *pair(rng, shape[1], other)]
    compare(run, FUSED[name], arrays, running(rng, shape[1], other), layout)


@pytest.mark.parametrize(
    ("name", "case"),
    [("relu", 0), ("relu", 3), ("add", 0), ("add", 1), ("add", 2), ("two", 0), ("shared", 0)],
)
def test_batch_norm_with_relu(run, rng, name, case):
    fused_case(run, rng, name, *IMAGES[case])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "case"), [("add", 0), ("relu", 3), ("shared", 0)])
def test_batch_norm_with_relu_in_two_programs(eager, rng, name, case):
    fused_case(eager, rng, name, *IMAGES[case])


def test_fused_relu_keeps_nan(run, rng):
    x = image(rng, (4, 16, 5, 7), "float16", LAST)
    x.values[0, 3, 0, 0] = np.nan
    y = run(lambda x: dnn.relu(dnn.batch_norm(x, None, None, training=True)), x)
    check(y, F.relu(F.batch_norm(torch.tensor(x.values), None, None, training=True)).numpy(), "float16")


@pytest.mark.parametrize(("shape", "layout", "dtype", "other"), IMAGES, ids=str)
def test_instance_norm(run, rng, shape, layout, dtype, other):
    arrays = [image(rng, shape, dtype, layout), *pair(rng, shape[1], other)]
    compare(run, lambda f, x, w, b: f.instance_norm(x, weight=w, bias=b), arrays)


@pytest.mark.parametrize("use_input_stats", [True, False])
def test_instance_norm_with_running_statistics(run, rng, use_input_stats):
    def call(f, x, m, v):
        return f.instance_norm(x, m, v, use_input_stats=use_input_stats, momentum=0.25)

    compare(run, call, [image(rng, (3, 4, 9), "float32")], running(rng, 4, "float32"))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_large_instance_norm(rng, layout):
    arrays = [image(rng, (16, 256, 32, 32), "float16", layout), *pair(rng, 256, "float16")]
    x, w, b = (torch.tensor(each.values) for each in arrays)
    y = dnn.instance_norm(arrays[0].on_gpu(), None, None, arrays[1].on_gpu(), arrays[2].on_gpu())
    np.testing.assert_allclose(y.numpy(), F.instance_norm(x, None, None, w, b), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "other", "groups"),
    [(*IMAGES[0], 4), (*IMAGES[3], 1), (*IMAGES[5], 6), ((5, 12), FIRST, "bfloat16", "bfloat16", 3)],
    ids=str,
)
def test_group_norm(run, rng, shape, layout, dtype, other, groups):
    arrays = [image(rng, shape, dtype, layout), *pair(rng, shape[1], other)]
    compare(run, lambda f, x, w, b: f.group_norm(x, groups, w, b), arrays)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize(
    ("shape", "count", "layout", "dtype", "other"),
    [
        ((3, 11, 1024), 1, FIRST, "float16", "float16"),
        ((5, 6, 7), 2, LAST, "float16", "float32"),
        ((64, 768), 1, FIRST, "bfloat16", "bfloat16"),
        ((70001,), 1, FIRST, "float32", "float32"),
        ((70000, 5), 1, FIRST, "float32", "float32"),
        ((4, 3, 5), 2, FIRST, "float64", "float64"),
    ],
    ids=str,
)
def test_over_last_axes(run, rng, name, shape, count, layout, dtype, other):
    parameters = pair(rng, shape[-count:], other)[: 2 if name == "layer_norm" else 1]
    arrays = [image(rng, shape, dtype, layout), *parameters]
    compare(run, lambda f, x, *others: getattr(f, name)(x, shape[-count:], *others, eps=1e-3), arrays)


PLAIN = {
    "batch_norm": lambda f, x: f.batch_norm(x, None, None, training=True),
    "instance_norm": lambda f, x: f.instance_norm(x),
    "group_norm": lambda f, x: f.group_norm(x, 2),
    "layer_norm": lambda f, x: f.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda f, x: f.rms_norm(x, x.shape[-2:]),
    "local_response_norm": lambda f, x: f.local_response_norm(x, 3, 0.5),
}


@pytest.mark.parametrize("name", PLAIN)
def test_without_parameters_far_from_zero(run, rng, name):
    """A variance from the mean of squares would have no digits left."""
    x = array(rng.standard_normal((4, 8, 6, 50)) + 1000, "float32")
    check(run(lambda x: PLAIN[name](dnn, x), x), PLAIN[name](F, torch.tensor(x.values)), "float32", tolerance=3e-4)


@pytest.mark.parametrize("shape", [(4, 8, 6, 50), (4, 3, 6, 50)])
def test_channels_last_batch_norm_far_from_zero(run, rng, shape):
    x, call = array(rng.standard_normal(shape) + 1000, "float32", (0, 2, 3, 1)), PLAIN["batch_norm"]
    check(run(lambda x: call(dnn, x), x), call(F, torch.tensor(x.values)), "float32", tolerance=3e-4)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_rows_of_one_element(run, rng, name):
    x = normal(rng, (6, 1), "float32")
    expected = getattr(F, name)(torch.tensor(x.values), (1,), eps=0.1) + 1
    check(run(lambda x: getattr(dnn, name)(x, 1, eps=0.1) + 1, x), expected, "float32")


@pytest.mark.parametrize("name", PLAIN)
def test_empty_batch(run, name):
    x = array(np.zeros((0, 4, 3, 3)), "float16")
    check(run(lambda x: PLAIN[name](dnn, x), x), x.values, "float16")


@pytest.mark.parametrize(
    ("dtype", "size", "shape", "layout"),
    [
        *((dtype, 5, (2, 9, 4, 3), FIRST) for dtype in FLOATS),
        ("float32", 3, (2, 3, 2, 3, 4), LAST),
        ("float32", 1, (2, 4, 7), FIRST),
        ("float64", 2, (2, 6, 5), LAST),
        ("float64", 19, (2, 4, 5), FIRST),
    ],
    ids=str,
)
def test_local_response_norm(run, rng, dtype, size, shape, layout):
    compare(run, lambda f, x: f.local_response_norm(x, size, 0.3, 0.6, 1.5), [image(rng, shape, dtype, layout)])


@pytest.mark.parametrize("name", [*PLAIN, "relu"])
def test_gradient_of_gradient(rng, name):
    call = PLAIN.get(name, lambda f, x: f.relu(PLAIN["batch_norm"](f, x) + x))

    def gradient(f, x, dy):
        if f is F:
            return torch.autograd.grad(call(f, x), x, dy, create_graph=True)[0]
        return dnn.vjp(lambda x: call(f, x), x)[1](dy)[0]

    compare(interpret, gradient, [image(rng, (2, 8, 3, 4), "float32"), normal(rng, (2, 8, 3, 4), "float32")])


def test_running_variance_is_unbiased(run):
    def step(x, mean, variance):
        dnn.batch_norm(x, mean, variance, training=True, momentum=1)
        return mean * 1, variance * 1

    x, zero = array(np.arange(1, 5).reshape(4, 1, 1, 1), "float32"), array([0], "float32")
    check(run(step, x, zero, zero), [[2.5], [5 / 3]], "float32")


@pytest.mark.gpu
def test_misaligned_parameters_and_broadcast_gradient(rng):
    x = torch.tensor(image(rng, (3, 32, 15, 15), "float16", LAST).values, dtype=torch.float16, device="cuda")
    weight, bias, mean, variance = (torch.rand(33, device="cuda")[1:] for _ in range(4))
    wide = [tensor.double() for tensor in (x, mean, variance, weight, bias)]
    y, pullback = dnn.vjp(lambda x, b: dnn.batch_norm(x, mean, variance, weight, b, True), x, bias)
    dx, dbias = pullback(torch.ones((), dtype=x.dtype, device="cuda").expand(x.shape))
    torch.testing.assert_close(y.double(), F.batch_norm(*wide, True), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close([mean.double(), variance.double()], wide[1:3], rtol=1e-5, atol=1e-6)
    assert y.stride() == x.stride()
    assert dx.abs().max() < 1e-4
    assert dbias.tolist() == [3 * 15 * 15] * 32


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [FIRST, LAST])
def test_statistics_move_once_a_call_and_not_on_an_error(rng, layout):
    x, statistics = image(rng, (64, 8, 20, 20), "float32", layout), running(rng, 8, "float32")
    ours, theirs = [each.on_gpu() for each in statistics], [torch.tensor(each.values) for each in statistics]
    for momentum in (0.1, 0.5):
        dnn.batch_norm(x.on_gpu(), *ours, training=True, momentum=momentum)
        F.batch_norm(torch.tensor(x.values), *theirs, training=True, momentum=momentum)
    with pytest.raises(ValueError, match="more than one value"):
        dnn.batch_norm(normal(rng, (1, 8, 1, 1), "float32").on_gpu(), *ours, training=True)
    check([fetch(each) for each in ours], theirs, "float32")


# Each takes x of (2, 4, 3) and c of (4,).
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, c: dnn.batch_norm(x[:1, :, :1], c, c, training=True), ValueError, "more than one value"),
        (lambda x, c: dnn.batch_norm(x, None, None), ValueError, "running_mean and running_var must be given"),
        (lambda x, c: dnn.batch_norm(x, c, None, training=True), ValueError, "both"),
        (lambda x, c: dnn.batch_norm(x, c, c, c[1:]), ValueError, r"weight must have the shape \(4,\)"),
        (lambda x, c: dnn.batch_norm(c, c, c), ValueError, "at least 2 dimensions"),
        (lambda x, c: dnn.batch_norm(x, c, c, training=True, momentum=None), TypeError, "momentum"),
        (lambda x, c: dnn.batch_norm(x > 0, c, c), TypeError, "floating-point"),
        (lambda x, c: dnn.instance_norm(x[..., :1]), ValueError, "more than one spatial element"),
        (lambda x, c: dnn.layer_norm(x, (4,)), ValueError, "normalized_shape"),
        (lambda x, c: dnn.rms_norm(x, 3, eps=-1), ValueError, "eps"),
        (lambda x, c: dnn.group_norm(x, 3), ValueError, "num_groups"),
        (lambda x, c: dnn.local_response_norm(x, 0), ValueError, "size"),
    ],
)
def test_invalid_call(rng, call, error, message):
    with pytest.raises(error, match=message):
        interpret(call, normal(rng, (2, 4, 3)), normal(rng, 4))
