"""The operators and methods that traced and real arrays share. Each is one of the public functions."""

from __future__ import annotations

import builtins
import math
import numbers
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cudnn_cy._core import dtypes, inspection, spelling
from cudnn_cy._ops import (
    activation,
    arithmetic,
    conversion,
    extremes,
    gathering,
    indexing,
    logic,
    ordering,
    positions,
    probabilities,
    product,
    rearranging,
    reduction,
)
from cudnn_cy._ops import shape as shapes
from cudnn_cy.bindings import NotSupportedError

_Function = Callable[..., Any]


def _is_operand(other: object) -> bool:
    return isinstance(other, Operators | int | float | np.bool_ | numbers.Real) or inspection.is_array(other)


def _operator(function: _Function) -> _Function:
    return lambda self, other: function(self, other) if _is_operand(other) else NotImplemented


def _reflected(function: _Function) -> _Function:
    return lambda self, other: function(other, self) if _is_operand(other) else NotImplemented


def _in_place(function: _Function) -> _Function:
    return lambda self, other: function(self, other, out=self) if _is_operand(other) else NotImplemented


def _operators(function: _Function) -> tuple[_Function, _Function, _Function]:
    return _operator(function), _reflected(function), _in_place(function)


def _boolean(symbol: str, function: _Function) -> _Function:
    """cuDNN has no bitwise operations, and on integers the logical ones would give something else."""

    def checked(*operands: Any, **keywords: Any) -> Any:
        for operand in operands:
            dtype = dtypes.canonical(getattr(operand, "dtype", type(operand)))
            if dtype != "bool":
                raise TypeError(f"{symbol} takes booleans, not {dtype}")
        return function(*operands, **keywords)

    return checked


def _method(function: _Function) -> _Function:
    def method(self: object, *arguments: Any, **keywords: Any) -> Any:
        return function(self, *arguments, **keywords)

    method.__name__, method.__doc__ = function.__name__, function.__doc__
    return method


def _updating(function: _Function) -> _Function:
    def method(self: object, *arguments: Any, **keywords: Any) -> Any:
        return function(self, *arguments, **keywords, out=self)

    method.__name__, method.__doc__ = f"{function.__name__}_", f"`{function.__name__}`, in place."
    return method


