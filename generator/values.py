"""The Cython expressions that carry one value between Python and C, and its annotation."""

from __future__ import annotations

from .model import CType
from .naming import type_name


def label(text: str) -> str:
    """A C string that names an argument in error messages."""
    return f'"{text}"'


def c_type(ctype: CType, depth: int | None = None) -> str:
    """The type as a module that cimports capi writes it, with `depth` pointers if that is given."""
    builtin = ctype.category in ("void", "char", "real", "integer") and (
        ctype.name == "size_t" or "_t" not in ctype.name
    )
    stars = "*" * (ctype.depth if depth is None else depth)
    return f"{'' if builtin else 'capi.'}{ctype.name}{stars}"


def enum_class(ctype: CType) -> str:
    return f"enums.{type_name(ctype.name)}"


def element_format(ctype: CType) -> str:
    """The arguments that tell marshal how an array's elements are stored."""
    return f"{ctype.size}, {ctype.signed}, {enum_class(ctype) if ctype.category == 'enum' else None}"


def to_c(ctype: CType, source: str, where: str) -> str:
    """Converts a Python number or enum, with a check of its type and range."""
    if ctype.category == "enum":
        return f"<{c_type(ctype, 0)}>marshal.enum_value({source}, {enum_class(ctype)}, {label(where)})"
    if ctype.category == "real":
        return f"marshal.real({source}, {ctype.size}, {label(where)})"
    convert = "signed_integer" if ctype.signed else "unsigned_integer"
    return f"marshal.{convert}({source}, {ctype.size}, {label(where)})"


def to_python(ctype: CType, source: str) -> str:
    if ctype.category == "enum":
        return f"marshal.enum_member({source}, {enum_class(ctype)})"
    if ctype.category == "char":
        return f"marshal.text({source})"
    if ctype.category in ("opaque", "foreign", "void"):
        return f"<size_t>{source}"
    return source


def annotation(ctype: CType) -> str:
    if ctype.category == "enum":
        return enum_class(ctype)
    return {"real": "float", "char": "str"}.get(ctype.category, "int")
