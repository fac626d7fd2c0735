"""Reads cudnn.h with libclang into the model."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from clang import cindex
from clang.cindex import CursorKind, TypeKind

from . import macros
from .errors import GeneratorError
from .headers import MAIN, Headers
from .model import Api, Category, CType, Enum, Enumerator, Field, Function, Opaque, Parameter, Struct

SHIM = Path(__file__).parent / "shim"
VIRTUAL = "/cudnn-cy-headers"  # the folder in which libclang sees the texts that it is given
FOREIGN_POINTERS = ("cudaStream_t", "cudaGraph_t")

# A compiler only warns of these, and goes on with something lost or retyped.
SIGNS_OF_DAMAGE = ("implicit-int", "invalid-pp-token", "missing-declarations", "null-character", "visibility")

_SIGNED = (TypeKind.SCHAR, TypeKind.SHORT, TypeKind.INT, TypeKind.LONG, TypeKind.LONGLONG)
_UNSIGNED = (TypeKind.BOOL, TypeKind.UCHAR, TypeKind.USHORT, TypeKind.UINT, TypeKind.ULONG, TypeKind.ULONGLONG)
_ARRAYS = (TypeKind.INCOMPLETEARRAY, TypeKind.CONSTANTARRAY)


def parse(headers: Headers) -> Api:
    """The API that cudnn.h declares."""
    try:
        api = _declarations(_translate(headers))
    except GeneratorError as error:
        paths = {f"{VIRTUAL}/{name}": str(header.path) for name, header in headers.files.items()}
        raise GeneratorError(
            re.sub(rf"{VIRTUAL}/\w+\.h", lambda name: paths.get(name[0], name[0]), str(error))
        ) from None
    parts = [api.macros.get(f"CUDNN_{part}") for part in ("MAJOR", "MINOR", "PATCHLEVEL")]
    if None in parts or "cudnnStatus_t" not in api.enums:
        raise GeneratorError(
            f"{headers.files[MAIN].path} does not declare cuDNN: it has no version or no cudnnStatus_t"
        )
    return api


def _declarations(unit: Any) -> Api:
    api = Api({}, {}, {}, {}, {}, {})
    definitions, enumerators = [], []
    for cursor in unit.cursor.get_children():
        name = cursor.spelling
        if cursor.kind == CursorKind.MACRO_DEFINITION and name.startswith("CUDNN_") and cursor.location.file:  # not -D
            definitions.append(cursor)
        elif cursor.kind == CursorKind.FUNCTION_DECL:
            if cursor.type.kind == TypeKind.FUNCTIONPROTO and cursor.type.is_function_variadic():
                raise GeneratorError(f"{_place(cursor)}: {name} takes any number of arguments, which cannot be bound")
            api.functions[name] = _function(cursor, cursor.result_type)
        elif cursor.kind == CursorKind.TYPEDEF_DECL and name not in FOREIGN_POINTERS:
            _add_type(api, cursor)
        elif cursor.kind == CursorKind.VAR_DECL and cursor.storage_class == cindex.StorageClass.NONE:
            raise GeneratorError(f"{_place(cursor)}: {name} is defined as a variable, which no header does")
        elif cursor.kind == CursorKind.ENUM_DECL:
            enumerators += [child for child in cursor.get_children() if child.kind == CursorKind.ENUM_CONSTANT_DECL]
    known: dict[str, macros.Number] = {m.name: m.value for enum in api.enums.values() for m in enum.members}
    for cursor in enumerators:
        if cursor.spelling not in known:
            raise GeneratorError(f"{_place(cursor)}: the enum of {cursor.spelling} has no typedef to name it")
    for cursor in definitions:
        value = macros.evaluate([token.spelling for token in cursor.get_tokens()][1:], known)
        if value is not None:
            known[cursor.spelling] = api.macros[cursor.spelling] = value
    return api


def _translate(headers: Headers) -> Any:
    """libclang gets texts and no paths, so that neither a file's name nor its neighbours can matter."""
    texts = {path.name: path.read_text(encoding="utf-8") for path in SHIM.glob("*.h")}
    texts |= {name: header.text for name, header in headers.files.items()}
    arguments = ["-xc", "-std=c11", "-nostdinc", f"-I{VIRTUAL}", "-DCUDNN_WARN_DEPRECATED"]
    arguments += [f"-Werror={warning}" for warning in SIGNS_OF_DAMAGE]
    unit = cindex.Index.create().parse(
        f"{VIRTUAL}/{MAIN}",
        [*arguments, "-Wno-deprecated-declarations"],
        unsaved_files=[(f"{VIRTUAL}/{name}", text.encode()) for name, text in texts.items()],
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
        header=re.sub(r"^cudnn_|_v\d+$", "", Path(cursor.location.file.name).stem),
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
            fields = list(canonical.get_fields())
            is_union = canonical.get_declaration().kind == CursorKind.UNION_DECL
            shares_bytes = is_union or any(field.is_bitfield() for field in fields)
            api.structs[name] = Struct(name, tuple(map(_field, fields)), deprecated, shares_bytes)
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
    name = re.sub(r" at .*(?=\))", "", written.spelling.removeprefix("const "))  # an unnamed type tells its line
    category = _category(name, canonical, cursor)
    if canonical.kind == TypeKind.BOOL:  # Cython's bint is as wide as an int
        name = "uint8_t"
    elif category in ("integer", "real") and name.startswith("cudnn"):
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
