"""Convolutions in one to three dimensions, their transposes and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cudnn_cy._ir import linear as ir
from cudnn_cy._ir.graph import Shape, Value
from cudnn_cy._ir.linear import Geometry
from cudnn_cy._ir.reduction import reduce
from cudnn_cy._ir.views import embed, full, reshape
from cudnn_cy._ops import checks
from cudnn_cy._ops.blend import Blend, factors
from cudnn_cy._ops.elementwise import published
from cudnn_cy._tracing import operation

__all__ = [
    "conv1d", "conv2d", "conv3d", "conv_backward_bias", "conv_backward_data", "conv_backward_filter",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
]  # fmt: skip

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

_EXTRAS = """

    `padding` also takes a (before, after) pair for each axis. `mode="convolution"` mirrors the kernel. The result is
    `alpha * convolution + bias + beta * out`; `out` is not read if `beta` is 0.

    Half types accumulate in float32. int8 gives int32, or float32 once a float is involved, and fp8 gives float32,
    unless `out_dtype` says otherwise; the conversion to that saturates.
    """


def _padding(name: str, padding: object, kernel: Shape, stride: Shape, dilation: Shape) -> tuple[Shape, Shape]:
    """What is added before and after each axis."""
    if isinstance(padding, str):
        checks.choice(name, "padding", padding, ("same", "valid"))
        if padding == "same" and max(stride) > 1:
            raise ValueError(f"{name}: padding='same' needs a stride of 1, not {stride}")
        totals = [gap * (size - 1) if padding == "same" else 0 for size, gap in zip(kernel, dilation, strict=True)]
        return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    entries = padding if isinstance(padding, tuple | list) else [padding]
    pairs = [checks.integers(name, "padding", entry) for entry in entries]
    if len(pairs) not in (1, len(kernel)) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ValueError(
            f"{name}: padding must be one integer, or an integer or a (before, after) pair for each of {len(kernel)} "
            f"axes, not {padding}"
        )
    if min(map(min, pairs)) < 0:
        raise ValueError(f"{name}: padding must not be negative, but is {padding}")
    pairs *= len(kernel) // len(pairs)
    return tuple(pair[0] for pair in pairs), tuple(pair[-1] for pair in pairs)


def _geometry(
    name: str, weight: Shape, stride: object, padding: object, dilation: object, groups: object, mode: object
) -> Geometry:
    kernel = weight[2:]
    if 0 in kernel:
        raise ValueError(f"{name}: the kernel is empty; the weight's shape is {weight}")
    steps = checks.per_axis(name, "stride", stride, len(kernel), least=1)
    gaps = checks.per_axis(name, "dilation", dilation, len(kernel), least=1)
    count = checks.integer(name, "groups", groups)
    if count < 1:
        raise ValueError(f"{name}: groups must be at least 1, not {count}")
    if weight[0] % count:
        raise ValueError(f"{name}: groups={count} does not divide the first dimension of the weight's shape {weight}")
    checks.choice(name, "mode", mode, ("cross_correlation", "convolution"))
    return Geometry(steps, *_padding(name, padding, kernel, steps, gaps), gaps, count, mode == "convolution")


def margins(name: str, weight: Shape, stride: object, padding: object, dilation: object) -> list[int]:
    """A convolution's padding as `pad` takes it."""
    geometry = _geometry(name, weight, stride, padding, dilation, 1, "cross_correlation")
    return [side for pair in zip(geometry.before[::-1], geometry.after[::-1], strict=True) for side in pair]


def _batched(name: str, x: Shape, w: Shape, dimensions: int | None = None) -> Shape:
    """The input's shape with a batch axis, which it may lack."""
    ranks = (3, 4, 5) if dimensions is None else (dimensions + 2,)
    if len(w) not in ranks:
        raise ValueError(f"{name}: the weight must have {' or '.join(map(str, ranks))} dimensions, not shape {w}")
    if len(x) not in (len(w), len(w) - 1):
        raise ValueError(f"{name}: the input must have {len(w)} dimensions, or {len(w) - 1} unbatched, not shape {x}")
    return (1,) * (len(w) - len(x)) + x


