"""Applies the rules and overrides to a model: all that the templates lay out is decided here."""

from __future__ import annotations

from dataclasses import dataclass

from . import naming
from .backend import Backend, build_backend
from .classes import DescriptorClass, build_classes, is_destructor
from .errors import GeneratorError
from .model import Api, Enum, Function
from .overrides import Overrides
from .roles import Role, decide
from .statuses import ErrorClass, build_errors
from .wrappers import Wrapper, wrap


@dataclass
class EnumClass:
    enum: Enum
    name: str
    members: dict[str, str]  # C name -> Python name


@dataclass
class Bindings:
    api: Api
    overrides: Overrides
    enums: list[EnumClass]
    new_prefixes: dict[str, str]  # of the enums that had none recorded
    errors: list[ErrorClass]
    wrappers: list[Wrapper]
    written_out: dict[str, list[Function]]  # module -> the functions that its template spells out
    classes: list[DescriptorClass]
    backend: Backend
    fused_labels: dict[str, dict[str, str]]  # enum class -> C name of a label -> C type of its value
    data_types_since: dict[str, int]  # member of DataType -> the first cudnnGetVersion() that has it

    @property
    def modules(self) -> dict[str, list[Wrapper]]:
        """The wrappers of each header. Constructors stand with their classes instead."""
        modules: dict[str, list[Wrapper]] = {}
        for wrapper in self.wrappers:
            if all(argument.role != Role.NEW for argument in wrapper.arguments):
                modules.setdefault(f"_{wrapper.function.header}_api", []).append(wrapper)
        return modules

    @property
    def exports(self) -> dict[str, list[str]]:
        """The public names of each module."""
        classes = ["Descriptor", *(cls.name for cls in self.classes)]
        classes += [cls.create.name for cls in self.classes if cls.create]
        classes += [naming.snake(cls.destroy.name) for cls in self.classes if cls.destroy]
        exports = {
            "constants": [name.removeprefix("CUDNN_") for name in self.api.macros],
            "descriptors": classes,
            "enums": [enum.name for enum in self.enums],
            "errors": ["CudnnError", *(error.name for error in self.errors)],
            "structs": [naming.type_name(name) for name in self.api.structs],
            **{module: [w.name for w in wrappers] for module, wrappers in self.modules.items()},
            **{module: [naming.snake(f.name) for f in functions] for module, functions in self.written_out.items()},
        }
        return {module: sorted(names) for module, names in sorted(exports.items())}

    @property
    def warnings(self) -> list[str]:
        raw = [
            f"no rule decides {w.function.name}'s {a.name}, so it takes a raw address; settle it in functions.toml "
            f'[parameters] with "{w.function.name}.{a.name}" = {{ role = "device" }}, or another role'
            for w in self.wrappers
            for a in w.arguments
            if a.role == Role.RAW
        ]
        untyped = [
            f"{name} has no known owner or type, so only set_attribute and get_attribute reach it; settle it in "
            f'backend.toml [attributes] with {name.removeprefix("CUDNN_ATTR_")} = "INT64", or another type'
            for name in self.backend.untyped
        ]
        unused = [f"{t.source} {key} matches nothing" for t in self.overrides.tables for key in t.unused()]
        return raw + untyped + unused


def bind(api: Api, overrides: Overrides) -> Bindings:
    if api.version[0] != 9:
        raise GeneratorError(f"these are the headers of cuDNN {api.version_text}; only cuDNN 9 can be bound")
    enums, new_prefixes = [], {}
    for enum in api.enums.values():
        prefix = overrides.prefixes.get(enum.name)
        if prefix is None:
            prefix = new_prefixes[enum.name] = naming.new_prefix(enum)
        members = {member.name: naming.member_name(member.name, prefix) for member in enum.members}
        enums.append(EnumClass(enum, naming.type_name(enum.name), members))

    backend = build_backend(api, overrides)
    kinds = {kind.short for kind in backend.kinds}
    wrappers = []
    written_out: dict[str, list[Function]] = {}
    for function in api.functions.values():
        override = overrides.functions.get(function.name) or {}
        if "module" in override:
            written_out.setdefault(override["module"], []).append(function)
        elif not is_destructor(function):
            wrappers.append(wrap(function, decide(function, overrides.parameters), kinds, "needs_gpu" in override))

    fused_labels = {
        enum.name: {name: ctype for name in enum.members if (ctype := overrides.fused_labels.get(name))}
        for enum in enums
        if enum.name.endswith("ParamLabel")
    }
    classes = build_classes(api, wrappers, overrides.functions)
    errors = build_errors(api.enums["cudnnStatus_t"])
    since = {
        name: _version_number(release)
        for enum in enums
        if enum.name == "DataType"
        for name in enum.members.values()
        if (release := overrides.data_types.get(name))
    }
    return Bindings(
        api, overrides, enums, new_prefixes, errors, wrappers, written_out, classes, backend, fused_labels, since
    )


def _version_number(release: str) -> int:
    major, minor = release.split(".")
    return int(major) * 10000 + int(minor) * 100
