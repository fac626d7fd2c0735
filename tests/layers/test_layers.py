"""Each layer against its namesake in torch.nn, in float64."""

import numpy as np
import pytest
from support import running

import cudnn_cy as dnn
from cudnn_cy import layers

torch = pytest.importorskip("torch")
nn = torch.nn


def product(name, shape, *sizes, **options):
    twin = lambda: getattr(nn, name)(*sizes, **options)  # noqa: E731
    return shape, twin, lambda m: getattr(layers, name)(m.weight, m.bias, **options)


def plain(name, *arguments, shape=(2, 4, 7, 6), **options):
    return (
        shape,
        lambda: getattr(nn, name)(*arguments, **options),
        lambda _: getattr(layers, name)(*arguments, **options),
    )


def statistics(kind, **options):
    return lambda m: kind(m.running_mean, m.running_var, m.weight, m.bias, **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 8, 3, 2, 1), nn.BatchNorm2d(8)
        self.downsample = nn.Sequential(nn.Conv2d(4, 8, 1, 2))

    def forward(self, x):
        return torch.relu(self.bn(self.conv(x)) + self.downsample(x))


def block(m):
    return layers.Residual(
        conv=layers.Conv2d(m.conv.weight, m.conv.bias, 2, 1),
        bn=statistics(layers.BatchNorm)(m.bn),
        shortcut={"downsample": dnn.Pipeline(layers.Conv2d(m.downsample[0].weight, m.downsample[0].bias, 2))},
        activation=dnn.relu,
    )


IMAGES = (3, 4, 7, 6)
WITH_ARRAYS = {
    "Linear": product("Linear", (3, 2, 5), 5, 4),
    "Conv1d": product("Conv1d", (2, 4, 9), 4, 6, 3, stride=2, padding=1, groups=2),
    "Conv2d": product("Conv2d", IMAGES, 4, 6, 3, padding="same", dilation=2),
    "Conv3d": product("Conv3d", (2, 2, 4, 5, 6), 2, 3, 2, stride=(1, 2, 1)),
    "ConvTranspose1d": product("ConvTranspose1d", (2, 4, 5), 4, 6, 3, stride=2, output_padding=1, groups=2),
    "ConvTranspose2d": product("ConvTranspose2d", IMAGES, 4, 3, 3, padding=1, dilation=2),
    "ConvTranspose3d": product("ConvTranspose3d", (1, 2, 3, 3, 4), 2, 3, 2, stride=2),
    "BatchNorm": (IMAGES, lambda: nn.BatchNorm2d(4, 0.01, 0.3), statistics(layers.BatchNorm, eps=0.01, momentum=0.3)),
    "bare BatchNorm": (
        (5, 4),
        lambda: nn.BatchNorm1d(4, affine=False, track_running_stats=False),
        statistics(layers.BatchNorm),
    ),
    "InstanceNorm": (
        IMAGES,
        lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        statistics(layers.InstanceNorm),
    ),
    "LayerNorm": (
        IMAGES,
        lambda: nn.LayerNorm((7, 6), 0.01),
        lambda m: layers.LayerNorm((7, 6), m.weight, m.bias, 0.01),
    ),
    "RMSNorm": (IMAGES, lambda: nn.RMSNorm(6), lambda m: layers.RMSNorm(6, m.weight)),
    "GroupNorm": (IMAGES, lambda: nn.GroupNorm(2, 4, 0.01), lambda m: layers.GroupNorm(2, m.weight, m.bias, 0.01)),
    "Residual": (IMAGES, Block, block),
}
CASES = WITH_ARRAYS | {
    **{name: plain(name) for name in "ReLU ReLU6 SiLU Sigmoid Tanh Hardsigmoid Hardswish Flatten Identity".split()},  # noqa: SIM905
    "reflected Conv2d": product("Conv2d", IMAGES, 4, 6, (2, 4), padding="same", padding_mode="reflect"),
    "circular Conv1d": product("Conv1d", (4, 9), 4, 6, 3, stride=2, padding=2, padding_mode="circular"),
    "AvgPool2d with a divisor": plain("AvgPool2d", 3, 2, 1, True, False, 5),
    "LeakyReLU": plain("LeakyReLU", 0.2),
    "ELU": plain("ELU", 0.7),
    "GELU": plain("GELU", "tanh"),
    "Softplus": plain("Softplus", 2.0, 3.0),
    "Hardtanh": plain("Hardtanh", -0.5, 0.25),
    "Softmax": plain("Softmax", 1),
    "LogSoftmax": plain("LogSoftmax", -1),
    "Dropout": plain("Dropout", 0.3),
    "LocalResponseNorm": plain("LocalResponseNorm", 3, 0.5, 0.6, 2.0),
    "MaxPool1d": plain("MaxPool1d", 2, 1, 1, 2, shape=(2, 3, 9)),
    "MaxPool2d": plain("MaxPool2d", 3, 2, ceil_mode=True),
    "MaxPool3d": plain("MaxPool3d", 2, shape=(1, 2, 4, 5, 6)),
    "AvgPool1d": plain("AvgPool1d", 3, 2, 1, shape=(2, 3, 9)),
    "AvgPool2d": plain("AvgPool2d", 3, 2, 1, True, False),
    "AvgPool3d": plain("AvgPool3d", 2, shape=(1, 2, 4, 5, 6)),
    "AdaptiveAvgPool1d": plain("AdaptiveAvgPool1d", 4, shape=(2, 3, 9)),
    "AdaptiveAvgPool3d": plain("AdaptiveAvgPool3d", 2, shape=(1, 2, 4, 5, 6)),
    "AdaptiveAvgPool2d": plain("AdaptiveAvgPool2d", (3, 2)),
}


