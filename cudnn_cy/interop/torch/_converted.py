"""The layer that `convert` makes. It needs no PyTorch, and its attributes are a stored format."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NoReturn, SupportsIndex

from cudnn_cy._compiler.primitives import COPY
from cudnn_cy._core import pickling
from cudnn_cy._ir.scattering import SURROGATE
from cudnn_cy._ops.conversion import clone
from cudnn_cy._tracing import Traced, nests
from cudnn_cy._tracing.dispatch import Ref
from cudnn_cy._tracing.floats import static
from cudnn_cy._tracing.portable import describe_nest, restore_nest
from cudnn_cy._tracing.trace import new_tensor, trace_of
from cudnn_cy._tracing.vjp import is_differentiable
from cudnn_cy.interop.torch import _script
from cudnn_cy.interop.torch._table import RULES
from cudnn_cy.layers import Layer

KIND = "converted layer"


class Converted(Layer):
    """A PyTorch module's computation, with its parameters and buffers in layers of the same names.

    `_model` holds the module's `name` and mode (`training`); the `arguments` as a nest of Refs, and the shape and dtype
    of each among them (`inputs`, with None for the batch); the `batches` that it takes, from the least to the most;
    the `arrays` by key, with their dtypes; the `constants`; the `instructions`; the `result`; and the `stores`, which
    pair an input or array with its new value. Refs count the inputs, arrays, constants and instructions, in that order.
    A batch of 1 runs the model `single`, if there is one. `no_gradient` may say why a gradient is an error.
    """

    _model: dict[str, Any]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        if self.training != model["training"]:
            mode = "training" if model["training"] else "eval"
            raise ValueError(f"{model['name']}: it was converted in {mode} mode. Convert the module in the other mode.")
        given, batch = self._checked(args, kwargs)
        model = model.get("single", model) if batch == 1 else model
        inputs = [*given, *(self._array(*each) for each in model["arrays"]), *model["constants"]]
        values = _script.run(model["instructions"], inputs)
        result = _script.resolve(model["result"], values)
        if model["stores"]:  # a result may be a view of what is overwritten
            result = nests.map_leaves(lambda y: clone(y) if isinstance(y, Traced) else y, result)
        _script.store(_script.resolve(model["stores"], values))
        if reason := model.get("no_gradient"):
            return _without_gradient(result, f"{model['name']}: the converted layer has no gradient, since {reason}.")
        return result

    def _array(self, key: str, dtype: str) -> Any:
        *path, name = key.split(".")
        layer: Layer = self
        for part in path:
            layer = layer._children[part]
        array = Layer.__getattr__(layer, name)
        if array.dtype != dtype:
            raise TypeError(
                f"{self._model['name']}: {key} is {array.dtype}, but was converted as {dtype}. Change the dtype of the "
                "module, and convert it again."
            )
        return array

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], int | None]:
        """The inputs, and their batch size if that is free."""
        name, inputs, batches = self._model["name"], [], set()
        try:
            pairs = nests.pairs(self._model["arguments"], (args, kwargs), "the nest")
        except TypeError:
            count, keywords = len(self._model["arguments"][0]), list(self._model["arguments"][1])
            raise TypeError(
                f"{name}: the arguments must nest like the examples: {count} by position, and the keywords {keywords}."
            ) from None
        for pattern, x in pairs:
            if not isinstance(pattern, Ref):
                if _plain(x) != pattern:
                    raise ValueError(f"{name}: it was converted for the argument {pattern!r}, not {_plain(x)!r}.")
                continue
            shape, dtype = self._model["inputs"][pattern.index]
            if not isinstance(x, Traced) or x.value.weak or x.dtype != dtype:
                raise TypeError(f"{name}: input {pattern.index} must be an array of {dtype}, not {_plain(x)!r}.")
            if x.ndim != len(shape) or any(a not in (None, b) for a, b in zip(shape, x.shape, strict=True)):
                wanted = str(tuple(shape)).replace("None", "batch")
                raise ValueError(f"{name}: input {pattern.index} must have the shape {wanted}, not {x.shape}.")
            batches |= {size for own, size in zip(shape, x.shape, strict=True) if own is None}
            inputs.append(x)
        least, most = self._model["batches"]
        if len(batches) > 1 or any(not least <= size <= (most or size) for size in batches):
            limits = f"at least {least}" if most is None else f"from {least} to {most}"
            raise ValueError(f"{name}: the inputs must have one batch size, {limits}, not {sorted(batches)}.")
        return inputs, min(batches, default=None)

    def _settings(self) -> str:
        return str(self._model["name"])

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        state = {name: value for name, value in self.__getstate__().items() if name != "_model"}
        return *pickling.reduced(KIND, model=describe_nest(_stored(self._model))), state


def _without_gradient(result: Any, message: str) -> Any:
    """The same result. Its gradient goes to a copy whose rule raises, and which the compiler drops."""

    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(message)

    barrier, trace = copy.copy(COPY), trace_of(())
    barrier.gradient(refuse)

    def guarded(y: Any) -> Any:
        return new_tensor(SURROGATE(trace.read(y), barrier(trace.read(y))), trace) if is_differentiable(y) else y

    return nests.map_leaves(guarded, result)


def _stored(model: dict[str, Any]) -> dict[str, Any]:
    single = {"single": _stored(model["single"])} if "single" in model else {}
    return model | single | {"instructions": list(map(tuple, model["instructions"]))}


def _plain(x: Any) -> Any:
    return static(x.value) if isinstance(x, Traced) and x.value.weak else x


def rebuilt(description: Mapping[str, Any]) -> Converted:
    layer, model = object.__new__(Converted), restore_nest(description["model"])
    names = {name for each in (model, model.get("single", model)) for name, *_ in each["instructions"]}
    if unknown := names - RULES.keys():
        raise ValueError(f"The pickle has the operators {sorted(unknown)}, which this release lacks. Upgrade cudnn-cy.")
    vars(layer)["_model"] = model
    return layer
