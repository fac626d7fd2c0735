"""The table from ATen's operators to our functions. It needs no PyTorch.

A rule takes every argument of the operator's schema, with dtypes as strings and without devices or memory formats. It
raises where our function does not take the arguments. Pickles of converted layers hold these names.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cudnn_cy
from cudnn_cy._core import dtypes
from cudnn_cy._ir import promotion
from cudnn_cy._ir.recurrent import Network
from cudnn_cy._ir.views import RESHAPE
from cudnn_cy._ops.recurrent import recurrent
from cudnn_cy._tracing import nests
from cudnn_cy._tracing.staged import restored
from cudnn_cy.interop.torch import _transformer
from cudnn_cy.interop.torch._pullbacks import from_statistics, pullback, with_draw, with_statistics
from cudnn_cy.interop.torch._whole_calls import statistics_of, whole_call

dnn: Any = cudnn_cy
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def _add(rules: dict[str, Any]) -> set[str]:
    """A key holds names such as "relu", for the default overload, and "add.Tensor|Scalar". Returns them in full."""
    added: dict[str, Rule] = {}
    for key, rule in rules.items():
        for packet, _, overloads in (name.partition(".") for name in key.split()):
            added |= {f"{packet}.{overload}": rule for overload in (overloads or "default").split("|")}
    RULES.update(added)
    return set(added)


def _namesakes(names: str) -> dict[str, Rule]:
    return {name: getattr(dnn, name.partition(".")[0]) for name in names.split()}


def _wide(x: Any) -> Any:
    return x.to(promotion.accumulator(x.dtype) if dtypes.is_floating(x.dtype) else "float32")


def _along(x: Any, dim: int, item: int | slice) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), item)


def _key(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _assigned(x: Any, key: tuple[Any, ...], values: Any) -> Any:
    y = dnn.clone(x)
    y[key] = values
    return y


def _gradient(function: Rule, x: Any, dy: Any) -> Any:
    return pullback(function, [x], [dy])[0]


def _transposed(function: Rule, shape: Sequence[int], dy: Any) -> Any:
    """The gradient of a linear function, which needs only its operand's shape."""
    return _gradient(function, dnn.zeros(shape, dtype=dy.dtype), dy)


def _backward_of(name: str) -> Rule:
    """For an operator that takes the cotangent, and then the arguments of `name`."""
    return lambda dy, x, *args: _gradient(lambda x: RULES[name](x, *args), x, dy)


# Sizes that vary are computed by Python.

NUMBERS = _add(
    {
        f"python.{name}": getattr(operator, name)
        for name in "add sub mul floordiv truediv mod pow neg eq ne lt le gt ge and_ or_".split()  # noqa: SIM905
    }
    | {"python.floor": math.floor, "python.ceil": math.ceil, "python.trunc": math.trunc, "python.sym_sum": sum}
    | {"python.sym_float": float, "python.sym_int": int, "python.sym_max": max, "python.sym_min": min}
    | {"python.sym_not": operator.not_}
)
SIZES = _add({"sym_size.int": lambda x, dim: x.shape[dim], "sym_numel": lambda x: x.numel()})
_add({"python.getitem": operator.getitem})

# Views


def _squeeze(x: Any, dims: int | Sequence[int]) -> Any:
    chosen = {dim % max(x.ndim, 1) for dim in nests.leaves(dims)}
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in chosen])


def _unfold(x: Any, dim: int, size: int, step: int) -> Any:
    """The windows may overlap, so they are gathered."""
    dim %= x.ndim
    windows = x[_along(x, dim, dnn.arange(0, x.shape[dim] - size + 1, step)[:, None] + dnn.arange(size))]
    return windows.permute(*range(dim + 1), *range(dim + 2, windows.ndim), dim + 1)


VIEWS = _add(
    {
        **_namesakes("permute transpose.int unsqueeze squeeze detach split.Tensor unbind.int"),
        "view _unsafe_view": dnn.reshape,
        "alias": lambda x: x,
        "t": lambda x: x.T,
        "expand": lambda x, size, implicit: x.expand(size),
        "squeeze.dim|dims": _squeeze,
        "select.int": lambda x, dim, index: x[_along(x, dim, index)],
        "slice.Tensor": lambda x, dim, *bounds: x[_along(x, dim, slice(*bounds))],
        "split_with_sizes": dnn.split,
        "unfold": _unfold,
    }
)

