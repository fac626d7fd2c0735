"""The GPU that a plan is for: one of this machine's, or the saved description of any."""

from __future__ import annotations

import functools
import json
import os
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from cudnn_cy import bindings as b
from cudnn_cy._compiler import versions
from cudnn_cy._core import driver
from cudnn_cy._core.errors import NoDeviceError
from cudnn_cy._runtime.handles import current_handle

_BUILT_IN = files("cudnn_cy") / "_compiler" / "targets"


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]
    device: int | None  # None if it is only described
    description: str = field(default="", repr=False)

    @staticmethod
    @functools.cache
    def local(device: int) -> Target:
        return Target(driver.device_name(device), driver.compute_capability(device), device)

    @staticmethod
    def resolve(target: Target | str | os.PathLike[str] | None) -> Target:
        """None is the current GPU. Otherwise a built-in name, or the text or the path of a saved description."""
        if target is None:
            try:
                return Target.local(driver.current_device())
            except NoDeviceError as error:
                raise NoDeviceError(
                    f'{error} To inspect a plan without a GPU, compile it with target="h100".'
                ) from None
        if isinstance(target, Target):
            return target
        if not isinstance(target, str | os.PathLike):
            raise TypeError(f"target must be a name, a path or a description, not {type(target).__name__}")
        if isinstance(target, str) and target.lstrip().startswith("{"):
            return _described(target)
        names = {entry.name.removesuffix(".json"): entry for entry in _BUILT_IN.iterdir()}
        if str(target).lower() in names:
            return _described(names[str(target).lower()].read_text())
        if not os.path.isfile(target):
            raise ValueError(
                f"target {str(target)!r} is neither a file nor a built-in name ({', '.join(sorted(names))})"
            )
        return _described(Path(target).read_text(encoding="utf-8-sig"))

    @functools.cached_property
    def multiprocessors(self) -> int:
        if self.device is None:
            return int(json.loads(self.description)["multiProcessorCount"])
        return driver.multiprocessor_count(self.device)

    @property
    def identity(self) -> tuple[object, ...]:
        """All outside this package that a compiled kernel or a tuned choice depends on."""
        return self.name, self.capability, self.multiprocessors, b.get_version(), b.get_cudart_version()

    def graph_attributes(self) -> dict[str, Any]:
        """What tells cuDNN the GPU: a handle if it is here, and otherwise `engine_attributes`."""
        return {} if self.device is None else {"handle": current_handle(self.device)}

    def engine_attributes(self) -> dict[str, Any]:
        return {"deviceprop": _properties(self.description)} if self.device is None else {}


def describe_gpu(device: int | None = None) -> str:
    """The description of a GPU, as JSON. Give it, or a file that holds it, as `target=` to plan on any machine."""
    versions.require(versions.DEVICE_PROPERTIES, "describe_gpu")
    handle = current_handle(driver.current_device() if device is None else device)
    return b.backend.DeviceProperties(handle=handle).finalize().json_representation


@functools.lru_cache(maxsize=16)
def _described(text: str) -> Target:
    versions.require(versions.DEVICE_PROPERTIES, "planning for a described GPU (target=)")
    try:
        fields = json.loads(text)
        version = int(fields["deviceVer"])
        target = Target(str(fields.get("deviceName", "a GPU")), (version // 100, version % 100 // 10), None, text)
        _properties(text)
    except (ValueError, KeyError, TypeError, b.CudnnError) as error:
        raise ValueError(f"cuDNN {b.get_version()} cannot read target as the description of a GPU: {error}") from None
    return target


@functools.lru_cache(maxsize=16)
def _properties(text: str) -> b.backend.DeviceProperties:
    return b.backend.DeviceProperties(json_representation=text).finalize()
