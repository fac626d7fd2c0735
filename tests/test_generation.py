"""examples/generate_text.py, beside transformers' Llama."""

import copy
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from support.project import ROOT
from support.running import array, check

import cudnn_cy as dnn

example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/generate_text.py")))
PROMPTS = [list(range(5, 26)), [7, 900, 3]]


@pytest.fixture
def saved(tmp_path):
    """A model in float64 whose weights bfloat16 holds exactly, and what the example reads of its files."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**example.SMALL, initializer_range=0.08))
    for weight in (each for each in model.parameters() if each.ndim == 1):
        torch.nn.init.uniform_(weight, 0.5, 1.5)
    model.bfloat16().save_pretrained(tmp_path)
    exact = transformers.LlamaForCausalLM(copy.deepcopy(model.config)).double().eval().requires_grad_(False)
    exact.load_state_dict(model.state_dict())
    return lambda tokens: exact(torch.tensor([tokens])).logits[0].numpy(), *example.load(tmp_path)


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-4), ("float16", 1e-2)])
def test_the_logits_are_those_of_transformers(run, saved, dtype, limit):
    logits_of, config, weights = saved

    def two_steps(tokens, counts, table, *arrays):
        model = example.Llama(config, dict(zip(weights, arrays, strict=True)))
        caches = [[dnn.full(model.cache_shape(4), np.nan, dtype=dtype) for _ in range(2)] for _ in range(2)]
        first = model.logits(tokens, counts, counts * 0, table, caches)
        return [first, model.logits(tokens[:, :1], counts * 0 + 1, counts, table, caches)]

    tokens = array([PROMPTS[0], PROMPTS[1] + [0] * 18], "int64")
    indices = array([21, 3], "int32"), array([[2, 0], [3, 1]], "int32")
    actual = run(two_steps, tokens, *indices, *(array(x, dtype) for x in weights.values()))
    expected = np.stack([logits_of([*prompt, prompt[0]])[-2:] for prompt in PROMPTS], 1)
    check(actual, list(expected), "float32", tolerance=limit)


@pytest.mark.gpu
def test_each_token_is_among_the_likeliest(saved):
    logits_of, config, weights = saved
    model = example.Llama(config, {name: dnn.constant(dnn.asarray(x, "float16")) for name, x in weights.items()})
    for prompt, tokens in zip(PROMPTS, example.generate(model, PROMPTS, 30, k=3).tolist(), strict=True):
        logits = logits_of(prompt + tokens)[len(prompt) - 1 : -1]
        chosen, ranked = logits[np.arange(30), tokens], np.sort(logits)
        assert (chosen > ranked[:, -3] - 0.05).all()
        assert (chosen < ranked[:, -1]).any()


@pytest.mark.planning
@pytest.mark.since("9.14")
def test_a_step_is_planned_with_fused_attention_and_no_copy_of_the_cache():
    plan = example.plan_for_an_h100(example.SMALL, example.random_weights(example.SMALL), "bfloat16")
    assert [step.operations for step in plan.steps if step.kind == "backend"] == [("attention",)] * 2
    assert plan.memory < 8 * 2 * example.PAGE * 64 * 2  # the bytes of one layer's keys
