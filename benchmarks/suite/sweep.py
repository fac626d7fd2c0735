"""Operations of random shapes, axes, layouts and types beside eager PyTorch, to find cliffs.

The arguments say which share, of how many. SWEEP gives the number of cases, and SEED draws others.
"""

import math
import os
import random
from collections.abc import Callable
from typing import Any

import operations
import torch
from operations import Case, h

import cudnn_cy as dnn

LENGTHS = (2, 3, 5, 8, 16, 21, 32, 49, 64, 100, 128, 197, 256, 384, 768, 1000, 1024, 4096, 10001, 50257)
CHANNELS = (3, 16, 24, 32, 64, 72, 96, 128, 160, 256, 512)
Shape = tuple[int, ...]
Drawn = tuple[str, Callable[..., Any], list[Shape]]  # a label, a function of a library and arrays, and their shapes


def shape_of(rng: random.Random, rank: int) -> Shape:
    while not 1 << 19 <= math.prod(shape := tuple(rng.choice(LENGTHS) for _ in range(rank))) <= 1 << 25:
        pass
    return shape


def image(rng: random.Random, rank: int = 2, most: int = 1 << 24) -> Shape:
    sides = {1: (128, 1000, 4096), 2: (7, 14, 20, 28, 33, 56, 112, 224), 3: (8, 16, 31)}[rank]
    while True:
        shape = (rng.choice((1, 4, 16, 64)), rng.choice(CHANNELS), *[rng.choice(sides)] * rank)
        if most >> 4 <= math.prod(shape) <= most:
            return shape


def reduction(rng: random.Random) -> Drawn:
    shape, name = shape_of(rng, rng.randint(2, 4)), rng.choice(("sum", "mean", "amax", "var", "argmax"))
    axes = tuple(sorted(rng.sample(range(len(shape)), 1 if name == "argmax" else rng.randint(1, len(shape)))))
    return f"{name} {axes}", lambda m, x: getattr(x, name)(axes if len(axes) > 1 else axes[0]), [shape]


def softmax(rng: random.Random) -> Drawn:
    shape, name = shape_of(rng, rng.randint(2, 4)), rng.choice(("softmax", "log_softmax"))
    axis = rng.randrange(len(shape))
    return f"{name} {axis}", lambda m, x: getattr(m, name)(x, axis), [shape]


def broadcast(rng: random.Random) -> Drawn:
    shape = shape_of(rng, rng.randint(2, 4))
    return "multiply", lambda m, x, y: x * y, [shape, tuple(rng.choice((1, size)) for size in shape)]


