"""Comparing with PyTorch: random operands, a check that results agree, GPU time, and a row of the table."""

import random
import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch


class Row(NamedTuple):
    work: str
    ours: float
    peer: str
    theirs: float
    unit: str = "µs"

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


def normal(*shape: int, channels_last: bool = False, scale: float = 1.0) -> Any:
    values = (torch.randn(shape, device="cuda") * scale).half()
    return values.contiguous(memory_format=torch.channels_last) if channels_last else values


def distance(result: Any, expected: Any) -> float:
    result, expected = torch.from_dlpack(result).float(), expected.float()
    return float((result - expected).norm() / expected.norm())


def check(name: str, result: Any, expected: Any, tolerance: float = 1e-2) -> None:
    error = distance(result, expected)
    if not error < tolerance:
        raise SystemExit(f"{name}: the results differ by {error:.1e} of their size.")


def captured(call: Callable[[], object], repeats: int = 1) -> Callable[[], object]:
    """`repeats` calls as one CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeats):
            call()
    return lambda: graph.replay()


def stream_times(calls: Mapping[str, Callable[[], object]], rounds: int = 30) -> dict[str, float]:
    """The median microseconds between events around each call. The contenders take turns in a shuffled order."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    start, end, shuffler = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(calls), len(calls)):
            calls[name]()  # keeps the GPU busy while the timed one is launched
            start.record()
            calls[name]()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) * 1000)
    return {name: statistics.median(times) for name, times in samples.items()}


def gpu_times(calls: Mapping[str, Callable[[], Any]], repeats: int = 5) -> dict[str, float]:
    """The GPU time of one call of each, after checking all against the first. A CUDA graph leaves the host out."""
    expected = next(iter(calls.values()))()
    for name, call in calls.items():
        check(name, call(), expected)
    times = stream_times({name: captured(call, repeats) for name, call in calls.items()})
    return {name: time / repeats for name, time in times.items()}
