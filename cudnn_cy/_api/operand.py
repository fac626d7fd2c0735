"""What a plan knows of an array that it is called with."""

from __future__ import annotations

import math
from typing import NamedTuple

from cudnn_cy._api.spec import Spec
from cudnn_cy._core import driver, host, inspection
from cudnn_cy._core.pickling import Plain


class Operand(NamedTuple):
    """An array, or a Spec, as the GPU will see it."""

    spec: Spec
    alignment: int = 16
    device: int = -1
    library: str = "other"

    @staticmethod
    def of(array: object) -> Operand:
        if isinstance(array, Spec):
            return Operand(array)
        view = inspection.describe(array)
        if view["library"] == "numpy" and not host.is_dense(view["shape"], view["strides"]):
            view["strides"] = inspection.describe(host.to_storage(array)[0])["strides"]
        alignment = 16 if view["device"] < 0 else math.gcd(view["ptr"], 16)
        spec = Spec(view["shape"], view["dtype"], strides=view["strides"])
        return Operand(spec, alignment, view["device"], view["library"])

    def describe(self) -> Plain:
        spec = {"shape": self.spec.shape, "dtype": self.spec.dtype, "strides": self.spec.strides}
        return {"spec": spec, "alignment": self.alignment, "on_gpu": self.device >= 0, "library": self.library}

    @staticmethod
    def restore(description: Plain) -> Operand:
        device = driver.current_device() if description["on_gpu"] and driver.device_count() else -1
        return Operand(Spec(**description["spec"]), description["alignment"], device, description["library"])
