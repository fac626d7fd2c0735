"""Activation functions. Each `*_backward` takes the gradient of the result and the forward function's input."""

from __future__ import annotations

from collections.abc import Callable

from cudnn_cy._ir.gradients import backward
from cudnn_cy._ir.graph import Operand, Value
from cudnn_cy._ir.leaves import literal
from cudnn_cy._ir.pointwise import cast, pointwise, where
from cudnn_cy._ops import checks
from cudnn_cy._ops.elementwise import composed, unary
from cudnn_cy._ops.logic import bounded
from cudnn_cy._tracing import operation

__all__ = [
    "elu", "elu_backward", "gelu", "gelu_backward", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu",
    "leaky_relu_backward", "relu", "relu6", "relu_backward", "sigmoid", "sigmoid_backward", "silu", "silu_backward",
    "softplus", "softplus_backward", "tanh", "tanh_backward",
]  # fmt: skip

sigmoid = unary("sigmoid", "`1 / (1 + exp(-input))`.")
tanh = unary("tanh", "The hyperbolic tangent.")


def _with_factor(name: str, mode: str, argument: str, factor: object) -> Callable[[Value], Value]:
    known = checks.number(name, argument, factor)
    return lambda x: pointwise(mode, x, factor=known)


def _gelu(name: str, approximate: str) -> Callable[[Value], Value]:
    checks.choice(name, "approximate", approximate, ("none", "tanh"))
    return lambda x: pointwise("gelu_tanh" if approximate == "tanh" else "gelu", x)


def _softplus(name: str, beta: object, threshold: object) -> Callable[[Value], Value]:
    factor, limit = checks.number(name, "beta", beta), checks.operand(name, "threshold", threshold)
    if factor == 0:
        raise ValueError(f"{name}: beta must not be 0")
    return lambda x: where(
        pointwise("gt", x if factor == 1 else x * factor, limit), x, pointwise("softplus", x, factor=factor)
    )


def _hard_step(x: Value) -> Value:
    return bounded(x + 3, literal(0), literal(6), tie=0) * (1 / 6)


@operation
def relu(input: Value, inplace: bool = False, *, out: Value | None = None) -> Value:
    """`max(input, 0)`."""
    x = checks.operand("relu", "input", input)
    if x.dtype == "bool":
        raise TypeError("relu: input must hold numbers, not booleans")
    return pointwise("relu", x)


@operation
def relu6(input: Value, inplace: bool = False, *, out: Value | None = None) -> Value:
    """`min(max(input, 0), 6)`."""
    return bounded(pointwise("relu", checks.array("relu6", "input", input)), None, literal(6), tie=0)


@operation
def hardtanh(
    input: Value, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False, *, out: Value | None = None
) -> Value:
    """Limits each element to the range from `min_val` to `max_val`."""
    x = checks.array("hardtanh", "input", input)
    lower, upper = checks.number("hardtanh", "min_val", min_val), checks.number("hardtanh", "max_val", max_val)
    if lower > upper:
        raise ValueError(f"hardtanh: min_val {lower} is greater than max_val {upper}")
    if "float" not in x.dtype:
        lower, upper = int(lower), int(upper)
    return cast(bounded(x, literal(lower), literal(upper), tie=0), x.dtype)


@operation
def hardsigmoid(input: Value, inplace: bool = False, *, out: Value | None = None) -> Value:
    """`relu6(input + 3) / 6`."""
    return composed(_hard_step, checks.floating("hardsigmoid", "input", input))


@operation
def hardswish(input: Value, inplace: bool = False, *, out: Value | None = None) -> Value:
    """`input * hardsigmoid(input)`."""
    return composed(lambda x: x * _hard_step(x), checks.floating("hardswish", "input", input))


@operation
def leaky_relu(input: Value, negative_slope: float = 0.01, inplace: bool = False, *, out: Value | None = None) -> Value:
    """`input` where it is positive, and `negative_slope * input` elsewhere."""
    x = checks.floating("leaky_relu", "input", input)
    return _with_factor("leaky_relu", "leaky_relu", "negative_slope", negative_slope)(x)


