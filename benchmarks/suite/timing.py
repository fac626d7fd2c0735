"""Timing for processes that compile side by side, wait for each other, and then have the GPU in turn."""

import atexit
import contextlib
import fcntl
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

WITH_COMPILE = os.environ.get("COMPILE") != "0"
stream = torch.cuda.Stream()
torch.cuda.set_stream(stream)
torch.backends.cudnn.allow_tf32 = False


def captured(function: Callable[[], object]) -> Callable[[], object]:
    for _ in range(3):
        function()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    function()
    graph.capture_end()
    return lambda: graph.replay()


def seconds(function: Callable[[], object], calls: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def microseconds(*functions: Callable[[], object], calls: int, rounds: int = 7) -> list[float]:
    """The median for each. They take turns."""
    times = [[seconds(function, calls) * 1e6 for function in functions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def distance(result: torch.Tensor, expected: torch.Tensor) -> float:
    error = (result.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)
    return float(f"{error:.1e}")


def report(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


@atexit.register  # a process that fails keeps nobody waiting
def arrive() -> None:
    Path(os.environ["MEET"], f"ready-{os.getpid()}").touch()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    arrive()
    meet = Path(os.environ["MEET"])
    while len(list(meet.glob("ready-*"))) < int(os.environ["GUESTS"]) and time.time() < float(os.environ["DEADLINE"]):
        time.sleep(0.2)
    with open(meet / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
