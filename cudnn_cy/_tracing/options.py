"""The options in force, which follow the thread or the asyncio task."""

import contextlib
import dataclasses
import operator
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cudnn_cy._compiler.policy import Policy
from cudnn_cy._tracing.signature import SETTINGS, Settings
from cudnn_cy._tracing.trace import active_trace

POLICY_FIELDS = {field.name: typing.get_type_hints(Policy)[field.name] for field in dataclasses.fields(Policy)}


def checked(caller: str, given: Mapping[str, Any], others: tuple[str, ...] = ()) -> dict[str, Any]:
    """Values for fields of Policy, checked against its annotations."""
    result = {}
    for name, value in given.items():
        if name not in POLICY_FIELDS:
            known = ", ".join((*POLICY_FIELDS, *others))
            raise TypeError(f"{caller}: there is no option {name!r}. The options are {known}.")
        kinds = typing.get_args(POLICY_FIELDS[name]) or (POLICY_FIELDS[name],)
        if isinstance(value, np.bool_ | np.integer):
            value = value.item()
        if type(value) not in kinds:
            names = " or ".join("None" if kind is type(None) else kind.__name__ for kind in kinds)
            raise TypeError(f"{caller}: {name} must be {names}, not {value!r}.")
        if type(value) is int and not 0 <= operator.index(value) < 2**63:
            raise ValueError(f"{caller}: {name} must be between 0 and 2**63 - 1, not {value}.")
        result[name] = value
    return result


def options(**values: Any) -> contextlib.AbstractContextManager[None]:
    """Sets options for the calls in a `with` block, on this thread. Those not named keep their values.

    allow_tf32: float32 products may be rounded to TF32.
    deterministic: use only engines that give the same bits each time.
    autotune: time the candidate engines, layouts and partitions, and keep the fastest.
    verify: before a new plan first runs, compare each of its steps with an unfused run in float64.
    dynamic: sizes will vary, so prefer cuDNN's precompiled engines to those that compile for each size.
    workspace_limit: the most bytes of workspace for one step, or None.
    engine: a backend engine's index, or a fixed-function algorithm, for every convolution and matmul; or None.
    stream: any library's stream, or its handle, to queue the work on; None means the arrays' own.
    """
    sets_stream = "stream" in values
    stream = values.pop("stream", None)
    changes = checked("options", values, ("stream",))
    Settings(Policy(), stream)  # refuses what is no stream, here rather than at the `with`

    @contextlib.contextmanager
    def in_force() -> Iterator[None]:
        if (trace := active_trace()) is not None:
            if sets_stream:
                raise ValueError(f"options: the stream cannot change inside {trace.name}. Set it around the call.")
            trace.restrictions.append(changes)
        outer = SETTINGS.get()
        policy = dataclasses.replace(outer.policy, **changes)
        token = SETTINGS.set(Settings(policy, stream if sets_stream else outer.stream))
        try:
            yield
        finally:
            SETTINGS.reset(token)

    return in_force()
