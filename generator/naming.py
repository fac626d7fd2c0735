"""C names to Python names."""

from __future__ import annotations

import keyword
import os
import re
from collections.abc import Iterable

from .model import Enum

# Runs of letters that the rules of `snake` would split badly.
_WORDS = {"Im2Col": "Im2col", "B2B": "B2b", "dXdMeans": "dxDmeans"}
# Cython's own keywords, and the names that the body of a wrapper relies on.
_RESERVED = {"cdef", "cimport", "cpdef", "ctypedef", "include", "sizeof", "NULL", "DEF", "IF", "ELIF", "ELSE"}
_RESERVED |= {"capi", "descriptors", "driver", "enums", "marshal", "results", "spare", "structs", "self"}


def attribute_name(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def identifier(name: str) -> str:
    """A name that is safe as a variable in the generated Cython."""
    return f"{name}_" if name in _RESERVED else attribute_name(name)


def snake(name: str) -> str:
    """cudnnSetTensor4dDescriptor -> set_tensor_4d_descriptor"""
    name = re.sub(r"^cudnn_?(?=.)", "", name)
    for written, regular in _WORDS.items():
        name = name.replace(written, regular)
    boundary = r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=[a-z])(?=\dd(?![a-z]))"
    return identifier(re.sub(boundary, "_", name).lower())


def camel(constant: str) -> str:
    """BAD_PARAM -> BadParam"""
    return "".join(word.capitalize() for word in constant.split("_"))


def type_name(name: str) -> str:
    """cudnnDataType_t -> DataType"""
    name = name.removeprefix("cudnn").removesuffix("_t")
    return name[:1].upper() + name[1:]


def shared_words(names: Iterable[str]) -> str:
    """The longest prefix of whole words, with its last underscore, that leaves something of each name."""
    common = os.path.commonprefix(list(names))  # noqa: RUF071 - these are not paths
    return common[: common.rfind("_") + 1]


def new_prefix(enum: Enum) -> str:
    """The prefix to drop from the members of an enum that has none recorded."""
    names = [member.name for member in enum.members]
    if len(names) == 1:  # its siblings to come will most likely share the words of the type's name
        names.append(f"CUDNN_{snake(type_name(enum.name)).upper()}_")
    return shared_words(names)


def member_name(name: str, prefix: str) -> str:
    """CUDNN_DATA_HALF -> HALF. A member that lacks the prefix drops the words it shares with it."""
    prefix = shared_words([name, prefix])
    short = name.removeprefix(prefix)
    if short[:1].isdigit() and prefix == "CUDNN_" and "_" in short:  # no word to give back: INDICES_32BIT
        short = "_".join(reversed(short.split("_", 1)))
    elif short[:1].isdigit() and prefix:
        short = f"{prefix.split('_')[-2]}_{short}"
    return attribute_name(short)
