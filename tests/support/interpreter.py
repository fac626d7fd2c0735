"""The oracle for the IR: what each primitive means, in NumPy and with no code of the product.

Floats of every width are carried as float64 and never rounded, except that a cast to an integer or fp8 type rounds and
saturates. Integers and booleans keep their own types.
"""

import math

import numpy as np
from support import reference

from cudnn_cy._ir.graph import ancestors

# primitive's name -> rule(*arrays, **params), which gives an array, or a tuple with one for each output
RULES = {}

# fraction bits, lowest normal exponent, largest value
FLOAT8 = {"float8_e4m3fn": (3, -6, 448.0), "float8_e5m2": (2, -14, 57344.0)}


def rule(name):
    def register(function):
        RULES[name] = function
        return function

    return register


def carrier(dtype):
    """The NumPy type that holds values of `dtype` here."""
    return np.dtype("float64" if "float" in dtype else dtype)


def evaluate(values, bindings):
    """The array for each of `values`. `bindings` maps inputs and scalars, or any other values, to theirs."""
    known = {value: np.asarray(array).astype(carrier(value.dtype)) for value, array in bindings.items()}
    for node in ancestors(values, stop=bindings.__contains__):
        for value, array in zip(node.outputs, evaluate_node(node, [known[x] for x in node.inputs]), strict=True):
            known.setdefault(value, array)
    return [known[value] for value in values]


def evaluate_node(node, arrays):
    """A list with an array for each output of `node`, given those of its inputs."""
    with np.errstate(all="ignore"):
        results = RULES[node.op.name](*arrays, **node.params)
        pairs = zip(results if isinstance(results, tuple) else (results,), node.outputs, strict=True)
        results = [np.asarray(result).astype(carrier(value.dtype)) for result, value in pairs]
    assert [result.shape for result in results] == [value.shape for value in node.outputs], node
    return results


def saturated(x, dtype):
    """The nearest values of an integer or fp8 type, ties to even. An integer NaN is 0."""
    if dtype in FLOAT8:
        bits, lowest, largest = FLOAT8[dtype]
        x = np.clip(np.asarray(x, np.float64), -largest, largest)
        spacing = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, lowest) - bits)
        return np.rint(x / spacing) * spacing
    limits = np.iinfo(dtype)
    if x.dtype.kind != "f":
        return np.clip(x.astype(np.int64), limits.min, limits.max)
    whole = np.maximum(np.rint(np.where(np.isnan(x), 0, x)), limits.min)
    return np.where(whole >= limits.max, limits.max, np.where(whole >= limits.max, 0, whole).astype(np.int64))


erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _checked(x, is_wrong):
    if np.any(is_wrong):
        raise IndexError("out of range")
    return x


MODES = {
    "add": np.add,
    "checked": _checked,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "fmod": np.fmod,
    "pow": np.power,
    "atan2": np.arctan2,
    "neg": np.negative,
    "abs": np.abs,
    "ceil": np.ceil,
    "floor": np.floor,
    "reciprocal": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "erf": erf,
    "tanh": np.tanh,
    "sigmoid": reference.sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "relu_backward": lambda x, dy: np.where(x <= 0, 0, dy),
    "leaky_relu": lambda x, factor: np.where(x > 0, x, x * factor),
    "elu": lambda x, factor: reference.elu(x, factor),
    "softplus": lambda x, factor: np.logaddexp(0, x * factor) / factor,
    "gelu": lambda x: x / 2 * _erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x * reference.sigmoid(x),
    "eq": np.equal,
    "ne": np.not_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lt": np.less,
    "le": np.less_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_not": np.logical_not,
}


@rule("pointwise")
def _(*arrays, mode, dtype, compute, **params):
    operands = [np.asarray(array).astype(carrier(compute)) for array in arrays]
    if mode == "where":
        return np.where(arrays[0], *operands[1:])
    if mode == "wrap":
        return arrays[0]
    if mode == "cast":
        return saturated(arrays[0], dtype) if dtype in FLOAT8 or "int" in dtype else arrays[0]
    return MODES[mode](*operands, *([params["factor"]] if "factor" in params else []))


REDUCTIONS = {
    "sum": np.sum,
    "mean": np.mean,
    "prod": np.prod,
    "amax": np.max,
    "amin": np.min,
    "abs_max": lambda x, **where: np.max(np.abs(x), **where),
    "norm1": lambda x, **where: np.sum(np.abs(x), **where),
    "norm2": lambda x, **where: np.sqrt(np.sum(np.square(x), **where)),
    "argmax": lambda x, axis, keepdims: _position(np.argmax, x, axis),
    "argmin": lambda x, axis, keepdims: _position(np.argmin, x, axis),
}


