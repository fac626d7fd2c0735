"""Precision, edge values and the conventions of each operation."""

import math

import pytest
from support.peers.on_torch import assert_agrees, assert_right, attention, randn, torch, wide
from support.project import apart

import cudnn_cy as dnn

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_alpha_and_beta_have_the_right_type(dtype):
    x, w, y = randn(1, 3, 6, 6, dtype=dtype), randn(2, 3, 4, 5, dtype=dtype), randn(1, 2, 3, 2, dtype=dtype)
    product = torch().conv2d(wide(x), wide(w))
    for alpha in (1.0, 0.3):
        assert_right(dnn.conv2d(x, w, alpha=alpha, out=y.fill_(math.nan)), alpha * product)
    blend = 0.3 * product - 0.7 * wide(y)
    assert_right(dnn.conv2d(x, w, alpha=0.3, beta=-0.7, out=y), blend)


def test_half_accumulates_in_float32():
    # Positive terms, so that a sum in half would stall.
    assert_agrees(lambda f, x, w: f.conv3d(x, w), randn(2, 128, 5, 5, 5).abs(), randn(8, 128, 3, 3, 3).abs(), slack=0.5)
    x, w, dy = randn(1, 3, 3, 3), randn(64, 3, 3, 3), randn(1, 64, 3, 3)
    assert_agrees(lambda f, x, w: f.conv2d(x, w, padding=1), x, w, dy=dy, slack=0.5)


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_float32_is_not_tf32(layout):
    shapes = (8, 64, 16, 16), (128, 64, 1, 1), (8, 128, 16, 16)
    x, w, dy = (randn(*shape, dtype="float32").contiguous(memory_format=getattr(torch(), layout)) for shape in shapes)
    assert_agrees(lambda f, x, w: f.conv2d(x, w), x, w, dy=dy, slack=0.3)
    assert_agrees(lambda f, x, w: f.linear(x, w), dy[:, :, 0, :], x[0, :, 0, :], slack=0.3)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_running_variance_is_unbiased(dtype):
    x, mean, variance = torch().arange(1, 5).to(randn(dtype=dtype)), randn(1, dtype=dtype), randn(1, dtype=dtype)
    dnn.batch_norm(x.view(4, 1, 1, 1), mean, variance, training=True, momentum=1.0)
    assert_right(torch().cat([mean, variance]), torch().tensor([2.5, 5 / 3], dtype=torch().float64))


def test_one_value_a_channel_is_refused():
    statistics = randn(2, 8, dtype="float32")
    before = statistics.clone()
    with pytest.raises(ValueError, match="batch_norm"):
        dnn.batch_norm(randn(1, 8, 1, 1, dtype="float32"), *statistics, training=True)
    assert statistics.equal(before)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_softmax_does_not_overflow(dtype):
    x = randn(512, dtype=dtype).fill_(-1000)
    assert dnn.softmax(x, 0).tolist() == [1 / 512] * 512
    assert dnn.softmax(x.new_tensor([0, -math.inf]), 0).tolist() == [1, 0]
    assert_agrees(lambda f, x: f.log_softmax(x, 0), x)


@pytest.mark.parametrize("pool", ["max_pool1d", "avg_pool1d"])
def test_a_window_wholly_in_the_padding_is_refused(pool):
    with pytest.raises(ValueError, match="padding"):
        getattr(dnn, pool)(randn(1, 1, 3), 3, padding=4)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_uneven_padding_stays_uneven():
    x, w, dy = (randn(1, 1, size, size, dtype="float32") for size in (6, 2, 6))
    assert_agrees(lambda f, x, w: f.conv2d(x, w, dilation=3, padding="same"), x, w, dy=dy)
    for counted in (False, True):
        assert_agrees(lambda f, x, counted=counted: f.avg_pool2d(x, 3, 2, 1, True, counted), x, dy=dy[..., :4, :4])


def test_groups_are_not_mixed_up():
    x, w = (torch().randint(-128, 128, shape, device="cuda").char() for shape in ((1, 4, 1, 1), (4, 2, 1, 1)))
    assert dnn.conv2d(x, w, groups=2).tolist() == torch().conv2d(wide(x.float()), wide(w.float()), groups=2).tolist()


@apart("torch")
def test_very_negative_scores_give_finite_gradients():
    torch().manual_seed(0)
    q, k, v, dy = (randn(1, 1, 704, 64, dtype="bfloat16") for _ in range(4))
    q[..., 0], k[..., 0] = 1, -960
    mask = torch().ones(704, 704, dtype=torch().bool, device="cuda").tril()
    twins = [wide(x).requires_grad_() for x in (q, k, v)]
    y = attention(torch().nn.functional, *twins, mask.cpu())
    expected = [y, *torch().autograd.grad(y, twins, wide(dy))]
    y, pullback = dnn.vjp(dnn.scaled_dot_product_attention, q, k, v, mask)
    actual = [y, *pullback(dy)[:3]]
    assert all(x.isfinite().all() for x in actual)
    # The gradient of that one feature is 0 only by the cancellation of terms that are 960 times as large as the others.
    assert actual[1][..., 0].abs().max() < 960 * 2**-8 * expected[1].abs().max()
    actual[1], expected[1] = actual[1][..., 1:], expected[1][..., 1:]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_right(ours, theirs)


@apart("torch")
def test_the_gradient_for_one_query():
    q, k, v, dy = (randn(1, 1, length, 64, dtype="bfloat16") for length in (1, 128, 128, 1))
    assert_agrees(attention, q, k, v, dy=dy, slack=2)


def test_a_fully_masked_row():
    q, k, v, dy = (randn(1, 2, 64, 64) for _ in range(4))
    mask = randn(64, 64) < 1
    mask[5] = False
    y, *gradients = assert_agrees(attention, q, k, v, mask, dy=dy, slack=2)
    assert not y[:, :, 5].any()
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_a_gradient_in_another_layout_than_its_output():
    q, k, v = (randn(2, 4, 128, 64) for _ in range(3))
    assert_agrees(attention, q, k, v, dy=randn(2, 128, 4, 64).transpose(1, 2), slack=2)


def test_calls_that_differ_in_one_thing_are_both_right():
    def block(x, w, scale, stride):
        return dnn.conv2d(x, w, stride=stride) * scale

    fused, whole, w = dnn.fuse(block), randn(2 * 16**3 + 1, dtype="float32"), randn(16, 16, 3, 3, dtype="float32")
    x = whole[:-1].view(2, 16, 16, 16)
    usual = {"x": x, "w": w, "scale": 2.0, "stride": 1}
    changes = [{"x": x.transpose(2, 3)}, {"x": x.transpose(1, 3)}, {"x": whole[1:].view(x.shape)}]
    changes += [{"x": x.half(), "w": w.half()}, {"x": x.bfloat16(), "w": w.bfloat16()}, {"w": w.transpose(0, 1)}]
    changes += [{"scale": 3.0}, {"scale": 3}, {"scale": True}, {"stride": 2}, {"stride": (2, 1)}]
    with dnn.options(allow_tf32=True):
        fused(**usual)  # if this plan served the calls below, they would lack the digits of float32
    for change in changes:
        for call in (usual, usual | change):
            expected = torch().conv2d(wide(call["x"]), wide(call["w"]), stride=call["stride"]) * call["scale"]
            assert_right(fused(**call), expected)
