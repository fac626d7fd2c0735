"""How our objects are pickled: as a call of `cudnn_cy.rebuild` on a versioned description, which names no class.

Descriptions are a stored format. One that changes needs a new FORMAT, and the old one must still be read.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from cudnn_cy._core import array as core
from cudnn_cy._core import driver, dtypes, host, inspection

FORMAT = 1
Plain: TypeAlias = Mapping[str, Any]
Builder: TypeAlias = Callable[[Plain], Any]

_builders: dict[str, Builder] = {}


def reduced(kind: str, **fields: Any) -> tuple[Any, ...]:
    """What a `__reduce__` returns."""
    return rebuild, ({"format": FORMAT, "kind": kind, **fields},)


def rebuilds(kind: str) -> Callable[[Builder], Builder]:
    return lambda builder: _builders.setdefault(kind, builder)


def check_format(version: object, what: str) -> None:
    if version is None:
        raise ValueError(f"The {what} was pickled before format 1. Load it with cudnn-cy 0.1, and pickle it again.")
    if type(version) is not int or not 1 <= version <= FORMAT:
        raise ValueError(
            f"The {what} was pickled in format {version!r}, and this release of cudnn-cy reads formats up to {FORMAT}. "
            "Upgrade cudnn-cy."
        )


def rebuild(description: Plain) -> Any:
    """Makes a graph, plan, array or other object from the description in its pickle, on the current GPU.

    `pickle` calls it; programs need not.
    """
    if not isinstance(description, Mapping) or not {"format", "kind"} <= description.keys():
        raise TypeError(f"rebuild: expected the description from a pickle, not {type(description).__name__}.")
    kind = description["kind"]
    check_format(description["format"], kind)
    if kind not in _builders:
        raise ValueError(f"rebuild: this release of cudnn-cy knows no {kind!r}. Upgrade cudnn-cy.")
    try:
        return _builders[kind](description)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"rebuild: the description of the {kind} is damaged: {error!r}") from error


rebuild.__module__ = "cudnn_cy"


def elements(array: Any) -> dict[str, Any]:
    """Of any library's array. A dense layout is kept."""
    shared = None if isinstance(array, np.ndarray) else core.wrap(array)
    storage, dtype = host.to_storage(array) if shared is None else (core.to_host(shared), shared.dtype)
    order = sorted(range(storage.ndim), key=lambda axis: -storage.strides[axis])
    content = storage.transpose(order).tobytes()
    return {"dtype": str(dtype), "shape": storage.shape, "order": order, "bytes": content, "on_gpu": shared is not None}


def held(array: Any) -> Any:
    """How a description holds an array. A DeviceArray stands for itself, so that what shares one still does."""
    return array if isinstance(array, core.ArrayBase) else elements(array)


def array_of(found: Any, on_gpu: bool = False) -> Any:
    """The reverse of `elements` and of `held`. Where there is no GPU, the array is NumPy's."""
    if inspection.is_array(found):
        return found
    dtype, order = dtypes.canonical(found["dtype"]), found["order"]
    storage = np.frombuffer(found["bytes"], host.storage_dtype(dtype)).reshape([found["shape"][a] for a in order])
    storage = storage.transpose(np.argsort(order).tolist())
    if not ((on_gpu or found["on_gpu"]) and driver.device_count()):
        numbers = host.from_storage(storage.copy(order="K"), dtype)
        if numbers.dtype.name == dtype:  # NumPy has no bfloat16 or float8 without ml_dtypes
            return numbers
    return core.from_host(storage, dtype)


_builders["array"] = array_of
