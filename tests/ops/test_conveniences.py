"""grad and value_and_grad, the small methods of arrays, and what Python and NumPy make of a DeviceArray."""

import pickle

import numpy as np
import pytest
from support.running import check, normal, trace

import cudnn_cy as dnn


def loss(weights, x, *, scale=1):
    return ((x * weights["w"]).square().sum() + weights["b"].sum()) * scale


def test_gradients_by_chosen_arguments(run, rng):
    def gradients(w, b, x):
        weights = {"w": w, "b": b}
        value, (dx, found) = dnn.value_and_grad(loss, (-1, 0))(weights, x, scale=3)
        with_aux = dnn.grad(lambda x: (loss(weights, x), x + 1), has_aux=True)(x)
        second = dnn.grad(lambda x: dnn.grad(loss, 1)(weights, x).sum())(x)
        return [value, dx, found["w"], found["b"], *with_aux, second]

    arrays = [normal(rng, (5,), "float32") for _ in range(3)]
    w, b, x = (each.values for each in arrays)
    expected = [3 * (((x * w) ** 2).sum() + b.sum()), 6 * x * w * w, 6 * w * x * x, [3] * 5, 2 * x * w * w, x + 1]
    check(run(gradients, *arrays), [*expected, 2 * w * w], "float32")


def test_detach_stops_the_gradient(run, rng):
    x = normal(rng, (3, 4), "float32")
    actual = run(lambda x: dnn.value_and_grad(lambda x: (x * x.detach()).sum())(x), x)
    check(actual, [(x.values**2).sum(), x.values], "float32")


@pytest.mark.planning
def test_a_gradient_function_pickles_and_keeps_its_options():
    function = pickle.loads(pickle.dumps(dnn.grad(dnn.fuse(dnn.sum, deterministic=True))))
    assert function._options == {"deterministic": True}
    assert function.compile(dnn.Spec((3, 2), "float16"), target="h100").outputs[0].shape == (3, 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dnn.grad(dnn.exp)(x), TypeError, "grad of exp: .* of one element"),
        (lambda x: dnn.grad(dnn.sum, 1)(x), TypeError, "argnums has 1"),
        (lambda x: dnn.grad(dnn.sum, (0, -1))(x), ValueError, "twice"),
        (lambda x: dnn.grad(dnn.sum, "x"), TypeError, "argnums must be"),
        (lambda x: dnn.grad(dnn.sum)(x.int()), TypeError, "holds no floating-point array"),
        (lambda x: dnn.grad(dnn.sum, has_aux=True)(x), TypeError, r"\(loss, aux\)"),
        (lambda x: x.view("int32"), dnn.NotSupportedError, "another dtype"),
        (lambda x: x.type_as("float16"), TypeError, "other must be an array"),
        (lambda x: f"{x.sum():.2f}", TypeError, "no elements until the graph runs"),
        (
            lambda x: x.unsqeeze(0),
            AttributeError,
            "'Tensor' object has no attribute 'unsqeeze'. Did you mean 'unsqueeze'",
        ),
        (lambda x: dnn.layernorm, AttributeError, "no attribute 'layernorm'. Did you mean 'layer_norm'"),
        (lambda x: dnn.qqqq, AttributeError, "no attribute 'qqqq'$"),
    ],
)
def test_errors(rng, call, error, message):
    with pytest.raises(error, match=message):
        trace(call, [normal(rng, (2, 3))])


def test_small_methods(run, rng):
    x = normal(rng, (2, 3, 4), "float32")
    actual = run(lambda x: [x.view(-1, x.dim()), x.view((x.numel(),)).type_as(x.double())], x)
    check(actual, [x.values.reshape(8, 3), x.values.ravel()], ["float32", "float64"])


@pytest.mark.gpu
def test_an_eager_gradient_sees_a_changed_variable():
    factor, x = 2, dnn.ones(3)
    gradient = dnn.grad(lambda x: (x * factor).sum())
    assert gradient(x).tolist() == [2] * 3
    factor = 5
    assert gradient(x).tolist() == [5] * 3


@pytest.mark.gpu
def test_view_and_detach_share_memory():
    x = dnn.zeros(2, 3)
    assert x.view(6).ptr == x.detach().ptr == x.ptr
    with pytest.raises(ValueError, match="Use reshape"):
        x.T.view(6)


@pytest.mark.gpu
def test_formatting_and_numpy():
    values = np.arange(1000.0).reshape(4, 250) % 7
    x = dnn.asarray(values, "bfloat16")
    assert (f"{x[0, 3]:.2f}", f"{x[0, 3]}", f"{x}") == ("3.00", "3.0", str(x))
    assert (np.mean(x), np.std(x)) == pytest.approx((values.mean(), values.std()))
    assert np.array_equal(np.max(x, axis=1), values.max(1)) and np.shape(x) == (4, 250)
    assert np.concatenate([x, values]).shape == (8, 250)
    with pytest.raises(ValueError, match="read-only"):
        np.copyto(x, 0)
    with pytest.raises(ValueError, match="one element"):
        f"{x:.2f}"
    with pytest.raises(AttributeError, match="Did you mean 'numpy'"):
        x.nmupy()
