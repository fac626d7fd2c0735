"""Trains a small convolutional network on scikit-learn's handwritten digits, with CuPy and no PyTorch."""

from typing import Any

import cupy
import numpy as np
from sklearn.datasets import load_digits

import cudnn_cy as dnn
from cudnn_cy import layers

EPOCHS, BATCH, TRAINING_IMAGES = 12, 64, 1408

rng = np.random.default_rng(0)


def weight(*shape: int) -> Any:
    return rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape).astype(np.float32)


def convolution(inputs: int, outputs: int) -> dnn.Pipeline:
    zeros, ones = np.zeros(outputs, np.float32), np.ones(outputs, np.float32)
    return dnn.Pipeline(
        layers.Conv2d(weight(outputs, inputs, 3, 3), padding=1),
        layers.BatchNorm(zeros, ones, ones, zeros),
        layers.ReLU(),
    )


@dnn.fuse
def step(net: dnn.Pipeline, velocities: dict[str, Any], images: dnn.Tensor, labels: dnn.Tensor, rate: float) -> Any:
    """The forward pass, the backward pass and the update of SGD with momentum, as one graph."""
    logits, through_net = net.vjp(images)
    loss, through_loss = dnn.vjp(dnn.cross_entropy, logits, labels)
    _, gradients = through_net(through_loss(1.0)[0])
    for name, parameter in net.named_parameters():
        velocity = dnn.add(0.9 * velocities[name], gradients[name], out=velocities[name])
        dnn.sub(parameter, rate * velocity, out=parameter)
    return loss


def main() -> None:
    digits = load_digits()
    order = rng.permutation(len(digits.target))
    images = cupy.asarray(digits.images[order, None].astype(np.float32) / 16)
    labels = cupy.asarray(digits.target[order])

    net = dnn.Pipeline(
        convolution(1, 32),
        convolution(32, 32),
        layers.MaxPool2d(2),
        layers.Flatten(),
        layers.Dropout(0.2),
        layers.Linear(weight(10, 32 * 4 * 4) / 4, np.zeros(10, np.float32)),
    )
    velocities = {name: cupy.zeros(parameter.shape, np.float32) for name, parameter in net.named_parameters()}
    for epoch in range(EPOCHS):
        rate = 0.02 * (1 - epoch / EPOCHS)
        batches = cupy.asarray(rng.permutation(TRAINING_IMAGES).reshape(-1, BATCH))
        losses = [step(net, velocities, images[batch], labels[batch], rate) for batch in batches]
        print(f"epoch {epoch + 1:2}: loss {np.mean([float(loss) for loss in losses]):.4f}")

    predictions = dnn.argmax(net.eval()(images[TRAINING_IMAGES:]), 1)
    accuracy = np.mean(predictions.get() == labels[TRAINING_IMAGES:].get())
    print(f"accuracy on {len(predictions)} held-out images: {accuracy:.1%}")


if __name__ == "__main__":
    main()
