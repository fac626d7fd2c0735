"""Follows what PyTorch computes during a trace. What comes from numbers alone, such as a range, cannot go stale."""

from __future__ import annotations

import contextlib
import functools
import operator
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from cudnn_cy._core import inspection
from cudnn_cy._tracing import nests
from cudnn_cy._tracing.trace import Trace, Traced

_RANDOM = re.compile(
    r"rand|normal_?$|uniform|bernoulli|nomial|poisson|dropout|exponential|standard_gamma|dirichlet|gumbel|geometric"
    r"|cauchy|rrelu|fractional"
)
_READS = re.compile(r"item|tolist|numpy|equal|allclose|(is_)?nonzero|__(array|float|int|bool|index|complex|contains)__")
_WRITES = re.compile(r"__setitem__|__i(add|sub|mul|\w*div|mod|pow|and|x?or)__|(?!requires_grad|detach)_?[a-z]\w*_")
# Updates by a number, such as a batch norm's count of batches. They become a part of the graph.
_UPDATES: dict[str, Callable[[Any, Any], Any]] = {
    "add_": operator.iadd,
    "sub_": operator.isub,
    "mul_": operator.imul,
    "div_": operator.itruediv,
}
_NORMS = {"batch_norm": "training", "instance_norm": "use_input_stats"}  # the switch with which they write statistics


class Origins:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.name = trace, trace.name
        self.is_fixed: dict[int, bool] = {}  # by the address of each storage that is made meanwhile
        self.has_numpy = False  # among the sources, which are then to be guarded
        self.lent: list[Any] = []  # the tensors of unknown origin that another library has taken
        self._aliased: set[int] = set()  # the storages of which a new tensor was made

    def tracking(self) -> contextlib.AbstractContextManager[object]:
        has_torch = hasattr(sys.modules.get("torch"), "overrides")
        return _torch_mode()(self._run) if has_torch else contextlib.nullcontext()

    def is_stale(self, tensor: Any) -> bool:
        return not self.is_fixed.get(storage_of(tensor), True)

    def is_unseen(self, tensor: Any) -> bool:
        """Of a temporary: whether it was computed where no mode can follow, as in TorchScript or an extension."""
        storage = storage_of(tensor)
        is_known = not storage or storage in self.is_fixed or storage in self._aliased or tensor._base is not None
        return not is_known and bool(tensor.untyped_storage().resizable())  # another library's memory is not

    def _run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensor, name = sys.modules["torch"].Tensor, getattr(function, "__name__", "").partition(".")[0]
        leaves = nests.leaves((args, kwargs))
        sources = [storage_of(x) for x in leaves if isinstance(x, tensor)]
        # Of some operands only the shape, dtype or device counts.
        is_like = name.endswith("_like") or name.startswith("new_")
        read = sources[1:] if is_like else sources[:1] if name == "to" or name.endswith("_as") else sources
        is_fixed = all(self.is_fixed.get(x, False) for x in read) and not _RANDOM.search(name)
        is_lent = not is_fixed and (name == "__dlpack__" or _attribute_of(function) == "__cuda_array_interface__")
        self.lent += args[:1] if is_lent and args[0].is_cuda else ()
        if not is_fixed and _reads_elements(name, args):
            raise ValueError(
                f"{self.name}: it reads a tensor's elements through {name} while it is traced. That happens only once, "
                "so later calls would use stale values. Use the tensor itself, or read it outside the function."
            )
        written = [storage_of(x) for x in nests.leaves(_targets(function, name, args, kwargs)) if isinstance(x, tensor)]
        if not self.is_fixed.keys() >= set(written) and not any(isinstance(x, Traced) for x in leaves):
            if (
                name in _UPDATES
                and [*map(type, leaves[1:])] in ([int], [float])
                and not (kwargs or args[0].requires_grad)
            ):
                _UPDATES[name](self.trace.lift(args[0]), leaves[1])
                return args[0]
            raise ValueError(
                f"{self.name}: PyTorch's {name} writes to a tensor while the function is traced. That happens only "
                "once, so later calls would leave it stale. Write with cudnn_cy's functions and out=."
            )
        others = [isinstance(x, np.ndarray) for x in leaves if inspection.is_array(x) and not isinstance(x, tensor)]
        self.has_numpy |= any(others)
        result = function(*args, **kwargs)
        made = [storage_of(x) for x in nests.leaves(result) if isinstance(x, tensor)]
        if all(result is not x for x in leaves):
            self._aliased |= {*made} & {*sources}
        for storage in {*made} - {*sources} | {*written} & self.is_fixed.keys():
            self.is_fixed[storage] = is_fixed and all(others)
        return result


def _attribute_of(function: Any) -> str:
    """The name of the tensor's attribute that a `__get__` or a `__set__` stands for."""
    descriptor = getattr(function, "__self__", None)
    return getattr(getattr(descriptor, "fget", descriptor), "__name__", "")


def _reads_elements(name: str, args: Any) -> bool:
    """Text with no format, as in a `print`, is taken to be only shown."""
    return bool(
        _READS.fullmatch(name) or (name == "__format__" and args[1]) or (name == "__dlpack__" and args[0].is_cpu)
    )


def _targets(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    """The nest of tensors that a call overwrites."""
    if "out" in kwargs:
        return kwargs["out"]
    if name in _NORMS and kwargs.get(_NORMS[name]):
        return args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")
    is_rebinding = name == "__set__" and _attribute_of(function) == "data"
    return (args or [*kwargs.values()])[:1] if _WRITES.fullmatch(name) or kwargs.get("inplace") or is_rebinding else ()


def storage_of(tensor: Any) -> int:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except RuntimeError:  # it has none, as a sparse tensor
        return 0


@functools.cache
def _torch_mode() -> Any:
    class Mode(sys.modules["torch"].overrides.TorchFunctionMode):  # type: ignore[misc]
        def __init__(self, run: Callable[..., Any]) -> None:
            super().__init__()
            self.run = run

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.run(function, args, kwargs or {})

    return Mode
