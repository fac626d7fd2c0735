"""A causal transformer block and its gradients, with NumPy alone. Float16 is checked against float64.

python examples/transformer_block.py [--explain]
"""

import argparse
from typing import Any

import numpy as np

import cudnn_cy as dnn

BATCH, LENGTH, WIDTH, HEADS = 2, 128, 256, 4


@dnn.fuse
def block(x: dnn.Tensor, weights: dict[str, dnn.Tensor]) -> Any:
    batch, length, width = x.shape

    def norm(name: str, y: dnn.Tensor) -> Any:
        return dnn.layer_norm(y, (width,), weights[f"{name}.weight"], weights[f"{name}.bias"])

    def linear(name: str, y: dnn.Tensor) -> Any:
        return dnn.linear(y, weights[f"{name}.weight"], weights[f"{name}.bias"])

    packed = linear("qkv", norm("norm1", x))
    q, k, v = (part.reshape(batch, length, HEADS, -1).transpose(1, 2) for part in packed.chunk(3, -1))
    attended = dnn.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + linear("projection", attended.transpose(1, 2).reshape(x.shape))
    return x + linear("down", dnn.gelu(linear("up", norm("norm2", x))))


@dnn.fuse
def with_gradients(x: dnn.Tensor, weights: dict[str, dnn.Tensor], dy: dnn.Tensor) -> dict[str, Any]:
    """The forward and the backward pass as one graph."""
    y, pullback = dnn.vjp(block, x, weights)
    dx, gradients = pullback(dy)
    return {"y": y, "x": dx, **gradients}


def random_arguments() -> tuple[Any, dict[str, Any], Any]:
    rng = np.random.default_rng(0)
    weights = {}
    for name, outputs, inputs in (("qkv", 3, 1), ("projection", 1, 1), ("up", 4, 1), ("down", 1, 4)):
        weights[f"{name}.weight"] = rng.normal(0, (inputs * WIDTH) ** -0.5, (outputs * WIDTH, inputs * WIDTH))
        weights[f"{name}.bias"] = rng.normal(0, 0.1, outputs * WIDTH)
    for name in ("norm1", "norm2"):
        weights[f"{name}.weight"], weights[f"{name}.bias"] = rng.normal(1, 0.1, WIDTH), rng.normal(0, 0.1, WIDTH)
    x, dy = rng.standard_normal((2, BATCH, LENGTH, WIDTH)).astype(np.float16)
    return x, {name: weight.astype(np.float16) for name, weight in weights.items()}, dy


def main() -> None:
    parser = argparse.ArgumentParser(description="A transformer block with gradients.")
    parser.add_argument("--explain", action="store_true", help="print the steps of the plan")
    x, weights, dy = random_arguments()
    if parser.parse_args().explain:
        print(with_gradients.compile(x, weights, dy).explain())

    results = with_gradients(x, weights, dy)
    wide = {name: weight.astype(np.float64) for name, weight in weights.items()}
    exact = with_gradients(x.astype(np.float64), wide, dy.astype(np.float64))
    errors = {name: np.abs(results[name] - exact[name]).max() / np.abs(exact[name]).max() for name in results}
    for name, error in errors.items():
        print(f"{'result' if name == 'y' else f'gradient of {name}':30} {results[name].shape!s:15} error {error:.1e}")
    if not all(error < 1e-2 for error in errors.values()):
        raise SystemExit("Float16 and float64 disagree.")


if __name__ == "__main__":
    main()
