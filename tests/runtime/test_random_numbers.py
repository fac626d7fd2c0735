"""Dropout follows PyTorch's generator for its tensors, and ours for other arrays."""

import numpy as np
import pytest
from support.peers.on_torch import torch

import cudnn_cy as dnn

pytestmark = pytest.mark.gpu
ONES = np.ones((2, 2, 128, 64), np.float16)


@dnn.fuse
def draws(x):
    return dnn.dropout(x), dnn.dropout(x), dnn.scaled_dot_product_attention(x, x, x, dropout_p=0.5)


def are_equal(first, second):
    return [a.tolist() == b.tolist() for a, b in zip(first, second, strict=True)]


@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize("library", ["torch", "ours"])
def test_a_seed_repeats_the_masks(library, is_replayed):
    x = torch().tensor(ONES, device="cuda") if library == "torch" else dnn.asarray(ONES)
    call, runs = draws.compile(x).capture(x) if is_replayed else lambda: draws(x), []
    for seed in (1, None, 1, 2):
        if seed:
            (torch() if library == "torch" else dnn).manual_seed(seed)
        runs.append([y.clone() for y in call()])
    assert [are_equal(runs[0], other) for other in runs[1:]] == [[False] * 3, [True] * 3, [False] * 3]
    assert abs(np.corrcoef([np.ravel(y.tolist()) for y in runs[0][:2]])[0, 1]) < 0.03


def test_each_replay_of_pytorch_s_graph_draws_anew():
    x, graph = torch().ones(4096, device="cuda"), torch().cuda.CUDAGraph()
    with torch().cuda.graph(graph):
        y = dnn.dropout(x)
    first, second = ([graph.replay(), y.tolist()][1] for _ in range(2))
    assert first != second


def test_a_checkpoint_draws_its_mask_again():
    from torch.utils.checkpoint import checkpoint

    from cudnn_cy.interop.torch import autograd

    x = torch().ones(4096, device="cuda", requires_grad=True)
    y = checkpoint(autograd(lambda x: dnn.dropout(x, 0.5)), x, use_reentrant=False)
    y.sum().backward()
    assert x.grad.equal(y)


def test_streams_draw_apart():
    cupy = pytest.importorskip("cupy")
    x, masks = cupy.ones(1 << 16, "f"), []
    cupy.cuda.Device().synchronize()
    for _ in range(4):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            masks.append((dnn.dropout(x), stream))
    cupy.cuda.Device().synchronize()
    assert np.abs(np.corrcoef([mask.get() for mask, _ in masks]) - np.eye(4)).max() < 0.03
