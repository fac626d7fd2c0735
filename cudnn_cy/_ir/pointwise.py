"""The one primitive for all elementwise work, and the gradient of each of its modes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from cudnn_cy._core import dtypes
from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Node, Operand, Primitive, Shape, Value
from cudnn_cy._ir.leaves import as_value
from cudnn_cy._ir.views import with_rank

# These turn integers into float32.
REAL = {"div", "atan2", "reciprocal", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tan", "erf", "tanh", "sigmoid"}
REAL |= {"elu", "gelu", "gelu_tanh", "silu", "softplus", "leaky_relu"}
COMPARISONS = {"eq", "ne", "gt", "ge", "lt", "le"}
LOGICAL = {"logical_and", "logical_or", "logical_not"}


def broadcast_shapes(shapes: Sequence[Shape], operation: str) -> Shape:
    if len(distinct := set(shapes) - {()}) <= 1:
        return distinct.pop() if distinct else ()
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(sizes) > 1:
            raise ValueError(f"{operation}: the shapes {' and '.join(map(str, shapes))} cannot be broadcast together")
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


# Operands have the result's rank, or none. Each is converted to `compute` (but a condition to bool), and the result to
# `dtype`. Half and fp8 types compute in float32. `factor` is the slope of leaky_relu, the alpha of elu and the beta of
# softplus. `tie` matters only to the gradient of maximum and minimum.
POINTWISE = Primitive(
    "pointwise", lambda *xs, mode, dtype, **_: [(broadcast_shapes([x.shape for x in xs], mode), dtype)]
)


def pointwise(mode: str, *operands: Operand, factor: float | None = None, tie: float | None = None) -> Value:
    """Applies a mode of GRADIENTS, COMPARISONS or LOGICAL with NumPy's broadcasting and PyTorch's type promotion."""
    values = [as_value(operand) for operand in operands]
    rank = len(broadcast_shapes([value.shape for value in values], mode))
    weak = all(value.weak for value in values)
    data = values[1:] if mode == "where" else values
    common = "bool" if mode in LOGICAL else promotion.result_type(data)
    is_number = all(value.weak for value in data)
    if (mode in REAL and not dtypes.is_floating(common)) or (is_number and common == "float64"):
        common = "float64" if weak else promotion.DEFAULT_FLOAT
    if mode in COMPARISONS and not is_number and common != promotion.accumulator(common) and dtypes.is_floating(common):
        values = [cast(value, common) if value.weak else value for value in values]  # so that float16 0.1 == 0.1
    extra: dict[str, Any] = {} if factor is None else {"factor": float(factor)}
    if tie is not None:
        extra["tie"] = tie
    return POINTWISE(
        *(with_rank(value, rank) if value.ndim else value for value in values),
        mode=mode,
        dtype="bool" if mode in COMPARISONS else common,
        compute=common,
        weak=weak,
        **extra,
    )


def cast(operand: Operand, dtype: str) -> Value:
    """Converts, to the nearest value that `dtype` has. Integers and fp8 saturate; a bool is `x != 0`."""
    x = as_value(operand)
    if x.dtype == dtype and not x.weak:
        return x
    if dtype == "bool" and not x.weak:
        return pointwise("ne", x, 0)
    return POINTWISE(
        x, mode="cast", dtype=dtype, compute=promotion.accumulator(dtype) if x.weak else x.dtype, weak=False
    )


def wrap(x: Value, dtype: str) -> Value:
    """Converts between integer types by keeping the low bits."""
    return POINTWISE(x, mode="wrap", dtype=dtype, compute=x.dtype, weak=False)


def widen(x: Value) -> Value:
    """`x` in the type that arithmetic on it is done in."""
    return x if x.weak else cast(x, promotion.accumulator(x.dtype))


def where(condition: Operand, a: Operand, b: Operand) -> Value:
    return pointwise("where", condition, a, b)


def trunc(x: Value) -> Value:
    return where(pointwise("lt", x, 0), pointwise("ceil", x), pointwise("floor", x))


def quotient(x: Value, divisor: int) -> Value:
    """Of integers, rounded toward zero."""
    return POINTWISE(x, as_value(divisor), mode="div", dtype=x.dtype, compute=x.dtype, weak=False)


def sign(x: Value) -> Value:
    return cast(pointwise("gt", x, 0), x.dtype) - cast(pointwise("lt", x, 0), x.dtype)


_p = pointwise


def _choice(mode: str, a: Value, b: Value, dy: Value, tie: float | None) -> list[Value]:
    """Of maximum and minimum. Equal operands share the gradient, unless `tie` gives it all to `a` (1) or `b` (0)."""
    if tie is not None:
        to_b = _p(mode if tie else {"lt": "le", "gt": "ge"}[mode], a, b)
        return [where(to_b, 0, dy), where(to_b, dy, 0)]
    share = where(_p("eq", a, b), dy * 0.5, dy)
    return [where(_p(mode, a, b), 0, share), where(_p(mode, b, a), 0, share)]


def _power(a: Value, b: Value, dy: Value) -> list[Value]:
    at_zero = _p("logical_and", _p("eq", a, 0), _p("ge", b, 0))
    return [
        where(_p("eq", b, 0), 0, dy * b * _p("pow", a, b - 1)),
        where(at_zero, 0, dy * _p("pow", a, b) * _p("log", a)),
    ]


def _atan2(a: Value, b: Value, dy: Value) -> list[Value]:
    """At the origin it is 0, as in PyTorch."""
    square = a * a + b * b
    square = where(_p("eq", square, 0), math.inf, square)
    return [dy * b / square, -dy * a / square]


def _gelu(x: Value, dy: Value) -> list[Value]:
    density = _p("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return [dy * (_p("erf", x * math.sqrt(0.5)) * 0.5 + 0.5 + x * density)]


def _gelu_tanh(x: Value, dy: Value) -> list[Value]:
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    t = _p("tanh", (x * x * (cubic * scale) + scale) * x)
    return [dy * ((t + 1 + x * (1 - t * t) * (x * x * (3 * cubic * scale) + scale)) * 0.5)]


def _silu(x: Value, dy: Value) -> list[Value]:
    s = _p("sigmoid", x)
    return [dy * s * (x * (1 - s) + 1)]


# mode -> rule(*operands, dy, y, factor). A rule that can use the result `y` does, so that the operand need not be kept.
GRADIENTS: dict[str, Callable[..., Sequence[Value | None]]] = {
    "add": lambda a, b, dy, **_: [dy, dy],
    "sub": lambda a, b, dy, **_: [dy, -dy],
    "mul": lambda a, b, dy, **_: [dy * b, dy * a],
    "div": lambda a, b, dy, **_: [dy / b, -dy * (a / b / b)],
    "maximum": lambda a, b, dy, tie, **_: _choice("lt", a, b, dy, tie),
    "minimum": lambda a, b, dy, tie, **_: _choice("gt", a, b, dy, tie),
    "fmod": lambda a, b, dy, **_: [dy, -dy * trunc(a / b)],
    "pow": lambda a, b, dy, **_: _power(a, b, dy),
    "atan2": lambda a, b, dy, **_: _atan2(a, b, dy),
    "where": lambda c, a, b, dy, **_: [None, where(c, dy, 0), where(c, 0, dy)],
    "cast": lambda x, dy, **_: [dy],
    "checked": lambda x, _, dy, **__: [dy, None],
    "neg": lambda x, dy, **_: [-dy],
    "abs": lambda x, dy, **_: [dy * sign(x)],
    "ceil": lambda x, **_: [None],
    "floor": lambda x, **_: [None],
    "reciprocal": lambda x, dy, y, **_: [-dy * y * y],
    "sqrt": lambda x, dy, y, **_: [dy * 0.5 / y],
    "rsqrt": lambda x, dy, y, **_: [dy * -0.5 * y * y * y],
    "exp": lambda x, dy, y, **_: [dy * y],
    "log": lambda x, dy, **_: [dy / x],
    "sin": lambda x, dy, **_: [dy * _p("cos", x)],
    "cos": lambda x, dy, **_: [-dy * _p("sin", x)],
    "tan": lambda x, dy, y, **_: [dy * (y * y + 1)],
    "erf": lambda x, dy, **_: [dy * _p("exp", -x * x) * (2 / math.sqrt(math.pi))],
    "tanh": lambda x, dy, y, **_: [dy * (1 - y * y)],
    "sigmoid": lambda x, dy, y, **_: [dy * y * (1 - y)],
    "relu": lambda x, dy, y, **_: [_p("relu_backward", y, dy)],
    # relu_backward(x, dy) is 0 where x <= 0, and dy elsewhere.
    "relu_backward": lambda x, _dy, dy, **_: [None, _p("relu_backward", x, dy)],
    "leaky_relu": lambda x, dy, factor, **_: [where(_p("gt", x, 0), dy, dy * factor)],
    "elu": lambda x, dy, factor, **_: [where(_p("gt", x, 0), dy, dy * _p("exp", x) * factor)],
    "softplus": lambda x, dy, factor, **_: [dy * _p("sigmoid", x * factor)],
    "gelu": lambda x, dy, **_: _gelu(x, dy),
    "gelu_tanh": lambda x, dy, **_: _gelu_tanh(x, dy),
    "silu": lambda x, dy, **_: _silu(x, dy),
}


@POINTWISE.gradient
def _(node: Node, dy: Value) -> Sequence[Value | None]:
    rule, factor, tie = GRADIENTS[node.params["mode"]], node.params.get("factor"), node.params.get("tie")
    return rule(*node.inputs, dy=dy, y=node.output, factor=factor, tie=tie)
