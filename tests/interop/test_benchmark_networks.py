"""The networks of benchmarks/suite trace and plan, at the sizes at which they are timed."""

import os
import runpy

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("timm")

from support.project import ROOT  # noqa: E402

import cudnn_cy as dnn  # noqa: E402

aten, models, run = (runpy.run_path(ROOT / "benchmarks/suite" / f"{name}.py") for name in ("aten", "models", "run"))
NETWORKS = " ".join(run["SETS"].values()).split() if os.environ.get("CUDNN_CY_ALL_MODELS") == "1" else ["+resnet50"]


def spec(x):
    return dnn.Spec(x.shape, x.dtype)


@pytest.mark.planning
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_planned(name):
    is_training = name.startswith("+")
    model, shape = models["build"](name.lstrip("+"))
    x = torch.empty(shape, dtype=torch.bfloat16 if is_training else torch.float16)
    function, state = aten["exported"](model.to(x.dtype).train(is_training), x)
    weights = {key: spec(state[key]) for key, _ in model.named_parameters()}
    buffers = {key: spec(value) for key, value in state.items() if value.is_floating_point() and key not in weights}

    def step(weights, buffers, x):
        if not is_training:
            return function(state | buffers | weights, x)
        y, pull = dnn.vjp(lambda weights: function(state | buffers | weights, x), weights)
        return y, pull(y)

    y, *gradients = dnn.fuse(step).compile(weights, buffers, spec(x), target="h100").outputs
    assert y.shape == model.to("meta")(x.to("meta")).shape
    assert [each.shape for each in gradients] == [each.shape for each in weights.values() if is_training]
