"""interop.torch.convert."""

import copy
import pickle
import types

import numpy as np
import pytest
from support.project import run_python

import cudnn_cy as dnn

torch = pytest.importorskip("torch")

from support.peers import (  # noqa: E402
    torch_models,
)
from support.peers.torch_backend import Lambda, assert_close, randn, tensors_of  # noqa: E402
from support.peers.torch_converted import host, interpret  # noqa: E402
from torch.nn.utils import prune  # noqa: E402

from cudnn_cy._tracing import nests  # noqa: E402

nn, convert = torch.nn, dnn.interop.torch.convert


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(16, 2)).double()


@pytest.mark.planning
@pytest.mark.parametrize("name", torch_models.chosen("bert"))
def test_models_keep_their_keys_and_take_any_batch(name):
    model, inputs = torch_models.build(name)
    layer = pickle.loads(pickle.dumps(convert(model.eval(), *inputs(1))))
    assert layer.state_dict().keys() == model.state_dict().keys()
    assert len(layer.parameters()) == sum(x.requires_grad for x in model.parameters())
    for batch in (inputs(1), inputs(3)):
        assert_close(tensors_of(interpret(layer, *batch)), tensors_of(model(*batch)), 2e-5)
    assert layer.compile(*(dnn.Spec(x.shape, x.dtype) for x in inputs(4)), target="h100").steps


def test_training_has_gradients_and_updates_the_buffers():
    model, x, dy = network(), randn(3, 3, 4, 4), randn(3, 2)
    layer = convert(model, randn(2, 3, 4, 4))
    _, gradients = interpret(lambda x, dy: layer.vjp(x)[1](dy), x, dy)
    model(x).backward(dy)
    assert_close(gradients, {name: weight.grad for name, weight in model.named_parameters()}, floor=1)
    assert_close({key: torch.tensor(host(x)) for key, x in layer.state_dict().items()}, dict(model.state_dict()))


def gradients_of(layer, x):
    return interpret(lambda x: layer.vjp(x)[1](1.0), x)


@pytest.mark.parametrize("outside", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("inside", [torch.no_grad, torch.inference_mode])
def test_what_autograd_does_not_track_has_no_gradient(inside, outside):
    def function(layers, x):
        y, total = layers[0](x), torch.zeros_like(x)
        with inside():
            target, same, transposed = layers[1](x) * y, y.contiguous(), (y * 2).T
            total += y
        return (target + same + transposed.T + total) * layers[1](x)

    model, x = Lambda(function, nn.Linear(3, 3), nn.Linear(3, 3)), randn(2, 3)
    model.layers[0].bias.requires_grad_(False)
    with outside():
        layer = convert(model, x)
    model(x.requires_grad_()).sum().backward()
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    dx, found = gradients_of(layer, x.detach())
    assert_close(found, expected)
    assert_close(dx, x.grad)


def test_a_module_made_in_inference_mode_is_converted():
    with torch.inference_mode():
        model, x, table = network().eval(), randn(2, 3, 4, 4), randn(2)
        model.append(Lambda(lambda y: y * table))
        assert_close(interpret(convert(model, x), x), model(x))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, dy: -dy)


def hooked(x):
    y = x * 2
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y


def clipped(x):
    y = x * 2
    with torch.no_grad():
        y[:, 0].clamp_(min=0)
    return y


@pytest.mark.planning
@pytest.mark.parametrize(
    ("function", "cause"),
    [(Reversed.apply, "Function Reversed has a backward"), (hooked, "backward hook"), (clipped, "clamp_ overwrites")],
)
def test_a_gradient_that_is_not_the_operators_is_an_error(function, cause):
    model, x = Lambda(lambda x: function(x).sin()), randn(2, 3)
    layer = pickle.loads(pickle.dumps(convert(model, x)))
    assert_close(interpret(layer, x), model(x))
    plan = layer.compile(dnn.Spec(x.shape, x.dtype), target="h100")
    assert len(plan.steps) == len(pickle.loads(pickle.dumps(plan)).steps) == 1
    for batch in (x, x[:1]):
        with pytest.raises(NotImplementedError, match=f"Lambda: the converted layer has no gradient.*{cause}"):
            gradients_of(layer, batch)


def test_it_loads_a_state_dict_freezes_and_copies():
    model, other, x = network().eval(), network().eval(), randn(2, 3, 4, 4)
    layer = convert(model, x)
    frozen, twin = layer.freeze(), copy.deepcopy(layer)
    layer.load_state_dict(other.state_dict())
    assert_close([interpret(each, x) for each in (layer, frozen, twin)], [other(x), model(x), model(x)])