def _position(search, x, axes):
    rows = np.moveaxis(x, axes, range(-len(axes), 0))
    return np.expand_dims(
        search(rows.reshape(*rows.shape[: -len(axes)], math.prod(rows.shape[-len(axes) :])), -1), axes
    )


@rule("gather")
def _(x, positions, axis):
    return np.take_along_axis(x, np.where((positions >= 0) & (positions < x.shape[axis]), positions, -1), axis)


def _coordinates(shape, x, positions, axes, starts, steps):
    found = [start + step * own for own, start, step in zip(np.indices(shape), starts, steps, strict=True)]
    for axis, own in zip(axes, positions, strict=True):
        found[axis] = np.broadcast_to(_checked(own, (own < 0) | (own >= x.shape[axis])), shape)
    return tuple(found)


@rule("take")
def _(x, *positions, axes, operation):
    others = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    shape = np.broadcast_shapes(others, *(each.shape for each in positions))
    return x[_coordinates(shape, x, positions, axes, [0] * x.ndim, [1] * x.ndim)]


@rule("put")
def _(x, source, *positions, axes, starts, steps, adds, operation):
    y, at = x.copy(), _coordinates(source.shape, x, positions, axes, starts, steps)
    np.add.at(y, at, source) if adds else y.__setitem__(at, source)
    return y


@rule("sort")
def _(x, count, descending):
    if descending:
        return (x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable"))[..., ::-1][..., :count]
    return np.argsort(x, kind="stable")[..., :count]


@rule("resample")
def _(x, axis, positions, weights):
    positions = np.array(positions)
    terms = np.moveaxis(x, axis, -1)[..., positions] * (1 if weights is None else np.array(weights))
    return np.moveaxis(np.where(positions >= 0, terms, 0).sum(-2), -1, axis)


def _index(starts, shape, steps):
    return np.ix_(*(start + step * np.arange(size) for start, size, step in zip(starts, shape, steps, strict=True)))


def _mirrored(w, geometry):
    return np.flip(w, tuple(range(2, w.ndim))) if geometry.flip else w


def _window(geometry):
    padding = list(zip(geometry.before, geometry.after, strict=True))
    return geometry.stride, padding, geometry.dilation, geometry.groups


@rule("constant")
def _(data):
    return data.array if isinstance(data.array, np.ndarray) else data.array.tolist()


@rule("embed")
def _(x, shape, starts, steps, fill):
    result = np.full(shape, fill, x.dtype)
    result[_index(starts, x.shape, steps)] = x
    return result


@rule("conv")
def _(x, w, geometry, dtype, packing=None):
    return reference.conv(x, _mirrored(w, geometry), *_window(geometry))


@rule("conv_backward_data")
def _(dy, w, geometry, shape, dtype, packing=None, is_masked=False):
    return reference.conv_backward_data(shape, _mirrored(w, geometry), dy, *_window(geometry))


@rule("conv_backward_filter")
def _(x, dy, geometry, shape, dtype):
    return _mirrored(reference.conv_backward_filter(x, shape, dy, *_window(geometry)), geometry)


RULES.update(
    iota=lambda shape, dtype: np.arange(math.prod(shape)).reshape(shape),
    literal=lambda value, dtype, weak: value,
    reshape=lambda x, shape: x.reshape(shape),
    detach=lambda x, shape: x,
    permute=lambda x, order: x.transpose(order),
    broadcast=lambda x, shape: np.broadcast_to(x, shape),
    slice=lambda x, starts, shape, steps: x[_index(starts, shape, steps)],
    cat=lambda *xs, axis: np.concatenate(xs, axis),
    arrange=lambda x, order: x,
    copy=lambda x: x,
    search=lambda x, sought: (x[..., None, :-1] <= sought[..., None]).sum(-1),
    surrogate=lambda x, stand_in: x,
    cumsum=lambda x, axis, dtype: np.cumsum(x, axis, carrier(dtype)),
    reduce=lambda x, mode, axes, dtype: REDUCTIONS[mode](x, axis=axes, keepdims=True),
    matmul=lambda a, b, dtype: reference.f64(a) @ reference.f64(b),
)

from support.rules import (  # noqa: E402
    rules_attention,  # noqa: F401
    rules_layers,  # noqa: F401
    rules_normalization,  # noqa: F401
    rules_products,  # noqa: F401
    rules_recurrent,  # noqa: F401
)
