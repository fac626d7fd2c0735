"""Strides, alignment, overlap and size."""

import numpy as np
import pytest
from support.peers.on_torch import assert_agrees, assert_right, attention, batch_norm, randn, torch, wide
from support.project import apart

import cudnn_cy as dnn

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("shape", "kernel"), [((2, 1, 5, 5), 3), ((2, 8, 1, 1), 1)])
def test_the_stride_of_a_single_element_misleads_nothing(shape, kernel, dtype):
    x, w = randn(*shape, dtype=dtype), randn(8, shape[1], kernel, kernel, dtype=dtype)
    results = []
    for odd in (0, 1, 999):
        strides = [odd if size == 1 else stride for size, stride in zip(shape, x.stride(), strict=True)]
        results += assert_agrees(lambda f, x, w: f.conv2d(x, w), x.as_strided(shape, strides), w)
    assert all(result.equal(results[0]) for result in results)


@apart("torch")
def test_misaligned_parameters():
    x, dy = (randn(3, 32, 15, 15).contiguous(memory_format=torch().channels_last) for _ in range(2))
    for dtype in ("float16", "float32"):
        weight, bias = (randn(33, dtype=dtype)[1:] for _ in range(2))
        assert_agrees(batch_norm, x, weight, bias, dy=dy, slack=1 if dtype == "float16" else 4)


@apart("torch")
def test_misaligned_attention_operands():
    k, v, dy = (randn(1, 2, 128, 64) for _ in range(3))
    assert_agrees(attention, randn(1, 2, 128, 65)[..., :64], k, v, dy=dy, slack=2)
    packed = randn(k.numel() + 1)
    for q in (packed[:-1], packed[1:]):
        assert_agrees(attention, q.view(k.shape), k, v, dy=dy, slack=2)


@apart("torch")
def test_a_gradient_of_zero_strides():
    x, weight, bias = (randn(*shape, dtype="float32") for shape in ((4, 10), (10,), (10,)))
    assert_agrees(batch_norm, x, weight, bias, dy=randn(dtype="float32").expand(4, 10), floor=1, slack=4)
    q, k, v = (randn(2, 2, 128, 64) for _ in range(3))
    assert_agrees(attention, q, k, v, dy=randn().expand(q.shape), slack=2)


@apart("cupy")
def test_negative_strides():
    import cupy

    class ByDLPack:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    values = np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)
    for view in (lambda x: x[::-1].T, lambda x: x[:, ::-1].T, lambda x: x[::-1, ::-1]):
        x, expected = view(cupy.asarray(values)), view(values).astype(np.float64)
        np.testing.assert_array_equal(dnn.relu(x).get(), np.maximum(expected, 0))
        np.testing.assert_array_equal(dnn.relu(ByDLPack(x)).numpy(), np.maximum(expected, 0))
        np.testing.assert_allclose(dnn.matmul(x, x.T).get(), expected @ expected.T, atol=1e-5)


