"""The values that an example runs on. They share one signature, so only the first set compiles."""

import math

import numpy as np
from support.calls.examples import ELEMENTWISE, SHAPES
from support.running import array

NOT_FINITE = (math.nan, math.inf, -math.inf)
# Zeros, poles and kinks, and arguments at which an exponential overflows or the reduction of an angle shows.
EDGES = (0.0, -0.0, 1.0, -1.0, 3.0, -3.0, 2.0**-12, 20.0, -20.0, 100.0, -100.0, 1000.0, -1000.0)
# The largest number, the smallest normal one, and one below that.
RANGES = {
    "float16": (65504.0, 2.0**-14, 2.0**-20),
    "bfloat16": (2.0**128 - 2.0**120, 2.0**-126, 2.0**-130),
    "float32": (2.0**128 - 2.0**104, 2.0**-126, 2.0**-130),
    "float64": (np.finfo(np.float64).max, 2.0**-1022, 2.0**-1030),
}
# At the ends of the range, a step of these overflows, or they have no digit left, in PyTorch too.
_ILL_CONDITIONED = {"add", "add_square", "cos", "div", "dropout", "floor_divide", "hardswish", "sin", "sub", "tan"}
_ILL_CONDITIONED |= {name for name in ELEMENTWISE if name.endswith("_backward")}
_CHOOSING = {"amax", "amin", "argmax", "argmin", "max_pool1d", "max_pool2d", "max_pool3d", "cat", "clone", "pad"}


def all_contents(example, integers=True):
    """Yields a title and the values of every array. Without `integers`, those stay as they were drawn."""
    drawn, rng, name = {x: x.values for x in example.arrays}, np.random.default_rng(example.seed), example.name

    def spoiled(x, share, choices):
        """One element, and that share of the others."""
        chosen = (rng.random(x.shape) < share) | (np.arange(x.values.size) == rng.integers(x.values.size)).reshape(
            x.shape
        )
        values = array(rng.choice(choices, x.shape), x.dtype).values
        if 0 in x.strides or x.shape != example.outs[0].shape:  # cuDNN repeats -0.0 as 0.0
            values = np.where(values == 0, abs(values), values)
        return {x: x.holding(np.where(chosen, values, x.values)).values}

    def all_spoiled(arrays, share, choices):
        return drawn | {x: spoiled(x, share, choices(x))[x] for x in arrays}

    yield "as drawn", drawn
    read = [example.cotangent] if example.cotangent else example.inputs
    read = [x for x in read + example.outs * bool(example.call.kwargs.get("beta")) if x.values.size]
    if example.call.name == "relu" != name:  # PyTorch makes NaN of an infinite weight, and ReLU hides a -inf
        read = read[: example.inputs[0].values.size > 0]
    floats = [x for x in read if "float" in x.dtype]
    for value in NOT_FINITE if floats else ():
        x = floats[rng.integers(len(floats))]
        yield f"one {value} in {x}", drawn | spoiled(x, 0, [value])
        yield f"mostly {value} in {x}", drawn | spoiled(x, 0.8, [value])
    if example.cotangent:
        return
    if floats and name in ELEMENTWISE:
        yield "edge cases", all_spoiled(floats, 0.8, lambda x: NOT_FINITE * 2 + EDGES)
    elif floats:
        yield "several that are not finite", all_spoiled(floats, 0.1, lambda x: NOT_FINITE)
    is_uniform = len({x.dtype for x in floats}) == 1 and floats[0].dtype in RANGES
    if is_uniform and name in ("fmod", "remainder"):  # PyTorch's is NaN if the quotient overflows float64
        is_uniform = floats[0].dtype != "float64"
    if is_uniform and name in (ELEMENTWISE | _CHOOSING) - _ILL_CONDITIONED:
        ends = np.outer([1, -1], [*RANGES[floats[0].dtype], 0, math.inf]).ravel()
        yield "the ends of the range", all_spoiled(floats, 0.7, lambda x: ends)

    is_exact = not any("float" in x.dtype for x in example.arrays) and float not in map(type, example.call.parts())
    if integers and (is_exact or name == "cast") and name not in ("one_hot", "pow"):
        # An extreme bias would make a sum of products overflow.
        whole = [
            x for x in read if "int" in x.dtype and (name in ELEMENTWISE | SHAPES or x.dtype == example.inputs[0].dtype)
        ]
        yield "extreme integers", all_spoiled(whole, 0.3, _integer_ends)


def _integer_ends(x):
    """Never 0, which may not be a divisor."""
    limits = np.iinfo(x.dtype)
    return np.array([limits.min or limits.max, limits.max], x.dtype)
