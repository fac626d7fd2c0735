"""The arrays of a layer."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import numpy as np

from cudnn_cy._core import array as core
from cudnn_cy._core import driver, host, inspection, pickling
from cudnn_cy._core.errors import NoDeviceError
from cudnn_cy._ir import leaves
from cudnn_cy._ops.conversion import clone
from cudnn_cy._tracing import Traced
from cudnn_cy._tracing.constants import constant
from cudnn_cy._tracing.trace import new_tensor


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

    def __init__(self, array: Any, trainable: bool, is_frozen: bool = False) -> None:
        """Takes over `array`, which comes from `owned_copy`. Nothing can write one that is frozen."""
        self.trainable, self.array = trainable, array
        self.shape: tuple[int, ...] = array.shape
        self.dtype = str(array.dtype)
        self.serial = clock.tick()
        self.replaced = False  # by another in its layer
        self.frozen: Traced | None = new_tensor(leaves.constant(array), None) if is_frozen else None

    def __reduce__(self) -> tuple[Any, ...]:
        more = {"is_frozen": True} if self.frozen is not None else {}
        return pickling.reduced("parameter", array=pickling.held(self.array), trainable=self.trainable, **more)

    @property
    def operand(self) -> Any:
        """What the layer's users and its graph get: the array itself, or a constant."""
        return self.array if self.frozen is None else self.frozen

    def snapshot(self) -> Any:
        """The present values as a constant."""
        return constant(self.operand)

    def copy(self) -> Any:
        return owned_copy(self.array, "a parameter")

    def prepare(self, source: Any, what: str) -> Any:
        """`source` as `overwrite` takes it."""
        array = owned_copy(source, what, self.dtype)
        if array.shape != self.shape:
            raise ValueError(f"{what} has the shape {array.shape}, but the layer's has {self.shape}.")
        if not isinstance(array, np.ndarray) and array.device != self.array.device:
            array = core.from_host(core.to_host(array), self.dtype, self.array.device)
        return array

    def overwrite(self, array: Any) -> None:
        """Whoever holds the array sees the new values, and its layout stays."""
        if isinstance(array, np.ndarray):
            np.copyto(self.array, array)
        else:
            clone(array, out=self.array)


@pickling.rebuilds("parameter")
def _rebuilt(description: pickling.Plain) -> Stored:
    return Stored(
        pickling.array_of(description["array"], on_gpu=True), description["trainable"], "is_frozen" in description
    )
