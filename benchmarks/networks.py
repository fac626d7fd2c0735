"""ResNet-50 from plain calls of conv2d, batch_norm and relu, beside torchvision's under torch.compile."""

import copy
import importlib
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torchvision
from comparison import Row, captured, check, normal, stream_times

import cudnn_cy as dnn


def resnet50(x: Any, state: Mapping[str, Any]) -> Any:
    def unit(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        w = state[f"{conv}.weight"]
        parameters = (state[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return dnn.batch_norm(dnn.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2), *parameters)

    x = dnn.max_pool2d(dnn.relu(unit(x, "conv1", "bn1", 2)), 3, 2, 1)
    for stage, blocks in enumerate((3, 4, 6, 3), 1):
        for block in range(blocks):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            skip = x if block else unit(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            y = dnn.relu(unit(x, f"{name}.conv1", f"{name}.bn1"))
            y = dnn.relu(unit(y, f"{name}.conv2", f"{name}.bn2", stride))
            x = dnn.relu(unit(y, f"{name}.conv3", f"{name}.bn3") + skip)
    return dnn.linear(dnn.flatten(dnn.adaptive_avg_pool2d(x, 1), 1), state["fc.weight"], state["fc.bias"])


def model() -> Any:
    """Half and channels last, with batch norm in float32 and far from the identity."""
    torch.manual_seed(0)
    made = torchvision.models.resnet50().to("cuda", torch.half, memory_format=torch.channels_last)
    for module in made.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.float()
            torch.nn.init.uniform_(module.weight, 0.4, 1.0)
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 1.5)
    return made


def floats(module: Any) -> dict[str, Any]:
    return {name: value for name, value in module.state_dict().items() if value.is_floating_point()}


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def inference() -> Iterator[Row]:
    reference = model().eval().requires_grad_(False)
    constants = {name: dnn.constant(value) for name, value in floats(reference).items()}
    ours, tuned = (dnn.fuse(partial(resnet50, state=constants), autotune=flag) for flag in (False, True))
    importlib.import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
    theirs = torch.compile(copy.deepcopy(reference), dynamic=False)
    dnn.cache.clear()
    for batch in (1, 32):
        x = normal(batch, 3, 224, 224, channels_last=True)
        calls = {"ours": partial(ours, x), "theirs": partial(theirs, x)}
        calls |= {"tuned": partial(tuned, x)} if batch > 1 else {}
        with torch.no_grad():
            expected = reference(x)  # so that neither pays for loading cuDNN's kernels
            first = {name: seconds(call) for name, call in calls.items()}
            for name, call in calls.items():
                check(name, call(), expected)
            times = stream_times({name: captured(call) for name, call in calls.items()})
        work = f"ResNet-50 inference, batch {batch}"
        yield Row(work, times["ours"], "`torch.compile`", times["theirs"])
        if batch > 1:
            yield Row(f"{work}, `autotune`", times["tuned"], "without", times["ours"])
        else:
            yield Row("ResNet-50, first call, cold cache", first["ours"], "`torch.compile`", first["theirs"], "s")
