"""A recording, and a nest of arguments or results, as plain data for a pickle."""

from __future__ import annotations

from typing import Any

from cudnn_cy._compiler.policy import Policy
from cudnn_cy._core import pickling
from cudnn_cy._ir import portable
from cudnn_cy._tracing.aliases import overlapping
from cudnn_cy._tracing.dispatch import Ref
from cudnn_cy._tracing.recording import Recording


def describe(recording: Recording, closed_slots: tuple[int, ...]) -> dict[str, Any]:
    """Closed-over arrays are described by their present values."""
    _check_apart(recording, closed_slots)
    usual = vars(Policy())
    return {
        "name": recording.name,
        "program": portable.describe(recording.program),
        "options": {name: value for name, value in vars(recording.policy).items() if value is not usual[name]},
        "result": describe_nest(recording.result),
        "closed": [pickling.held(array) for array in recording.closed],
        "guards": recording.guards,
        "read_at": recording.read_at,
        "written_at": recording.written_at,
    }


def restore(description: pickling.Plain) -> Recording:
    if unknown := description["options"].keys() - vars(Policy()).keys():
        raise ValueError(f"The pickle has the options {sorted(unknown)}, which this release lacks. Upgrade cudnn-cy.")
    return Recording(
        name=description["name"],
        program=portable.restore(description["program"]),
        policy=Policy(**description["options"]),
        result=restore_nest(description["result"]),
        closed=tuple(map(pickling.array_of, description["closed"])),
        guards=description["guards"],
        device=None,
        read_at=description["read_at"],
        written_at=description["written_at"],
    )


def _check_apart(recording: Recording, slots: tuple[int, ...]) -> None:
    """The copies of two arrays do not share memory, so a write to one would no longer reach the other."""
    for written, other in sorted(overlapping(dict(zip(slots, recording.closed, strict=True)))):
        if written in recording.written:
            names = f"{recording.input_name(written)} and {recording.input_name(other)}"
            raise ValueError(f"{recording.name}: it cannot be pickled, because {names} may share memory.")


def describe_nest(nest: Any) -> tuple[Any, ...]:
    """The caller's own objects in it, such as the class of a named tuple, are left to pickle."""
    if isinstance(nest, Ref):
        return "float" if nest.is_scalar else "array", nest.index
    if isinstance(nest, dict):
        return "dict", [(key, describe_nest(item)) for key, item in nest.items()]
    if isinstance(nest, tuple | list):
        items = [describe_nest(item) for item in nest]
        if hasattr(nest, "_fields"):
            return "record", items, type(nest)
        return "list" if isinstance(nest, list) else "tuple", items
    if type(nest) is slice:
        return "slice", [describe_nest(item) for item in (nest.start, nest.stop, nest.step)]
    return "value", nest


def restore_nest(description: tuple[Any, ...]) -> Any:
    kind, content, *record = description
    if kind == "value":
        return content
    if kind in ("array", "float"):
        return Ref(content, kind == "float")
    if kind == "dict":
        return {key: restore_nest(item) for key, item in content}
    items = [restore_nest(item) for item in content]
    if kind in ("record", "slice"):
        return (record[0] if record else slice)(*items)
    return {"list": list, "tuple": tuple}[kind](items)
