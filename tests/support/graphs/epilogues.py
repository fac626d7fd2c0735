"""Seeded pointwise work of up to 24 operations after a product, which branches, joins, casts and has several results.

Every value is an integer that bfloat16 holds, so the results are exact however they are fused.
"""

import random

import numpy as np
from support import reference
from support.running import array, channels_last

import cudnn_cy as dnn

LARGEST = 256
# name -> how many operands, as traced, in NumPy
OPERATIONS = {
    "neg": (1, lambda x: -x, np.negative),
    "abs": (1, abs, abs),
    "relu": (1, dnn.relu, reference.relu),
    "floor": (1, dnn.floor, np.floor),
    "sign": (1, dnn.sign, np.sign),
    "clamp": (1, lambda x: dnn.clamp(x, -2, 3), lambda x: np.clip(x, -2, 3)),
    "affine": (1, lambda x: 1 - x * 2, lambda x: 1 - x * 2),
    **{name: (1, lambda x, name=name: x.to(name), np.positive) for name in ("float16", "bfloat16", "float32")},
    "through bool": (1, lambda x: (x > 0).to(x.dtype), lambda x: (x > 0) * 1.0),
    "add": (2, dnn.add, np.add),
    "sub": (2, dnn.sub, np.subtract),
    "mul": (2, dnn.mul, np.multiply),
    "maximum": (2, dnn.maximum, np.maximum),
    "relu_backward": (2, dnn.relu_backward, lambda dy, x: dy * (x > 0)),
    "where": (3, lambda c, a, b: dnn.where(c > 0, a, b), lambda c, a, b: np.where(c > 0, a, b)),
}
_NAMES = [*OPERATIONS, *["add", "mul"] * 3, "float32", "where"]
PRODUCTS = {
    "matmul": (dnn.matmul, np.matmul),
    "conv": (lambda x, w: dnn.conv2d(x, w, padding=1), lambda x, w: reference.conv(x, w, padding=1)),
    "transposed": (  # padded so that it needs no repair, which would keep it from fusing
        lambda x, w: dnn.conv_transpose2d(dnn.pad(x, (1,) * 4), w, padding=2),
        lambda x, w: reference.conv_backward_data(x.shape, w, x, padding=1),
    ),
    "none": (dnn.add, np.add),
}


class Epilogue:
    """Value 0 is the product of the first two inputs. Then come the other inputs, and the results of `steps`."""

    def __init__(self, seed):
        rng, self._elements = random.Random(seed), np.random.default_rng(seed)
        self.kind = rng.choice(["matmul", "matmul", "conv", *PRODUCTS])
        dtype = rng.choice(["float16", "float16", "bfloat16"])
        batch, rows, width = rng.choice([1, 2]), rng.choice([1, 7, 16, 64]), rng.choice([4, 7, 16, 64, 64])
        if self.kind in ("matmul", "none"):
            shape, bias = (batch, rows, width), (width,)
            other = (batch, width, width) if self.kind == "matmul" else shape
        else:
            shape, bias, other = (batch, width, min(rows, 8), min(rows, 8)), (width, 1, 1), (width, width, 3, 3)
        self.inputs = [self._array(shape, dtype, 1), self._array(other, dtype, 1)]
        for _ in range(rng.randint(1, 5)):
            like = rng.choice([shape, shape, shape, shape, bias, ()])
            self.inputs.append(self._array(like, rng.choice([dtype, dtype, dtype, "float32"]), 3))
        self.steps = []
        values, length = self._values(), rng.randint(3, 24)
        while len(self.steps) < length:
            name = rng.choice(_NAMES)
            count, _, plain = OPERATIONS[name]
            recent = range(max(len(values) - 3, 0), len(values))
            operands = [rng.choice(rng.choice([recent, recent, range(len(values)), [0]])) for _ in range(count)]
            value = plain(*(values[index] for index in operands))
            broadcasts = any(values[index].shape != shape for index in operands)
            if value.shape == shape and not (broadcasts and name == "relu_backward") and abs(value).max() <= LARGEST:
                self.steps.append((name, operands))
                values.append(value)
        read = {index for _, operands in self.steps for index in operands}
        computed = [0, *range(len(self.inputs) - 1, len(values))]
        self.outputs = [index for index in computed if index not in read or rng.random() < 0.08]

    def function(self, a, b, *others):
        values = [PRODUCTS[self.kind][0](a, b), *others]
        for name, operands in self.steps:
            values.append(OPERATIONS[name][1](*(values[index] for index in operands)))
        return [values[index] for index in self.outputs]

    def wrong(self, results):
        """Which outputs differ in these Arrays."""
        values, pairs = self._values(), zip(self.outputs, results, strict=True)
        return [index for index, result in pairs if not np.array_equal(result.values, values[index])]

    def __repr__(self):
        return f"{self.kind} of {[(x.shape, x.dtype) for x in self.inputs]}, then {self.steps}, giving {self.outputs}"

    def _values(self):
        a, b, *others = (x.values for x in self.inputs)
        values = [PRODUCTS[self.kind][1](a, b), *others]
        for name, operands in self.steps:
            values.append(OPERATIONS[name][2](*(values[index] for index in operands)))
        return values

    def _array(self, shape, dtype, largest):
        values = self._elements.integers(-largest, largest + 1, shape)
        return array(values, dtype, channels_last(4) if len(shape) == 4 else None)
