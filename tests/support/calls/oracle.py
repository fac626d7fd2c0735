"""What an example must give: PyTorch on the CPU in float64, with our additions written in its terms."""

import contextlib
import functools
import warnings

import numpy as np
import torch
from support.calls.examples import ELEMENTWISE, SHAPES
from support.interpreter import FLOAT8, saturated
from support.running import Array, interpret
from torch.nn import functional

import cudnn_cy as dnn

# PyTorch has these for every dtype, so it can also tell the dtype of their results.
_PROMOTING = (ELEMENTWISE | SHAPES) - {"cast"}


def _epilogue(product):
    def function(*args, alpha=1.0, beta=0.0, out_dtype=None, out=None, **options):
        y, bias = product(*(x.double() if torch.is_tensor(x) else x for x in args), **options)
        y = y * alpha if bias is None else y * alpha + bias
        return y + beta * out if beta else y

    return function


def _margins(padding):
    return [side for pair in padding[::-1] for side in (pair if isinstance(pair, tuple) else (pair, pair))]


def _mirrored(w, mode):
    return w.flip(tuple(range(2, w.ndim))) if mode == "convolution" else w


def _per_channel(bias, w):
    return None if bias is None else bias.reshape(-1, *[1] * (w.ndim - 2))


def _conv(x, w, bias=None, *, padding, mode=None, **options):
    padded = functional.pad(x, _margins(padding))
    return getattr(functional, f"conv{w.ndim - 2}d")(padded, _mirrored(w, mode), **options), _per_channel(bias, w)


def _conv_transpose(x, w, bias, *, padding, mode=None, **options):
    y = getattr(functional, f"conv_transpose{w.ndim - 2}d")(x, _mirrored(w, mode), **options)
    return functional.pad(y, [-side for side in _margins(padding)]), _per_channel(bias, w)


def _pulled_back(function, x, dy):
    """The gradient of `function` at `x`, which can be differentiated in turn."""
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, dy, create_graph=True)[0]


def _conv_backward_data(shape, w, dy, **options):
    return _pulled_back(lambda x: _conv(x, w, **options)[0], torch.zeros(shape), dy), None


def _conv_backward_filter(x, shape, dy, **options):
    return _pulled_back(lambda w: _conv(x, w, **options)[0], torch.zeros(shape), dy), None


def _clamp(x, lower, upper):
    """An element on a bound keeps its gradient. PyTorch's releases differ on that."""
    y = torch.clamp(x, lower, upper)
    if not x.requires_grad:
        return y
    is_within = (x >= (-torch.inf if lower is None else lower)) & (x <= (torch.inf if upper is None else upper))
    return torch.where(is_within, x, y.detach())


def _dropout(x, p, training, seed):
    """The mask is ours, from the interpreter: it must depend on the seed and the shape alone."""
    ones = Array(np.ones(x.shape), "float64")
    kept = interpret(lambda x: dnn.dropout(x, p, training, seed=seed), ones).values != 0
    return x * torch.tensor(kept) * (1 / (1 - p) if training and p < 1 else 1)


def _gen_index(x, dim, dtype):
    indices = np.indices(x.shape)[dim] if x.ndim else 0
    return torch.tensor(indices).to(dtype)


def _interpolate(x, mode, **options):
    """Nearest neighbours are those that PyTorch picks in float32, as it does for every dtype on a GPU."""
    if not mode.startswith("nearest"):
        return functional.interpolate(x, mode=mode, **options)
    positions = torch.arange(x.shape[2:].numel(), dtype=torch.float32).reshape(1, 1, *x.shape[2:])
    return x.flatten(2)[:, :, functional.interpolate(positions, mode=mode, **options)[0, 0].long()]