@operation
def elu(input: Value, alpha: float = 1.0, inplace: bool = False, *, out: Value | None = None) -> Value:
    """`input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    return _with_factor("elu", "elu", "alpha", alpha)(checks.floating("elu", "input", input))


@operation
def gelu(input: Value, approximate: str = "none", *, out: Value | None = None) -> Value:
    """`input` times the normal distribution function of it, or its approximation with `approximate="tanh"`."""
    return _gelu("gelu", approximate)(checks.floating("gelu", "input", input))


@operation
def silu(input: Value, inplace: bool = False, *, out: Value | None = None) -> Value:
    """`input * sigmoid(input)`, also known as swish."""
    return pointwise("silu", checks.floating("silu", "input", input))


@operation
def softplus(input: Value, beta: float = 1.0, threshold: Operand = 20.0, *, out: Value | None = None) -> Value:
    """`log(1 + exp(beta * input)) / beta`, and `input` itself where `beta * input > threshold`."""
    return composed(_softplus("softplus", beta, threshold), checks.floating("softplus", "input", input))


def _pullback(name: str, forward: Callable[[Value], Value], grad_output: object, input: object) -> Value:
    dy, x = checks.floating(name, "grad_output", grad_output), checks.floating(name, "input", input)
    if dy.shape != x.shape:
        raise ValueError(f"{name}: grad_output has shape {dy.shape}, but input has shape {x.shape}")
    return composed(lambda dy, x: backward([forward(x)], [dy], [x])[0], dy, x)


@operation
def relu_backward(grad_output: Value, input: Value, *, out: Value | None = None) -> Value:
    """The gradient of `relu(input)` with respect to `input`."""
    return _pullback("relu_backward", lambda x: pointwise("relu", x), grad_output, input)


@operation
def leaky_relu_backward(
    grad_output: Value, input: Value, negative_slope: float = 0.01, *, out: Value | None = None
) -> Value:
    """The gradient of `leaky_relu(input, negative_slope)` with respect to `input`."""
    forward = _with_factor("leaky_relu_backward", "leaky_relu", "negative_slope", negative_slope)
    return _pullback("leaky_relu_backward", forward, grad_output, input)


@operation
def tanh_backward(grad_output: Value, input: Value, *, out: Value | None = None) -> Value:
    """The gradient of `tanh(input)` with respect to `input`."""
    return _pullback("tanh_backward", lambda x: pointwise("tanh", x), grad_output, input)


@operation
def sigmoid_backward(grad_output: Value, input: Value, *, out: Value | None = None) -> Value:
    """The gradient of `sigmoid(input)` with respect to `input`."""
    return _pullback("sigmoid_backward", lambda x: pointwise("sigmoid", x), grad_output, input)


@operation
def elu_backward(grad_output: Value, input: Value, alpha: float = 1.0, *, out: Value | None = None) -> Value:
    """The gradient of `elu(input, alpha)` with respect to `input`."""
    return _pullback("elu_backward", _with_factor("elu_backward", "elu", "alpha", alpha), grad_output, input)


@operation
def gelu_backward(grad_output: Value, input: Value, approximate: str = "none", *, out: Value | None = None) -> Value:
    """The gradient of `gelu(input, approximate)` with respect to `input`."""
    return _pullback("gelu_backward", _gelu("gelu_backward", approximate), grad_output, input)


@operation
def silu_backward(grad_output: Value, input: Value, *, out: Value | None = None) -> Value:
    """The gradient of `silu(input)` with respect to `input`."""
    return _pullback("silu_backward", lambda x: pointwise("silu", x), grad_output, input)


@operation
def softplus_backward(
    grad_output: Value, input: Value, beta: float = 1.0, threshold: Operand = 20.0, *, out: Value | None = None
) -> Value:
    """The gradient of `softplus(input, beta, threshold)` with respect to `input`."""
    return _pullback("softplus_backward", _softplus("softplus_backward", beta, threshold), grad_output, input)