def _output_shape(name: str, x: Shape, w: Shape, geometry: Geometry) -> Shape:
    """Of the forward convolution, once it is known to be possible."""
    if x[1] != w[1] * geometry.groups:
        raise ValueError(
            f"{name}: a weight of shape {w} with groups={geometry.groups} takes {w[1] * geometry.groups} channels, "
            f"but the input has {x[1]}"
        )
    shape = geometry.output_shape(x, w)
    if min(shape[2:]) < 1:
        padded = tuple(map(sum, zip(x[2:], geometry.before, geometry.after, strict=True)))
        span = tuple(gap * (size - 1) + 1 for size, gap in zip(w[2:], geometry.dilation, strict=True))
        raise ValueError(f"{name}: the kernel spans {span}, which is more than the padded input's {padded}")
    return shape


def _finished(finish: Blend, y: Value, bias: object, rank: int) -> Value:
    """Adds the bias and the rest to the batched `y`, and gives it the input's `rank`."""
    per_channel = None
    if bias is not None:
        given = finish.bias(bias)
        if given.shape != y.shape[1:2]:
            raise ValueError(f"{finish.name}: bias must have shape {y.shape[1:2]}, one a channel, not {given.shape}")
        per_channel = reshape(given, ((1, given.size) + (1,) * (y.ndim - 2))[-rank:])
    return finish(reshape(y, y.shape[-rank:]), per_channel)


def _forward(dimensions: int) -> Callable[..., Any]:
    name = f"conv{dimensions}d"

    def function(
        input: Value,
        weight: Value,
        bias: Value | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        mode: str = "cross_correlation",
        alpha: float = 1.0,
        beta: float = 0.0,
        out_dtype: object = None,
        out: Value | None = None,
    ) -> Value:
        x, w = factors(name, input=input, weight=weight)
        shape = _batched(name, x.shape, w.shape, dimensions)
        geometry = _geometry(name, w.shape, stride, padding, dilation, groups, mode)
        _output_shape(name, shape, w.shape, geometry)
        finish = Blend(name, x.dtype, alpha, beta, out_dtype, out)
        return _finished(finish, ir.conv(reshape(x, shape), w, geometry, finish.product_dtype), bias, x.ndim)

    summary = f"Convolves ([N,] C, *size) with a weight of (K, C / groups, *kernel), in {dimensions}-D."
    return published(function, name, summary + _EXTRAS)


def _transposed_convolution(name: str, x: Value, w: Value, geometry: Geometry, extra: Shape, dtype: str) -> Value:
    sizes, reached, after = [], [], []
    for axis, (stride, before, cut, gap) in enumerate(zip(*geometry[:4], strict=True)):
        if extra[axis] >= max(stride, gap):
            raise ValueError(f"{name}: output_padding {extra} must be smaller than either the stride or the dilation")
        natural = (x.shape[axis + 2] - 1) * stride + gap * (w.shape[axis + 2] - 1) + 1 - before
        # A gradient's shape can exceed the natural one by less than a stride only. More than that first takes the
        # place of what the padding cuts off; nothing reaches the rest.
        restored = min(cut, extra[axis]) if extra[axis] >= stride else 0
        after.append(cut - restored)
        sizes.append(natural - cut + extra[axis])
        reached.append(natural - after[-1] + min(extra[axis] - restored, stride - 1))
    if min(sizes) < 1 or 0 in x.shape[2:]:
        raise ValueError(f"{name}: an input of size {x.shape[2:]} leaves an output of size {tuple(sizes)}")
    leading = (x.shape[0], w.shape[1] * geometry.groups)
    if min(reached) < 1:
        return full((*leading, *sizes), 0, dtype)
    y = ir.conv_backward_data(x, w, geometry._replace(after=tuple(after)), (*leading, *reached), dtype)
    return embed(y, (*leading, *sizes), (0,) * y.ndim)


