"""ResNet-50 as a Pipeline, loaded from torchvision's state dict, and its logits compared with torchvision's.

python examples/resnet50.py [--pretrained] [--dtype float16] [--explain]
"""

import argparse
from typing import Any

import numpy as np
import torch
import torchvision

import cudnn_cy as dnn
from cudnn_cy import layers

TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> layers.Conv2d:
    return layers.Conv2d(np.zeros((outputs, inputs, size, size), np.float32), stride=stride, padding=size // 2)


def norm(channels: int) -> layers.BatchNorm:
    zeros, ones = np.zeros(channels, np.float32), np.ones(channels, np.float32)
    return layers.BatchNorm(zeros, ones, ones, zeros)


def bottleneck(inputs: int, width: int, stride: int) -> layers.Residual:
    outputs = 4 * width
    shortcut = (
        {"downsample": dnn.Pipeline(conv(inputs, outputs, 1, stride), norm(outputs))} if inputs != outputs else {}
    )
    return layers.Residual(
        conv1=conv(inputs, width, 1),
        bn1=norm(width),
        relu1=layers.ReLU(),
        conv2=conv(width, width, 3, stride),
        bn2=norm(width),
        relu2=layers.ReLU(),
        conv3=conv(width, outputs, 1),
        bn3=norm(outputs),
        shortcut=shortcut,
        activation=layers.ReLU(),
    )


def stage(inputs: int, width: int, blocks: int, stride: int) -> dnn.Pipeline:
    return dnn.Pipeline(
        bottleneck(inputs, width, stride), *(bottleneck(4 * width, width, 1) for _ in range(blocks - 1))
    )


def resnet50() -> dnn.Pipeline:
    """With torchvision's names for its layers, and weights that are yet to be loaded."""
    return dnn.Pipeline(
        conv1=conv(3, 64, 7, stride=2),
        bn1=norm(64),
        relu=layers.ReLU(),
        maxpool=layers.MaxPool2d(3, stride=2, padding=1),
        layer1=stage(64, 64, blocks=3, stride=1),
        layer2=stage(256, 128, blocks=4, stride=2),
        layer3=stage(512, 256, blocks=6, stride=2),
        layer4=stage(1024, 512, blocks=3, stride=2),
        avgpool=layers.AdaptiveAvgPool2d(1),
        flatten=layers.Flatten(),
        fc=layers.Linear(np.zeros((1000, 2048), np.float32), np.zeros(1000, np.float32)),
    )


def torchvision_model(pretrained: bool) -> Any:
    model = torchvision.models.resnet50(weights="DEFAULT" if pretrained else None).requires_grad_(False).eval()
    if not pretrained:  # a new batch norm is the identity, which would leave its folding unchecked
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.1)
                module.running_var.uniform_(0.5, 1.5)
                module.weight.uniform_(0.4, 1.0)
                module.bias.normal_(0, 0.1)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="ResNet-50 as a Pipeline, against torchvision.")
    parser.add_argument("--pretrained", action="store_true", help="download the ImageNet weights")
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32")
    parser.add_argument("--explain", action="store_true", help="print the layers and the steps of the plan")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = torchvision_model(arguments.pretrained)
    net = resnet50().to(arguments.dtype).eval()
    net.load_state_dict(model.state_dict())

    images = torch.randn(2, 3, 224, 224).to("cuda", getattr(torch, arguments.dtype))
    logits = net(images)
    plan = net.compile(images)
    if arguments.explain:
        print(net.summary(images), plan.explain(), sep="\n\n")

    expected = model.double()(images.cpu().double())
    error = float((logits.cpu() - expected).abs().max() / expected.abs().max())
    print(f"{len(plan.steps)} steps; the logits differ from torchvision's in float64 by {error:.1e} of the largest")
    if not error < TOLERANCES[arguments.dtype]:
        raise SystemExit("The logits are wrong.")


if __name__ == "__main__":
    main()
