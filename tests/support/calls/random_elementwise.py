"""Random calls to the functions that work element by element."""

import numpy as np
from support.calls.drawn_calls import INTEGERS, calls
from support.interpreter import FLOAT8
from support.running import FLOATS

DTYPES = (*FLOATS, *INTEGERS, "bool")


def _operand(draw, dtype):
    return draw.array(draw.shape(), dtype, coarse=draw.rarely(4))


def _part(draw, shape):
    """A shape that broadcasts to `shape`."""
    if not draw.rarely(3):
        return shape
    return tuple(draw.one(size, 1) for size in shape[draw.one(0, draw.size(0, len(shape))) :])


def _operands(draw, count, others=(*INTEGERS, "bool"), numbers=True):
    """Arrays that broadcast together, sometimes of several dtypes. Any but the first may be a number."""
    shape, dtype, is_mixed = draw.shape(), draw.any_dtype(others), draw.rarely(5)
    coarse = is_mixed or draw.rarely(3)
    operands = [draw.array(_part(draw, shape), dtype, coarse)]
    for _ in range(count - 1):
        if numbers and draw.rarely(5):
            operands.append(draw.one(2, 3, 0.5, -1.5, 0.0, 1.0))
        else:
            operands.append(draw.array(_part(draw, shape), draw.one(*FLOATS, *INTEGERS) if is_mixed else dtype, coarse))
    return operands


def _is_integer(x):
    return isinstance(x, int) or "float" not in getattr(x, "dtype", "float")


@calls("cos", "erf", "exp", "log", "reciprocal", "rsqrt", "sigmoid", "sign", "sin", "sqrt", "square", "tanh")
@calls("isnan", "logical_not")
def _(draw, f):
    return f(_operand(draw, draw.any_dtype()))


@calls("abs", "ceil", "floor", "neg", "relu", "relu6", "trunc")
def _(draw, f):
    return f(_operand(draw, draw.any_dtype(INTEGERS)))


@calls("tan")
def _(draw, f):
    x = _operand(draw, draw.any_dtype())
    return f(
        x.holding(np.where(np.abs(np.tan(x.values.astype(float))) < 5, x.values, x.values.dtype.type(0)))
    )  # no poles


@calls("atan2", "mul", "eq", "ge", "gt", "le", "lt", "ne")
def _(draw, f):
    return f(*_operands(draw, 2, numbers=draw.name != "atan2"))


@calls("maximum", "minimum", "logical_and", "logical_or", "logical_xor")
def _(draw, f):
    return f(*_operands(draw, 2, numbers=False))


@calls("add_square")
def _(draw, f):
    return f(*_operands(draw, 2, INTEGERS, numbers=False))


@calls("add", "sub")
def _(draw, f):
    a, b = _operands(draw, 2, INTEGERS)
    return f(a, b, alpha=draw.one(1, 1, 2, 0, *[-0.5] * (not _is_integer(a))))


@calls("div", "floor_divide", "fmod", "remainder")
def _(draw, f):
    a, b = _operands(draw, 2, INTEGERS)
    if _is_integer(a) and _is_integer(b) and not isinstance(b, int):  # PyTorch raises for 0, and traps for min / -1
        b = b.holding(np.where((b.values == 0) | (b.values.astype(int) == -1), b.values.dtype.type(7), b.values))
    mode = draw.one(None, None, "trunc", "floor")
    draw.gradients = draw.name == "div" and mode is None
    return f(a, b, rounding_mode=mode) if draw.name == "div" else f(a, b)


@calls("pow")
def _(draw, f):
    a, b = _operands(draw, 2, INTEGERS, numbers=False)
    if _is_integer(b):
        b = b.holding(np.abs(b.values))
    match draw.size(0, 3):
        case 2:
            b = draw.one(2, 0, 1, 3, 5, 0.5, -0.5, -1.0, -2.0, 2.5, 7.0)
        case 3:
            a = draw.one(2, 0.5, 1.0, -2.0, 0.0)
    return f(a, b)


@calls("clamp", "clip")
def _(draw, f):
    x, *bounds = _operands(draw, 3, INTEGERS, numbers=False)
    bounds = bounds if draw.flag() else [draw.one(0, -0.5, 2), draw.one(1, 1.5)]
    draw.gradients = [x]
    return f(x, *draw.one(bounds, [bounds[0], None], [None, bounds[1]]))


@calls("where")
def _(draw, f):
    a, b = _operands(draw, 2)
    return f(draw.array(_part(draw, a.shape), "bool"), *draw.one((a, b), (b, a)))


@calls("masked_fill")
def _(draw, f):
    x = _operand(draw, draw.any_dtype())
    value = draw.one(1, 0) if _is_integer(x) else draw.one(1.5, 0, -np.inf, np.nan)
    return f(x, draw.array(_part(draw, x.shape), "bool"), value)


@calls("gen_index")
def _(draw, f):
    x, draw.gradients = _operand(draw, draw.any_dtype()), False
    return f(x, draw.axis(len(x.shape)), dtype=draw.one("int32", *FLOATS, *INTEGERS))


@calls("cast")
def _(draw, f):
    source, shape, draw.gradients = draw.one(draw.dtype, draw.one(*DTYPES, *FLOAT8)), draw.shape(), False
    x = draw.array(shape, source, draw.flag())
    if source in FLOATS:
        x = draw.stored(x.values * draw.one(1, 101), source)
    return f(x, draw.one(*DTYPES, *FLOAT8))


_SETTINGS = {
    "elu": lambda draw: [draw.one(1.0, 0.5, -2.0)],
    "gelu": lambda draw: [draw.one("none", "tanh")],
    "hardtanh": lambda draw: [draw.one(-1.0, 0.5), draw.one(1.0, 2.5)],
    "leaky_relu": lambda draw: [draw.one(0.01, 0.0, 1.0, 3.0, -0.5)],
    "softplus": lambda draw: [draw.one(1.0, 0.5, 3.0, -2.0), draw.one(20.0, 1.0, 500.0)],
}


def _settings(draw):
    name = draw.name.removesuffix("_backward")
    return _SETTINGS[name](draw) if name in _SETTINGS else []


@calls(*_SETTINGS, "hardsigmoid", "hardswish", "silu")
def _(draw, f):
    return f(_operand(draw, draw.dtype), *_settings(draw))


@calls(*(f"{name}_backward" for name in ("elu", "gelu", "leaky_relu", "relu", "sigmoid", "silu", "softplus", "tanh")))
def _(draw, f):
    x, draw.gradients = _operand(draw, draw.dtype), False
    return f(draw.normal(*x.shape), x, *_settings(draw))


@calls("dropout")
def _(draw, f):
    return f(_operand(draw, draw.dtype), draw.one(0.5, 0.1, 0.9, 0.0, 1.0), not draw.rarely(8), seed=draw.size(0, 2))