@pytest.mark.planning
def test_it_loads_without_pytorch(tmp_path):
    (tmp_path / "layer.pickle").write_bytes(pickle.dumps(convert(network().eval(), randn(2, 3, 4, 4))))
    code = """if True:
        import pickle, sys
        sys.modules["torch"] = None
        layer = pickle.load(open("layer.pickle", "rb"))
        del sys.modules["torch"]
        import cudnn_cy as dnn
        plan = layer.compile(dnn.Spec((7, 3, 4, 4), "float64"), target="h100")
        print(plan.outputs[0].shape, "torch" in sys.modules)
    """
    assert run_python(code, cwd=tmp_path).endswith("(7, 2) False")


def test_a_missing_operator_is_named_with_its_module():
    model = nn.Sequential(nn.ReLU(), nn.Sequential(Lambda(torch.lgamma)))
    with pytest.raises(dnn.NotSupportedError, match=r"convert: 1\.0 \(Lambda\) uses aten\.lgamma"):
        convert(model, randn(2, 3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + 1 if x.shape[0] % 2 else x * 2, r"must have the shape \(4, 3\), not \(9, 3\)"),
        (lambda x: x + 1 if x.shape[0] > 5 else x * 2, r"one batch size, from 1 to 5, not \[9\]"),
        (lambda x: x.reshape(12), r"must have the shape \(4, 3\)"),
    ],
)
def test_a_batch_that_the_module_would_treat_otherwise_is_refused(function, message):
    layer, x = convert(Lambda(function), randn(4, 3)), randn(4, 3)
    assert_close(interpret(layer, x), function(x))
    with pytest.raises(ValueError, match=message):
        interpret(layer, randn(9, 3))


@pytest.mark.parametrize("example", [1, 3])
@pytest.mark.parametrize("function", [lambda x: x - x.mean(0) if x.shape[0] > 1 else x, lambda x: x.squeeze() * 2])
def test_a_batch_of_one_takes_its_own_branch(function, example):
    layer = pickle.loads(pickle.dumps(convert(Lambda(function), randn(example, 3))))
    for x in (randn(1, 3), randn(2, 3)):
        assert_close(interpret(layer, x), function(x))


def test_a_batch_of_one_is_refused_if_its_branch_cannot_be_converted():
    model = Lambda(lambda x: x * 2 if x.shape[0] > 1 else x.lgamma())
    with pytest.raises(ValueError, match=r"at least 2, not \[1\]"):
        interpret(convert(model, randn(3, 3)), randn(1, 3))
    with pytest.raises(dnn.NotSupportedError, match="lgamma"):
        convert(model, randn(1, 3))


class Keeping(nn.Module):
    """`update(kept, x)` gives what it keeps for the next call."""

    def __init__(self, first, update):
        super().__init__()
        self.kept, self.update = first, update

    def forward(self, x):
        self.kept = self.update(self.kept, x)
        return x * sum(nests.leaves(self.kept)) * torch.tensor(2.0)


STATES = {
    "sum": (torch.zeros(3), lambda kept, x: kept + x.sum(0)),
    "count": (0, lambda kept, x: kept + 1),
    "first input": (None, lambda kept, x: x.sum(0) if kept is None else kept),
    "first draw": (None, lambda kept, x: torch.rand(3) if kept is None else kept),
    "growing": (None, lambda kept, x: x if kept is None else torch.cat([kept, x])),
    "queue": ([0, 0, 0], lambda kept, x: [*kept[1:], x.sum(0)]),
}


@pytest.mark.parametrize("name", STATES)
def test_state_in_a_plain_attribute_is_refused(name):
    with pytest.raises(dnn.NotSupportedError, match=r"writes to 0\.kept, which is not in its state dict"):
        convert(nn.Sequential(Keeping(*STATES[name])), randn(2, 3))


class Helper:
    __init__, __call__ = (lambda self, first, update: vars(self).update(kept=first, update=update)), Keeping.forward


class Delegating(nn.Module):
    def __init__(self, first, update):
        super().__init__()
        self.helpers = {"a": types.SimpleNamespace(inner=Helper(first, update))}

    def forward(self, x):
        return self.helpers["a"].inner(x)


@pytest.mark.parametrize("name", STATES)
def test_so_is_that_of_a_helper_which_is_left_as_it_was(name):
    model = Delegating(*STATES[name])
    with pytest.raises(dnn.NotSupportedError, match=r"writes to helpers\['a'\]\.inner\.kept, which is not in"):
        convert(model, randn(2, 3))
    assert model.helpers["a"].inner.kept is STATES[name][0] or model.helpers["a"].inner.kept == [0, 0, 0]


