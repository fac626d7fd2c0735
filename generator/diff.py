"""What changed between two releases, by C name, and which of it would break a caller in C, Cython or Python."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from .model import Api, CType, Field, Function, Opaque, Struct
from .naming import snake

ATTRIBUTES = "cudnnBackendAttributeName_t"
_VERSION_MACRO = re.compile(r"CUDNN_(VERSION|PATCHLEVEL|(\w+_)?(MAJOR|MINOR|PATCH))")
# Names for how many there are, or for the newest that is known. They are meant to grow.
_SENTINEL = re.compile(r"\w+_COUNTS?|CUDNN_MAX_\w+")

Difference = tuple[str, bool]  # in words, and whether it breaks callers


@dataclass(frozen=True)
class Change:
    kind: str
    name: str
    change: Literal["added", "removed", "deprecated", "changed"]
    breaking: bool = False
    detail: str = ""


class _Number(NamedTuple):
    """An enumerator or a macro."""

    name: str
    value: int | float
    enum: str = ""
    deprecated: bool = False


def compare(old: Api, new: Api) -> list[Change]:
    return [
        *_compare("function", old.functions, new.functions, _functions),
        *_compare("enum", old.enums, new.enums, lambda old, new: iter(())),
        *_compare("enum value", _enumerators(old, False), _enumerators(new, False), _numbers),
        *_compare("attribute", _enumerators(old, True), _enumerators(new, True), _numbers),
        *_compare("struct", old.structs, new.structs, _structs),
        *_compare("opaque type", old.opaques, new.opaques, _opaques),
        *_compare("callback", old.callbacks, new.callbacks, _functions),
        *_compare("macro", _macros(old), _macros(new), _numbers),
    ]


def as_json(old: Api, new: Api, changes: list[Change]) -> str:
    report = {"old": old.version_text, "new": new.version_text, "breaking": sum(c.breaking for c in changes)}
    return json.dumps({**report, "changes": list(map(asdict, changes))}, indent=2)


def as_text(old: Api, new: Api, changes: list[Change]) -> str:
    lines = []
    for kind in dict.fromkeys(change.kind for change in changes):
        lines.append(f"{kind.capitalize()}s")
        for c in changes:
            if c.kind == kind:
                lines.append(f"{'!' if c.breaking else ' '} {c.change:<11}{c.name}{': ' if c.detail else ''}{c.detail}")
        lines.append("")
    count, breaking = len(changes), sum(change.breaking for change in changes)
    total = f"{count} change{'s' * (count > 1)}; {breaking or 'none'} would break callers{' (!)' * bool(breaking)}"
    return "\n".join([*lines, f"cuDNN {old.version_text} to {new.version_text}: {total if count else 'no changes'}"])


def _compare(
    kind: str, old: Mapping[str, Any], new: Mapping[str, Any], differences: Callable[[Any, Any], Iterator[Difference]]
) -> list[Change]:
    changes = []
    for name in sorted(old.keys() | new.keys()):
        if name not in new:
            changes.append(Change(kind, name, "removed", True, _summary(old[name])))
        elif name not in old:
            changes.append(Change(kind, name, "added", False, _summary(new[name])))
        else:
            found = list(differences(old[name], new[name]))
            if old[name].deprecated and not new[name].deprecated:
                found.append(("no longer deprecated", False))
            if found:
                words, breaks = zip(*found, strict=True)
                changes.append(Change(kind, name, "changed", any(breaks), "; ".join(words)))
            if new[name].deprecated and not old[name].deprecated:
                changes.append(Change(kind, name, "deprecated"))
    return sorted(changes, key=lambda change: ("removed", "changed", "deprecated", "added").index(change.change))


def _summary(thing: object) -> str:
    if not isinstance(thing, _Number):
        return ""
    return f"{thing.value}" + (f" in {thing.enum}" if thing.enum not in ("", ATTRIBUTES) else "")


def _enumerators(api: Api, of_attributes: bool) -> dict[str, _Number]:
    return {
        member.name: _Number(member.name, member.value, enum.name, member.deprecated)
        for enum in api.enums.values()
        if (enum.name == ATTRIBUTES) == of_attributes
        for member in enum.members
    }


def _macros(api: Api) -> dict[str, _Number]:
    return {name: _Number(name, value) for name, value in api.macros.items() if not _VERSION_MACRO.fullmatch(name)}


def _numbers(old: _Number, new: _Number) -> Iterator[Difference]:
    if old.value != new.value:
        yield f"{old.value} -> {new.value}", not _SENTINEL.fullmatch(new.name)
    if old.enum != new.enum:
        yield f"moved from {old.enum} to {new.enum}", True


def _functions(old: Function, new: Function) -> Iterator[Difference]:
    if old.result.spelling != new.result.spelling:
        yield f"result {old.result.spelling} -> {new.result.spelling}", True
    before, after = ([parameter.name for parameter in function.parameters] for function in (old, new))
    if len(before) != len(after):
        for verb, function, others in (("loses", old, after), ("gains", new, before)):
            yield from (
                (f"{verb} {p.type.spelling} {p.name}", True) for p in function.parameters if p.name not in others
            )
        return
    for was, now in zip(old.parameters, new.parameters, strict=True):
        if was.name != now.name:  # a parameter's name is a keyword in Python
            yield f"parameter {was.name} -> {now.name}", snake(was.name) != snake(now.name)
        if was.type.spelling != now.type.spelling:
            yield f"{now.name}: {was.type.spelling} -> {now.type.spelling}", not _only_gains_const(was.type, now.type)


def _only_gains_const(old: CType, new: CType) -> bool:
    """Python passes the same argument for device memory or text. Other pointers would turn from results to inputs."""
    return old.depth == 1 and old.category in ("void", "char") and new.spelling == f"const {old.spelling}"


def _structs(old: Struct, new: Struct) -> Iterator[Difference]:
    def declaration(field: Field) -> str:
        return f"{field.type.spelling} {field.name}" + (f"[{field.length}]" if field.length else "")

    before, after = (list(map(declaration, struct.fields)) for struct in (old, new))
    yield from ((f"loses {field}", True) for field in before if field not in after)
    yield from ((f"gains {field}", True) for field in after if field not in before)
    if before != after and sorted(before) == sorted(after):
        yield "its fields are in another order", True


def _opaques(old: Opaque, new: Opaque) -> Iterator[Difference]:
    if old.is_pointer != new.is_pointer:
        yield "now a pointer" if new.is_pointer else "no longer a pointer", True