def _attention(q, k, v, mask=None, *, is_causal, scale, enable_gqa, window=None):
    """Written out, because PyTorch's takes no window, and lets a NaN through that the mask hides."""
    left, right = (window - 1, 0) if isinstance(window, int) else window or (None, None)
    right, ahead = 0 if is_causal else right, torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None]
    seen = (ahead >= -(torch.inf if left is None else left)) & (ahead <= (torch.inf if right is None else right))
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if mask is not None:
        scores, seen = (scores, seen & mask) if mask.dtype == torch.bool else (scores + mask, seen)
    scores = scores.where(seen, -torch.inf)
    is_blind = (scores == -torch.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    if v.isfinite().all():
        return weights @ v
    return (weights[..., None] * v[..., None, :, :]).where((scores != -torch.inf)[..., None], 0).sum(-2)


_OURS = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _epilogue(_conv)),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _epilogue(_conv_transpose)),
    "conv_backward_data": _epilogue(_conv_backward_data),
    "conv_backward_filter": _epilogue(_conv_backward_filter),
    "conv_backward_bias": _epilogue(lambda dy: (dy.sum((0, *range(2, dy.ndim))), None)),
    "linear": _epilogue(lambda x, w, bias: (functional.linear(x, w), bias)),
    "matmul": _epilogue(lambda a, b: (a @ b, None)),
    "add_square": lambda a, b: torch.addcmul(a, b, b),
    "cast": lambda x, dtype: x,  # every result is converted to the dtype of its array
    **dict.fromkeys(("clamp", "clip"), _clamp),
    "contiguous": lambda x, memory_format: x,
    "clone": lambda x, memory_format: x,
    "dropout": _dropout,
    "elu_backward": lambda dy, x, alpha: torch.where(x > 0, dy, dy * x.exp() * alpha),  # PyTorch's may drop a NaN
    "gelu": lambda x, approximate: functional.gelu(x, approximate=approximate),
    "hardsigmoid": lambda x: functional.relu6(x + 3) / 6,  # PyTorch's gradient has a sixth in float32
    "max_pool1d": lambda x, *settings: functional.max_pool1d(x.double(), *settings),
    "gen_index": _gen_index,
    "interpolate": _interpolate,
    "repeat": torch.Tensor.repeat,
    "scaled_dot_product_attention": _attention,
    "vector_norm": torch.linalg.vector_norm,
}


class _Library:
    def __getattr__(self, name):
        if name in _OURS:
            function = _OURS[name]
        elif name.endswith("_backward"):
            forward = getattr(self, name.removesuffix("_backward"))
            return lambda dy, x, *settings: _pulled_back(lambda x: forward(x, *settings), x, dy)
        else:
            function = getattr(functional, name, None) or getattr(torch, name)
        return functools.partial(_with_dtype, function)


def _with_dtype(function, *args, dtype=None, **kwargs):
    if dtype is not None:
        is_wide = "float" in dtype and torch.get_default_dtype() == torch.float64
        kwargs["dtype"] = torch.float64 if is_wide else getattr(torch, dtype)
    return function(*args, **kwargs)


@contextlib.contextmanager
def _in_float64():
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


def _results(example, tensors):
    more = {"out": tensors[example.outs[0]]} if example.call.kwargs.get("beta") else {}
    with warnings.catch_warnings(action="ignore"):
        results = example.call.apply(_Library(), tensors, **more)
    return list(results) if isinstance(results, tuple) else [results]


def _dtypes(example):
    """Of the results."""
    if example.name in _PROMOTING:
        tensors = {x: torch.tensor(x.values).to(getattr(torch, x.dtype)) for x in example.inputs}
        return [str(y.dtype).removeprefix("torch.") for y in _results(example, tensors)]
    own = example.call.args[1] if example.name == "cast" else example.call.kwargs.get("out_dtype")
    dtype = example.inputs[0].dtype
    if "pool" not in example.name:
        dtype = own or ("int32" if dtype == "int8" else "float32" if dtype in FLOAT8 else dtype)
    return [dtype, "int64"]  # the second is that of the indices of maxima


def _converted(values, dtype, source):
    """Floats stay in float64, unless they are converted to a type that saturates."""
    if (dtype in FLOAT8 and source != ("cast", dtype)) or "int" in dtype:
        return saturated(values, dtype)
    return values != 0 if dtype == "bool" else values.astype(np.float64)


def in_pytorch(example):
    """As `examples.on_the_gpu`."""
    dtypes, source = _dtypes(example), (example.name, example.inputs[0].dtype)

    def run(contents):
        tensors = {
            x: torch.tensor(np.array(values, order="C"), requires_grad=x in example.varying)
            for x, values in contents.items()
        }
        with _in_float64():
            results = _results(example, tensors)
            found = list(zip(results, dtypes, strict=False))
            if example.cotangent:
                varying = [tensors[x] for x in example.varying]
                gradients = torch.autograd.grad(results, varying, tensors[example.cotangent], materialize_grads=True)
                found += zip(gradients, [x.dtype for x in example.varying], strict=True)
        found += [(tensors[x], x.dtype) for x in example.written[len(found) :]]
        return [Array(_converted(y.detach().numpy(), dtype, source), dtype) for y, dtype in found]

    return run
