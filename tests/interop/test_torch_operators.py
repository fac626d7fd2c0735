"""The rules of the table, forward and backward, against eager PyTorch in float64."""

import pytest

torch = pytest.importorskip("torch")

from support.peers.torch_backend import Lambda, assert_close, assert_like_eager, randn  # noqa: E402

nn, F = torch.nn, torch.nn.functional


def elementwise(x, y):
    unary = [F.relu, F.gelu, F.silu, F.elu, F.selu, F.mish, F.softplus, F.leaky_relu, F.hardswish, F.hardtanh, F.glu]
    unary += [F.hardsigmoid, torch.sigmoid, torch.tanh, torch.abs, torch.erf, torch.sin, torch.floor, torch.isinf]
    unary += [
        torch.expm1,
        lambda x: (x * 1e-12).expm1(),
        lambda x: (x.abs() * 1e-12).log1p(),
        lambda x: x.abs().log1p(),
    ]
    unary += [torch.exp2, torch.round, lambda x: ((x * 4).floor() / 2).round()]
    binary = [torch.maximum, torch.atan2, torch.remainder, torch.div, torch.rsub, torch.lt]
    others = (
        x.abs() ** y,
        2**x,
        x.clamp(-0.5, 0.5),
        x.masked_fill(y > 0, 2),
        torch.addcmul(x, x, y),
        (x * 3).long() // 2,
    )
    return [f(x) for f in unary], [f(x, y) for f in binary], others, F.threshold(x, 0.2, 3.0), x.lerp(y, 0.3)


def reductions(x, y):
    found = [x.sum(), x.mean((0, 2)), x.amax(1), x.max(2), x.var(1), x.std(), torch.var_mean(x, 2), x.norm(dim=1)]
    found += [x.softmax(1), x.log_softmax(-1), x.logsumexp(0), x.cumsum(1), x.topk(2), x.sort(1), (x > 0).any(1)]
    labels = y.argmax(1)
    losses = F.cross_entropy(x, labels, label_smoothing=0.1), F.nll_loss(x[..., 0, 0], labels[:, 0, 0], ignore_index=1)
    return found, losses, F.mse_loss(x, y), F.binary_cross_entropy_with_logits(x, y.sigmoid()), F.smooth_l1_loss(x, y)


def indexing(x, y):
    rows, z = y[0, 0].argmax(1), x.clone()
    z[:, 1:3] = y[:, :2]
    z[0, :, 2] *= 2
    found = [z, x[:, :, rows], x[rows % 2, :, rows], x.gather(3, y.argsort(3)), x.index_select(2, rows), x.flip(1)]
    found += [x.roll(2, 3), x.repeat(1, 2, 1, 1), x.triu(1), torch.cat(x.split([1, 3], 1)[::-1], 1), x[..., ::2] + 1]
    found += [torch.stack(x.unbind(1)), F.embedding(rows, x[0, 0], padding_idx=1), x.index_add(2, rows, y)]
    found += [x.unfold(2, 3, 2).unfold(-2, 2, 3).sin(), (x * 2).unfold(1, 2, 1).sin(), x.unfold(0, 2, 1)]
    return found, x.scatter_add(3, y.argsort(3), y), x.new_ones(3) + x[:1].squeeze(0).sum(), F.pixel_shuffle(x, 2)


