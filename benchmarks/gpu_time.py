"""The GPU time of single graphs, beside PyTorch's eager calls and nvidia-cudnn-frontend."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from comparison import Row, gpu_times, normal
from torch.nn import functional

import cudnn_cy as dnn

EPS = 1e-5


def compare(
    work: str,
    function: Callable[..., Any],
    arrays: list[Any],
    weights: list[Any],
    peer: Any = None,
) -> Iterator[Row]:
    """`function(library, *arrays, *weights)` is the same code for both. `peer(frontend, ...)` builds the frontend's."""
    constants = [dnn.constant(weight) for weight in weights]
    fused = dnn.fuse(lambda *xs: function(dnn, *xs, *constants))
    calls = {"PyTorch": partial(function, functional, *arrays, *weights), "ours": partial(fused, *arrays)}
    if peer and importlib.util.find_spec("cudnn"):
        import frontend

        if call := peer(frontend, *arrays, *weights):
            calls["frontend"] = call
    times = gpu_times(calls)
    yield Row(work, times["ours"], "PyTorch", times["PyTorch"])
    if "frontend" in times:
        yield Row(work, times["ours"], "cudnn-frontend", times["frontend"])


def convolution() -> Iterator[Row]:
    x, skip = (normal(32, 64, 56, 56, channels_last=True) for _ in range(2))
    w, bias = normal(64, 64, 3, 3, channels_last=True, scale=1 / 24), normal(64)
    yield from compare(
        "conv + bias + skip + ReLU",
        lambda f, x, skip, w, bias: f.relu(f.conv2d(x, w, bias, padding=1) + skip),
        [x, skip],
        [w, bias],
        lambda frontend, x, skip, w, bias: frontend.convolution(x, w, bias, skip),
    )
    x, w = normal(32, 128, 56, 56, channels_last=True), normal(128, 4, 3, 3, channels_last=True, scale=1 / 6)
    yield from compare("A lone grouped convolution", lambda f, x, w: f.conv2d(x, w, padding=1, groups=32), [x], [w])
    x, w = normal(32, 64, 56, 56, channels_last=True), normal(64, 64, 3, 3, channels_last=True, scale=1 / 24)
    yield from compare("A lone transposed convolution", lambda f, x, w: f.conv_transpose2d(x, w, padding=1), [x], [w])


def pointwise() -> Iterator[Row]:
    for layout in ("NCHW", "NHWC"):
        arrays = [normal(64, 256, 32, 32, channels_last=layout == "NHWC") for _ in range(3)]
        work = f"`sigmoid(a + b*c)`, {layout}"
        yield from compare(work, lambda f, a, b, c: f.sigmoid(a + b * c), arrays, [], lambda f, *xs: f.gate(*xs))
    yield from compare("A lone ReLU", lambda f, x: f.relu(x), arrays[:1], [])
    yield from compare("A lone tanh", lambda f, x: f.tanh(x), arrays[:1], [])


def norms() -> Iterator[Row]:
    def peer(kind: str) -> Callable[..., Any]:
        return lambda frontend, *xs: frontend.norm(kind, *xs, eps=EPS)

    x, scale, shift = normal(16384, 4096), normal(4096), normal(4096)
    yield from compare(
        "Layer norm", lambda f, x, *ws: f.layer_norm(x, (4096,), *ws, EPS), [x], [scale, shift], peer("layernorm")
    )
    yield from compare("RMS norm", lambda f, x, w: f.rms_norm(x, (4096,), w, EPS), [x], [scale], peer("rmsnorm"))
    for layout in ("NCHW", "NHWC"):
        yield from compare(
            f"Instance norm, {layout}",
            lambda f, x, w, b: f.instance_norm(x, weight=w, bias=b, eps=EPS),
            [normal(64, 256, 32, 32, channels_last=layout == "NHWC")],
            [normal(256), normal(256)],
            peer("instancenorm"),
        )


def attention() -> Iterator[Row]:
    yield from compare(
        "Causal attention",
        lambda f, q, k, v: f.scaled_dot_product_attention(q, k, v, is_causal=True),
        [normal(4, 16, 4096, 128) for _ in range(3)],
        [],
        lambda frontend, *xs: frontend.causal_attention(*xs),
    )


def _bfloat16(*shape: int, scale: float = 1.0) -> Any:
    return normal(*shape, scale=scale).bfloat16()


def _int4_weights(size: int, block: int) -> tuple[Any, Any, Any]:
    """A square matrix: packed, its scales, and the same in bfloat16."""
    packed = torch.randint(256, (size, size // 2), device="cuda", dtype=torch.uint8)
    scales, signed = _bfloat16(size, size // block, scale=1 / 256), packed.view(torch.int8)
    numbers = torch.stack([signed << 4 >> 4, signed >> 4], -1).view(size, -1, block)
    return packed, scales, (numbers * scales[..., None]).view(size, size)


def products() -> Iterator[Row]:
    """Each call reads four matrices in turn, as a model's layers do, so that none stays in the L2 cache."""
    matrices = [_int4_weights(8192, 128) for _ in range(4)]
    quantized = dnn.fuse(lambda x, packed, scales: dnn.linear(x, dnn.dequantize(packed, scales, 128)))
    for rows in (1, 64):
        x = _bfloat16(rows, 8192)
        calls = {
            "PyTorch": lambda x=x: [functional.linear(x, dense) for _, _, dense in matrices][-1],
            "ours": lambda x=x: [quantized(x, packed, scales) for packed, scales, _ in matrices][-1],
        }
        times = {name: time / len(matrices) for name, time in gpu_times(calls, repeats=2).items()}
        work = f"{rows} row{'s' * (rows > 1)} by 8192x8192 int4 weights"
        yield Row(work, times["ours"], "PyTorch, bfloat16", times["PyTorch"])
    for rows, experts in ((8192, 8), (8, 64)):
        a, weights = _bfloat16(rows, 2048), _bfloat16(experts, 2048, 2048, scale=1 / 45).mT
        ends = torch.bincount(torch.randint(experts, (rows,)), minlength=experts).cumsum(0).int().cuda()
        libraries = {"PyTorch": functional, "ours": dnn}
        times = gpu_times({name: partial(f.grouped_mm, a, weights, offs=ends) for name, f in libraries.items()})
        yield Row(f"`grouped_mm`, {rows} rows for {experts} experts", times["ours"], "PyTorch", times["PyTorch"])


def algorithms() -> Iterator[Row]:
    """Each fixed-function algorithm that takes the convolution, beside the engine that the heuristics pick."""
    x, w = normal(32, 64, 56, 56), normal(64, 64, 3, 3, scale=1 / 24)

    def convolve(x: Any, w: Any) -> Any:
        return dnn.conv2d(x, w, padding=1)

    calls = {"PyTorch": partial(functional.conv2d, x, w, padding=1), "ours": partial(dnn.fuse(convolve), x, w)}
    for algorithm in list(dnn.bindings.ConvolutionFwdAlgo)[:-1]:  # the last is their count
        try:
            calls[algorithm.name] = partial(dnn.fuse(convolve).compile(x, w, engine=algorithm), x, w)
        except dnn.NotSupportedError:
            continue
    times = gpu_times(calls, repeats=2)
    yield from (
        Row("A lone convolution, NCHW", times["ours"], name, time) for name, time in times.items() if name != "ours"
    )
    torch.cuda.empty_cache()
