"""How long a generated kernel takes to build, and to come from the disk cache in another process."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import cudnn_cy as dnn

if TYPE_CHECKING:
    from comparison import Row


def build() -> float:
    spec = dnn.Spec((64, 256, 32, 32), "float16")
    dnn.fuse(dnn.exp).compile(spec)  # loads the libraries, which takes the same time in both processes
    start = time.perf_counter()
    dnn.fuse(lambda a, b, c: dnn.sigmoid(a + b * c)).compile(spec, spec, spec)
    return time.perf_counter() - start


def rows() -> Iterator["Row"]:
    from comparison import Row

    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "CUDNN_CY_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        first, second = (float(subprocess.check_output([sys.executable, __file__], env=environment)) for _ in range(2))
    yield Row("A generated kernel in a second process", second * 1000, "its first build", first * 1000, "ms")


if __name__ == "__main__":
    print(build())
