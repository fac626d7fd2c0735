"""Decides what each parameter of a function is for: general rules on type and name, then the overrides."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields, replace
from enum import StrEnum

from .errors import GeneratorError
from .model import CType, Function, Parameter
from .overrides import Table

TENSORS = ("cudnnTensorDescriptor_t", "cudnnFilterDescriptor_t")
RANKS = "^nbDims|^arrayLength"  # the parameters that count dimensions


class Role(StrEnum):
    VALUE = "value"  # a number or an enum
    DESCRIPTOR = "descriptor"
    STREAM = "stream"
    ADDRESS = "address"  # an object of CUDA's that Python knows by its address alone
    DEVICE = "device"
    SCALE = "scale"  # alpha or beta
    ELEMENT = "element"  # one host value of a tensor's type
    ARRAY = "array"
    STRUCT = "struct"
    TEXT = "text"
    LENGTH = "length"  # of input arrays: inferred
    CAPACITY = "capacity"  # of output arrays: chosen by the wrapper
    COUNT = "count"  # of the elements written to an output array
    NULL = "null"
    NEW = "new"
    VALUE_OUT = "value out"
    DESCRIPTOR_OUT = "descriptor out"
    ADDRESS_OUT = "address out"
    ELEMENT_OUT = "element out"
    ARRAY_OUT = "array out"
    STRUCTS_OUT = "structs out"
    TEXT_OUT = "text out"
    RAW = "raw"  # a pointer that no rule decides


@dataclass(frozen=True)
class Argument:
    """A parameter and its role. The other fields are explained in data/functions.toml."""

    name: str
    type: CType
    role: Role
    length: str = ""
    count: str = ""
    value: str = ""
    typed_by: str = ""
    extent: str = ""
    optional: bool = False
    kept: bool = False
    noted: bool = False


def decide(function: Function, overrides: Table) -> list[Argument]:
    arguments = []
    for index, parameter in enumerate(function.parameters):
        key = f"{function.name}.{parameter.name}"
        arguments.append(_overridden(_by_rule(function, index), overrides.get(key), f"{overrides.source} {key}"))
    return _with_sizes_inferred(function, arguments)


def _overridden(argument: Argument, override: dict[str, str | bool] | None, source: str) -> Argument:
    if not override:
        return argument
    unknown = override.keys() - {field.name for field in fields(Argument)[2:]}
    if unknown:
        raise GeneratorError(f"{source}: unknown setting {sorted(unknown)[0]!r}")
    if override.get("role", Role.RAW) not in tuple(Role):
        raise GeneratorError(f"{source}: the role is none of {', '.join(Role)}")
    changed = replace(argument, **override)  # type: ignore[arg-type]
    return replace(changed, role=Role(changed.role))


def _by_rule(function: Function, index: int) -> Argument:
    parameter = function.parameters[index]
    name, ctype = parameter.name, parameter.type
    before = function.parameters[:index]

    def role(role: Role, **details: str) -> Argument:
        return replace(Argument(name, ctype, role), **details)  # type: ignore[arg-type]

    if ctype.depth == 0:
        if ctype.category == "foreign":
            return role(Role.STREAM if ctype.name == "cudaStream_t" else Role.ADDRESS)
        by_value = {"opaque": Role.DESCRIPTOR, "callback": Role.RAW, "struct": Role.STRUCT}
        return role(by_value.get(ctype.category, Role.VALUE))
    if ctype.depth > 1:
        return role(Role.ADDRESS_OUT if ctype.spelling == "void**" else Role.RAW)

    takes_stream = any(p.type.spelling == "cudaStream_t" for p in function.parameters)
    takes_handle = any(p.type.spelling == "cudnnHandle_t" for p in function.parameters)
    is_output = not ctype.const and not ctype.is_array
    if ctype.category == "void":
        tensor = next((p.name for p in function.parameters if p.type.spelling in TENSORS), "")
        if ctype.const and re.match("alpha|beta", name) and tensor:
            return role(Role.SCALE, typed_by=tensor)
        if takes_stream or takes_handle:
            return role(Role.DEVICE, extent=_extent(function, index))
    elif ctype.category == "opaque" and is_output:
        return role(Role.NEW if "Create" in function.name else Role.DESCRIPTOR_OUT)
    elif ctype.category == "foreign" and is_output:
        return role(Role.ADDRESS_OUT)
    elif ctype.category == "char":
        if ctype.const:
            return role(Role.TEXT)
        if size := _last(function.parameters[index + 1 : index + 2], "(?i)size"):
            return role(Role.TEXT_OUT, length=size)
    elif ctype.category == "struct":
        if ctype.const:
            return role(Role.STRUCT)
        if (capacity := _last(before, "^requested")) and (count := _last(before, "^returned", depth=1)):
            return role(Role.STRUCTS_OUT, length=capacity, count=count)
    elif ctype.category in ("integer", "real", "enum"):
        # A function that takes a bare stream only launches kernels, so all its arrays are on the device.
        if takes_stream or re.match("dev[A-Z]", name):
            return role(Role.DEVICE)
        if is_output:
            return role(Role.VALUE_OUT if _is_one_result(function, index) else Role.RAW)
        if ctype.category != "real" and (length := _last(before, f"{RANKS}|ArraySize$|Requested$")):
            if ctype.const:
                return role(Role.ARRAY, length=length)
            count = _last(function.parameters, f"^{length.removesuffix('Requested')}$", depth=1)
            return role(Role.ARRAY_OUT, length=length, count=count)
    return role(Role.RAW)


def _is_one_result(function: Function, index: int) -> bool:
    """C writes an array like one value, and cuDNN would fill it past the end of the wrapper's variable."""
    name = function.parameters[index].name
    is_plural = re.search("(?<!Byte)(?<![su])s$|Array$|List$|[a-z]A$", name)
    if is_plural and _last(function.parameters, "(?i)^n$|^n[bu]|count|length|size|capacity|requested"):
        return False
    return bool(re.search("Get|Query", function.name) or re.search("Size(InBytes)?$", name))


