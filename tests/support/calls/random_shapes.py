"""Random calls to the functions that rearrange elements or reduce them."""

import math

import numpy as np
from support.calls.drawn_calls import INTEGERS, calls
from support.running import FLOATS


def _operand(draw, least_rank=0, may_be_empty=True):
    return draw.array(draw.shape(least_rank, may_be_empty), draw.any_dtype(), coarse=draw.rarely(3))


def _axes(draw, rank):
    return tuple(axis - rank * draw.flag() for axis in draw.order(rank)[: draw.size(min(rank, 1), rank)])


@calls("reshape")
def _(draw, f):
    x = _operand(draw)
    sizes = [x.shape[axis] for axis in draw.order(len(x.shape))]
    cut = draw.size(0, len(sizes))
    return f(x, (*sizes[:cut], -1 if x.values.size and draw.flag() else math.prod(sizes[cut:])))


@calls("flatten")
def _(draw, f):
    x = _operand(draw)
    return f(x, *sorted(draw.sizes(2, 0, max(len(x.shape) - 1, 0))))


@calls("squeeze")
def _(draw, f):
    x = draw.array(tuple(draw.one(size, 1) for size in draw.shape()), draw.any_dtype())
    return f(x, _axes(draw, len(x.shape))) if draw.flag() else f(x)


@calls("unsqueeze")
def _(draw, f):
    x = _operand(draw)
    return f(x, draw.axis(len(x.shape) + 1))


@calls("permute", "flip")
def _(draw, f):
    x = _operand(draw)
    return f(x, draw.order(len(x.shape)) if draw.name == "permute" else _axes(draw, len(x.shape)))


@calls("transpose")
def _(draw, f):
    x = _operand(draw)
    return f(x, draw.axis(len(x.shape)), draw.axis(len(x.shape)))


@calls("broadcast_to")
def _(draw, f):
    shape = draw.shape()
    own = tuple(draw.one(size, 1) for size in shape[draw.size(0, len(shape)) :])
    return f(draw.array(own, draw.any_dtype()), shape)


@calls("cat", "stack")
def _(draw, f):
    is_cat, dtype = draw.name == "cat", draw.any_dtype()
    shape = list(draw.shape(int(is_cat)))
    axis, parts = draw.axis(len(shape) + (not is_cat)), []
    for _ in range(draw.size(1, 4)):
        parts.append(draw.array(tuple(shape), draw.one(*FLOATS, *INTEGERS) if draw.rarely(6) else dtype, coarse=True))
        if is_cat:
            shape[axis] = draw.one(shape[axis], draw.size(0, 3))
    return f(parts, axis)


