"""Gradients of a function that gives one number."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cudnn_cy._api.fuse import Fused
from cudnn_cy._core import pickling
from cudnn_cy._tracing import dynamo, nests
from cudnn_cy._tracing.vjp import is_differentiable, own_options, vjp


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Fused:
    """A fused function that gives the gradient of `function` by its positional argument `argnums`.

    `function` returns a floating-point array of one element. The gradient nests as the argument does, with None for
    what is not a floating-point array; a sequence of `argnums` gives a tuple of gradients. With `has_aux`, `function`
    returns `(loss, aux)`, and the result is `(gradient, aux)`.
    """
    return _fused("grad", function, argnums, has_aux)


def value_and_grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False) -> Fused:
    """As `grad`, but the result is `(loss, gradient)`, or with `has_aux` `((loss, aux), gradient)`."""
    return _fused("value_and_grad", function, argnums, has_aux)


@dynamo.untraced
def _fused(name: str, function: Callable[..., Any], argnums: Any, has_aux: bool) -> Fused:
    if not callable(function):
        raise TypeError(f"{name}: expected a function, not {type(function).__name__}.")
    argnums = tuple(argnums) if isinstance(argnums, tuple | list) else argnums
    if argnums == () or any(type(each) is not int for each in (argnums if type(argnums) is tuple else [argnums])):
        raise TypeError(f"{name}: argnums must be an integer or a sequence of integers, not {argnums!r}.")
    return Fused(_Gradient(name, function, argnums, bool(has_aux)), own_options(function))


class _Gradient:
    """The body of the fused function."""

    def __init__(self, name: str, function: Callable[..., Any], argnums: int | tuple[int, ...], has_aux: bool) -> None:
        self.name, self.function, self.argnums, self.has_aux = name, function, argnums, has_aux
        self.__name__ = f"{name} of {getattr(function, '__name__', type(function).__name__)}"

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {"name": self.name, "function": self.function, "argnums": self.argnums, "has_aux": self.has_aux}
        return pickling.reduced("gradient", **fields)

    def _traced_parts(self) -> list[object]:
        return [self.function]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        positions = self._positions(args)

        def of_chosen(*chosen: Any) -> Any:
            replaced = dict(zip(positions, chosen, strict=True))
            return self.function(*(replaced.get(index, x) for index, x in enumerate(args)), **kwargs)

        result, pullback = vjp(of_chosen, *(args[index] for index in positions))
        self._check(result)
        gradients = pullback((1.0, None) if self.has_aux else 1.0)
        gradient = gradients if isinstance(self.argnums, tuple) else gradients[0]
        if self.name == "value_and_grad":
            return result, gradient
        return (gradient, result[1]) if self.has_aux else gradient

    def _positions(self, args: Sequence[Any]) -> list[int]:
        numbers = self.argnums if isinstance(self.argnums, tuple) else (self.argnums,)
        for number in numbers:
            if not -len(args) <= number < len(args):
                raise TypeError(f"{self.__name__}: argnums has {number}, but the call has {len(args)} by position.")
            if not any(map(is_differentiable, nests.leaves(args[number]))):
                raise TypeError(f"{self.__name__}: argument {number} holds no floating-point array.")
        positions = [number % len(args) for number in numbers]
        if len(set(positions)) < len(positions):
            raise ValueError(f"{self.__name__}: argnums names an argument twice: {numbers}.")
        return positions

    def _check(self, result: Any) -> None:
        if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"{self.__name__}: with has_aux the function must return (loss, aux), not {result!r}.")
        loss = result[0] if self.has_aux else result
        if not is_differentiable(loss) or loss.value.size != 1:
            raise TypeError(
                f"{self.__name__}: the function must return a floating-point array of one element, not {loss!r}. "
                "Reduce it, pass has_aux=True for further results, or use vjp."
            )


@pickling.rebuilds("gradient")
def _rebuilt(description: pickling.Plain) -> _Gradient:
    return _Gradient(*(description[field] for field in ("name", "function", "argnums", "has_aux")))