# New arrays and copies. Layouts inside a graph are the compiler's choice.


def _full(size: Sequence[int], value: Any, dtype: str) -> Any:
    return dnn.full(size, value, dtype=dtype)


def _dropout(x: Any, p: float, train: bool | None) -> tuple[Any, Any]:
    if train is False:
        return x, _full(x.shape, True, "bool")
    kept = dnn.dropout(dnn.ones(x.shape), p) != 0
    return _wide(x) * kept * (1 / (1 - p) if p < 1 else 0.0), kept


_add(
    {
        **_namesakes("flip repeat stack tril triu arange.default|start|start_step rand randn rand_like randn_like"),
        **_namesakes("zeros ones full zeros_like ones_like full_like pixel_shuffle pixel_unshuffle"),
        "clone lift_fresh_copy": lambda x: x,
        "_to_copy": lambda x, dtype: x.to(dtype),
        "prims::convert_element_type": lambda x, dtype: x.to(dtype),
        "copy": lambda x, source, non_blocking: source.to(x.dtype).expand(x.shape),
        "empty.memory_format": dnn.zeros,
        "empty_like": dnn.zeros_like,
        "empty_strided empty_permuted": lambda size, layout, dtype: _full(size, 0, dtype),
        "new_zeros new_empty": lambda x, size, dtype: _full(size, 0, dtype),
        "new_empty_strided": lambda x, size, strides, dtype: _full(size, 0, dtype),
        "new_ones": lambda x, size, dtype: _full(size, 1, dtype),
        "new_full": lambda x, size, value, dtype: _full(size, value, dtype),
        "scalar_tensor": lambda value, dtype: _full((), value, dtype),
        "fill.Scalar": dnn.full_like,
        "fill.Tensor": lambda x, value: value.to(x.dtype).expand(x.shape),
        "cat": lambda xs, dim: dnn.cat([x for x in xs if x.shape != (0,)] or xs, dim),
        "roll": lambda x, shifts, dims: dnn.roll(x, shifts, dims or None),
        "native_dropout": _dropout,
        "native_dropout_backward": lambda dy, kept, scale: _wide(dy) * kept * scale,
        "bernoulli.p": lambda x, p: (dnn.rand(x.shape) < p).to(x.dtype),
    }
)

# Elementwise


def _round(x: Any) -> Any:
    """Ties go to the even neighbour."""
    if not dtypes.is_floating(x.dtype):
        return x
    below = dnn.floor(_wide(x))
    rest = x - below
    return dnn.where((rest > 0.5) | ((rest == 0.5) & (below % 2 == 1)), below + 1, below)


def _log1p(x: Any) -> Any:
    """The quotient makes up for the rounding of 1 + x. So far from 0 that it might overflow, none is needed."""
    x = _wide(x)
    u = 1 + x
    is_near = (u != 1) & (abs(x) < 0.5)
    return dnn.where(u == 1, x, dnn.log(u) * (dnn.where(is_near, x, 1) / dnn.where(is_near, u - 1, 1)))


def _expm1(x: Any) -> Any:
    x = _wide(x)
    half = dnn.tanh(dnn.clamp(x, -1, 1) / 2)
    return dnn.where(abs(x) < 1, 2 * half / (1 - half), dnn.exp(x) - 1)


def _is_infinite(x: Any) -> Any:
    return abs(x) == math.inf if dtypes.is_floating(x.dtype) else _full(x.shape, False, "bool")


