"""Unmodified models through torch.compile, against eager PyTorch."""

import copy

import pytest

torch = pytest.importorskip("torch")

from support.peers import torch_models  # noqa: E402
from support.peers.torch_backend import assert_like_eager, step  # noqa: E402

TOLERANCE = 2e-5  # some compute their norms or positions in float32


@pytest.mark.planning
@pytest.mark.parametrize("name", torch_models.chosen("llama", "lraspp"))
def test_a_training_step_agrees_and_is_planned(on_cpu, name):
    model, inputs = torch_models.build(name)
    assert_like_eager(on_cpu, model, inputs(2), tolerance=TOLERANCE)
    plans = on_cpu.plans()
    assert len(plans) >= 2 and all(plan.steps for plan in plans)


@pytest.mark.gpu
@pytest.mark.parametrize("name", torch_models.chosen("gpt2", "lstm"))
def test_a_training_step_agrees_on_the_gpu(on_gpu, name):
    model, inputs = torch_models.build(name)
    # On a GPU, PyTorch 2.11 gets the gradient of a padded, channels-last average wrong (pytorch/pytorch#188344).
    assert_like_eager(on_gpu, model, inputs(2), tolerance=TOLERANCE, eager="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "densenet"])
def test_autocast_is_as_exact_as_eager(on_gpu, name):
    model, inputs = torch_models.build(name)
    exact, batch = model.cuda(), [x.cuda() for x in inputs(8)]
    narrow = [x.float() if x.is_floating_point() else x for x in batch]
    ours, theirs = (copy.deepcopy(exact).float() for _ in range(2))
    autocast = torch.autocast("cuda", torch.bfloat16)

    def flat(model, run, batch):
        results, gradients, _ = step(model, run, batch)
        return [torch.cat([x.detach().double().flatten() for x in each]) for each in (results, gradients.values())]

    found = flat(ours, autocast(on_gpu.compile(ours)), narrow), flat(theirs, autocast(theirs), narrow)
    assert not on_gpu.messages, "\n".join(on_gpu.messages)
    for what, a, b, expected in zip(("results", "gradients"), *found, flat(exact, exact, batch), strict=True):
        errors = [float((x - expected).norm() / expected.norm()) for x in (a, b)]
        assert errors[0] <= 3 * errors[1], f"{what}: our error and eager's are {errors}"
