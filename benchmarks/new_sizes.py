"""How long a graph takes to build for a new batch size and length."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import cudnn_cy as dnn

if TYPE_CHECKING:
    from comparison import Row

SIZES = 20
WIDTH = 768


def attention(x: Any, w: Any, bias: Any) -> Any:
    heads = x.reshape(*x.shape[:2], -1, 64).transpose(1, 2)
    return dnn.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def layer_norm(x: Any, w: Any, bias: Any) -> Any:
    return dnn.layer_norm(x, (WIDTH,), bias, bias)


def convolution(x: Any, w: Any, bias: Any) -> Any:
    return dnn.gelu(dnn.conv1d(x.mT, w[:, :, None], bias))


WORK: dict[str, Callable[[Any, Any, Any], Any]] = {
    "linear + GELU + skip": lambda x, w, bias: dnn.gelu(dnn.linear(x, w, bias)) + x,
    "layer norm": layer_norm,
    "attention": attention,
    "bias + GELU": lambda x, w, bias: dnn.gelu(x + bias),
    "softmax": lambda x, w, bias: dnn.softmax(x * bias, 1),
    "conv + GELU": convolution,
    "layer norm's gradient": lambda x, w, bias: dnn.vjp(layer_norm, x, w, bias)[1](x * x)[0],
}


def build_times(name: str) -> Iterator[float]:
    """Milliseconds, for one random size after another."""
    dnn.fuse(dnn.exp).compile(dnn.Spec((8, 8), "float16"))  # loads the libraries
    fused, rng = dnn.fuse(WORK[name]), random.Random(0)
    for _ in range(1 + SIZES):
        shapes = (rng.randint(2, 8), rng.randint(50, 1000), WIDTH), (WIDTH, WIDTH), (WIDTH,)
        start = time.perf_counter()
        fused.compile(*(dnn.Spec(shape, "float16") for shape in shapes))
        yield (time.perf_counter() - start) * 1000


def rows() -> Iterator["Row"]:
    from comparison import Row

    with tempfile.TemporaryDirectory() as folder:  # a process each, with empty caches, NVRTC's included
        processes = [
            subprocess.Popen(
                [sys.executable, __file__, name],
                env={**os.environ, "CUDNN_CY_CACHE_DIR": "off", "CUDA_CACHE_PATH": tempfile.mkdtemp(dir=folder)},
                stdout=subprocess.PIPE,
            )
            for name in WORK
        ]
        outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit("A graph could not be built.")
    for name, output in zip(WORK, outputs, strict=True):
        first, *later = map(float, output.split())
        yield Row(f"A new size: {name}", statistics.mean(later), "the first", first, unit="ms")


if __name__ == "__main__":
    print(*build_times(sys.argv[1]))
