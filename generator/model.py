"""What the headers declare, in C's own terms and with no decision about Python."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Category = Literal["void", "char", "integer", "real", "enum", "opaque", "struct", "incomplete", "callback", "foreign"]


@dataclass(frozen=True)
class CType:
    """A named type behind `depth` pointers. An opaque type such as cudnnHandle_t has depth 0."""

    name: str
    category: Category
    depth: int = 0
    const: bool = False  # of what is pointed to
    is_array: bool = False  # written `name[]`, where C means a pointer
    size: int = 0  # of the named type, in bytes
    signed: bool = True

    @property
    def spelling(self) -> str:
        return f"{'const ' if self.const else ''}{self.name}{'*' * self.depth}"


@dataclass(frozen=True)
class Parameter:
    name: str
    type: CType


@dataclass(frozen=True)
class Function:
    name: str
    header: str  # "ops" for cudnn_ops.h
    result: CType
    parameters: tuple[Parameter, ...]
    deprecated: bool = False


@dataclass(frozen=True)
class Enumerator:
    name: str
    value: int
    deprecated: bool


@dataclass(frozen=True)
class Enum:
    name: str
    members: tuple[Enumerator, ...]
    deprecated: bool


@dataclass(frozen=True)
class Opaque:
    name: str
    tag: str | None  # the struct it points to; None for `void *`
    is_pointer: bool
    deprecated: bool


@dataclass(frozen=True)
class Field:
    name: str
    type: CType
    length: int | None


@dataclass(frozen=True)
class Struct:
    name: str
    fields: tuple[Field, ...]
    deprecated: bool
    shares_bytes: bool = False  # a union, or a struct with bit fields


@dataclass(frozen=True)
class Api:
    """Everything, in the order of declaration."""

    functions: dict[str, Function]
    enums: dict[str, Enum]
    opaques: dict[str, Opaque]
    structs: dict[str, Struct]
    callbacks: dict[str, Function]
    macros: dict[str, int | float]

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(int(self.macros[f"CUDNN_{part}"]) for part in ("MAJOR", "MINOR", "PATCHLEVEL"))

    @property
    def version_text(self) -> str:
        return ".".join(map(str, self.version))