_add(
    {
        **_namesakes("abs ceil cos erf exp floor log neg reciprocal rsqrt sign sin sqrt tan trunc isnan atan2"),
        **_namesakes("add.Tensor sub.Tensor mul.Tensor|Scalar div.Tensor|Scalar|Tensor_mode|Scalar_mode"),
        **_namesakes("pow.Tensor_Scalar|Tensor_Tensor|Scalar fmod.Tensor|Scalar remainder.Tensor|Scalar floor_divide"),
        **_namesakes("eq.Tensor|Scalar ne.Tensor|Scalar ge.Tensor|Scalar gt.Tensor|Scalar le.Tensor|Scalar"),
        **_namesakes("lt.Tensor|Scalar logical_and logical_or logical_xor logical_not maximum minimum"),
        **_namesakes("where.self clamp.default|Tensor masked_fill.Scalar"),
        **_namesakes("relu sigmoid tanh gelu silu hardsigmoid hardswish hardtanh leaky_relu softplus"),
        **_namesakes("gelu_backward silu_backward softplus_backward"),
        "add.Scalar": lambda x, other, alpha: dnn.add(x, other, alpha=alpha),
        "sub.Scalar": lambda x, other, alpha: dnn.sub(x, other, alpha=alpha),
        "round": _round,
        "exp2": lambda x: dnn.pow(2.0, x),
        "log1p": _log1p,
        "expm1": _expm1,
        "rsub.Tensor|Scalar": lambda x, other, alpha=1: dnn.sub(other, x, alpha=alpha),
        "clamp_min.default|Tensor": lambda x, least: dnn.clamp(x, least, None),
        "clamp_max.default|Tensor": lambda x, most: dnn.clamp(x, None, most),
        "bitwise_and.Tensor|Scalar": operator.and_,
        "bitwise_or.Tensor|Scalar": operator.or_,
        "bitwise_xor.Tensor|Scalar": operator.xor,
        "bitwise_not": operator.invert,
        "sgn": dnn.sign,
        "isinf": _is_infinite,
        "elu": lambda x, alpha, scale, inner: (
            dnn.elu(x, alpha) if scale == inner == 1 else dnn.where(x > 0, x, dnn.elu(x * inner, alpha)) * scale
        ),
        "threshold_backward": lambda dy, x, threshold: (
            dnn.where(x <= threshold, 0, dy) if threshold else dnn.relu_backward(dy, x)
        ),
        "leaky_relu_backward": lambda dy, x, slope, is_result: dnn.leaky_relu_backward(dy, x, slope),
        "sigmoid_backward": lambda dy, y: dy * (1 - _wide(y)) * y,
        "tanh_backward": lambda dy, y: dy * (1 - _wide(y) * y),
    }
)

# Reductions, softmax and losses


def _softmax_backward(dy: Any, y: Any, dim: int, dtype: str) -> Any:
    return pullback(lambda x: dnn.softmax(x, dim), [y], [dy], [y])[0]


def _safe_softmax(x: Any, dim: int, dtype: str | None) -> Any:
    return dnn.where((x == -math.inf).all(dim, True), 0, dnn.softmax(x, dim, dtype=dtype))


def _over(function: Rule) -> Rule:
    """ATen takes an empty list of dimensions for all of them."""
    return lambda x, dim=None, keepdim=False, **keywords: function(x, dim or None, keepdim=keepdim, **keywords)


def _spread(function: Rule) -> Rule:
    return lambda x, dim, correction, keepdim: function(x, dim or None, keepdim=keepdim, correction=correction)


_add(
    {
        **_namesakes("amax amin argmax argmin max.default|dim min.default|dim all.default|dim any.default|dim"),
        **_namesakes("logsumexp cumsum topk sort prod.default|dim_int"),
        "sum.default|dim_IntList": _over(dnn.sum),
        "mean.default|dim": _over(dnn.mean),
        "var.correction": _spread(dnn.var),
        "std.correction": _spread(dnn.std),
        "var_mean.correction": lambda x, dim, correction, keepdim: (
            _spread(dnn.var)(x, dim, correction, keepdim),
            dnn.mean(x, dim or None, keepdim),
        ),
        "linalg_vector_norm": lambda x, order, dim, keepdim, dtype: dnn.vector_norm(
            x, order, dim or None, keepdim, dtype=dtype
        ),
        "sort.stable": lambda x, stable, dim, descending: dnn.sort(x, dim, descending),
        "_softmax": lambda x, dim, widens: dnn.softmax(x, dim, dtype="float32" if widens else None),
        "_log_softmax": lambda x, dim, widens: dnn.log_softmax(x, dim, dtype="float32" if widens else None),
        "_safe_softmax": _safe_softmax,
        "_softmax_backward_data": _softmax_backward,
        "_log_softmax_backward_data": lambda dy, y, dim, dtype: dy - dnn.exp(_wide(y)) * _wide(dy).sum(dim, True),
        "cross_entropy_loss": lambda x, target, weight, reduction, ignored, smoothing: dnn.cross_entropy(
            x, target, weight, None, ignored, None, ("none", "mean", "sum")[reduction], smoothing
        ),
    }
)

