"""How the time to compile grows with the graph. It runs on a GPU if there is one, and else plans for an H100."""

import statistics
import time

import cudnn_cy as dnn
from cudnn_cy._compiler.caching import process
from cudnn_cy._core import driver

ROUNDS = 3
BLOCK = 5  # operations


def seconds(operations: int, target: str | None) -> float:
    """Tracing and compiling with empty caches. No two blocks have one shape, so none is a cache hit."""

    def network(x: dnn.Tensor, w: dnn.Tensor, bias: dnn.Tensor) -> dnn.Tensor:
        for _ in range(operations // BLOCK):
            x = dnn.relu(dnn.conv2d(x, w, bias, padding=1) + x)[:, :, 1:]
        return x

    process.clear()
    specs = [dnn.Spec(shape, "float16", layout="channels_last") for shape in ((1, 16, 256, 8), (16, 16, 3, 3))]
    start = time.perf_counter()
    dnn.fuse(network).compile(*specs, dnn.Spec((16,), "float16"), target=target)
    return time.perf_counter() - start


def main() -> None:
    target = None if driver.device_count() else "h100"
    seconds(BLOCK, target)  # cuDNN loads its engines
    # Ten small graphs last as long as a large one, so both sides meet the same noise and garbage collections.
    rounds = [(sum(seconds(100, target) for _ in range(10)) / 10, seconds(1000, target)) for _ in range(ROUNDS)]
    small, large = map(statistics.median, zip(*rounds, strict=True))
    card = driver.device_name(0) if target is None else "no GPU, planning for an H100"
    print(f"{card}, cuDNN {dnn.bindings.get_version()}")
    print(f"100 operations {small:.3f} s, 1000 operations {large:.3f} s: {large / small:.1f} times")


if __name__ == "__main__":
    main()