def _sizes(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Of a method that takes both f(2, 3) and f((2, 3))."""
    return tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], tuple | list) else arguments


def _is_dtype(x: object) -> bool:
    return isinstance(x, str | type | np.dtype) or type(x).__name__ == "dtype"


class Operators:
    """Arithmetic, indexing and PyTorch's usual methods, for a class that has `shape`, `ndim` and `dtype`."""

    __slots__ = ()
    __array_priority__ = 2000  # an array of NumPy or CuPy on the left of an operator leaves the work to this class

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[builtins.int, ...]: ...
        @property
        def ndim(self) -> builtins.int: ...
        @property
        def dtype(self) -> str: ...

    else:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or hasattr(type(self), name):  # a property's own error is more telling
                return object.__getattribute__(self, name)
            raise spelling.missing(f"{type(self).__name__!r} object", name, dir(type(self)))

    __add__, __radd__, __iadd__ = _operators(arithmetic.add)
    __sub__, __rsub__, __isub__ = _operators(arithmetic.sub)
    __mul__, __rmul__, __imul__ = _operators(arithmetic.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(arithmetic.div)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(arithmetic.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(arithmetic.remainder)
    __pow__, __rpow__, __ipow__ = _operators(arithmetic.pow)
    __and__, __rand__, __iand__ = _operators(_boolean("&", logic.logical_and))
    __or__, __ror__, __ior__ = _operators(_boolean("|", logic.logical_or))
    __xor__, __rxor__, __ixor__ = _operators(_boolean("^", logic.logical_xor))
    __matmul__, __rmatmul__ = _operator(product.matmul), _reflected(product.matmul)
    __eq__, __ne__ = _operator(logic.eq), _operator(logic.ne)
    __gt__, __ge__ = _operator(logic.gt), _operator(logic.ge)
    __lt__, __le__ = _operator(logic.lt), _operator(logic.le)
    __hash__ = object.__hash__
    __neg__, __abs__ = _method(arithmetic.neg), _method(arithmetic.abs)
    __invert__ = _method(_boolean("~", logic.logical_not))

    def __pos__(self) -> Self:
        return self

    def __len__(self) -> builtins.int:
        if self.ndim == 0:
            raise TypeError("An array of no dimensions has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: object) -> Any:
        """The elements that integers, slices, None, Ellipsis and arrays or lists of integers select."""
        return indexing.getitem(self, indexing.key_of(index))

    def __setitem__(self, index: object, value: object) -> None:
        indexing.setitem(self, indexing.key_of(index), value, out=self)

    @property
    def T(self) -> Any:
        """With the dimensions in reverse order."""
        return shapes.permute(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Any:
        """With the last two dimensions exchanged."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two dimensions, but the shape is {self.shape}")
        return shapes.transpose(self, -2, -1)

    def reshape(self, *shape: Any) -> Any:
        """The same elements in another shape. One size may be -1."""
        return shapes.reshape(self, _sizes(shape))

    def view(self, *shape: Any) -> Any:
        """`reshape`. On a DeviceArray outside a graph it raises, as in PyTorch, where that would copy."""
        if len(shape) == 1 and _is_dtype(shape[0]):
            raise NotSupportedError("view: an array's bits cannot be viewed as another dtype; `to` converts its values")
        return self.reshape(*shape)

    def numel(self) -> builtins.int:
        """The number of elements."""
        return math.prod(self.shape)

    def dim(self) -> builtins.int:
        """The number of dimensions."""
        return self.ndim

    def permute(self, *dims: Any) -> Any:
        """With the dimensions in the order `dims`."""
        return shapes.permute(self, _sizes(dims))

    def flip(self, *dims: Any) -> Any:
        """In reverse order along `dims`."""
        return shapes.flip(self, _sizes(dims))

    def repeat(self, *repeats: Any) -> Any:
        """Copies of the whole array side by side, `repeats` along each dimension."""
        return rearranging.repeat(self, _sizes(repeats))

    def expand(self, *sizes: Any) -> Any:
        """Broadcast to `sizes`; -1 keeps a size."""
        return shapes.broadcast_to(self, _sizes(sizes))

    def to(self, dtype: object = None, *, memory_format: object = None) -> Any:
        """Converted as in PyTorch: truncated to integers, and wrapped between them. `cast` rounds and saturates."""
        name = None if dtype is None else dtypes.canonical(dtype)
        return conversion.to(self, name, memory_format=str(memory_format or "preserve_format"))

    def astype(self, dtype: object) -> Any:
        """`to(dtype)`."""
        return self.to(dtypes.canonical(dtype))

    def type_as(self, other: Any) -> Any:
        """`to(other.dtype)`."""
        if not hasattr(other, "dtype"):
            raise TypeError(f"type_as: other must be an array, not {type(other).__name__}")
        return self.to(other.dtype)

    def where(self, condition: object, other: object) -> Any:
        """This array where `condition` holds, and `other` elsewhere."""
        return logic.where(condition, self, other)

    add, sub, mul, div = map(_method, (arithmetic.add, arithmetic.sub, arithmetic.mul, arithmetic.div))
    pow, square, sqrt, rsqrt = map(_method, (arithmetic.pow, arithmetic.square, arithmetic.sqrt, arithmetic.rsqrt))
    abs, neg, sign, reciprocal = map(_method, (arithmetic.abs, arithmetic.neg, arithmetic.sign, arithmetic.reciprocal))
    ceil, floor, trunc = map(_method, (arithmetic.ceil, arithmetic.floor, arithmetic.trunc))
    exp, log, erf = map(_method, (arithmetic.exp, arithmetic.log, arithmetic.erf))
    sin, cos, tan = map(_method, (arithmetic.sin, arithmetic.cos, arithmetic.tan))
    maximum, minimum, clamp = map(_method, (arithmetic.maximum, arithmetic.minimum, logic.clamp))
    masked_fill, isnan, matmul = map(_method, (logic.masked_fill, logic.isnan, product.matmul))
    relu, sigmoid, tanh = map(_method, (activation.relu, activation.sigmoid, activation.tanh))
    sum, mean, prod = map(_method, (reduction.sum, reduction.mean, reduction.prod))
    amax, amin = map(_method, (reduction.amax, reduction.amin))
    argmax, argmin = map(_method, (positions.argmax, positions.argmin))
    softmax, log_softmax = map(_method, (probabilities.softmax, probabilities.log_softmax))
    norm, var, std = map(_method, (reduction.norm, reduction.var, reduction.std))
    flatten, squeeze, unsqueeze = map(_method, (shapes.flatten, shapes.squeeze, shapes.unsqueeze))
    transpose, broadcast_to = map(_method, (shapes.transpose, shapes.broadcast_to))
    split, chunk, narrow = map(_method, (shapes.split, shapes.chunk, shapes.narrow))
    contiguous, clone, detach = map(_method, (conversion.contiguous, conversion.clone, conversion.detach))
    gather, index_select = map(_method, (gathering.gather, gathering.index_select))
    scatter, scatter_add = map(_method, (gathering.scatter, gathering.scatter_add))
    scatter_, scatter_add_ = map(_updating, (gathering.scatter, gathering.scatter_add))
    index_add, index_copy = map(_method, (gathering.index_add, gathering.index_copy))
    index_add_, index_copy_ = map(_updating, (gathering.index_add, gathering.index_copy))
    cumsum, sort, argsort, topk = map(_method, (ordering.cumsum, ordering.sort, ordering.argsort, ordering.topk))
    multinomial = _method(ordering.multinomial)
    max, min, logsumexp = map(_method, (extremes.max, extremes.min, reduction.logsumexp))
    all, any, bmm, unbind = map(_method, (reduction.all, reduction.any, product.bmm, shapes.unbind))
    tril, triu, roll = map(_method, (rearranging.tril, rearranging.triu, rearranging.roll))
    repeat_interleave = _method(rearranging.repeat_interleave)
    clip = clamp

    def half(self) -> Any:
        return self.to("float16")

    def bfloat16(self) -> Any:
        return self.to("bfloat16")

    def float(self) -> Any:
        return self.to("float32")

    def double(self) -> Any:
        return self.to("float64")

    def int(self) -> Any:
        return self.to("int32")

    def long(self) -> Any:
        return self.to("int64")

    def bool(self) -> Any:
        return self.to("bool")
