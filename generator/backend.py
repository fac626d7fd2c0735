"""The backend's descriptor kinds, and the owner and type of each attribute."""

from __future__ import annotations

from dataclasses import dataclass, field

from .model import Api
from .naming import attribute_name, camel, type_name
from .overrides import Overrides

# Types of the overrides that cuDNN passes as CUDNN_TYPE_VOID_PTR, by what the pointer leads to.
POINTERS = ("DEVICE_POINTER", "HOST_VALUE", "SHAPES")
_ANNOTATIONS = {
    "BOOLEAN": "bool",
    "CHAR": "str",
    "DOUBLE": "float",
    "FLOAT": "float",
    "FRACTION": "Fraction",
    "HANDLE": "descriptors.Handle",
    "INT32": "int",
    "INT64": "int",
    "DEVICE_POINTER": "_types.DevicePointer",
    "HOST_VALUE": "_types.HostValue",
    "SHAPES": "Sequence[Sequence[int]]",
}


@dataclass
class Attribute:
    c_name: str
    value: int
    name: str
    types: list[str]  # short names of cudnnBackendAttributeType_t, or POINTERS; the first that fits is used
    many: bool
    kinds: list[Kind]  # of the descriptors that it takes
    read_only: bool
    is_question: bool
    annotation: str = ""

    @property
    def set_last(self) -> bool:
        """cuDNN reads these at once, using the descriptor's other attributes."""
        return bool({"CHAR", "HOST_VALUE"} & set(self.types))


@dataclass
class Kind:
    c_name: str
    value: int
    short: str  # OPERATIONGRAPH
    name: str  # OperationGraph
    prefixes: list[str]
    requires: list[str]  # attributes without which finalizing crashes; "a|b" is met by either
    axis: list[str]
    modes: dict[str, str]
    precision: str
    attributes: list[Attribute] = field(default_factory=list, repr=False)

    @property
    def is_operation(self) -> bool:
        return self.short.startswith("OPERATION_")

    @property
    def required_values(self) -> tuple[tuple[int, ...], ...]:
        groups = (tuple(a.value for a in self.attributes if a.name in group.split("|")) for group in self.requires)
        return tuple(filter(None, groups))

    @property
    def axis_values(self) -> tuple[int, ...]:
        return tuple(a.value for name in self.axis for a in self.attributes if a.name == name)


@dataclass
class Backend:
    kinds: list[Kind]
    enum_types: dict[str, str]  # short name of an attribute type -> its enum class
    untyped: list[str]  # a warning for each attribute that is left to set_attribute and get_attribute

    @property
    def attributes(self) -> list[Attribute]:
        return [attribute for kind in self.kinds for attribute in kind.attributes]


def build_backend(api: Api, overrides: Overrides) -> Backend:
    kinds = []
    for member in api.enums["cudnnBackendDescriptorType_t"].members:
        short = member.name.removeprefix("CUDNN_BACKEND_").removesuffix("_DESCRIPTOR")
        override = overrides.kinds.get(short) or {}
        name, prefixes = override.get("name", camel(short)), [short, *override.get("prefixes", ())]
        checks = override.get("requires", []), override.get("axis", []), override.get("modes", {})
        kinds.append(Kind(member.name, member.value, short, name, prefixes, *checks, override.get("precision", "")))
    backend = Backend(kinds, _enum_types(api, overrides), [])
    # Of two names for one attribute, the deprecated one gets no property.
    members = sorted(api.enums["cudnnBackendAttributeName_t"].members, key=lambda member: not member.deprecated)
    for member in sorted({member.value: member for member in members}.values(), key=lambda member: member.value):
        short = member.name.removeprefix("CUDNN_ATTR_")
        matches = [(prefix, kind) for kind in kinds for prefix in kind.prefixes if short.startswith(f"{prefix}_")]
        prefix, owner = max(matches, key=lambda match: len(match[0]), default=("", None))
        written = overrides.attributes.get(short) or _type_by_rule(short)
        name = attribute_name(short.removeprefix(f"{prefix}_").lower())
        attribute = _attribute(member.name, member.value, name, written, backend) if written else None
        if owner and attribute:
            owner.attributes.append(attribute)
            continue
        if owner is None:
            cause, line = "no known owner", f'[kinds] with KIND = {{ prefixes = ["{short.rpartition("_")[0]}"] }}'
        else:
            cause = f"the type {written!r}, which these headers lack" if written else "no known type"
            line = f'[attributes] with {short} = "INT64", or another type'
        backend.untyped.append(
            f"{member.name} has {cause}, so only set_attribute and get_attribute reach it; "
            f"settle it in backend.toml {line}"
        )
    return backend


def _enum_types(api: Api, overrides: Overrides) -> dict[str, str]:
    by_letters = {type_name(name).removeprefix("Backend").upper(): name for name in api.enums if "Backend" not in name}
    by_letters |= {type_name(name).removeprefix("Backend").upper(): name for name in api.enums if "Backend" in name}
    found = {}
    for member in api.enums["cudnnBackendAttributeType_t"].members:
        short = member.name.removeprefix("CUDNN_TYPE_")
        if enum := overrides.attribute_types.get(short) or by_letters.get(short.replace("_", "")):
            found[short] = type_name(enum)
    return found


def _type_by_rule(short: str) -> str | None:
    if short.endswith(("_MATH_PREC", "_COMP_TYPE")):
        return "DATA_TYPE"
    if short.startswith("OPERATION_") and short.endswith(("DESC", "DESCS")):
        return "Tensor[]" if short.endswith("S") else "Tensor"
    return None


def _attribute(c_name: str, value: int, name: str, written: str, backend: Backend) -> Attribute | None:
    """`written` is as in backend.toml: `read INT64 | Tensor[]`. None if it names a type that is not there."""
    read_only, many = written.startswith("read "), written.endswith("[]")
    attribute = Attribute(c_name, value, name, [], many, [], read_only, written.startswith("ask "))
    classes = {kind.name: [kind] for kind in backend.kinds}
    classes["Operation"] = [kind for kind in backend.kinds if kind.is_operation]
    annotations = []
    for word in written.removeprefix("read ").removeprefix("ask ").removesuffix("[]").split(" | "):
        if word in classes:
            attribute.kinds = classes[word]
            annotations.append(word)
        elif word in backend.enum_types:
            annotations.append(f"enums.{backend.enum_types[word]}")
        elif word in _ANNOTATIONS:
            annotations.append(_ANNOTATIONS[word])
        else:
            return None
        attribute.types.append("BACKEND_DESCRIPTOR" if word in classes else word)
    if {"FLOAT", "DOUBLE"} <= set(attribute.types):  # the type of a NumPy scalar chooses between them
        annotations.append(_ANNOTATIONS["HOST_VALUE"])
    attribute.annotation = " | ".join(dict.fromkeys(annotations))
    if many:
        attribute.annotation = f"Sequence[{attribute.annotation}]"
    return attribute