def _last(parameters: tuple[Parameter, ...], pattern: str, depth: int = 0) -> str:
    """The name of the last integer parameter that matches, or ''."""
    integers = (p for p in reversed(parameters) if p.type.category == "integer" and p.type.depth == depth)
    return next((p.name for p in integers if re.search(pattern, p.name)), "")


def _extent(function: Function, index: int) -> str:
    """The parameter that says how large a device buffer is: its size, or else the tensor descriptor it follows."""

    def stem(name: str) -> str:
        return re.sub("^d|s?(size(inbytes)?)?$", "", name.lower())

    own = stem(function.parameters[index].name)
    for other in function.parameters:
        if other.type.spelling == "size_t" and stem(other.name) == own:
            return other.name
    for other in reversed(function.parameters[:index]):
        if other.type.spelling in TENSORS:
            return other.name
        if other.type.category not in ("void", "real"):
            break
    return ""


def _with_sizes_inferred(function: Function, arguments: list[Argument]) -> list[Argument]:
    """Hides the parameters that only say how long a host array is."""
    by_name = {argument.name: argument for argument in arguments}
    for array in arguments:
        size = by_name.get(array.length)
        if array.count:
            if array.count not in by_name:
                raise GeneratorError(f"an override of {function.name} names {array.count!r}, not a parameter of it")
            by_name[array.count] = replace(by_name[array.count], role=Role.COUNT)
        if size is None:
            continue
        if array.role == Role.ARRAY:
            by_name[size.name] = replace(size, role=Role.LENGTH)
        elif array.role == Role.TEXT_OUT:
            by_name[size.name] = replace(size, role=Role.CAPACITY, value=size.value or "4096")
        elif array.role == Role.ARRAY_OUT and (array.count or size.value):
            by_name[size.name] = replace(size, role=Role.CAPACITY, value=size.value or "capi.CUDNN_DIM_MAX")
    return list(by_name.values())
