"""How a plan gives names to the arguments of a call. A binder holds plain data alone, so that it can be pickled."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from cudnn_cy._core.pickling import Plain
from cudnn_cy._tracing.functions import Arguments, Keywords


class ByName:
    """Of a Graph, whose inputs may have any strings as names."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)

    def __call__(self, args: Arguments, kwargs: Keywords) -> Mapping[str, Any]:
        if len(args) > len(self.names):
            raise TypeError(f"Graph: the plan takes {len(self.names)} inputs, {self.names}, not {len(args)}.")
        given = dict(zip(self.names, args, strict=False))
        if twice := [name for name in kwargs if name in given]:
            raise TypeError(f"Graph: the input {twice[0]!r} is given by position and by name.")
        return given | kwargs

    def describe(self) -> Plain:
        return {"names": self.names}


class BySignature:
    """Of a function. The plan of a method is called without its object."""

    def __init__(self, name: str, signature: inspect.Signature, is_method: bool) -> None:
        self.name, self.signature, self.is_method = name, signature, is_method

    def __call__(self, args: Arguments, kwargs: Keywords) -> Mapping[str, Any]:
        try:
            return self.signature.bind(*(None,) * self.is_method, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None

    def describe(self) -> Plain:
        parameters = [(p.name, p.kind.name, p.default is not p.empty) for p in self.signature.parameters.values()]
        return {"name": self.name, "parameters": parameters, "is_method": self.is_method}


Binder: TypeAlias = ByName | BySignature


def restore(description: Plain) -> Binder:
    if "names" in description:
        return ByName(description["names"])
    parameters = [
        inspect.Parameter(name, getattr(inspect.Parameter, kind), default=None if optional else inspect.Parameter.empty)
        for name, kind, optional in description["parameters"]
    ]
    return BySignature(description["name"], inspect.Signature(parameters), description["is_method"])