CALLS = {
    "conv": lambda f, x, **out: f.conv2d(x, x[:, :, :3, :3].clone(), padding=1, **out),
    "relu": lambda f, x, **out: f.relu(x, **out),
    "softmax": lambda f, x, **out: f.softmax(x, 1, **out),
    "pool": lambda f, x, **out: f.avg_pool2d(x, 3, 1, 1, **out),
    "norm": lambda f, x, **out: f.layer_norm(x, (8,), **out),
    "attention": lambda f, x, **out: f.scaled_dot_product_attention(x, x, x, **out),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_write_reaches_the_view_and_nothing_else(name):
    x, whole = randn(8, 8, 8, 8), randn(8, 9, 8, 17)
    before, view = whole.clone(), whole[:, 1:, :, 1::2].transpose(2, 3)
    assert CALLS[name](dnn, x, out=view) is view
    assert_right(view, CALLS[name](torch().nn.functional, wide(x)), slack=2)
    before[:, 1:, :, 1::2] = view.transpose(2, 3)
    assert whole.equal(before)


@pytest.mark.parametrize("shift", [0, 8, 512])
@pytest.mark.parametrize("name", CALLS)
def test_a_result_may_overlap_its_input(name, shift):
    whole = randn(8**4 + shift)
    x, out = whole[: 8**4].view(8, 8, 8, 8), whole[shift:].view(8, 8, 8, 8)
    expected = CALLS[name](torch().nn.functional, wide(x))
    assert_right(CALLS[name](dnn, x, out=out), expected, slack=2)


def test_a_read_only_result_is_refused():
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.array([-1.0, 2.0])
    with pytest.raises(ValueError, match="read-only"):
        dnn.relu(x, out=x)
    assert x.tolist() == [-1, 2]


def test_an_empty_batch():
    x, w, dy = (randn(*shape, dtype="float32") for shape in ((0, 5, 6, 8), (3, 5, 5, 6), (0, 3, 2, 3)))
    y, dx, dw = assert_agrees(lambda f, x, w: f.conv2d(x, w), x, w, dy=dy)
    assert (y.shape, dx.shape, dw.count_nonzero()) == ((0, 3, 2, 3), x.shape, 0)


@apart("torch")
def test_a_dimension_above_65535():
    calls = [
        lambda f, x, mean, variance: f.batch_norm(x, mean, variance),
        lambda f, x, weight, bias: batch_norm(f, x, weight, bias),
        lambda f, x, weight, bias: f.conv1d(x, weight.reshape(1, 1, 1), bias),
        lambda f, x, *_: f.softmax(x, 0),
        lambda f, x, *_: f.max_pool1d(x, 2),
    ]
    for call in calls:
        arrays = randn(70000, 1, 2, dtype="float32"), randn(1, dtype="float32"), randn(1, dtype="float32").abs()
        assert_agrees(call, *arrays, slack=4)


@pytest.mark.alone
@apart("torch")
def test_convolutions_above_two_to_the_31():
    x, w = (torch().ones(shape, dtype=torch().half, device="cuda") for shape in ((1, 514, 2048, 2048), (1, 514, 3, 3)))
    taps = torch().tensor([2] + [3] * 2046 + [2], dtype=torch().float64)
    assert_right(dnn.conv2d(x, w, padding=1)[0, 0], 514 * taps.outer(taps))
    del x

    x = torch().randn(1, 16, 124, 1282, 722, dtype=torch().bfloat16, device="cuda")
    w = randn(16, 16, 1, 3, 3, dtype="bfloat16")
    y = dnn.conv3d(x, w)
    for depth, row in ((0, 0), (61, 600), (100, 77), (123, 1272)):
        part = x[:, :, depth : depth + 1, row : row + 10]
        assert_right(y[:, :, depth : depth + 1, row : row + 8], torch().conv3d(wide(part), wide(w)))


@pytest.mark.alone
@apart("torch")
def test_the_other_functions_above_two_to_the_31():
    x, w = torch().randn(2**16 + 2, 8, 64, 64, dtype=torch().half, device="cuda"), randn(8, 64)
    ends = [0, 1, 2**15, -2, -1]
    calls = [
        lambda f, x, w: f.max_pool2d(x, 2),
        lambda f, x, w: f.avg_pool2d(x, 2),
        lambda f, x, w: f.softmax(x, 3),
        lambda f, x, w: f.layer_norm(x, (64,)),
        lambda f, x, w: f.linear(x, w),
        lambda f, x, w: f.conv2d(x, w[:, :8].reshape(8, 8, 1, 1)),
        lambda f, x, w: (torch() if f is not dnn else f).sum(x, (2, 3)),
    ]
    for call in calls:
        assert_right(call(dnn, x, w)[ends], call(torch().nn.functional, wide(x[ends]), wide(w)), slack=2)

    sums = sum(
        torch().stack([part.double().pow(n).sum((0, 2, 3), keepdim=True) for n in (1, 2)]) for part in x.split(4096)
    )
    mean, square = sums.cpu() / (x.numel() // 8)
    assert_right(batch_norm(dnn, x)[ends], (wide(x[ends]) - mean) / (square - mean**2 + 1e-5).sqrt())
    kept = dnn.dropout(x, 0.5)[ends]
    assert ((kept == 0) | (kept == 2 * x[ends])).all()
    assert ((kept == 0).float().mean((1, 2, 3)) - 0.5).abs().max() < 0.02
