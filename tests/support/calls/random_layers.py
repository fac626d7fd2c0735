"""Random calls to convolutions and products, and to the layers that `random_calls` has families for."""

from support.calls.drawn_calls import Call, calls, recorder
from support.calls.random_calls import FAMILIES
from support.interpreter import FLOAT8


def _product(draw):
    """The dtype of the operands, that of a bias, and the keywords that convolutions and products share."""
    dtype = draw.one("int8", "int8", *FLOAT8) if draw.rarely(6) else draw.dtype
    if dtype != draw.dtype:
        draw.gradients = False
        results = ("int8", "float32") if dtype == "int8" else ("float16", dtype)
        return dtype, "int32" if dtype == "int8" else "float32", {"out_dtype": draw.one(None, *results)}
    options = {"alpha": draw.one(1.0, -0.5), "beta": draw.one(0.0, 1.0, 0.25)} if draw.rarely(3) else {}
    return dtype, dtype, options | ({"out_dtype": "float32"} if draw.rarely(8) else {})


def _convolution(draw, rank):
    """The shapes of the input, the weight and the result, and the keywords of the geometry."""
    batch, channels, *extent = draw.images(rank)
    groups, filters = draw.one(1, 1, 1, 2, channels), draw.channels()
    channels, filters = (1, draw.one(1, 2)) if groups == channels > 2 else (channels, filters)
    kernel = draw.one((3,) * rank, (1,) * rank, draw.sizes(rank, 1, 4))
    stride, dilation = (draw.sizes(rank, 1, draw.one(1, 1, most)) for most in (3, 2))
    before = draw.one(tuple(size // 2 for size in kernel), draw.sizes(rank, 0, 2))
    after = draw.sizes(rank, 0, 2) if draw.rarely(5) else before
    spans = [gap * (size - 1) + 1 - p - q for gap, size, p, q in zip(dilation, kernel, before, after, strict=True)]
    extent = list(map(max, extent, spans))
    counts = [(length - span) // step + 1 for length, span, step in zip(extent, spans, stride, strict=True)]
    padding = before if before == after else tuple(zip(before, after, strict=True))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options |= {"mode": "convolution"} if draw.rarely(5) else {}
    x, w = (batch, channels * groups, *extent), (filters * groups, channels, *kernel)
    return x, w, (batch, filters * groups, *counts), options


@calls("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _(draw, f):
    (x, w, y, geometry), (dtype, bias, options) = _convolution(draw, int(draw.name[-2])), _product(draw)
    if "transpose" in draw.name:
        x, y = y, x
        margins = [p if isinstance(p, int) else sum(p) / 2 for p in geometry["padding"]]
        axes = zip(x[2:], y[2:], w[2:], geometry["stride"], geometry["dilation"], margins, strict=True)
        extra = [int(n - (m - 1) * step - gap * (size - 1) - 1 + 2 * p) for m, n, size, step, gap, p in axes]
        geometry["output_padding"] = tuple(extra)
    x = x[1:] if draw.rarely(8) else x
    bias = draw.array(y[1:2], bias) if draw.flag() else None
    return f(draw.array(x, dtype), draw.array(w, dtype), bias, **geometry, **options)


@calls("conv_backward_data", "conv_backward_filter")
def _(draw, f):
    (x, w, y, geometry), (dtype, _, options) = _convolution(draw, draw.one(2, 2, 1, 3)), _product(draw)
    operands = (x, draw.array(w, dtype)) if draw.name.endswith("data") else (draw.array(x, dtype), w)
    return f(*operands, draw.array(y, dtype), **geometry, **options)


@calls("conv_backward_bias")
def _(draw, f):
    dtype, _, options = _product(draw)
    return f(draw.normal(*draw.images(draw.size(0, 3))), **options if dtype == draw.dtype else {})


@calls("linear", "matmul")
def _(draw, f):
    (dtype, bias, options), batch = _product(draw), draw.sizes(draw.size(0, 2), 1, 3)
    rows, depth, columns = (0 if draw.rarely(20) else draw.length() for _ in range(3))
    a = draw.array((depth,) if draw.rarely(8) else (*batch, rows, depth), dtype)
    if draw.name == "linear":
        return f(
            a, draw.array((columns, depth), dtype), draw.array((columns,), bias) if draw.flag() else None, **options
        )
    batch = [draw.one(size, size, 1) for size in batch[draw.one(0, 0, 1, 2) :]]
    return f(a, draw.array((depth,) if draw.rarely(8) else (*batch, depth, columns), dtype), **options)


def _of_family(draw, name):
    call, arrays, *gradients = FAMILIES[name](draw)
    draw.gradients = [arrays[index] for index in gradients[0]] if gradients else True
    return call(recorder, *arrays)


_FAMILIES = {name: [name] for name in ("affine_grid", "ctc_loss", "grid_sample", "group_norm", "interpolate")} | {
    "adaptive_pooling": [f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3)],
    "classification": ["cross_entropy", "nll_loss"],
    "local_response_norm": ["local_response_norm"],
    "over_last_axes": ["layer_norm", "rms_norm"],
    "pad": ["pad"],
    "softmax": ["softmax", "log_softmax"],
}
for _family, _names in _FAMILIES.items():
    calls(*_names)(lambda draw, f, family=_family: _of_family(draw, family))


@calls(*(f"{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)))
def _(draw, f):
    call = _of_family(draw, "pooling")
    x, *arguments = call.args
    if draw.name.startswith("avg"):
        return call
    if draw.rarely(6):
        x = draw.array(x.shape, draw.one("int8", "uint8", "int16", "int32"))
    return f(x, *arguments, draw.rarely(3))


@calls("batch_norm", "instance_norm")
def _(draw, f):
    """With running statistics too, which are read or else updated."""
    if draw.flag():
        return _of_family(draw, draw.name)
    (batch, channels, *extent), is_training = draw.images(draw.size(1, 3), 2), draw.flag()
    mean, variance = (draw.stored(draw.rng.uniform(0.5, 2, channels), draw.dtype, is_training) for _ in range(2))
    x, draw.gradients = draw.normal(batch + 1, channels, *extent), False
    named = {"training" if draw.name == "batch_norm" else "use_input_stats": is_training}
    return f(x, mean, variance, **draw.parameters([channels], "weight", "bias"), **named, momentum=0.25, eps=0.01)


@calls("scaled_dot_product_attention")
def _(draw, f):
    call = _of_family(draw, "attention")
    window = {"window": draw.one(3, (2, 1), (None, 4))} if draw.rarely(5) else {}
    return Call(call.name, call.args, call.kwargs | window)


@calls(*(f"adaptive_max_pool{rank}d" for rank in (1, 2, 3)))
def _(draw, f):
    rank = int(draw.name[-2])
    x = draw.array((draw.size(1, 3), draw.channels(), *draw.sizes(rank, 1, 9)), draw.dtype, coarse=draw.flag())
    return f(x, draw.sizes(rank, 1, 5), draw.rarely(3))


@calls("bmm", "einsum")
def _(draw, f):
    batch, (rows, depth, columns) = draw.size(1, 3), (draw.length() for _ in range(3))
    a, b = draw.normal(batch, rows, depth), draw.normal(batch, depth, columns)
    return f(a, b) if draw.name == "bmm" else f(f"bij,bjk->{draw.one('bik', 'kbi', 'ik', 'bj')}", a, b)


@calls("mse_loss", "l1_loss")
def _(draw, f):
    shape = draw.shape(may_be_empty=False)
    target = draw.stored(draw.rng.random(shape), draw.dtype)
    return f(draw.normal(*shape), target, reduction=draw.one("mean", "sum", "none"))
