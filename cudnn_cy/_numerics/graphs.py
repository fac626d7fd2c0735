"""Random graphs: a product, an epilogue, further work, and perhaps the gradients.

They are written on a module with PyTorch's names, and are well conditioned, so that a difference from float64 is a
fault. A function with a kink is differentiated only where rounding cannot move its argument across.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import Any

from cudnn_cy._compiler.cudnn.faults.record import Operand

Stage = Callable[[Any, Any, list[Any]], Any]  # of the module, the value so far, and all operands
TOLERANCES = {"float16": 1e-2, "bfloat16": 6e-2, "float32": 1e-4, "float64": 1e-10}
_WIDTHS = {False: (1, 2, 3, 4, 6, 8, 16, 17, 24, 32, 40), True: (24, 32, 64, 64, 96, 128, 160, 256)}
_SIDES = {False: (1, 2, 5, 7, 8, 13, 16), True: (7, 14, 28, 30, 56)}


class RandomGraph:
    def __init__(self, seed: int | str, may_be_large: bool = True) -> None:
        self.rng = rng = random.Random(seed)
        self.dtype = rng.choice(("float16", "float16", "bfloat16", "bfloat16", "float32", "float32", "float64"))
        self.is_large, self.has_gradients = rng.random() < 0.3 and may_be_large, rng.random() < 0.35
        self.is_exact = self.has_integers = rng.random() < 0.5  # the first holds until something has been rounded
        self.has_constants, self.channels_last = not self.has_gradients and rng.random() < 0.3, rng.random() < 0.6
        self.operands: list[Operand] = []
        self.weights: set[int] = set()
        self.stages: list[tuple[str, Stage]] = []
        self.shape: tuple[int, ...] = ()
        self.axis = 1  # of the channels
        rng.choice([self._convolution] * 5 + [self._linear] * 3 + [self._batched, self._attention])()
        self._epilogue()
        for _ in range(rng.choice((0, 0, 1, 1, 2))):
            self._tail()
        self.kept = {len(self.stages) - 1, *(rng.randrange(len(self.stages)) for _ in range(rng.choice((0, 0, 1, 2))))}
        self.cotangent = self._operand(self.shape) if self.has_gradients else None

    def __str__(self) -> str:
        flags = [
            name for name in ("has_gradients", "has_constants", "has_integers", "channels_last") if vars(self)[name]
        ]
        shapes = " ".join(str(operand.shape) for operand in self.operands)
        return f"{self.dtype} {shapes}: {', '.join(name for name, _ in self.stages)}; {sorted(self.kept)} {flags}"

    def function(self, f: Any, *arrays: Any) -> list[Any]:
        """`f.vjp` is as ours."""

        def forward(*xs: Any) -> list[Any]:
            values = [xs[0]]
            for _, stage in self.stages:
                values.append(stage(f, values[-1], list(xs)))
            return [values[number + 1] for number in sorted(self.kept)]

        if self.cotangent is None:
            return forward(*arrays)
        results, pullback = f.vjp(forward, *arrays[:-1])
        return [*results, *pullback([*[None] * (len(results) - 1), arrays[-1]])]

    def _operand(self, shape: tuple[int, ...], depth: int = 1, is_weight: bool = False) -> int:
        """Scaled by a power of two, so that a sum of `depth` products has about unit variance."""
        is_last = self.channels_last and len(shape) > 2 and self.axis == 1 and self.rng.random() < 0.95
        self.operands.append(Operand(shape, self.dtype, is_last, 2.0 ** -round(math.log2(depth) / 2)))
        self.weights |= {len(self.operands) - 1} if is_weight and self.has_constants else set()
        return len(self.operands) - 1

    def _add(self, name: str, stage: Stage, is_exact: bool = False) -> None:
        self.stages.append((name, stage))
        self.is_exact &= is_exact

    def _width(self) -> int:
        return self.rng.choice(_WIDTHS[self.is_large])

    def _convolution(self) -> None:
        one, rank = self.rng.choice, self.rng.choice((1, 2, 2, 2, 2, 3))
        is_transposed, sizes = self.rng.random() < 0.25, (1, 1, 2, 3, 3, 3, 5, 7)[: 6 if rank == 3 else 8]
        while True:
            image = (
                one(_SIDES[self.is_large and rank < 3]) * (9 if rank == 1 else 1),
                *[one(_SIDES[self.is_large])] * (rank - 1),
            )
            size, stride, dilation = one(sizes), one((1, 1, 1, 2, 3)), one((1, 1, 1, 1, 2))
            padding, reach = one((0, size // 2, size // 2)), dilation * (size - 1) + 1
            groups, inputs, outputs = one(
                [(1, self._width(), self._width())] * 4 + [(self._width(), 1, 1), (4, 8, one((8, 17)))]
            )
            result = [
                (n - 1) * stride + reach - 2 * padding if is_transposed else (n + 2 * padding - reach) // stride + 1
                for n in image
            ]
            batch = one((1, 4, 8, 32) if self.is_large else (1, 2, 3))
            largest = batch * groups * max(inputs * math.prod(image), outputs * math.prod(result))
            if min(result) > 0 and largest < (1 << 22 if self.is_large else 1 << 15):
                break
        self._operand((batch, groups * inputs, *image))
        filters = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
        w = self._operand((*filters, *[size] * rank), inputs * size**rank, True)
        name = f"conv{'_transpose' * is_transposed}{rank}d"
        how = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        self._add(f"{name} {how}", lambda f, x, xs: getattr(f, name)(x, xs[w], **how), True)
        self.shape = (batch, groups * outputs, *result)

    def _linear(self) -> None:
        self.axis, times = -1, 4 if self.is_large else 1
        rows = self.rng.choice([(8, 197), (4, 512), (1000,), (1,)] if self.is_large else [(1,), (5,), (2, 9), (64,)])
        self.shape = (*rows, self._width() * times)
        self._operand(self.shape)
        self._project(self._width() * times, True)

    def _project(self, width: int, is_exact: bool = False) -> None:
        w = self._operand((width, self.shape[-1]), self.shape[-1], True)
        self._add("linear", lambda f, x, xs: f.linear(x, xs[w]), is_exact)
        self.shape = (*self.shape[:-1], width)

    def _batched(self) -> None:
        self.axis, batch, (rows, depth, columns) = (
            -1,
            (2, self.rng.choice((1, 3, 8))),
            (self._width() for _ in range(3)),
        )
        self._operand((*batch, rows, depth))
        w = self._operand((*(self.rng.choice((1, n, n)) for n in batch), columns, depth), depth)
        self._add("matmul", lambda f, x, xs: x @ xs[w].mT, True)
        self.shape = (*batch, rows, columns)

    def _attention(self) -> None:
        one, self.axis = self.rng.choice, -1
        queries, keys = (one((197, 256, 1000) if self.is_large else (1, 7, 64, 100)) for _ in range(2))
        features, shared, is_causal = one((8, 20, 32, 64, 128)), one((1, 1, 2)), self.rng.random() < 0.4
        self.shape = (one((1, 2)), 4, queries, features)
        self._operand(self.shape)
        k, v = (self._operand((self.shape[0], 4 // shared, keys, features)) for _ in range(2))
        mask = (
            None if is_causal or self.rng.random() < 0.6 else self._operand((1, one((1, 4)), one((1, queries)), keys))
        )
        how = {"is_causal": is_causal, "enable_gqa": True}
        self._add(
            f"attention {how}",
            lambda f, q, xs: f.scaled_dot_product_attention(q, xs[k], xs[v], mask and xs[mask], **how),
        )

    def _vector(self) -> int:
        axis = self.axis % len(self.shape)
        return self._operand((self.shape[axis], *[1] * (len(self.shape) - axis - 1)), is_weight=True)

    def _epilogue(self) -> None:
        """Half are the parts of the precompiled patterns, in any order."""
        parts = self.rng.sample(("scale", "bias", "skip", "scaled skip", "relu"), self.rng.randint(0, 4))
        if self.rng.random() < 0.5:
            others = ("leaky_relu", "elu", "softplus", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "clamp", "gate")
            parts = [*parts[:2], *self.rng.sample([*others, "scales"], self.rng.randint(1, 2))]
        for name in parts:
            self._pointwise(name)

    def _pointwise(self, name: str) -> None:
        number = self.rng.choice((0.25, 0.5, 2.0))
        if name in ("bias", "scales"):
            v = self._vector()
            return self._add(name, lambda f, y, xs: y + xs[v] if name == "bias" else y * xs[v], name == "scales")
        if name in ("skip", "scaled skip", "gate"):
            z = self._operand(self.shape)
            mixes = {
                "skip": lambda y, z: z + y,
                "scaled skip": lambda y, z: y + z * -number,
                "gate": lambda y, z: y * z,
            }
            return self._add(name, lambda f, y, xs: mixes[name](y, xs[z]), self.dtype != "bfloat16")
        if self.has_gradients and (name == "clamp" or (name in ("relu", "leaky_relu", "elu") and not self.is_exact)):
            name = "silu"
        stages: dict[str, Stage] = {
            "scale": lambda f, y, _: y * number,
            "leaky_relu": lambda f, y, _: f.leaky_relu(y, number),
            "elu": lambda f, y, _: f.elu(y, number),
            "softplus": lambda f, y, _: f.softplus(y, 1 / number),
            "gelu_tanh": lambda f, y, _: f.gelu(y, approximate="tanh"),
            "clamp": lambda f, y, _: y.clamp(-number, 1),
        }
        stage = stages.get(name, lambda f, y, _: getattr(f, name)(y))
        return self._add(f"{name} {number}" if name in stages else name, stage, name in ("scale", "relu", "leaky_relu"))

    def _tail(self) -> None:
        shape, axis = self.shape, self.rng.randrange(len(self.shape))
        name = self.rng.choice(("norm", "norm", "softmax", "mean", "pool", "cat", "linear", "pad", "epilogue"))
        if name == "norm" and math.prod(shape) // shape[self.axis] >= 64 and shape[-1] >= 7:
            z = self._operand(shape)  # so that no variance is tiny
            norms: list[tuple[str, Callable[[Any, Any], Any]]] = [
                ("layer_norm", lambda f, y: f.layer_norm(y, shape[-2:])),
                ("rms_norm", lambda f, y: f.rms_norm(y, shape[-2:], None, 1e-3)),
                ("batch_norm", lambda f, y: f.batch_norm(y, None, None, None, None, True)),
                ("group_norm", lambda f, y: f.group_norm(y, math.gcd(shape[1], 2))),
            ]
            name, norm = self.rng.choice(norms if self.axis == 1 else norms[:2])
            self._add(name, lambda f, y, xs: norm(f, y + xs[z]))
        elif name == "softmax":
            self._add(f"log_softmax {axis}", lambda f, y, _: f.log_softmax(f.tanh(y), axis))
        elif name == "mean":
            self._add(f"centre {axis}", lambda f, y, _: y - y.mean(axis, keepdim=True) * 0.5)
        elif name == "pool" and len(shape) == 4 and min(shape[2:]) > 1:
            name = "avg_pool2d" if self.has_gradients else self.rng.choice(("avg_pool2d", "max_pool2d"))
            self._add(name, lambda f, y, _: getattr(f, name)(y, 2))
            self.shape = (*shape[:2], shape[2] // 2, shape[3] // 2)
        elif name in ("cat", "pad") and math.prod(shape) < 1 << 21:
            axis = axis if name == "cat" else len(shape) - 1
            self._add(
                f"{name} {axis}", lambda f, y, _: f.cat([y, -y.flip(axis)], axis) if name == "cat" else f.pad(y, (1, 2))
            )
            self.shape = (*shape[:axis], shape[axis] * 2 if name == "cat" else shape[axis] + 3, *shape[axis + 1 :])
        elif name == "linear":
            self._project(self.rng.choice((8, 17, shape[-1])))
        else:
            self._epilogue()
