"""Makes a million calls and a hundred thousand descriptors, and shows that host and GPU memory stay flat.

Run it with nothing else on the GPU, whose memory is read from the driver. It exits with 1 if either grows.
"""

import argparse
import gc
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import numpy as np

import cudnn_cy as dnn
from cudnn_cy import bindings as b
from cudnn_cy import layers
from cudnn_cy._core import driver, memory

PARTS = 10
ALLOWED_MIB = 1.0  # about one byte a call


def calls() -> list[Callable[[], object]]:
    """One of each way to call, with each kind of step, and one that fails."""
    rng = np.random.default_rng(0)
    x, w = (dnn.asarray(rng.standard_normal(shape), "float16") for shape in ((2, 8, 8, 8), (8, 8, 3, 3)))
    labels, on_host, y = dnn.asarray(np.arange(8)), x.numpy(), dnn.clone(x)

    @dnn.fuse
    def block(x: dnn.Tensor, w: dnn.Tensor, scale: float) -> Any:
        return dnn.sigmoid(dnn.conv2d(x, w, padding=1) * (scale + 1))

    plan = block.compile(x, w, 0.5)
    net = dnn.Pipeline(layers.Conv2d(w), layers.BatchNorm(*np.ones((4, 8), np.float32)), layers.Dropout())

    def refused() -> object:
        try:
            return dnn.conv2d(x, labels)
        except (TypeError, ValueError) as error:
            return error

    return [
        lambda: dnn.conv2d(x, w),
        lambda: block(x, w, rng.random()),
        lambda: plan(x, w, 0.5, out=y),
        plan.capture(x, w, 0.5),
        lambda: dnn.vjp(block, x, w, 0.5)[1](y),
        lambda: dnn.softmax(on_host, 1),
        lambda: dnn.scaled_dot_product_attention(x, x, x),
        lambda: labels + 1,
        lambda: net(x),
        refused,
    ]


def descriptors() -> list[Callable[[], object]]:
    def tensor() -> object:
        made = b.TensorDescriptor()
        made.set_4d(b.TensorFormat.NHWC, b.DataType.HALF, 8, 64, 56, 56)
        return made.get_4d()

    def convolution() -> object:
        with b.ConvolutionDescriptor() as made:
            made.set_nd((1, 1), (2, 2), (1, 1), b.ConvolutionMode.CROSS_CORRELATION, b.DataType.FLOAT)
            return repr(made)

    def backend_tensor() -> object:
        made = b.backend.Tensor(data_type=b.DataType.HALF, dimensions=(2, 8, 8), strides=(64, 8, 1), unique_id=1)
        made.byte_alignment = 16
        return made.finalize().dimensions

    def pointwise() -> object:
        return b.backend.Pointwise(mode=b.PointwiseMode.ADD, math_prec=b.DataType.FLOAT).finalize()

    return [tensor, convolution, backend_tensor, pointwise]


def in_use() -> tuple[float, float]:
    """MiB of the host and of the GPU."""
    gc.collect()
    driver.synchronize()
    free, total = memory.capacity()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, (total - free) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--descriptors", type=int, default=100_000)
    arguments = parser.parse_args()
    work = [(calls(), arguments.calls // PARTS), (descriptors(), arguments.descriptors // PARTS)]

    print(harness.machine())
    print("| Calls | Descriptors | Host MiB | GPU MiB |\n|---|---|---|---|")
    readings = []
    for part in range(PARTS + 1):  # the first compiles and fills the pools, and is not counted
        for functions, count in work:
            for function in itertools.islice(itertools.cycle(functions), count):
                function()
        readings.append(in_use())
        print("| {:,} | {:,} | {:.1f} | {:.1f} |".format(*(part * count for _, count in work), *readings[-1]))
    growth = [last - first for first, last in zip(readings[0], readings[-1], strict=True)]
    print("Growth: {:.2f} MiB on the host, {:.2f} MiB on the GPU".format(*growth))
    raise SystemExit(max(growth) > ALLOWED_MIB)


if __name__ == "__main__":
    main()
