"""One network beside PyTorch, eager and compiled. The argument is its name, after a "+" for a training step."""

import copy
import importlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from aten import exported
from models import build, enliven
from timing import WITH_COMPILE, alone, captured, distance, microseconds, report, seconds

import cudnn_cy as dnn


class Contest(NamedTuple):
    function: Callable[..., Any]  # ours, before `fuse`
    arguments: tuple[Any, ...]
    peers: Sequence[Callable[[], Any]]
    expected: list[Any]  # in float32


def prepare(name: str, **how: Any) -> Contest:
    """Training is the forward pass and all gradients in bfloat16, and inference is in float16. `how` compiles."""
    is_training = name.startswith("+")
    torch.manual_seed(0)
    torch.set_grad_enabled(is_training)
    importlib.import_module("torch._inductor.config").freezing = not is_training  # type: ignore[attr-defined]
    dtype = torch.bfloat16 if is_training else torch.float16
    model, shape = build(name.lstrip("+"))
    model, x = model.cuda(), torch.randn(shape, device="cuda").to(dtype)
    enliven(model, x.float())
    model = model.to(dtype).train(is_training)
    wide = copy.deepcopy(model).float()
    if x.ndim == 4:
        model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    function, state = exported(model, x)
    peers = [model, *[torch.compile(model, dynamic=False, **how)] * (WITH_COMPILE or bool(how))]
    if not is_training:
        constants = {key: dnn.constant(value) if value.is_floating_point() else value for key, value in state.items()}
        forward = [partial(lambda peer: [peer(x)], peer) for peer in peers]
        return Contest(lambda x: [function(constants, x)], (x,), forward, [wide(x.float())])
    weights = {key: state[key] for key, _ in model.named_parameters()}
    buffers = {key: value.clone() for key, value in state.items() if key not in weights}
    dy = torch.randn_like(model(x))

    def step(weights: dict[str, Any], x: Any, dy: Any) -> list[Any]:
        return list(dnn.vjp(lambda weights: function(weights | buffers, x), weights)[1](dy)[0].values())

    def gradients(peer: Any, x: Any = x, dy: Any = dy) -> Any:
        return torch.autograd.grad(peer(x), list(peer.parameters()), dy)

    return Contest(
        step, (weights, x, dy), [partial(gradients, peer) for peer in peers], gradients(wide, x.float(), dy.float())
    )


def error(call: Callable[[], Any], expected: list[Any]) -> float:
    """Over all results together."""
    return distance(*(torch.cat([y.flatten().float() for y in results]) for results in (call(), expected)))


def peak_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return int(torch.cuda.max_memory_allocated() - before)


def main(name: str) -> None:
    contest = prepare(name)
    fused = dnn.fuse(contest.function)
    calls: list[Callable[[], Any]] = [partial(fused, *contest.arguments), *contest.peers]
    ready = [round(seconds(call), 2) for call in calls]
    errors = [error(call, contest.expected) for call in calls[:2]]
    memory = [peak_bytes(calls[0]) + fused.compile(*contest.arguments).memory >> 20, peak_bytes(calls[1]) >> 20]
    with alone():
        replays = [captured(call) for call in calls]
        report(case=name, times=microseconds(*replays, calls=3), ready=ready, errors=errors, memory=memory)


if __name__ == "__main__":
    main(sys.argv[1])
