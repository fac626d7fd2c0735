"""What convolutions and matrix products share: their types, and `alpha * product + bias + beta * out`."""

from __future__ import annotations

from cudnn_cy._core import dtypes
from cudnn_cy._ir import promotion
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.linear import product_type
from cudnn_cy._ir.pointwise import cast
from cudnn_cy._ops import checks


def factors(name: str, **arguments: object) -> list[Value]:
    """The two arrays to multiply, which have one dtype."""
    a, b = (checks.array(name, argument, x) for argument, x in arguments.items())
    first, second = arguments
    if a.dtype != b.dtype:
        raise TypeError(f"{name}: {first} is {a.dtype} but {second} is {b.dtype}; they must have the same dtype")
    if a.dtype != "int8" and not dtypes.is_floating(a.dtype):
        raise TypeError(f"{name}: {first} and {second} must be floating-point or int8, not {a.dtype}")
    return [a, b]


class Blend:
    """Takes a product of operands of `dtype`, which is to be computed in `product_dtype`, to the result."""

    def __init__(
        self, name: str, dtype: str, alpha: object, beta: object, out_dtype: object, out: Value | None
    ) -> None:
        self.name, self.dtype, self.out = name, dtype, out
        self.alpha, self.beta = checks.number(name, "alpha", alpha), checks.number(name, "beta", beta)
        if self.beta != 0 and out is None:
            raise ValueError(f"{name}: beta scales what out holds, so a beta of {self.beta} needs out")
        usual = product_type(dtype)
        self.is_quantized = usual != dtype
        self.result = None if out_dtype is None else checks.dtype(name, "out_dtype", out_dtype)
        if out is not None and self.result not in (None, out.dtype):
            raise TypeError(f"{name}: out is {out.dtype}, but out_dtype is {self.result}")
        if out is not None and (self.is_quantized or dtypes.is_floating(out.dtype)):
            self.result = out.dtype
        self.product_dtype = usual if self.result in (None, usual) else promotion.accumulator(usual)

    def bias(self, bias: object) -> Value:
        """Checks the dtype of a bias."""
        value = checks.array(self.name, "bias", bias)
        allowed = [self.dtype, promotion.accumulator(product_type(self.dtype))]
        if self.is_quantized:
            allowed += ["float32", *promotion.HALVES]
        if value.dtype not in allowed:
            options = " or ".join(dict.fromkeys(allowed))
            raise TypeError(f"{self.name}: with {self.dtype} operands, bias must be {options}, not {value.dtype}")
        return value

    def __call__(self, y: Value, bias: Value | None = None) -> Value:
        if self.out is not None and self.out.shape != y.shape:
            raise ValueError(f"{self.name}: out has shape {self.out.shape}, but the result has shape {y.shape}")
        if self.alpha != 1:
            y = y * self.alpha
        if bias is not None:
            y = y + self._term(bias)
        if self.out is not None and self.beta != 0:
            y = y + (self._term(self.out) if self.beta == 1 else self._term(self.out) * self.beta)
        return cast(y, self.result or (y.dtype if self.is_quantized else self.dtype))

    def _term(self, x: Value) -> Value:
        """A narrow term must not draw the sum down to its own type."""
        if self.product_dtype == self.dtype:
            return x
        return cast(x, promotion.promote(promotion.accumulator(x.dtype), self.product_dtype))
