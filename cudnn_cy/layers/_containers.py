"""Layers that are made of other layers, or of a function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsIndex

from cudnn_cy._ops.arithmetic import add
from cudnn_cy.layers._base import Layer

Stage = Callable[..., Any]  # a layer, or a function of tensors


class Function(Layer):
    """Any function of tensors as a layer: it computes `function(input, *args, **kwargs)`."""

    def __init__(self, function: Stage, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        if not callable(function) or isinstance(function, type):
            given = f"the class {function.__name__}" if isinstance(function, type) else type(function).__name__
            raise TypeError(f"Expected a layer or a function, not {given}.")
        self.function = function
        self._args, self._kwargs = args, kwargs

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs, *self._args, **self._kwargs)


def _layer(stage: Stage) -> Layer:
    return stage if isinstance(stage, Layer) else Function(stage)


def _add_stages(parent: Layer, stages: tuple[Stage | Mapping[str, Stage], ...], named: Mapping[str, Stage]) -> None:
    pairs: list[tuple[str, Stage]] = []
    for stage in stages:
        pairs += stage.items() if isinstance(stage, Mapping) else [(str(len(pairs)), stage)]
    for name, stage in [*pairs, *named.items()]:
        parent._check_name(name)
        setattr(parent, name, _layer(stage))


class Pipeline(Layer):
    """Layers, or functions, that run one after another as one graph.

    Those given by position are named "0", "1", ..., as in `torch.nn.Sequential`. Keywords, or a dict, name them.
    """

    __module__ = "cudnn_cy"

    def __init__(self, /, *stages: Stage | Mapping[str, Stage], **named: Stage) -> None:
        super().__init__()
        _add_stages(self, stages, named)

    def forward(self, input: Any, *more: Any) -> Any:
        """The first layer takes all the inputs, and each other the result of the one before."""
        if more and not self._children:
            raise TypeError(f"An empty Pipeline takes one input, not {1 + len(more)}.")
        for layer in self:
            input, more = layer(input, *more), ()
        return input

    def __len__(self) -> int:
        return len(self._children)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._children.values())

    def __getitem__(self, index: SupportsIndex | str | slice) -> Any:
        """A layer, by position or by name. A slice is a Pipeline of the same layers, not of copies."""
        if not isinstance(index, slice):
            return self._children[self._name_at(index)]
        part = Pipeline(dict(list(self._children.items())[index]))
        part.training = self.training
        return part

    def __setitem__(self, index: SupportsIndex | str, stage: Stage) -> None:
        setattr(self, self._name_at(index), _layer(stage))

    def _name_at(self, index: SupportsIndex | str) -> str:
        names = list(self._children)
        if isinstance(index, str):
            if index not in names:
                raise KeyError(f"Pipeline: there is no layer {index!r}. The layers are {names}.")
            return index
        if not -len(names) <= operator.index(index) < len(names):
            raise IndexError(f"Pipeline: there is no layer {index}. It has {len(names)}.")
        return names[index]


class Residual(Layer):
    """Layers in a row, as in a Pipeline, whose result is added to the input: `body(x) + shortcut(x)`.

    `shortcut` is a layer, a function or None. A dict of one item gives it another name in the state dict, such as
    torchvision's "downsample". `activation` is applied to the sum.
    """

    def __init__(
        self,
        /,
        *stages: Stage | Mapping[str, Stage],
        shortcut: Stage | Mapping[str, Stage] | None = None,
        activation: Stage | None = None,
        **named: Stage,
    ) -> None:
        super().__init__()
        _add_stages(self, stages, named)
        self._body = tuple(self._children)
        if not self._body:
            raise ValueError("Residual: it needs at least one layer.")
        if not isinstance(shortcut, Mapping):
            shortcut = {} if shortcut is None else {"shortcut": shortcut}
        if len(shortcut) > 1:
            raise ValueError(
                f"Residual: the shortcut has one name, not {list(shortcut)}. Put its layers in a Pipeline."
            )
        self._shortcut = next(iter(shortcut), "")
        _add_stages(self, (shortcut,), {} if activation is None else {"activation": activation})
        self._activation = "" if activation is None else "activation"

    def forward(self, input: Any) -> Any:
        result = input
        for name in self._body:
            result = self._children[name](result)
        skip = self._children[self._shortcut](input) if self._shortcut else input
        if result.shape != skip.shape:
            raise ValueError(f"Residual: its layers give the shape {result.shape}, but its shortcut {skip.shape}.")
        total = add(result, skip)
        return self._children[self._activation](total) if self._activation else total
