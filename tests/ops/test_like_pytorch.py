"""A call written for PyTorch gives PyTorch's shape, dtype and numbers. It runs on the CPU, and ours is interpreted."""

import itertools
import math

import pytest
from support.running import array, check, interpret, normal

import cudnn_cy as dnn

torch = pytest.importorskip("torch")


class Namesakes:
    def __getattr__(self, name):
        return next(getattr(each, name) for each in (torch.nn.functional, torch, torch.linalg) if hasattr(each, name))


# Each takes the library, x of (2, 4, 5, 6), w of (4, 2, 3, 2) and b of (4,).
CALLS = [
    lambda f, x, w, b: f.conv2d(x, w, b, (2, 1), (1, 0), (1, 2), 2),
    lambda f, x, w, b: f.conv2d(input=x[0], weight=w, bias=b, padding="same", dilation=3, groups=2),
    lambda f, x, w, b: f.conv1d(x[0, :, :2], w[..., 0], stride=[2], padding="valid"),
    lambda f, x, w, b: f.conv3d(x[:, None], w[:, None], b, padding=(1, 0, 2)),
    lambda f, x, w, b: f.conv_transpose2d(x, w, b, (2, 3), (1, 2), (1, 2), 2, (1, 2)),
    lambda f, x, w, b: f.conv_transpose2d(x[0], w, output_padding=(2, 1), padding=(1, 3), dilation=3),
    lambda f, x, w, b: f.linear(x.permute(0, 2, 3, 1), w[:, 0, :, 0].T, bias=b[:3]),
    lambda f, x, w, b: f.linear(x.transpose(1, 3), b),
    lambda f, x, w, b: f.matmul(b, x.transpose(1, 2)),
    lambda f, x, w, b: f.add(x, x[0, 0], alpha=-0.5),
    lambda f, x, w, b: f.div(x, x[0, 0, 0], rounding_mode="trunc") + f.div(x, 0.1, rounding_mode="floor"),
    lambda f, x, w, b: f.remainder(x, -0.7) + f.fmod(x, 0.3) + 2 % x,
    lambda f, x, w, b: f.pow(x, exponent=-2) + x**0 + x**-1 + abs(x) ** 0.5 + f.pow(2, x),
    lambda f, x, w, b: f.leaky_relu(x) + f.leaky_relu(x, negative_slope=2.0) + f.elu(x, alpha=0.3),
    lambda f, x, w, b: f.softplus(x * 15) + f.softplus(x, beta=-2, threshold=1),
    lambda f, x, w, b: f.gelu(x) + f.gelu(x, approximate="tanh") * f.silu(x),
    lambda f, x, w, b: f.hardtanh(x, min_val=-0.5) + f.relu6(x * 5) + f.hardswish(x * 3),
    lambda f, x, w, b: f.clamp(x, max=0.5) + f.clip(x, 1, -1) + x.clamp(min=x[0]),
    lambda f, x, w, b: f.where(x > 0, 1.0, 0),
    lambda f, x, w, b: x.where(x > 0, 2).masked_fill(x < -1, -math.inf),
    lambda f, x, w, b: f.sum(x, dim=(0, -1), keepdim=True) + f.mean(x) + f.prod(x, 0),
    lambda f, x, w, b: f.sum(x * 3, 1, dtype=torch.int32),
    lambda f, x, w, b: f.amax(x) + f.amin(x, (1, 2), True),
    lambda f, x, w, b: f.norm(x) + f.norm(x, p=3, dim=1) + f.vector_norm(x, ord=-1, dim=(0, 1)),
    lambda f, x, w, b: f.var(x) + f.var(x, False) + f.var(x, 1, False, True) + f.std(x, dim=(0, 1), correction=2),
    lambda f, x, w, b: f.flatten(x, start_dim=1).reshape(2, -1, 3).squeeze(0),
    lambda f, x, w, b: f.flatten(b[0]),
    lambda f, x, w, b: f.cat(f.chunk(x, 4, dim=-1)[::-1], dim=1),
    lambda f, x, w, b: f.stack(f.split(x, 2, 1), dim=-2),
    lambda f, x, w, b: f.flip(f.broadcast_to(b, (2, 4)), dims=(1,)),
    lambda f, x, w, b: (x * 200).to(torch.int32).to(torch.int8),
    lambda f, x, w, b: x.contiguous(memory_format=torch.channels_last),
]


def name_of(tensor):
    return str(tensor.dtype).removeprefix("torch.")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("call", CALLS, ids=lambda call: f"line {call.__code__.co_firstlineno}")
def test_call(rng, call):
    arrays = [normal(rng, shape) for shape in [(2, 4, 5, 6), (4, 2, 3, 2), 4]]
    expected = call(Namesakes(), *(torch.from_numpy(x.values) for x in arrays))
    check(interpret(lambda *xs: call(dnn, *xs), *arrays), expected.numpy(), name_of(expected))


@pytest.mark.parametrize("name", ["add", "mul", "div", "floor_divide", "remainder", "pow", "lt", "logical_or", "clamp"])
def test_type_promotion(name):
    types = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    operands = [array(values, dtype) for dtype in types for values in ([3, 5], 2)]
    compared = 0
    for a, b in itertools.product(operands, [*operands, 2, 1.5]):
        arrays = [x for x in (a, b) if not isinstance(x, int | float)]
        rest = [b] * (len(arrays) == 1)
        tensors = [torch.tensor(x.values, dtype=getattr(torch, x.dtype)) for x in arrays]
        try:
            expected = getattr(torch, name)(*tensors, *rest)
        except (RuntimeError, TypeError):
            continue
        actual = interpret(lambda *xs, rest=rest: getattr(dnn, name)(*xs, *rest), *arrays)
        assert actual.dtype == name_of(expected), (a, b)
        check(actual, expected.double().numpy(), actual.dtype)
        compared += 1
    assert compared > 250
