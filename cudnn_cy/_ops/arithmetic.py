"""Elementwise arithmetic, with NumPy's broadcasting and PyTorch's type promotion."""

from __future__ import annotations

from collections.abc import Callable

from cudnn_cy._core import dtypes
from cudnn_cy._ir import pointwise as ir
from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Operand, Value
from cudnn_cy._ir.leaves import literal_value
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ir.views import full, with_rank
from cudnn_cy._ops import checks
from cudnn_cy._ops.elementwise import binary, composed, operands, unary
from cudnn_cy._tracing import operation

__all__ = [
    "abs", "add", "add_square", "atan2", "ceil", "cos", "div", "erf", "exp", "floor", "floor_divide", "fmod", "log",
    "maximum", "minimum", "mul", "neg", "pow", "reciprocal", "remainder", "rsqrt", "sign", "sin", "sqrt", "square",
    "sub", "tan", "trunc",
]  # fmt: skip

# Up to this exponent, products are as accurate as pow, and faster.
_LARGEST_UNROLLED_POWER = 4


def _is_bool(*values: Value) -> bool:
    return all(value.dtype == "bool" for value in values)


def _numeric(name: str, x: Value) -> Value:
    if x.dtype == "bool":
        raise TypeError(f"{name}: booleans have no {name}; use logical_not or logical_xor, or convert them first")
    return x


def _scaled_sum(name: str, a: Value, b: Value, alpha: object) -> Value:
    if (isinstance(alpha, int) and alpha == 1) or literal_value(scale := checks.operand(name, "alpha", alpha)) == 1:
        return pointwise("logical_or" if _is_bool(a, b) else name, a, b)
    if not scale.weak:
        raise TypeError(f"{name}: alpha must be a number, not {checks.describe(scale)}")
    if promotion.category(scale.dtype) > promotion.category(dtype := promotion.result_type([a, b])):
        raise TypeError(f"{name}: alpha must not be of a wider kind than the operands, which are {dtype}")
    return composed(lambda a, b: pointwise(name, a, b * scale), a, b)


@operation
def add(input: Operand, other: Operand, *, alpha: Operand = 1, out: Value | None = None) -> Value:
    """`input + alpha * other`."""
    a, b = operands("add", input=input, other=other)
    return _scaled_sum("add", a, b, alpha)


@operation
def sub(input: Operand, other: Operand, *, alpha: Operand = 1, out: Value | None = None) -> Value:
    """`input - alpha * other`."""
    a, b = operands("sub", input=input, other=other)
    if _is_bool(a, b):
        raise TypeError("sub: booleans cannot be subtracted; use logical_xor, or convert them first")
    return _scaled_sum("sub", a, b, alpha)


def _signs_differ(rest: Value, divisor: Value) -> Value:
    opposite = pointwise("ne", pointwise("lt", rest, 0), pointwise("lt", divisor, 0))
    return pointwise("logical_and", pointwise("ne", rest, 0), opposite)


def _remainder(a: Value, b: Value) -> Value:
    rest = pointwise("fmod", a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def _truncated_quotient(a: Value, b: Value) -> Value:
    dtype = promotion.result_type([a, b])
    if dtypes.is_floating(dtype):
        return ir.trunc(a / b)
    # Not through floats, which cannot hold every int64. Nothing remains, so the way of rounding does not matter.
    multiple = a - pointwise("fmod", a, b)
    divisor = with_rank(b, multiple.ndim) if b.ndim else b
    return ir.POINTWISE(multiple, divisor, mode="div", dtype=dtype, compute=dtype, weak=multiple.weak)


def _floored_quotient(a: Value, b: Value) -> Value:
    rest = pointwise("fmod", a, b)
    is_real = dtypes.is_floating(rest.dtype)
    # floor(a / b) is one too large where the quotient rounds up to a whole number, as 1 / 0.1 does.
    whole = pointwise("floor", (a - rest) / b + 0.5) if is_real else _truncated_quotient(a, b)
    floored = where(_signs_differ(rest, b), whole - 1, whole)
    return where(pointwise("eq", b, 0), pointwise("floor", a / b), floored) if is_real else floored


@operation
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None, out: Value | None = None) -> Value:
    """`input / other`, rounded to a whole number if `rounding_mode` is "trunc" or "floor"."""
    a, b = operands("div", input=input, other=other)
    checks.choice("div", "rounding_mode", rounding_mode, (None, "trunc", "floor"))
    if rounding_mode is None:
        return a / b
    return composed(_floored_quotient if rounding_mode == "floor" else _truncated_quotient, a, b)