def twins(name):
    shape, make_twin, make = CASES[name]
    torch.manual_seed(0)
    twin = make_twin().double()
    for tensor in twin.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim <= 2:
            tensor.uniform_(0.5, 1.5)
    return make(twin), twin, torch.randn(shape, dtype=torch.float64) * 3


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected.detach().numpy(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_eval_mode_and_keys(name):
    layer, twin, x = twins(name)
    assert list(layer.state_dict()) == list(twin.state_dict())
    assert [key for key, _ in layer.named_parameters()] == [key for key, _ in twin.named_parameters()]
    assert_close(running.interpret(layer.freeze(), running.array(x.numpy(), "float64")).values, twin.eval()(x))


@pytest.mark.parametrize("name", ["ReLU", "ReLU6", "LeakyReLU", "ELU", "SiLU", "Hardtanh", "Hardsigmoid", "Hardswish"])
def test_inplace_writes_to_the_input(name):
    def function(x):
        doubled = x * 2
        return getattr(layers, name)(inplace=True)(doubled), doubled

    x = running.normal(np.random.default_rng(0), (3, 8))
    for result in running.interpret(function, x):
        assert_close(result.values, getattr(nn, name)()(torch.tensor(x.values) * 2))


def test_max_pooling_returns_indices():
    x, arguments = running.normal(np.random.default_rng(0), IMAGES), (3, 2, 1, 1, True, True)
    results = running.interpret(layers.MaxPool2d(*arguments), x)
    for result, expected in zip(results, nn.MaxPool2d(*arguments)(torch.tensor(x.values)), strict=True):
        assert_close(result.values, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", WITH_ARRAYS)
def test_results_gradients_and_statistics(name, training):
    layer, twin, x = twins(name)
    layer.train(training), twin.train(training)
    assert_close(layer(x.numpy()), twin(x))

    y, pullback = layer.vjp(x.numpy())
    expected = twin(x.requires_grad_())
    dy = torch.randn_like(expected)
    expected.backward(dy)
    dx, gradients = pullback(dy.numpy())
    assert isinstance(y, np.ndarray) and isinstance(dx, np.ndarray)
    assert_close(y, expected)
    assert_close(dx, x.grad)
    assert list(gradients) == [key for key, _ in twin.named_parameters()]
    for key, parameter in twin.named_parameters():
        assert_close(gradients[key], parameter.grad)
    for key, array in layer.state_dict().items():
        assert_close(array, twin.state_dict()[key])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_pytorchs_state_dicts_load(device, dtype):
    layer, _, _ = twins("Residual")
    other = Block().to(device, dtype, memory_format=torch.channels_last)
    other.bn.num_batches_tracked += 7
    assert layer.load_state_dict(other.state_dict(keep_vars=True)) == ([], [])
    for key, array in layer.state_dict().items():
        assert str(array.dtype) == ("int64" if key.endswith("tracked") else "float64")
        assert_close(array, other.state_dict()[key].double().cpu())