# Indexing


def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool) -> Any:
    if not accumulate:
        return _assigned(x, _key(indices), values)
    if not dtypes.is_floating(x.dtype):
        raise TypeError(f"index_put accumulates floating-point numbers, not {x.dtype}")
    return x + _transposed(lambda x: x[_key(indices)], x.shape, values.expand(x[_key(indices)].shape))


def _embedding_backward(dy: Any, indices: Any, count: int, padding: int, scaled: bool) -> Any:
    look_up = partial(dnn.embedding, indices, padding_idx=None if padding < 0 else padding, scale_grad_by_freq=scaled)
    return _transposed(look_up, (count, dy.shape[-1]), dy)


_add(
    {
        **_namesakes("gather index_select index_add index_copy scatter_add scatter.src"),
        "scatter.value": lambda x, dim, index, value: dnn.scatter(x, dim, index, value=value),
        "index.Tensor _unsafe_index.Tensor": lambda x, indices: x[_key(indices)],
        "index_put _unsafe_index_put": _index_put,
        "embedding": lambda weight, indices, padding, scaled, sparse: dnn.embedding(
            indices, weight, None if padding < 0 else padding, scale_grad_by_freq=scaled
        ),
        "unfold_backward": lambda dy, shape, *args: _transposed(lambda x: _unfold(x, *args), shape, dy),
        "embedding_dense_backward": _embedding_backward,
        "slice_scatter": lambda x, part, dim, *bounds: _assigned(x, _along(x, dim, slice(*bounds)), part),
        "select_scatter": lambda x, part, dim, index: _assigned(x, _along(x, dim, index), part),
        "slice_backward": lambda dy, shape, *args: _transposed(lambda x: RULES["slice.Tensor"](x, *args), shape, dy),
        "select_backward": lambda dy, shape, *args: _transposed(lambda x: RULES["select.int"](x, *args), shape, dy),
    }
)

# Products


def _each_axis(sizes: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(sizes) * rank if len(sizes) == 1 else tuple(sizes)


def _convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    rank, (*_, transposed, _, groups) = x.ndim - 2, settings
    stride, padding, dilation, extra = (_each_axis(settings[index], rank) for index in (0, 1, 2, 4))
    if transposed:
        return getattr(dnn, f"conv_transpose{rank}d")(x, weight, bias, stride, padding, extra, groups, dilation)
    return getattr(dnn, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)


def _convolution_backward(dy: Any, x: Any, weight: Any, bias_shape: Any, *settings: Any) -> list[Any]:
    operands = [x, weight, dnn.zeros(dy.shape[1], dtype=dy.dtype)]
    return pullback(lambda *operands: _convolution(*operands, *settings[:-1]), operands, [dy])


def _by_matrix(a: Any, b: Any, bias: Any = None) -> Any:
    """PyTorch flattens a batch into one matrix. With the batch back, the product may read and write any layout."""
    source = a.value.node.inputs[0] if a.value.op is RESHAPE else a.value
    rows = a.reshape(source.shape) if source.ndim > 2 and source.shape[-1] == a.shape[1] else a
    return dnn.linear(rows, b.T, bias).reshape(a.shape[0], b.shape[1])


def _add_product(x: Any, a: Any, b: Any, beta: Any, alpha: Any) -> Any:
    if beta == alpha == 1 and x.shape == b.shape[1:] and b.ndim == 2:
        return _by_matrix(a, b, x)
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


def _attention(*args: Any, draw: Any = None, **keywords: Any) -> Any:
    attend = partial(dnn.scaled_dot_product_attention, *args, **keywords)
    return attend() if draw is None else with_draw(partial(attend, seed=0), draw)


def _recurrent(mode: str, x: Any, hx: Any, weights: Sequence[Any], *settings: Any) -> list[Any]:
    has_biases, layers, dropout, train, bidirectional, batch_first = settings
    width, hidden = (state.shape[-1] for state in (hx if mode == "lstm" else (hx, hx)))
    network = Network(mode, hidden, layers, 1 + bidirectional, has_biases, width if width != hidden else 0)
    return nests.leaves(recurrent(mode, network, x, hx, weights, None, batch_first, dropout if train else 0.0))


CONVOLUTIONS = _add({"convolution": _convolution, "convolution_backward": _convolution_backward})
MATMULS = _add(
    {
        "mm": _by_matrix,
        "bmm mv dot matmul": dnn.matmul,
        "linear": dnn.linear,
        "addmm baddbmm": _add_product,
        "scaled_dot_product_attention": _attention,
        "_native_multi_head_attention": _transformer.attention,
        "_transformer_encoder_layer_fwd": _transformer.encoder_layer,
    }
)
RECURRENTS = _add(
    {
        f"{name}.input": partial(_recurrent, name.removeprefix("rnn_"))
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    }
)

# Normalization


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float, *_: bool
) -> Any:
    return dnn.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)


