"""Fused functions inside PyTorch's autograd."""

import pytest

import cudnn_cy as dnn

torch = pytest.importorskip("torch")
autograd = dnn.interop.torch.autograd
pytestmark = pytest.mark.gpu


def tensors(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, device="cuda", requires_grad=True) for shape in shapes]


def assert_same_gradients(function, loss, leaves, *args, **kwargs):
    """`function` uses only what PyTorch's tensors and ours have in common."""
    actual, expected = (torch.autograd.grad(loss(f(*args, **kwargs)), leaves) for f in (autograd(function), function))
    torch.testing.assert_close(actual, expected)


def test_an_operation_passes_gradcheck():
    x, w, b = tensors((1, 2, 4, 4), (2, 2, 3, 3), (2,))
    conv2d = autograd(dnn.conv2d)
    assert torch.autograd.gradcheck(lambda x, w, b: conv2d(x, w, bias=b, padding=1), (x, w, b), nondet_tol=1e-12)


def test_nests_and_other_arguments_and_several_results():
    def function(x, others, scale, *, power, mask):
        y = (x * others["w"][0] * scale) ** power
        return {"y": y, "both": (y, (x + others["fixed"]).where(mask, 0.0)), "positive": x > 0, "name": "text"}

    x, w, fixed = tensors((3, 4), (4,), (3, 4))
    others, mask = {"w": [w], "fixed": fixed.detach()}, fixed > 0
    for scale in (0.5, 2.0):
        loss = lambda r: r["y"].sum() + (r["both"][0] * r["both"][1]).sum()  # noqa: E731
        assert_same_gradients(function, loss, (x, w), x, others, scale, power=2, mask=mask)
    result = autograd(function)(x, others, 1.0, power=2, mask=mask)
    assert result["name"] == "text" and not result["positive"].requires_grad


def test_unused_results_and_a_tensor_that_is_passed_twice():
    (x,) = tensors((5,))
    assert_same_gradients(lambda a, b: (a * b.exp(), a.sin()), lambda results: results[0].sum(), (x,), x, x)


def test_without_grad_there_is_no_graph():
    (x,) = tensors((5,))
    exp = autograd(dnn.exp)
    with torch.no_grad():
        assert exp(x).grad_fn is None
    with torch.inference_mode():
        torch.testing.assert_close(exp(x), x.exp())
    assert exp(x.detach()).grad_fn is None and exp(x).grad_fn is not None


def test_the_graph_is_freed_unless_it_is_retained():
    (x,) = tensors((5,))
    y = autograd(lambda x: x.exp().sin())(x).sum()
    y.backward(retain_graph=True)
    y.backward()
    torch.testing.assert_close(x.grad, 2 * x.exp().cos() * x.exp())
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


@pytest.mark.parametrize("overwritten", ["argument", "result", "closed-over"])
def test_overwriting_what_the_backward_pass_reads_is_refused(overwritten):
    x, w = tensors((5,), (5,))
    x, w = x * 1, w.detach()
    y = autograd(lambda x: (x.sin() * w).exp())(x)
    {"argument": x, "result": y, "closed-over": w}[overwritten].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_closed_over_tensor_gets_its_gradient():
    x, w = tensors((5,), (5,))
    function = autograd(lambda x: x * w[:])
    with torch.no_grad():
        function(x)
    for argument in (x, x.detach()):
        torch.testing.assert_close(torch.autograd.grad(function(argument).sum(), w)[0], x)


def test_a_leaf_is_not_overwritten():
    (x,) = tensors((5,))
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        autograd(dnn.relu)(x, inplace=True)
    assert torch.equal(x, before)


def test_running_statistics_are_updated_once_on_a_side_stream():
    x, w, b, dy = tensors((6, 4, 3, 3), (4,), (4,), (6, 4, 3, 3))
    results, stream = [], torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for function in (autograd(dnn.batch_norm), torch.nn.functional.batch_norm):
            mean, var = torch.zeros_like(w), torch.ones_like(w)
            y = function(x, mean, var, w, b, training=True)
            results.append((y, mean, var, *torch.autograd.grad(y, (x, w, b), dy)))
        torch.testing.assert_close(*results)


def test_gradients_pass_through_a_pipeline():
    x, w = tensors((3, 4), (5, 4))
    net = dnn.Pipeline(dnn.layers.Linear(w), dnn.tanh)
    for training in (True, False):
        actual = torch.autograd.grad(autograd(net.train(training))(x).sum(), x)
        torch.testing.assert_close(actual, torch.autograd.grad((x @ w.T).tanh().sum(), x))
