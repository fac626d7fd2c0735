"""What Dynamo, the tracer of torch.compile, finds when it looks at our objects. It traces the code here."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from cudnn_cy._tracing.dispatch import face_of

P = ParamSpec("P")
T = TypeVar("T")


class SeenByDynamo:
    """Of an object that has the first attribute below, Dynamo traces the second."""


SeenByDynamo.__script_if_tracing_wrapper, SeenByDynamo.__original_fn = True, property(face_of)  # type: ignore[attr-defined]


def is_tracing() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def untraced(function: Callable[P, T]) -> Callable[P, T]:
    """Dynamo ends its graph at a call of this."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        chosen: Callable[P, T] = sys.modules["torch"].compiler.disable(function) if is_tracing() else function
        return chosen(*args, **kwargs)

    return call


class PerObject:
    """Dynamo cannot hand an object to an opaque call. So each object gets a function of its own, as an attribute here.

    `make` is given a weak reference to the object.
    """

    def __init__(self, make: Callable[[Callable[[], Any]], Any]) -> None:
        self.make = make

    def of(self, instance: object) -> Any:
        """None if it has no weak reference, or is made by the code that is being traced."""
        return getattr(self, f"of_{id(instance)}") if _prepare(id(self), id(instance)) else None


def side_effects() -> Any:
    """Dynamo's record of the objects that it has met, and of the writes that it makes only after its graph."""
    tracer = getattr(sys.modules["torch._dynamo.symbolic_convert"].tls, "current_tx", None)
    return tracer and tracer.output.side_effects


def _prepare(*addresses: int) -> bool:
    """Dynamo runs it, and does not trace it. It can pass only plain values."""
    effects = side_effects()
    known = {id(x): x for x in effects.keepalive if getattr(effects.id_to_variable.get(id(x)), "source", None)}
    table, instance = map(known.get, addresses)
    if table is None or not hasattr(instance, "__weakref__"):
        return False
    if (name := f"of_{id(instance)}") not in vars(table):
        setattr(table, name, table.make(weakref.ref(instance)))
        weakref.finalize(instance, delattr, table, name)
    return True


_prepare._dynamo_marked_constant = True  # type: ignore[attr-defined]
