"""Trains an ordinary PyTorch model that has a fused block in it, beside a twin that is all PyTorch."""

import copy
from collections.abc import Callable
from typing import Any

import torch

import cudnn_cy as dnn
from cudnn_cy.interop.torch import autograd

STEPS = 60


@autograd
@dnn.fuse
def fused_block(x: dnn.Tensor, weight: dnn.Tensor, bias: dnn.Tensor) -> Any:
    return dnn.relu(dnn.conv2d(x, weight, bias, padding=1) + x)


def plain_block(x: Any, weight: Any, bias: Any) -> Any:
    return torch.relu(torch.nn.functional.conv2d(x, weight, bias, padding=1) + x)


class Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, block: Callable[..., Any]) -> None:
        super().__init__()
        self.block = block
        self.stem = torch.nn.Conv2d(3, 16, 3, padding=1)
        self.weight = torch.nn.Parameter(torch.randn(16, 16, 3, 3) / 12)
        self.bias = torch.nn.Parameter(torch.zeros(16))
        self.head = torch.nn.Linear(16, 3)

    def forward(self, x: Any) -> Any:
        return self.head(self.block(self.stem(x), self.weight, self.bias).mean((2, 3)))


def train(model: Model, images: Any, labels: Any) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # as in cudnn-cy, so that the twins can be compared closely
    labels = torch.randint(3, (64,), device="cuda")  # which channel is the brightest
    images = torch.randn(64, 3, 16, 16, device="cuda") + 0.5 * torch.eye(3, device="cuda")[labels, :, None, None]

    model = Model(fused_block).cuda()
    twin = copy.deepcopy(model)
    twin.block = plain_block
    losses, expected = train(model, images, labels), train(twin, images, labels)
    difference = max(abs(a - b) for a, b in zip(losses, expected, strict=True))
    print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}, within {difference:.1e} of PyTorch's own at every step")
    if not (losses[-1] < losses[0] / 10 and difference < 1e-3):
        raise SystemExit("The model did not learn as its twin did.")


if __name__ == "__main__":
    main()
