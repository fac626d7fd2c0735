"""The tests' 30 small models through our backend, beside eager PyTorch and Inductor. Arguments: a share and a count."""

import importlib
import sys
from functools import partial
from pathlib import Path

import torch
from timing import WITH_COMPILE, alone, distance, microseconds, report, seconds

sys.path.append(str(Path(__file__).parents[2] / "tests"))
models = importlib.import_module("support.peers.torch_models")


def main(share: int, count: int) -> None:
    """They are so small that the host bounds them, so these are plain calls and no CUDA graphs."""
    torch.set_grad_enabled(False)
    torch._dynamo.config.allow_rnn = True
    contests = []
    for name in list(models.MODELS)[share::count]:
        model, inputs = models.build(name)
        model = model.to("cuda", torch.float16).eval()
        batch = [x.to("cuda", torch.float16 if x.is_floating_point() else x.dtype) for x in inputs(8)]
        runs = [torch.compile(model, backend="cudnn_cy"), model, *[torch.compile(model)] * WITH_COMPILE]
        calls = [partial(run, *batch) for run in runs]
        ready = [round(seconds(call), 2) for call in calls]
        results = (torch.utils._pytree.tree_leaves(call())[0] for call in calls[:2])
        contests.append((name, calls, ready, distance(*results)))
    with alone():
        for name, calls, ready, error in contests:
            report(case=name, times=microseconds(*calls, calls=3, rounds=5), ready=ready, errors=[error])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
