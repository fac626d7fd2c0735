"""With deterministic=True, a hundred runs give the same bits. The sizes are such that sums are split among blocks."""

import numpy as np
import pytest
from support.running import normal

import cudnn_cy as dnn
from cudnn_cy import layers

IMAGES, HEADS = (16, 32, 28, 28), (2, 4, 512, 64)
LABELS = np.random.default_rng(0).integers(1, 8, (16, 20))


def normed(x, weight, bias):
    return dnn.relu(dnn.batch_norm(x, None, None, weight, bias, training=True))


CASES = {
    "conv": (lambda x, w, b: dnn.conv2d(x, w, b, padding=1), [IMAGES, (32, 32, 3, 3), (32,)]),
    "strided": (lambda x, w: dnn.conv2d(x, w, stride=2, dilation=2), [IMAGES, (16, 32, 5, 5)]),
    "depthwise": (lambda x, w: dnn.conv2d(x, w, groups=32), [IMAGES, (32, 1, 3, 3)]),
    "first": (lambda x, w: dnn.conv2d(x, w, stride=2), [(16, 3, 64, 64), (16, 3, 7, 7)]),
    "conv3d": (dnn.conv3d, [(4, 8, 12, 12, 12), (8, 8, 3, 3, 3)]),
    "linear": (dnn.linear, [(8192, 64), (32, 64), (32,)]),
    "batch_norm": (normed, [IMAGES, (32,), (32,)]),
    "layer_norm": (lambda x, w, b: dnn.layer_norm(x, (256,), w, b), [(4096, 256), (256,), (256,)]),
    "instance_norm": (lambda x, w, b: dnn.instance_norm(x, weight=w, bias=b), [IMAGES, (32,), (32,)]),
    "group_norm": (lambda x, w, b: dnn.group_norm(x, 4, w, b), [IMAGES, (32,), (32,)]),
    "response_norm": (lambda x: dnn.local_response_norm(x, 5), [IMAGES]),
    "pooling": (lambda x: dnn.max_pool2d(x, 5, 1) + dnn.avg_pool2d(x, 5, 1), [IMAGES]),
    "sampling": (lambda x, grid: dnn.grid_sample(x, grid, align_corners=False), [(2, 4, 6, 6), (2, 32, 32, 2)]),
    "resizing": (lambda x: dnn.interpolate(x, (40, 40), mode="bilinear"), [(2, 4, 6, 6)]),
    "reduction": (lambda x: dnn.softmax(x, 0) * dnn.sum(x), [(4096, 256)]),
    "attention": (lambda *xs: dnn.scaled_dot_product_attention(*xs, is_causal=True), [HEADS] * 3),
    "grouped": (
        lambda *xs: dnn.scaled_dot_product_attention(*xs, enable_gqa=True),
        [HEADS, (2, 1, 512, 64), (2, 1, 512, 64), (512, 512)],
    ),
    "ctc": (lambda x: dnn.ctc_loss(dnn.log_softmax(x, 2), LABELS, (64,) * 16, (20,) * 16), [(64, 16, 8)]),
    "dropout": (lambda x: dnn.dropout(x, seed=1), [IMAGES]),
}


def assert_repeats(run):
    for repeats in zip(*(run() for _ in range(100)), strict=True):
        first = repeats[0].numpy()
        assert np.isfinite(first).all()
        assert first.any()
        assert {x.numpy().tobytes() for x in repeats} == {first.tobytes()}


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "layout"), [("float32", "contiguous"), ("float16", "channels_last")])
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_repeat_exactly(name, dtype, layout):
    function, shapes = CASES[name]
    rng = np.random.default_rng(0)
    is_image = len(shapes[0]) > 3 and shapes[0] != HEADS
    arrays = [normal(rng, s, dtype, layout if is_image and len(s) > 3 else "contiguous").on_gpu() for s in shapes]

    def run():
        y, pullback = dnn.vjp(function, *arrays)
        return y, *pullback(dy)

    with dnn.options(deterministic=True):
        dy = normal(rng, dnn.vjp(function, *arrays)[0].shape, dtype, scale=0.1).on_gpu()
        assert_repeats(run)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_recurrent_layer_repeats_exactly(dtype):
    layer = layers.LSTM(32, 64, 2, bidirectional=True, dtype=dtype)
    x, dy = (normal(np.random.default_rng(0), (20, 16, size), dtype).on_gpu() for size in (32, 128))

    def run():
        (y, _), pullback = layer.vjp(x)
        dx, gradients = pullback((dy, None))
        return y, dx, *gradients.values()

    with dnn.options(deterministic=True):
        assert_repeats(run)


@pytest.mark.gpu
def test_autotuning_keeps_to_deterministic_engines():
    function, shapes = CASES["conv"]
    arrays = [normal(np.random.default_rng(0), shape, "float32").on_gpu() for shape in shapes]
    with dnn.options(deterministic=True, autotune=True):
        assert_repeats(lambda: dnn.vjp(function, *arrays)[1](arrays[0]))
