"""Under torch.compile, a fused function finds the tensors that it reaches through other code."""

import types

import pytest

import cudnn_cy as dnn

torch = pytest.importorskip("torch")
BACKENDS = pytest.mark.parametrize("backend", ["eager", "aot_eager"])


@pytest.fixture(autouse=True)
def our_calls(bench, monkeypatch):
    bench.run_our_calls(monkeypatch)


def assert_follows(function, weight, backend):
    """`function` multiplies by the weight."""
    fused, x = dnn.fuse(function), torch.randn_like(weight)
    compiled = torch.compile(lambda x: fused(x.cos()), backend=backend, fullgraph=True)
    for _ in range(2):
        y = compiled(x)
        torch.testing.assert_close(y, x.cos() * weight)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), weight)[0], x.cos())
        with torch.no_grad():
            weight.add_(1)


@BACKENDS
def test_through_an_installed_package(bench, backend):
    package = types.ModuleType("weights")
    exec(
        compile("def first(): return second()\ndef second(): return WEIGHT", "/site-packages/weights.py", "exec"),
        vars(package),
    )
    package.WEIGHT = torch.randn(3, dtype=torch.float64, device=bench.device, requires_grad=True)
    assert_follows(lambda x: x * package.first(), package.WEIGHT, backend)


def test_through_a_constructor(bench):
    weight = torch.randn(3, dtype=torch.float64, device=bench.device, requires_grad=True)
    kinds = [type("Holder", (), {"__init__": lambda self: setattr(self, "weight", weight)})]
    assert_follows(lambda x: x * kinds[0]().weight, weight, "aot_eager")


@BACKENDS
def test_through_a_whole_model(bench, backend):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(num_hidden_layers=1, hidden_size=8, num_attention_heads=2, vocab_size=4)
    model = transformers.LlamaForCausalLM(config).to(bench.device, torch.float64)
    assert_follows(
        lambda x: x * model.get_input_embeddings().weight * (model.config.vocab_size / 4),
        model.model.embed_tokens.weight,
        backend,
    )
