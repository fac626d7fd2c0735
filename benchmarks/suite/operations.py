"""Single operations and short chains beside PyTorch, eager and compiled. The arguments say which share, of how many."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from timing import WITH_COMPILE, alone, captured, distance, microseconds, report
from torch.nn import functional

import cudnn_cy as dnn

# A function of a library and some arrays, and what makes those.
Case = tuple[Callable[..., Any], Callable[[], list[Any]]]
f32 = torch.float32


class Torch:
    def __getattr__(self, name: str) -> Any:
        return getattr(functional, name, None) or getattr(torch, name)


def h(*shape: int, last: bool = False, dtype: Any = torch.float16) -> Any:
    x = torch.randn(*shape, device="cuda").to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x


def adamw(m: Any, p: Any, g: Any, a: Any, b: Any) -> Any:
    a, b = 0.9 * a + 0.1 * g, 0.999 * b + 0.001 * g * g
    return p * 0.999 - 1e-3 * a / (m.sqrt(m.abs(b)) + 1e-8), a, b


CASES: dict[str, Case] = {
    "sum rows": (lambda m, x: x.sum(-1), lambda: [h(16384, 4096)]),
    "sum columns": (lambda m, x: x.sum(0), lambda: [h(16384, 4096)]),
    "sum all": (lambda m, x: (x * x).sum(), lambda: [h(8192, 4096, dtype=f32)]),
    "image mean": (lambda m, x: x.mean((2, 3)), lambda: [h(64, 256, 56, 56, last=True)]),
    "var": (lambda m, x: x.var(-1), lambda: [h(16384, 4096)]),
    "argmax": (lambda m, x: x.argmax(-1), lambda: [h(2048, 32000)]),
    "softmax 4096": (lambda m, x: m.softmax(x, -1), lambda: [h(16384, 4096)]),
    "softmax 197": (lambda m, x: m.softmax(x * 0.125, -1), lambda: [h(64, 12, 197, 197)]),
    "cross entropy": (
        lambda m, x, t: m.cross_entropy(x, t),
        lambda: [h(4096, 32000), torch.randint(32000, (4096,), device="cuda")],
    ),
    "group norm silu": (
        lambda m, x, w, b: m.silu(m.group_norm(x, 32, w, b)),
        lambda: [h(16, 320, 64, 64, last=True), h(320), h(320)],
    ),
    "add layer norm": (
        lambda m, x, r, w, b: m.layer_norm(x + r, (1024,), w, b),
        lambda: [h(32768, 1024), h(32768, 1024), h(1024), h(1024)],
    ),
    "transpose": (lambda m, x: x.transpose(1, 2).contiguous(), lambda: [h(64, 1024, 1024)]),
    "cat channels": (
        lambda m, x, y: m.relu(m.cat([x, y], 1)),
        lambda: [h(32, 128, 56, 56, last=True), h(32, 128, 56, 56, last=True)],
    ),
    "channel bias NCHW": (lambda m, x, b: m.gelu(x + b), lambda: [h(64, 256, 56, 56), h(256, 1, 1)]),
    "max pool": (lambda m, x: m.max_pool2d(x, 3, 2, 1), lambda: [h(64, 64, 112, 112, last=True)]),
    "upsample": (
        lambda m, x: m.interpolate(x, scale_factor=2.0, mode="bilinear"),
        lambda: [h(16, 256, 64, 64, last=True)],
    ),
    "reflect pad": (lambda m, x: m.pad(x, (3, 3, 3, 3), "reflect"), lambda: [h(32, 64, 128, 128)]),
    "adamw": (adamw, lambda: [h(4096, 4096, dtype=f32) for _ in range(4)]),
    "linear": (lambda m, x, w, b: m.linear(x, w, b), lambda: [h(8192, 4096), h(4096, 4096) / 64, h(4096)]),
    "linear gelu": (lambda m, x, w, b: m.gelu(m.linear(x, w, b)), lambda: [h(6304, 768), h(3072, 768) / 28, h(3072)]),
    "linear one row": (lambda m, x, w: m.linear(x, w), lambda: [h(1, 4096), h(14336, 4096) / 64]),
    "matmul float32": (lambda m, x, w: x @ w, lambda: [h(2048, 2048, dtype=f32), h(2048, 2048, dtype=f32)]),
    "batched matmul float32": (lambda m, x, w: x @ w, lambda: [h(256, 128, 64, dtype=f32), h(256, 64, 128, dtype=f32)]),
    "depthwise 7x7": (
        lambda m, x, w: m.conv2d(x, w, padding=3, groups=96),
        lambda: [h(32, 96, 56, 56, last=True), h(96, 1, 7, 7) / 7],
    ),
    "depthwise 7x7 bias": (
        lambda m, x, w, b: m.conv2d(x, w, b, padding=3, groups=96),
        lambda: [h(32, 96, 56, 56, last=True), h(96, 1, 7, 7) / 7, h(96)],
    ),
    "depthwise 3-D float32": (
        lambda m, x, w: m.conv3d(x, w, padding=1, groups=64),
        lambda: [h(8, 64, 16, 56, 56, dtype=f32), h(64, 1, 3, 3, 3, dtype=f32)],
    ),
    "linear skip": (
        lambda m, x, w, b, r: m.linear(x, w, b) + r,
        lambda: [h(6304, 3072), h(768, 3072) / 55, h(768), h(6304, 768)],
    ),
    "argmax few rows": (lambda m, x: x.argmax(-1), lambda: [h(4, 32000)]),
}


def prepare(case: Case, with_compile: bool) -> tuple[dict[str, Any], list[Callable[[], object]], object]:
    """The figures that need no timing, a replay for each contender, and what those must keep alive."""
    (function, make), peer = case, Torch()
    arrays = make()
    functions: list[Any] = [dnn.fuse(lambda *xs: function(dnn, *xs)), lambda *xs: function(peer, *xs)]
    if with_compile:
        torch._dynamo.reset()
        functions.append(torch.compile(lambda *xs: function(peer, *xs), dynamic=False))
    ours, theirs = (y if isinstance(y, tuple | list) else (y,) for y in (f(*arrays) for f in functions[:2]))
    floor = sum(x.nbytes for x in (*arrays, *ours)) / 3e6  # µs at 3 TB/s
    figures = {"floor": floor, "errors": [max(map(distance, ours, theirs))]}
    return figures, [captured(partial(f, *arrays)) for f in functions], (arrays, functions)


def main(cases: Mapping[str, Case], with_compile: bool = WITH_COMPILE) -> None:
    """Without torch.compile, a case is prepared again when it is timed, so that hundreds fit in memory."""
    prepared = {}
    for label, case in list(cases.items())[int(sys.argv[1]) :: int(sys.argv[2])]:
        try:
            made = prepare(case, with_compile)
        except Exception as problem:
            report(case=label, failed=repr(problem)[:200])
        else:
            prepared[label] = made if with_compile else None
        torch.cuda.empty_cache()
    with alone():
        for label, kept in prepared.items():
            figures, replays, _ = made = kept or prepare(cases[label], with_compile)
            report(case=label, times=microseconds(*replays, calls=10, rounds=7 if with_compile else 3), **figures)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main(CASES)