def images(x, y):
    found = [F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)]
    found += [F.adaptive_avg_pool2d(x, (4, 3)), F.max_pool1d(x[0], 2), F.avg_pool3d(x, 2), F.avg_pool1d(x[0], 2)]
    found += [F.interpolate(x, scale_factor=1.5, mode=mode) for mode in ("nearest", "bilinear", "bicubic")]
    found += [F.pad(x, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")]
    w = y[:, :, :3, :3]
    found += [F.conv_transpose2d(x[:, :2], w, y[0, :, 0, 0], 2, 1, 1), F.conv1d(x[0], y[:, :3, 0, :2], groups=2)]
    found += [F.grid_sample(x, y[..., :2].tanh(), align_corners=False)]
    return found, F.conv2d(x, w, padding="same", dilation=2), F.max_pool2d(x, 2, return_indices=True)


def norms(x, y):
    w, b, last = y[0, :, 0, 0], y[1, :, 0, 0], y[0, 0, 0]
    found = [F.layer_norm(x, (6,), last, last), F.layer_norm(x, (6, 6)), F.rms_norm(x, (6,), last, 1e-5)]
    found += [F.group_norm(x, 2, w, b).relu_(), F.instance_norm(x), F.instance_norm(x, weight=w, bias=b)]
    found += [torch._weight_norm(x, y[:, :1, :1, :1], 0)]
    return found, F.batch_norm(x, None, None, training=True), F.normalize(x), F.local_response_norm(x, 2)


def products(x, y):
    attend = F.scaled_dot_product_attention
    found = [attend(x, x, x), attend(x, y, y, y), attend(x, y, x, y[0, 0] > -1, scale=0.3), attend(x[0], y[0], y[1])]
    found += [x @ y, torch.baddbmm(x[0], x[1], y[0], beta=0.5, alpha=2), torch.einsum("abcd,abed->ce", x, y)]
    return found, x[0, 0] @ y[0, 0, 0], F.linear(x, y[0, 0], y[1, 0, 0])


@pytest.mark.parametrize("function", [elementwise, reductions, indexing, images, norms, products])
def test_functions(on_cpu, function):
    # PyTorch's gradient of hardsigmoid has a constant of float32.
    assert_like_eager(on_cpu, Lambda(function), (randn(2, 4, 6, 6), randn(2, 4, 6, 6)), tolerance=1e-7, fullgraph=True)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [norms, products])
def test_saved_statistics_on_the_gpu(on_gpu, function):
    # On a GPU, PyTorch's weight norm has only the digits of float32.
    assert_like_eager(on_gpu, Lambda(function), (randn(2, 4, 6, 6), randn(2, 4, 6, 6)), tolerance=1e-6, fullgraph=True)


def test_integers_become_floats_before_any_arithmetic(bench):
    def function(*xs):
        return [f(x) for x in xs for f in (torch.expm1, torch.log1p, torch.exp2)], torch.log1p(xs[0] + 250)

    xs = [
        torch.arange(6, device=bench.device).to(dtype) for dtype in (torch.uint8, torch.int8, torch.int64, torch.bool)
    ]
    assert_close(bench.compile(function)(*xs), function(*xs), 1e-6)
    assert not bench.messages


def test_recurrent_layers(bench):
    p = float(bench.device == "cpu")  # the one mask that both sides share, but cuDNN would divide by 1 - p
    layers = nn.LSTM(4, 6, 2, proj_size=3, bias=False), nn.RNN(4, 5, nonlinearity="relu"), nn.GRU(4, 3, 2, dropout=p)
    model = Lambda(lambda layers, x: [layer(x) for layer in layers], *layers)
    assert_like_eager(bench, model, (randn(3, 2, 4),))


def test_running_statistics(bench):
    layers = nn.InstanceNorm1d(4, track_running_stats=True), nn.BatchNorm1d(4, affine=False)
    assert_like_eager(bench, Lambda(lambda layers, x: [layer(x) for layer in layers], *layers), (randn(3, 4, 5),))


def _hidden(*shape):
    """A mask that leaves the first key to each query."""
    return (torch.rand(shape) < 0.4) & (torch.arange(shape[-1]) > 0)


@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_transformer_layers_in_inference(bench, activation, norm_first):
    """Without gradients, each of these layers is one operator of PyTorch's."""

    def function(layers, x, of_pairs, of_heads, of_keys):
        encoder, attention = layers
        masks = [(None, None), (of_pairs, None), (None, of_keys), (of_heads, of_keys)]
        found = [encoder(x, *pair) for pair in masks] + [attention(x, x, x, need_weights=False)[0]]
        return found, attention(x, x, x, of_keys), attention(x, x, x, attn_mask=of_pairs, average_attn_weights=False)

    encoder = nn.TransformerEncoderLayer(8, 2, 12, 0.1, activation, batch_first=True, norm_first=norm_first)
    model = Lambda(function, encoder, nn.MultiheadAttention(8, 4, batch_first=True)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * 0.1
    with torch.no_grad():
        batch = randn(3, 5, 8), _hidden(5, 5), _hidden(6, 5, 5), _hidden(3, 5)
        assert_like_eager(bench, model, batch, eager="cpu", fullgraph=True)
