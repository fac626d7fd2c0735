"""Reads cudnn.h with libclang into the model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from clang import cindex
from clang.cindex import CursorKind, TypeKind

from . import macros
from .errors import GeneratorError
from .model import Api, Category, CType, Enum, Enumerator, Field, Function, Opaque, Parameter, Struct

SHIM = Path(__file__).parent / "shim"
FOREIGN_POINTERS = ("cudaStream_t", "cudaGraph_t")

_SIGNED = (TypeKind.SCHAR, TypeKind.SHORT, TypeKind.INT, TypeKind.LONG, TypeKind.LONGLONG)
_UNSIGNED = (TypeKind.UCHAR, TypeKind.USHORT, TypeKind.UINT, TypeKind.ULONG, TypeKind.ULONGLONG)
_ARRAYS = (TypeKind.INCOMPLETEARRAY, TypeKind.CONSTANTARRAY)


def parse(folder: Path) -> Api:
    """The API that `folder`/cudnn.h declares."""
    api = Api({}, {}, {}, {}, {}, {})
    definitions = []
    for cursor in _translate(folder).cursor.get_children():
        name = cursor.spelling
        if cursor.kind == CursorKind.MACRO_DEFINITION and name.startswith("CUDNN_"):
            definitions.append(cursor)
        elif cursor.kind == CursorKind.FUNCTION_DECL:
            api.functions[name] = _function(cursor, cursor.result_type)
        elif cursor.kind == CursorKind.TYPEDEF_DECL and name not in FOREIGN_POINTERS:
            _add_type(api, cursor)
    known: dict[str, macros.Number] = {m.name: m.value for enum in api.enums.values() for m in enum.members}
    for cursor in definitions:
        value = macros.evaluate([token.spelling for token in cursor.get_tokens()][1:], known)
        if value is not None:
            known[cursor.spelling] = api.macros[cursor.spelling] = value
    if "CUDNN_PATCHLEVEL" not in api.macros or "cudnnStatus_t" not in api.enums:
        raise GeneratorError(f"{folder / 'cudnn.h'} does not declare cuDNN: it has no version or no cudnnStatus_t")
    return api


def _translate(folder: Path) -> Any:
    arguments = ["-xc", "-std=c11", "-nostdinc", f"-I{folder}", f"-I{SHIM}", "-DCUDNN_WARN_DEPRECATED"]
    unit = cindex.Index.create().parse(
        str(folder / "cudnn.h"),
        [*arguments, "-Wno-deprecated-declarations"],
        options=cindex.TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD,
    )
    # After an error libclang goes on and turns unknown types into int, so the result would look complete.
    for diagnostic in unit.diagnostics:
        if diagnostic.severity >= cindex.Diagnostic.Error:
            raise GeneratorError(f"{_place(diagnostic)}: {diagnostic.spelling}")
    return unit


def _place(thing: Any) -> str:
    return f"{thing.location.file}:{thing.location.line}"


def _deprecated(cursor: Any) -> bool:
    return bool(cursor.availability == cindex.AvailabilityKind.DEPRECATED)


def _function(cursor: Any, result: Any) -> Function:
    declared = [child for child in cursor.get_children() if child.kind == CursorKind.PARM_DECL]
    return Function(
        name=cursor.spelling,
        header=Path(cursor.location.file.name).stem.removeprefix("cudnn_").removesuffix("_v9"),
        result=_type(result, cursor),
        parameters=tuple(Parameter(p.spelling or f"arg{i}", _type(p.type, p)) for i, p in enumerate(declared)),
        deprecated=_deprecated(cursor),
    )


def _add_type(api: Api, cursor: Any) -> None:
    name, deprecated = cursor.spelling, _deprecated(cursor)
    canonical = cursor.underlying_typedef_type.get_canonical()
    match _category(name, canonical, cursor):
        case "enum":
            members = tuple(
                Enumerator(child.spelling, child.enum_value, _deprecated(child))
                for child in canonical.get_declaration().get_children()
                if child.kind == CursorKind.ENUM_CONSTANT_DECL
            )
            api.enums[name] = Enum(name, members, deprecated)
        case "struct":
            api.structs[name] = Struct(name, tuple(map(_field, canonical.get_fields())), deprecated)
        case "incomplete":
            api.opaques[name] = Opaque(name, canonical.get_declaration().spelling, False, deprecated)
        case "opaque":
            api.opaques[name] = Opaque(
                name, canonical.get_pointee().get_declaration().spelling or None, True, deprecated
            )
        case "callback":
            api.callbacks[name] = _function(cursor, canonical.get_pointee().get_result())


def _field(cursor: Any) -> Field:
    if cursor.type.kind == TypeKind.CONSTANTARRAY:
        return Field(cursor.spelling, _type(cursor.type.element_type, cursor), cursor.type.element_count)
    return Field(cursor.spelling, _type(cursor.type, cursor), None)


def _type(written: Any, cursor: Any) -> CType:
    if written.kind == TypeKind.POINTER or written.kind in _ARRAYS:
        is_array = written.kind in _ARRAYS
        inner = written.element_type if is_array else written.get_pointee()
        element = _type(inner, cursor)
        const = element.const if element.depth else written.spelling.startswith("const ")
        return replace(element, depth=element.depth + 1, const=const, is_array=is_array)
    canonical = written.get_canonical()
    name = written.spelling.removeprefix("const ")
    category = _category(name, canonical, cursor)
    if category in ("integer", "real") and name.startswith("cudnn"):
        name = canonical.spelling.removeprefix("const ")
    return CType(name, category, size=max(canonical.get_size(), 0), signed=canonical.kind not in _UNSIGNED)


def _category(name: str, canonical: Any, cursor: Any) -> Category:
    kind = canonical.kind
    if name in FOREIGN_POINTERS:
        return "foreign"
    if kind in _SIGNED or kind in _UNSIGNED:
        return "integer"
    if kind in (TypeKind.FLOAT, TypeKind.DOUBLE):
        return "real"
    if kind in (TypeKind.CHAR_S, TypeKind.CHAR_U):
        return "char"
    if kind == TypeKind.VOID:
        return "void"
    if kind == TypeKind.ENUM:
        return "enum"
    if kind == TypeKind.RECORD:
        return "struct" if canonical.get_size() > 0 else "incomplete"
    if kind == TypeKind.POINTER:
        return "callback" if canonical.get_pointee().kind == TypeKind.FUNCTIONPROTO else "opaque"
    raise GeneratorError(f"{_place(cursor)}: the type {name} is of a kind that the generator cannot bind")