@calls("chunk", "narrow", "split")
def _(draw, f):
    x = _operand(draw, 1)
    axis = draw.axis(len(x.shape))
    length, cut, draw.gradients = x.shape[axis], draw.size(0, x.shape[axis]), draw.name == "narrow"
    if draw.name == "narrow":
        return f(x, axis, cut, draw.size(0, length - cut))
    if draw.name == "chunk":
        return f(x, draw.size(1, 4), axis)
    return f(x, draw.one((cut, length - cut), max(cut, length // 4, 1)), axis)


@calls("clone", "contiguous")
def _(draw, f):
    x = _operand(draw)
    formats = {4: ["channels_last"], 5: ["channels_last_3d"]}.get(len(x.shape), [])
    return f(x, memory_format=draw.one("contiguous_format", *formats, *["preserve_format"] * (draw.name == "clone")))


@calls("detach", "ones_like", "zeros_like", "full_like")
def _(draw, f):
    draw.gradients = False
    return f(_operand(draw), *[draw.one(3, 2.5, True)] * (draw.name == "full_like"))


@calls("tril", "triu")
def _(draw, f):
    return f(_operand(draw, 2), draw.size(-4, 4))


@calls("roll")
def _(draw, f):
    x = _operand(draw, 1, may_be_empty=False)
    dims = _axes(draw, len(x.shape))
    return f(x, draw.sizes(len(dims), -9, 9), dims) if draw.flag() else f(x, draw.size(-9, 9))


@calls("repeat")
def _(draw, f):
    x = _operand(draw)
    return f(x, draw.sizes(max(len(x.shape) + draw.flag(), 1), 1, 2))


@calls("repeat_interleave")
def _(draw, f):
    x = _operand(draw, 1)
    return f(x, draw.size(0, 3), draw.one(draw.axis(len(x.shape)), None))


@calls("unbind")
def _(draw, f):
    x, draw.gradients = _operand(draw, 1, may_be_empty=False), False
    return f(x, x.shape.index(min(x.shape)))


@calls("pixel_shuffle", "pixel_unshuffle")
def _(draw, f):
    side, (channels, height, width) = draw.size(1, 3), draw.sizes(3, 1, 4)
    is_up = draw.name == "pixel_shuffle"
    image = (channels * side**2, height, width) if is_up else (channels, height * side, width * side)
    return f(draw.array((*draw.sizes(draw.size(0, 2), 1, 3), *image), draw.any_dtype()), side)


@calls("all", "any")
def _(draw, f):
    shape = draw.shape()
    x = draw.stored((draw.rng.random(shape) < 0.2) != (draw.name == "all"), draw.any_dtype())
    return f(x, **_over(draw, x))


@calls("max", "min")
def _(draw, f):
    x = _operand(draw, may_be_empty=False)
    return f(x, draw.axis(len(x.shape)), draw.flag()) if draw.flag() else f(x)


@calls("logsumexp")
def _(draw, f):
    x = draw.normal(*draw.shape(1))
    return f(x, _axes(draw, len(x.shape)), draw.flag())


@calls("normalize")
def _(draw, f):
    x = draw.normal(*draw.shape(1, may_be_empty=False))
    return f(x, draw.one(2.0, 1.0, 3.0), draw.axis(len(x.shape)))


@calls("one_hot")
def _(draw, f):
    classes = draw.channels()
    return f(draw.labels(draw.shape()[:4], 0, classes), classes)


def _over(draw, x):
    """`dim` and `keepdim`."""
    return {"dim": _axes(draw, len(x.shape)), "keepdim": draw.flag()} if x.shape and not draw.rarely(5) else {}


@calls("sum", "mean")
def _(draw, f):
    x = _operand(draw)
    needed = draw.name == "mean" and "float" not in x.dtype
    return f(x, **_over(draw, x), **{"dtype": draw.one("float32", "float64")} if needed or draw.rarely(4) else {})


@calls("prod")
def _(draw, f):
    shape, dtype = draw.shape(1), draw.any_dtype()
    sizes = np.exp(draw.rng.standard_normal(shape) / 4) if "float" in dtype else 1 + (draw.rng.random(shape) < 0.2)
    signs = draw.rng.choice([1, -1 if dtype != "uint8" else 1, 0], shape, p=[0.6, 0.39, 0.01])
    return f(draw.stored(sizes * signs, dtype), draw.axis(len(shape)), draw.flag())


@calls("amax", "amin")
def _(draw, f):
    x = _operand(draw, may_be_empty=False)
    return f(x, **_over(draw, x))


@calls("argmax", "argmin")
def _(draw, f):
    x = draw.array(draw.shape(may_be_empty=False), draw.any_dtype(INTEGERS), coarse=draw.flag())
    return f(x, draw.one(draw.axis(len(x.shape)), None), draw.flag())


@calls("norm", "vector_norm")
def _(draw, f):
    x = draw.normal(*draw.shape(may_be_empty=False))
    order = draw.one(2, 1, math.inf, -math.inf, 0, 3, 1.5, -1)
    draw.gradients = order != 0
    return f(x, order, **_over(draw, x))


@calls("std", "var")
def _(draw, f):
    x = draw.stored(draw.rng.standard_normal(draw.shape()) + draw.one(0, 0, 10), draw.dtype)
    correction = draw.one(1, 0, 2)
    draw.gradients = min(x.shape, default=1) > correction  # otherwise the result itself may be undefined
    return f(x, **_over(draw, x), correction=correction)
