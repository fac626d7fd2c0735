"""The exception class of each status."""

from __future__ import annotations

from dataclasses import dataclass

from .model import Enum
from .naming import camel

CATEGORY = 1000  # a status belongs to the category whose value is its own rounded down to this


@dataclass(frozen=True)
class ErrorClass:
    name: str
    bases: str
    status: str


def build_errors(statuses: Enum) -> list[ErrorClass]:
    errors: dict[int, ErrorClass] = {}
    for member in sorted(statuses.members, key=lambda m: (m.value, m.deprecated)):
        if member.value == 0 or member.value in errors:
            continue
        status = member.name.removeprefix("CUDNN_STATUS_")
        category = errors.get(member.value // CATEGORY * CATEGORY)
        bases = category.name if category else "CudnnError"
        if status.endswith("ALLOCATION_FAILED"):
            bases += ", MemoryError"
        errors[member.value] = ErrorClass(camel(status.replace("_ERROR", "")) + "Error", bases, status)
    return list(errors.values())
