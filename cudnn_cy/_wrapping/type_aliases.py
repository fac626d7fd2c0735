"""Names for the annotations of the stubs."""

from typing import Any, Protocol, TypeAlias

import numpy as np


class DLPackArray(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


class CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


DevicePointer: TypeAlias = int | DLPackArray | CudaArray | None
HostValue: TypeAlias = np.number[Any] | np.bool_
Stream: TypeAlias = object
