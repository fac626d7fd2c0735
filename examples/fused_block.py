"""A residual block, written as mathematics and run as one step. Without a GPU it shows the plan for an H100."""

from typing import Any

import numpy as np

import cudnn_cy as dnn


@dnn.fuse
def block(x: Any, w: Any, b: Any, skip: Any) -> Any:
    return dnn.relu(dnn.conv2d(x, w, b, padding=1) + skip)


def main() -> None:
    rng = np.random.default_rng(0)
    shapes = (8, 64, 28, 28), (64, 64, 3, 3), (64,), (8, 64, 28, 28)
    x, w, b, skip = arrays = [(rng.standard_normal(shape) / 4).astype(np.float16) for shape in shapes]
    try:
        y = block(*arrays)
    except dnn.NoDeviceError as error:
        print(f"There is no GPU, so this is only planned. {error}")
        print(block.compile(*arrays, target="h100").explain())
        return
    print(block.compile(*arrays).explain())

    padded = np.pad(x.astype(np.float64), ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
    convolved = np.einsum("nchwij,kcij->nkhw", windows, w.astype(np.float64), optimize=True)
    expected = np.maximum(convolved + b[:, None, None] + skip, 0)
    difference = np.abs(y - expected).max() / expected.max()
    print(f"It differs from float64 by {difference:.1e} of the largest value.")
    if not difference < 2e-3:
        raise SystemExit("The result is wrong.")


if __name__ == "__main__":
    main()
