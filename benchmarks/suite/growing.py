"""A plain call of attention on a growing slice of a cache: the mean time over 1,000 lengths, the host's included."""

from functools import partial
from typing import Any

import torch
from timing import alone, distance, report, seconds

import cudnn_cy as dnn


def main() -> None:
    q, k, v = (torch.randn(1, 32, n, 128, device="cuda", dtype=torch.bfloat16) for n in (1, 4096, 4096))

    def grown(library: Any, lengths: range) -> Any:
        return [library.scaled_dot_product_attention(q, k[:, :, :n], v[:, :, :n]) for n in lengths][-1]

    libraries = dnn, torch.nn.functional
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):  # which plans nothing
        error = distance(*(grown(library, range(99, 100)) for library in libraries))
        with alone():
            times = [seconds(partial(grown, library, range(100, 1100))) * 1e3 for library in libraries]
    report(case="a growing slice", times=times, errors=[error])


if __name__ == "__main__":
    main()