def test_a_helper_s_containers_may_be_cyclic_and_are_restored_in_place():
    seen, tree = [], {}
    tree["parent"] = tree
    model = Delegating(0, lambda kept, x: seen.append(x) or 1)
    vars(model.helpers["a"]).update(seen=seen, tree=tree)
    with pytest.raises(dnn.NotSupportedError, match="seen"):
        convert(model, randn(2, 3))
    assert model.helpers["a"].seen is seen and not seen


def test_a_helper_s_cache_is_no_state():
    model, x = Delegating(None, lambda kept, x: torch.arange(3.0).double() if kept is None else kept), randn(2, 3)
    assert_close(interpret(convert(model, x), x), model(x))


def test_caches_and_derived_weights_are_no_state(bench):
    def table(kept, x):
        return torch.arange(x.shape[1], device=x.device).sin() if kept is None or len(kept) < x.shape[1] else kept

    def cached(module, inputs):
        if not hasattr(module, "scale"):
            module.scale = torch.ones(3, device=inputs[0].device) * 2
        return inputs[0] * module.scale

    layers = [nn.utils.spectral_norm(nn.Linear(3, 3)), prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.5)]
    layers += [layers[1], nn.BatchNorm1d(3), Keeping(None, table), Keeping(None, lambda kept, x: x.tanh())]
    model, x = nn.Sequential(*layers).double().to(bench.device), randn(4, 3).to(bench.device)
    model.register_forward_pre_hook(cached)
    layer = convert(model, x)
    with torch.no_grad():
        for _ in range(2):
            assert_close(layer(x) if x.is_cuda else interpret(layer, x), model(x), 1e-6)


def test_other_arguments_are_those_of_the_examples():
    class Scaled(nn.Module):
        def forward(self, x, *, factor, extra):
            return {"y": x * factor + extra[0], "none": None}

    x = randn(2, 3)
    layer = convert(Scaled(), x, factor=2.5, extra=[x])
    assert_close([interpret(lambda a, b: layer(a, extra=[b], factor=2.5), x, -x)["y"]], [x * 1.5])
    with pytest.raises(ValueError, match=r"converted for the argument 2\.5, not 3\.0"):
        layer(x.numpy(), factor=3.0, extra=[x.numpy()])


def test_misuse_is_named():
    layer, x = convert(network().eval(), randn(2, 3, 4, 4)), np.zeros((2, 3, 4, 4))
    for call, error, message in [
        (lambda: convert(torch.relu, randn(2)), TypeError, r"expected a torch\.nn\.Module"),
        (lambda: convert(network()), TypeError, "give an example"),
        (lambda: convert(network(), x), TypeError, "must be a PyTorch tensor, not ndarray"),
        (lambda: layer(x, x), TypeError, "1 by position"),
        (lambda: layer(x.astype("float32")), TypeError, "must be an array of float64"),
        (lambda: layer(x[..., :3]), ValueError, r"shape \(batch, 3, 4, 4\)"),
        (lambda: copy.deepcopy(layer).train()(x), ValueError, "converted in eval mode"),
        (lambda: copy.deepcopy(layer).to("float32")(x), TypeError, "was converted as float64"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "device"), [("vit", "cuda"), ("gru", "cuda"), ("lstm", "cpu")])
def test_it_runs_on_numpy(name, device):
    model, inputs = torch_models.build(name)
    batch = inputs(3)
    expected = tensors_of(model.eval()(*batch))
    layer = pickle.loads(pickle.dumps(convert(model.to(device), *(x.to(device) for x in inputs(2)))))
    assert_close(list(map(torch.tensor, nests.leaves(layer(*(x.numpy() for x in batch))))), expected, 2e-5)


@pytest.mark.gpu
def test_a_layer_without_a_gradient_runs_at_each_batch():
    model = Lambda(lambda layers, x: Reversed.apply(layers[0](x)).squeeze(0), nn.Linear(3, 4)).cuda()
    layer = convert(model, randn(2, 3).cuda())
    with torch.no_grad():
        for x in (randn(1, 3).cuda(), randn(3, 3).cuda()):
            assert_close(layer(x), model(x))


@pytest.mark.gpu
def test_it_runs_on_cupy():
    cupy, model, x = pytest.importorskip("cupy"), network().eval(), randn(5, 3, 4, 4)
    y = convert(model, x[:2]).freeze()(cupy.asarray(x.numpy()))
    assert_close(torch.tensor(y.get()), model(x))
