"""What a training step through the backend saves for its backward graph, and what that computes again."""

import pytest

torch = pytest.importorskip("torch")

from support.peers import torch_backend  # noqa: E402
from support.peers.torch_backend import Lambda, assert_close, assert_like_eager, randn  # noqa: E402

from cudnn_cy.interop.torch import _wholes  # noqa: E402

nn, F = torch.nn, torch.nn.functional


def assert_saves_its_input_alone(compiled, x):
    """Among the tensors of its size."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        compiled(x.requires_grad_())
    assert [y.data_ptr() for y in saved if y.numel() == x.numel()] == [x.data_ptr()]


NORMS = {
    "group": lambda: nn.GroupNorm(2, 6),
    "instance": lambda: nn.InstanceNorm2d(6),
    "layer": lambda: nn.LayerNorm(5),
    "rms": lambda: nn.RMSNorm(5),
    "batch": lambda: nn.BatchNorm2d(6),
    "bare batch": lambda: nn.BatchNorm2d(6, affine=False, track_running_stats=False),
}


@pytest.mark.parametrize("activation", [F.silu, F.hardswish, F.gelu])
@pytest.mark.parametrize("norm", NORMS)
def test_the_result_of_a_norm_is_computed_again_for_an_activation_s_gradient(bench, norm, activation):
    model = Lambda(lambda layers, x: activation(layers[0](x)), NORMS[norm]())
    for weight in model.parameters():
        weight.data.normal_()
    batches = [(randn(n, 6, 4, 5).contiguous(memory_format=torch.channels_last) + 3,) for n in (2, 3)]
    compiled = assert_like_eager(bench, model, *batches, tolerance=1e-6)  # PyTorch's hardswish has a float32 sixth
    assert_saves_its_input_alone(compiled, batches[0][0].to(bench.device))


WIDENED = {
    "group norm": lambda x: F.silu(F.group_norm(x.double(), 2)),
    "a view": lambda x: F.layer_norm(x.double().transpose(1, 3), (6,)),
    "loss": lambda x: F.cross_entropy(x.double().view(-1, 5), torch.arange(len(x) * 24, device=x.device) % 5),
}


@pytest.mark.parametrize("name", WIDENED)
def test_a_widened_operand_is_saved_in_its_own_dtype(bench, name):
    batches = [(randn(n, 6, 4, 5, dtype=torch.float32),) for n in (2, 3)]
    compiled = assert_like_eager(bench, Lambda(WIDENED[name]), *batches, tolerance=1e-6)
    assert_saves_its_input_alone(compiled, batches[0][0].to(bench.device))


READ_FIRST = {
    "a queue's clone": lambda state, x: state.clone().double() @ x,
    "a recomputed function": lambda state, x: (state.exp() * x).sin(),
    "a widened part": lambda state, x: F.layer_norm(state.chunk(2)[0].double(), (5,), x),
    "a transposed clone": lambda state, x: x @ state.clone().T.double(),
}


@pytest.mark.parametrize("name", READ_FIRST)
def test_a_gradient_reads_a_buffer_as_it_was_before_the_model_overwrote_it(bench, name):
    def function(layers, x):
        y = READ_FIRST[name](layers.state, x)
        layers.state[1:] = layers.state[1:].cos()
        return y

    model = Lambda(function, nn.Identity())
    model.layers.register_buffer("state", randn(4, 5, dtype=torch.float32))
    assert_like_eager(bench, model, (randn(5),), (randn(5),), tolerance=1e-5)


def test_a_batch_norm_s_bias_may_be_overwritten_before_its_result_is_computed_again(bench):
    def function(layers, x):
        y = F.silu(F.batch_norm(x, None, None, None, layers.bias, training=True))
        layers.bias.add_(1)
        return y

    model = Lambda(function, nn.Identity())
    model.layers.register_buffer("bias", randn(5))
    assert_like_eager(bench, model, (randn(4, 5),), (randn(6, 5),))


@pytest.mark.parametrize("extreme", [lambda y: y.amax((2, 3)), lambda y: torch.linalg.vector_norm(y, torch.inf, 2)])
def test_the_gradient_of_an_extreme_finds_it_in_a_norm_s_result(bench, extreme):
    bench.evaluate = torch_backend.executed
    model = Lambda(lambda layers, x: extreme(layers[0](x)), nn.GroupNorm(2, 16))
    model.layers[0].weight.data.normal_()
    assert_like_eager(bench, model, (randn(4, 16, 8, 8),))


def test_a_norm_is_computed_again_under_autocast_and_in_a_retained_graph(bench):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 1)).to(bench.device)
    x, found = torch.randn(2, 3, 9, 9, device=bench.device), []
    for run in (bench.compile(model), model):
        with torch.autocast(bench.device, torch.bfloat16):
            loss = run(x).float().square().sum()
        found.append([torch.autograd.grad(loss, model[0].weight, retain_graph=True) for _ in range(2)])
    assert_close(*found, 3e-2)


@pytest.mark.gpu
def test_a_norm_from_its_statistics_runs_in_pytorch_s_graph():
    x, call = randn(3, 8).cuda(), '["layer_norm.default", ["<tensor>", [8], null, null, 0.0, false], {}]'
    (y,) = _wholes.NORMALIZED(call, [x], [], [x.mean(1), 1 / x.std(1, correction=0)])
    assert_close(y, F.layer_norm(x, [8], eps=0))
