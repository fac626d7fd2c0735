"""The backend's option `freeze` makes constants of weights, and leaves state live."""

import copy
import gc

import pytest

torch = pytest.importorskip("torch")

from support.peers.torch_backend import assert_close, network, randn  # noqa: E402

from cudnn_cy.interop.torch import _segment  # noqa: E402

nn = torch.nn


def test_freeze_takes_a_snapshot_of_each_module(bench):
    models, x = [network().to(bench.device).eval() for _ in range(2)], randn(2, 3, 8, 8).to(bench.device)
    with torch.no_grad():
        for model in models:
            compiled, expected = bench.compile(model, options={"freeze": True}), model(x)
            assert_close(compiled(x), expected)
            model[0].weight.mul_(2)
            model[1].running_mean.add_(1)
            assert_close(compiled(x), expected)
    assert not bench.messages


class Stateful(nn.Module):
    def __init__(self, change, device):
        super().__init__()
        self.change, self.linear = change, nn.Linear(4, 4, device=device).double()
        self.state, self.plain = nn.Buffer(randn(4).to(device)), randn(4).to(device)

    def forward(self, x, cache, changes):
        if changes:
            self.change(self, x)
            torch._dynamo.graph_break()
        return self.linear(x) + self.state + self.plain + cache


CHANGES = {
    "written": lambda model, x: model.state.add_(x[0]),
    "written eagerly": torch.compiler.disable(lambda model, x: model.state.add_(x[0])),
    "replaced": lambda model, x: setattr(model, "state", model.state + x[0]),
    "parameter": lambda model, x: model.linear.bias.add_(x[0]),
}


def assert_state_is_live(bench, change, **options):
    model, cache = Stateful(CHANGES[change], bench.device), randn(4).to(bench.device)
    twin, compiled = copy.deepcopy(model), bench.compile(model, options={"freeze": True, **options})
    torch._dynamo.mark_static_address(cache)
    for changes in (False, False, False, True, False, True, True, False):
        x = randn(2, 4).to(bench.device)
        assert_close(compiled(x, cache, changes), twin(x, cache, changes))
        for each in (cache, model.plain, twin.plain):
            each.add_(1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_freeze_keeps_state_live(bench, monkeypatch, change, mode):
    snapshots, constant = [], _segment.constant
    monkeypatch.setattr(_segment, "constant", lambda x: snapshots.append(x) or constant(x))
    with mode():
        assert_state_is_live(bench, change)
    assert 2 <= len(snapshots) <= 7 and not bench.messages  # at most one of each tensor for each graph


@pytest.mark.gpu
def test_freeze_keeps_state_live_in_cuda_graphs(on_gpu):
    with torch.no_grad():
        assert_state_is_live(on_gpu, "written eagerly", cudagraphs=True)


@pytest.mark.gpu
def test_frozen_modules_of_one_class_have_their_own_cuda_graphs(on_gpu):
    """In the second round, new parameters may take the addresses of the first ones."""
    x = torch.randn(4, 8, device="cuda")
    for _ in range(2):
        models = [nn.Sequential(nn.Linear(8, 8), nn.ReLU()).cuda().eval() for _ in range(2)]
        compiled = [on_gpu.compile(model, options={"cudagraphs": True, "freeze": True}) for model in models]
        with torch.no_grad():
            for index in (0, 0, 0, 1, 1, 0, 1, 1):
                assert_close(compiled[index](x), models[index](x), 1e-4)
        del models, compiled
        gc.collect()


@pytest.mark.planning
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_frozen_block_is_one_step(on_cpu, mode):
    with mode():
        for _ in range(2):
            model = nn.Sequential(nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU()).half().eval()
            x = randn(2, 64, 8, 8).half().contiguous(memory_format=torch.channels_last)
            on_cpu.compile(model, options={"freeze": True})(x)
    assert [[each.operations[1:] for each in plan.steps] for plan in on_cpu.plans()] == [[("add", "relu")]] * 2