def _transposed(dimensions: int) -> Callable[..., Any]:
    name = f"conv_transpose{dimensions}d"

    def function(
        input: Value,
        weight: Value,
        bias: Value | None = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
        *,
        mode: str = "cross_correlation",
        alpha: float = 1.0,
        beta: float = 0.0,
        out_dtype: object = None,
        out: Value | None = None,
    ) -> Value:
        x, w = factors(name, input=input, weight=weight)
        shape = _batched(name, x.shape, w.shape, dimensions)
        geometry = _geometry(name, w.shape, stride, padding, dilation, groups, mode)
        if shape[1] != w.shape[0]:
            raise ValueError(
                f"{name}: a weight of shape {w.shape} takes {w.shape[0]} channels, but the input has {shape[1]}"
            )
        extra = checks.per_axis(name, "output_padding", output_padding, dimensions, least=0)
        finish = Blend(name, x.dtype, alpha, beta, out_dtype, out)
        y = _transposed_convolution(name, reshape(x, shape), w, geometry, extra, finish.product_dtype)
        return _finished(finish, y, bias, x.ndim)

    summary = f"The transpose of `conv{dimensions}d`, of ([N,] C, *size) with a weight of (C, K / groups, *kernel)."
    return published(function, name, summary + _EXTRAS)


conv1d, conv2d, conv3d = map(_forward, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))


def _shape(name: str, argument: str, sizes: object) -> Shape:
    shape = checks.integers(name, argument, sizes)
    if min(shape, default=0) < 0:
        raise ValueError(f"{name}: {argument} must not be negative, but is {shape}")
    return shape


def _cotangent(name: str, dy: Value, x: Shape, w: Shape, geometry: Geometry) -> Value:
    """`dy` with a batch axis, if it has the shape of the forward result."""
    shape = _output_shape(name, _batched(name, x, w), w, geometry)
    if dy.shape != shape[-len(x) :]:
        raise ValueError(f"{name}: grad_output has shape {dy.shape}, but the convolution gives {shape[-len(x) :]}")
    return reshape(dy, shape)


@operation
def conv_backward_data(
    input_shape: Sequence[int],
    weight: Value,
    grad_output: Value,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    mode: str = "cross_correlation",
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: object = None,
    out: Value | None = None,
) -> Value:
    """The gradient of a convolution with respect to its input. The other arguments are those of `conv2d`."""
    name = "conv_backward_data"
    w, dy = factors(name, weight=weight, grad_output=grad_output)
    shape = _shape(name, "input_shape", input_shape)
    batched = _batched(name, shape, w.shape)
    geometry = _geometry(name, w.shape, stride, padding, dilation, groups, mode)
    dy = _cotangent(name, dy, shape, w.shape, geometry)
    finish = Blend(name, w.dtype, alpha, beta, out_dtype, out)
    return finish(reshape(ir.conv_backward_data(dy, w, geometry, batched, finish.product_dtype), shape))


@operation
def conv_backward_filter(
    input: Value,
    weight_shape: Sequence[int],
    grad_output: Value,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    mode: str = "cross_correlation",
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: object = None,
    out: Value | None = None,
) -> Value:
    """The gradient of a convolution with respect to its weight. The other arguments are those of `conv2d`."""
    name = "conv_backward_filter"
    x, dy = factors(name, input=input, grad_output=grad_output)
    shape = _shape(name, "weight_shape", weight_shape)
    batched = _batched(name, x.shape, shape)
    geometry = _geometry(name, shape, stride, padding, dilation, groups, mode)
    dy = _cotangent(name, dy, x.shape, shape, geometry)
    finish = Blend(name, x.dtype, alpha, beta, out_dtype, out)
    return finish(ir.conv_backward_filter(reshape(x, batched), dy, geometry, shape, finish.product_dtype))


@operation
def conv_backward_bias(
    grad_output: Value, *, alpha: float = 1.0, beta: float = 0.0, out_dtype: object = None, out: Value | None = None
) -> Value:
    """The gradient of a convolution with respect to its bias: (N, K, *size) summed over all but K."""
    name = "conv_backward_bias"
    dy = checks.floating(name, "grad_output", grad_output)
    if dy.ndim < 2:
        raise ValueError(f"{name}: grad_output must be (batch, channels, ...), not of shape {dy.shape}")
    finish = Blend(name, dy.dtype, alpha, beta, out_dtype, out)
    return finish(reshape(reduce("sum", dy, (0, *range(2, dy.ndim)), finish.product_dtype), dy.shape[1:2]))