def movement(rng: random.Random) -> Drawn:
    shape = shape_of(rng, rng.randint(2, 4))
    order, axis, count = rng.sample(range(len(shape)), len(shape)), rng.randrange(len(shape)), rng.choice((2, 3, 6))
    choices: list[Drawn] = [
        (f"permute {order}", lambda m, x: x.permute(order).contiguous() * 2, [shape]),
        (f"cat {axis} of {count}", lambda m, *xs: m.cat(xs, axis), [(*shape[:-1], shape[-1] // 2 + 1)] * count),
        (f"flip {axis}", lambda m, x: x.flip(axis), [shape]),
        ("pad", lambda m, x: m.pad(x, (1, 2)), [shape]),
    ]
    return rng.choice(choices)


def norm(rng: random.Random) -> Drawn:
    rows, x = shape_of(rng, 2), image(rng)
    groups = math.gcd(x[1], rng.choice((1, 8, 32)))
    choices: list[Drawn] = [
        ("layer_norm", lambda m, x, w, b: m.layer_norm(x, rows[1:], w, b), [rows, rows[1:], rows[1:]]),
        ("rms_norm", lambda m, x, w: m.rms_norm(x, rows[1:], w, 1e-5), [rows, rows[1:]]),
        ("batch_norm", lambda m, x, w, b: m.batch_norm(x, None, None, w, b, True), [x, x[1:2], x[1:2]]),
        ("instance_norm", lambda m, x: m.instance_norm(x), [x]),
        (f"group_norm {groups}", lambda m, x, w, b: m.group_norm(x, groups, w, b), [x, x[1:2], x[1:2]]),
    ]
    return rng.choice(choices)


def window(rng: random.Random) -> Drawn:
    rank = rng.choice((1, 2, 2, 2, 3))
    size, kind = rng.choice((2, 3, 5, 7)[: 5 - rank + (rank < 3)]), rng.choice(("max", "avg"))
    stride, count, scale = rng.choice((1, 2, size)), rng.choice((1, 3, 7)), rng.choice((0.5, 1.5, 2.0))
    mode = rng.choice(("nearest", ("linear", "bilinear", "trilinear")[rank - 1], "bicubic" if rank == 2 else "nearest"))
    choices: dict[str, Callable[..., Any]] = {
        f"{kind}_pool {size}/{stride}": lambda m, x: getattr(m, f"{kind}_pool{rank}d")(x, size, stride, size // 2),
        f"adaptive_avg_pool {count}": lambda m, x: getattr(m, f"adaptive_avg_pool{rank}d")(x, count),
        f"{mode} {scale}": lambda m, x: m.interpolate(x, scale_factor=scale, mode=mode),
    }
    return *rng.choice(list(choices.items())), [image(rng, rank, 1 << 23)]


def convolution(rng: random.Random) -> Drawn:
    rank = rng.choice((1, 2, 2, 2, 3))
    x, size, stride = image(rng, rank, 1 << 23), rng.choice((1, 3, 3, 5)[: 6 - rank]), rng.choice((1, 1, 2))
    groups = rng.choice((1, 1, x[1], math.gcd(x[1], 4)))
    filters = x[1] if groups > 1 else rng.choice(CHANNELS[:-2])

    def function(m: Any, x: Any, w: Any, b: Any) -> Any:
        return m.relu(getattr(m, f"conv{rank}d")(x, w, b, stride, size // 2, 1, groups))

    return f"conv + relu /{stride} in {groups}", function, [x, (filters, x[1] // groups, *[size] * rank), (filters,)]


def product(rng: random.Random) -> Drawn:
    batch, (rows, depth, columns) = rng.choice((1, 1, 8, 96)), shape_of(rng, 3)
    rows *= 8 if batch == 1 else 1
    choices: list[Drawn] = [
        (
            "linear + relu",
            lambda m, x, w, b: m.relu(m.linear(x, w, b)),
            [(batch, rows, depth), (columns, depth), (columns,)],
        ),
        ("matmul", lambda m, x, w: x @ w, [(batch, rows, depth), (batch, depth, columns)]),
    ]
    return rng.choice(choices) if batch * max(rows * depth, depth * columns, rows * columns) < 1 << 26 else product(rng)


def with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    """With the result as its own cotangent."""

    def both(m: Any, *xs: Any) -> Any:
        if m is dnn:
            y, pullback = dnn.vjp(lambda *xs: function(m, *xs), *xs)
            return y, *pullback(y)
        leaves = [x.detach().requires_grad_() for x in xs]
        y = function(m, *leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, y.detach())

    return both


def draw(rng: random.Random) -> tuple[str, Case]:
    label, function, shapes = rng.choice([reduction, softmax, broadcast, movement, norm, window, convolution, product])(
        rng
    )
    dtype, last = rng.choice((torch.float16, torch.bfloat16, torch.float32)), len(shapes[0]) > 3 and rng.random() < 0.5
    if rng.random() < 0.35 and not label.startswith(("argmax", "cat")):
        label, function = f"{label}, gradients", with_gradients(function)
    label += f" {shapes[:2]} {str(dtype).removeprefix('torch.')}{' channels last' * last}"
    return label, (function, lambda: [h(*shape, last=last and len(shape) > 3, dtype=dtype) / 4 for shape in shapes])


if __name__ == "__main__":
    generator = random.Random(os.environ.get("SEED", ""))
    operations.main(dict(draw(generator) for _ in range(int(os.environ.get("SWEEP", "200")))), with_compile=False)
