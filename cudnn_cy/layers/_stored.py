"""The arrays of a layer, and when a snapshot of one may stand for it.

Writes cannot all be seen: another library, a raw binding or a CUDA graph may make them. But each of those has to hold
the array. So a snapshot is dropped whenever the array is handed out, and none is used while anything else holds it.
"""

from __future__ import annotations

import itertools
import sys
from typing import Any

import numpy as np

from cudnn_cy._core import array as core
from cudnn_cy._core import driver, host, inspection, pickling
from cudnn_cy._core.errors import NoDeviceError
from cudnn_cy._ops.conversion import clone
from cudnn_cy._tracing import Traced
from cudnn_cy._tracing.constants import constant


class Clock:
    """Moves on whenever any layer changes, so that a call can tell at once that none has."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.now = 0

    def tick(self) -> int:
        self.now = number = next(self._numbers)
        return number


clock = Clock()


def owned_copy(source: Any, what: str, dtype: str | None = None) -> Any:
    """A DeviceArray with the values of any array. Where there is no GPU it is a NumPy array, which serves to plan."""
    if isinstance(source, Traced):
        raise TypeError(f"{what} must be an array that has elements, not a traced tensor or a constant.")
    if not inspection.is_array(source) and not isinstance(source, list | tuple | np.generic | int | float):
        raise TypeError(f"{what} must be an array, not {type(source).__name__}.")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(source, torch.Tensor):
        source = source.detach()
    try:
        shared = core.wrap(source) if inspection.is_array(source) and not isinstance(source, np.ndarray) else None
        storage, own = host.to_storage(source) if shared is None else (core.to_host(shared), shared.dtype)
        if dtype not in (None, own):
            storage, own = host.to_storage(storage if storage.dtype.name == own else host.decode(storage, own), dtype)
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{what}: {error}") from None
    try:
        driver.require_device()
    except NoDeviceError:
        values = host.from_storage(storage, own)
        if values.dtype.name != own:  # NumPy has no such type without ml_dtypes
            raise
        return values.copy(order="K")
    return core.from_host(storage, own, None if shared is None else shared.device)


class Stored:
    """A parameter or a buffer."""

    def __init__(self, array: Any, trainable: bool) -> None:
        """Takes over `array`, which comes from `owned_copy`."""
        self.trainable = trainable
        self.shape: tuple[int, ...] = array.shape
        self.dtype = str(array.dtype)
        self.serial = clock.tick()
        self.replaced = False  # by another in its layer
        self._holder = [array]
        self._frozen: int | None = None  # names the present values, for as long as nothing can have changed them
        self._snapshot: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced("parameter", array=pickling.held(self._holder[0]), trainable=self.trainable)

    def holds(self, array: object) -> bool:
        return self._holder[0] is array

    def is_shared(self) -> bool:
        return core.is_shared(self._holder)

    def lend(self) -> Any:
        """The array itself, which the receiver may write to."""
        array = self._holder[0]
        self.thaw()
        return array

    def thaw(self) -> None:
        if self._frozen is not None:
            self._frozen = self._snapshot = None
            clock.tick()

    def freeze(self) -> int:
        """A number that stands for the present values of an array that is not shared."""
        if self._frozen is None:
            self._frozen = clock.tick()
        return self._frozen

    def snapshot(self) -> Any:
        """The present values as a constant."""
        if self._frozen is None:
            return constant(self._holder[0])
        if self._snapshot is None:
            self._snapshot = constant(self._holder[0])
        return self._snapshot

    def copy(self) -> Any:
        return owned_copy(self._holder[0], "a parameter")

    def prepare(self, source: Any, what: str) -> Any:
        """`source` as `overwrite` takes it."""
        array = owned_copy(source, what, self.dtype)
        if array.shape != self.shape:
            raise ValueError(f"{what} has the shape {array.shape}, but the layer's has {self.shape}.")
        if not isinstance(array, np.ndarray) and array.device != self._holder[0].device:
            array = core.from_host(core.to_host(array), self.dtype, self._holder[0].device)
        return array

    def overwrite(self, array: Any) -> None:
        """Whoever holds the array sees the new values, and its layout stays."""
        if isinstance(array, np.ndarray):
            np.copyto(self.lend(), array)
        elif self.is_shared() or array.strides != self._holder[0].strides:
            clone(array, out=self.lend())
        else:
            self._holder[0] = array
            self.thaw()


@pickling.rebuilds("parameter")
def _rebuilt(description: pickling.Plain) -> Stored:
    return Stored(pickling.array_of(description["array"], on_gpu=True), description["trainable"])
