"""Random graphs on this GPU against PyTorch in float64. It exits with 1 if any is wrong.

python benchmarks/search.py FIRST_SEED COUNT [--own-reference]

With a cuDNN other than PyTorch's, which cannot share a process, the reference is our own float64.
"""

import argparse
import logging
import multiprocessing
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cudnn_cy._numerics import comparing
from cudnn_cy._numerics.graphs import RandomGraph


def by_pytorch(function: Callable[..., Any], values: Sequence[comparing.Numbers], device: str = "cuda") -> list[Any]:
    import torch

    class Names:
        def __getattr__(self, name: str) -> Any:
            return getattr(torch.nn.functional, name, None) or getattr(torch, name)

        def vjp(self, forward: Callable[..., Any], *xs: Any) -> Any:
            results = forward(*(x.requires_grad_() for x in xs))
            return results, lambda dys: torch.autograd.grad(results[-1], xs, dys[-1])

    with torch.backends.cudnn.flags(enabled=False):
        # A copy is row-major also along axes of 1. With other strides there, PyTorch's conv3d reads out of bounds.
        results = function(Names(), *(torch.tensor(x.copy(), device=device) for x in values))
    return [y.detach().cpu().numpy() for y in results]


class Rejections(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"rejected: {record.getMessage()}", flush=True)


def start() -> None:
    logging.getLogger("cudnn_cy").setLevel(logging.INFO)
    logging.getLogger("cudnn_cy").addHandler(Rejections())


def search(seed: int, own_reference: bool) -> str | None:
    graph = RandomGraph(seed)
    try:
        fault = comparing.fault_of(graph, comparing.in_float64 if own_reference else by_pytorch)
    except Exception as error:
        fault = repr(error)
    return fault and f"seed {seed}: {fault}\n    {graph}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Random graphs against float64.")
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--own-reference", action="store_true")
    given, wrong = parser.parse_args(), 0
    os.environ["OMP_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0)), start) as pool:
        seeds = range(given.first, given.first + given.count)
        for done, fault in enumerate(pool.imap_unordered(partial(search, own_reference=given.own_reference), seeds), 1):
            wrong += bool(fault)
            if fault:
                print(fault, flush=True)
            if done % 250 == 0 or done == given.count:
                print(f"{wrong} of {done} are wrong", flush=True)
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