def _repeated_product(x: Value, count: int) -> Value:
    if count == 1:
        return x
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def power(base: Value, exponent: Value) -> Value:
    known, dtype = literal_value(exponent), promotion.result_type([base, exponent])
    is_real = dtypes.is_floating(dtype)
    if known is None or base.weak:
        return pointwise("pow", base, exponent)
    if known < 0 and not is_real:
        raise ValueError(f"pow: integers cannot be raised to the negative power {known}")
    x = cast(base, dtype)
    if known == 0:
        return full(x.shape, 1, dtype)
    if known in (0.5, -0.5, -1):
        return pointwise({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[known], x)
    if not is_real or known in range(1, _LARGEST_UNROLLED_POWER + 1):
        return composed(lambda x: _repeated_product(x, int(known)), x)
    return pointwise("pow", x, exponent)


@operation
def pow(input: Operand, exponent: Operand, *, out: Value | None = None) -> Value:
    """`input ** exponent`."""
    return power(*operands("pow", input=input, exponent=exponent))


def _rounding(rule: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: rule(x) if dtypes.is_floating(x.dtype) else x


def _sign(x: Value) -> Value:
    return x if x.dtype == "bool" else ir.sign(x)


mul = binary("mul", "`input * other`.", lambda a, b: pointwise("logical_and" if _is_bool(a, b) else "mul", a, b))
add_square = binary("add_square", "`input + other * other`.", lambda a, b: composed(lambda a, b: a + b * b, a, b))
floor_divide = binary("floor_divide", "`input // other`.", lambda a, b: composed(_floored_quotient, a, b))
fmod = binary("fmod", "The remainder of a division, with the sign of `input`.")
remainder = binary("remainder", "`input % other`, with the sign of `other`.", lambda a, b: composed(_remainder, a, b))
maximum = binary("maximum", "The larger of each pair; NaN if either is.")
minimum = binary("minimum", "The smaller of each pair; NaN if either is.")
atan2 = binary("atan2", "The angle of the point whose y is `input` and whose x is `other`.")

abs = unary("abs", "The absolute value.", lambda x: x if x.dtype == "bool" else pointwise("abs", x))
neg = unary("neg", "`-input`.", lambda x: -_numeric("neg", x))
sign = unary("sign", "-1, 0 or 1.", _sign)
ceil = unary("ceil", "Rounds up.", _rounding(lambda x: pointwise("ceil", x)))
floor = unary("floor", "Rounds down.", _rounding(lambda x: pointwise("floor", x)))
trunc = unary("trunc", "Rounds towards zero.", _rounding(ir.trunc))
square = unary("square", "`input * input`.", lambda x: pointwise("mul", *[cast(x, "int64") if _is_bool(x) else x] * 2))
reciprocal = unary("reciprocal", "`1 / input`.")
sqrt = unary("sqrt", "The square root.")
rsqrt = unary("rsqrt", "`1 / sqrt(input)`.")
exp = unary("exp", "The exponential.")
log = unary("log", "The natural logarithm.")
sin = unary("sin", "The sine of an angle in radians.")
cos = unary("cos", "The cosine of an angle in radians.")
tan = unary("tan", "The tangent of an angle in radians.")
erf = unary("erf", "The error function.")