def _batch_norm_functional(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> list[Any]:
    """The result, the batch's statistics, and the new running ones."""
    running = [None if each is None else dnn.clone(each) for each in (mean, variance)]
    (y,), statistics = with_statistics(lambda: _batch_norm(x, weight, bias, running[0], running[1], *settings))
    return [y, *([each.flatten() for each in statistics] or [None, None]), *running]


def _batch_norm_backward(dy: Any, x: Any, weight: Any, *args: Any) -> list[Any]:
    running, statistics, (training, eps, _) = args[:2], args[2:4], args[4:]
    weight = dnn.ones(x.shape[1], dtype=promotion.accumulator(x.dtype)) if weight is None else weight
    mean, variance = (None, None) if training else running
    operands = [x, weight, dnn.zeros_like(weight)]
    return pullback(
        lambda x, weight, bias: dnn.batch_norm(x, mean, variance, weight, bias, training, eps=eps),
        operands,
        [dy],
        statistics=statistics if training else (),
    )


def _weight_norm(v: Any, g: Any, dim: int) -> tuple[Any, Any]:
    others = [axis for axis in range(v.ndim) if axis != dim % v.ndim]
    norms = dnn.vector_norm(_wide(v), 2, others, True) if others else abs(_wide(v))
    return v * (g.reshape(norms.shape) / norms), norms.reshape(g.shape)


def _instance_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    return dnn.instance_norm(x, mean, variance, weight, bias, *settings[:3])


_add(
    {
        "batch_norm": _batch_norm,
        "_native_batch_norm_legit_functional": _batch_norm_functional,
        "_native_batch_norm_legit.no_stats": lambda x, weight, bias, *settings: _batch_norm_functional(
            x, weight, bias, None, None, *settings
        )[:3],
        "_native_batch_norm_legit_no_training": lambda *args: _batch_norm_functional(*args[:5], False, *args[5:])[:3],
        "native_batch_norm_backward": _batch_norm_backward,
        "instance_norm": _instance_norm,
        "layer_norm": lambda *args: dnn.layer_norm(*args[:5]),
        "group_norm": lambda *args: dnn.group_norm(*args[:5]),
        "rms_norm": dnn.rms_norm,
        "_weight_norm_interface": _weight_norm,
        "_weight_norm_interface_backward": lambda dy, v, g, norms, dim: pullback(
            lambda v, g: _weight_norm(v, g, dim)[0], [v, g], [dy]
        ),
    }
)

# Pooling, padding and resizing


def _pool(name: str, rank: int, x: Any, size: Any, stride: Any, padding: Any, *others: Any, **keywords: Any) -> Any:
    arguments = [_each_axis(each, rank) if isinstance(each, list | tuple) else each for each in others]
    windows = (_each_axis(each, rank) for each in (size, stride or size, padding))
    return getattr(dnn, f"{name}{rank}d")(x, *windows, *arguments, **keywords)


def _resize(mode: str, x: Any, size: Any, *settings: Any) -> Any:
    *corners, scales = settings
    y = dnn.interpolate(x, size, scales, mode, *corners)
    if any(scale != 1 and a == b for scale, a, b in zip(scales or (), x.shape[2:], y.shape[2:], strict=False)):
        raise ValueError("a scale factor leaves a length as it is, and PyTorch's result then depends on its kernel")
    return y


def _grid_sample(x: Any, grid: Any, mode: int, padding: int, corners: bool) -> Any:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return dnn.grid_sample(x, grid, modes[mode], paddings[padding], corners)


def _padding(mode: str) -> Rule:
    return lambda x, pad: dnn.pad(x, pad, mode)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _add(
        {
            f"max_pool{_rank}d": partial(_pool, "max_pool", _rank),
            f"adaptive_avg_pool{_rank}d": getattr(dnn, f"adaptive_avg_pool{_rank}d"),
            f"upsample_nearest{_rank}d.vec": partial(_resize, "nearest"),
            f"_upsample_nearest_exact{_rank}d.vec": partial(_resize, "nearest-exact"),
            f"upsample_{_linear}{_rank}d.vec": partial(_resize, _linear),
            f"reflection_pad{_rank}d": _padding("reflect"),
            f"replication_pad{_rank}d": _padding("replicate"),
            f"reflection_pad{_rank}d_backward": _backward_of(f"reflection_pad{_rank}d.default"),
            f"replication_pad{_rank}d_backward": _backward_of(f"replication_pad{_rank}d.default"),
        }
    )
for _rank in (2, 3):
    _adaptive = getattr(dnn, f"adaptive_avg_pool{_rank}d")
    _add(
        {
            f"max_pool{_rank}d_with_indices": partial(_pool, "max_pool", _rank, return_indices=True),
            f"max_pool{_rank}d_with_indices_backward": partial(
                lambda backward, *args: backward(*args[:-1]), _backward_of(f"max_pool{_rank}d.default")
            ),
            f"avg_pool{_rank}d": partial(_pool, "avg_pool", _rank),
            f"avg_pool{_rank}d_backward": _backward_of(f"avg_pool{_rank}d.default"),
            f"adaptive_max_pool{_rank}d": partial(getattr(dnn, f"adaptive_max_pool{_rank}d"), return_indices=True),
            f"_adaptive_avg_pool{_rank}d": _adaptive,
            f"_adaptive_avg_pool{_rank}d_backward": partial(
                lambda pool, rank, dy, x: _gradient(lambda x: pool(x, dy.shape[-rank:]), x, dy), _adaptive, _rank
            ),
        }
    )
_add(
    {
        "upsample_bicubic2d.vec": partial(_resize, "bicubic"),
        "grid_sampler_2d": _grid_sample,
        "grid_sampler_2d_backward": lambda dy, x, grid, *settings: pullback(
            lambda x, grid: _grid_sample(x, grid, *settings[:3]), [x, grid], [dy]
        ),
        "cudnn_grid_sampler": partial(dnn.grid_sample, align_corners=True),
        "cudnn_grid_sampler_backward": lambda x, grid, dy: pullback(
            RULES["cudnn_grid_sampler.default"], [x, grid], [dy]
        ),
        "constant_pad_nd": lambda x, pad, value: dnn.pad(x, pad, "constant", value),
    }
)

# Operators that are kept whole; see _wholes.py.


def _apply(call: str, sizes: Sequence[int], *operands: Any) -> Any:
    name, args, kwargs = whole_call(call, operands, sizes)
    return RULES[name](*args, **kwargs)


def _whole(call: str, operands: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
    results, found = with_statistics(lambda: _apply(call, sizes, *operands))
    name, args, _ = whole_call(call, operands, sizes)
    wanted = statistics_of(name, args, results[0], promotion.accumulator(results[0].dtype))
    if not found or not wanted:  # then the gradient reads none either
        return [*results, *(_full(shape, 0, dtype) for shape, dtype in wanted)]
    pairs = zip(found[-len(wanted) :], wanted, strict=True)
    return [*results, *(x.reshape(shape).to(dtype) for x, (shape, dtype) in pairs)]


def _whole_backward(call: str, operands: Any, sizes: Any, results: Any, statistics: Any, cotangents: Any) -> Any:
    return pullback(partial(_apply, call, sizes), operands, cotangents, results, statistics)


def _normalized(call: str, operands: Any, sizes: Any, statistics: Any) -> list[Any]:
    return [from_statistics(lambda: _apply(call, sizes, *operands), statistics)]


_add({"cudnn_cy::normalized": _normalized})
_add({"cudnn_cy::call cudnn_cy::random_call": lambda text, *operands: restored(text).inlined(*operands)})
WHOLES = _add({"cudnn_cy::whole": _whole, "cudnn_cy::whole_backward": _whole_backward})
