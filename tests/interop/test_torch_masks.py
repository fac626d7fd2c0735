"""The backend finds the causal mask within one that a model spells out."""

import pytest

torch = pytest.importorskip("torch")

from support.peers.torch_backend import Lambda, assert_close, assert_like_eager, randn, step  # noqa: E402

from cudnn_cy._ir.attention import ATTENTION, ATTENTION_BACKWARD  # noqa: E402

F = torch.nn.functional
BATCH, LENGTH = 2, 80


def padding(n, k):
    return k < n[:, None, None, None]


# Of the positions of the queries and of the keys, and the sequences' lengths. Then: is it causal, and does it stay?
MASKS = {
    "causal": (lambda q, k, n: k <= q, True, False),
    "expanded": (lambda q, k, n: (q.new_ones((), dtype=torch.bool) & (q >= k)).expand(BATCH, 1, -1, -1), True, False),
    "a triangle": (lambda q, k, n: torch.ones_like(q + k, dtype=torch.bool).tril(), True, False),
    "padded": (lambda q, k, n: ((k <= q) & padding(n, k)).expand(-1, 4, -1, -1), True, True),
    "a window": (lambda q, k, n: (k <= q) & (q - k < 9), True, True),
    "one key ahead": (lambda q, k, n: k <= q + 1, False, True),
    "one later key": (lambda q, k, n: (k <= q) | ((q == 70) & (k == 79)), False, True),
    "in one sample only": (lambda q, k, n: torch.stack([k <= q, k <= q + 2])[:, None], False, True),
    "a prefix": (lambda q, k, n: (k <= q) | padding(n, k), False, True),
    "negated": (lambda q, k, n: ~((k < q) & padding(n, k)), False, True),
    "cut from below": (lambda q, k, n: ((k <= torch.cat([q, q + LENGTH])) & padding(n, k))[:, :, 5:85], False, True),
    "padding alone": (lambda q, k, n: padding(n, k), False, True),
}


def attention(mask, **keywords):
    def function(q, k, v, lengths):
        queries, keys = (torch.arange(x.shape[2], device=x.device) for x in (q, k))
        return F.scaled_dot_product_attention(q, k, v, mask(queries[:, None], keys, lengths), **keywords)

    return Lambda(function)


def operands(queries=LENGTH, keys=LENGTH, dtype=torch.float64):
    return [*(randn(BATCH, 4, n, 16, dtype=dtype) for n in (queries, keys, keys)), torch.tensor([keys, 33])]


@pytest.mark.parametrize("name", MASKS)
def test_results_and_gradients(bench, name):
    assert_like_eager(bench, attention(MASKS[name][0]), operands())


@pytest.mark.parametrize("name", ["causal", "padded"])
def test_other_counts_of_keys_and_then_sizes_that_vary(bench, name):
    assert_like_eager(bench, attention(MASKS[name][0]), operands(40, 70), operands(70, 40), operands(50, 50))


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_the_settings_of_the_steps(on_cpu, name, is_training):
    mask, is_causal, stays = MASKS[name]
    model, inputs = attention(mask), operands(dtype=torch.bfloat16)
    with torch.set_grad_enabled(is_training):
        step(model, on_cpu.compile(model), inputs)
    nodes = [node for graph, args in on_cpu.calls for node in graph._record(args, {}).program.nodes()]
    found = [node.params["settings"] for node in nodes if node.op in (ATTENTION, ATTENTION_BACKWARD)]
    assert [(each.right == 0, each.has_bias) for each in found] == [(is_causal, stays)] * (1 + is_training)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal", "padded", "a window"])
def test_fused_steps_against_float64(on_gpu, name):
    model, inputs = attention(MASKS[name][0]), [x.cuda() for x in operands(300, 300, torch.float16)]
    inputs[3][1] = 297  # every window holds a key
    ours = step(model, on_gpu.compile(model), inputs)
    wide = step(model, model, [x.double() if x.is_floating_point() else x for x in inputs])
    assert_close(ours[:2], torch.utils._pytree.tree_map(torch.Tensor.half, wide[:2]), 5e-3)
    assert not on_gpu.messages


@pytest.mark.parametrize("name", ["causal", "padded"])
def test_with_dropout_the_gradient_has_the_same_weights(bench, name):
    """The result is linear in the values, so their gradient gives its sum back."""
    q, k, v, lengths = (x.to(bench.device) for x in operands(dtype=torch.float16))
    v = v.abs().requires_grad_()
    y = bench.compile(attention(MASKS[name][0], dropout_p=0.5))(q, k, v, lengths)
    (dv,) = torch.autograd.grad(y, v, torch.ones_like(y))
    assert_close([(dv.double() * v).sum((2, 3))], [y.double().sum((2, 3))], 1e-3)
    assert not bench.messages
