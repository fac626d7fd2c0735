"""Applies the rules and overrides to a model: all that the templates lay out is decided here."""

from __future__ import annotations

from dataclasses import dataclass

from . import history, naming
from .backend import Backend, build_backend
from .classes import DescriptorClass, build_classes, is_destructor
from .consistency import check_names
from .errors import GeneratorError
from .model import Api, Enum, Function
from .overrides import Overrides
from .roles import Role, decide
from .statuses import ErrorClass, build_errors
from .wrappers import Wrapper, wrap, zero_after_creating

BACKEND_ENUMS = ("cudnnBackendDescriptorType_t", "cudnnBackendAttributeName_t", "cudnnBackendAttributeType_t")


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
    written_out: dict[str, list[Function]]  # module -> the functions that are written by hand there
    classes: list[DescriptorClass]
    backend: Backend
    fused_labels: dict[str, dict[str, str]]  # enum class -> C name of a label -> C type of its value
    data_types_since: dict[str, int]  # member of DataType -> the first cudnnGetVersion() that has it
    history: history.History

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
    def undecided(self) -> list[str]:
        """What is bound in a lesser form, each with what would settle it."""
        raw = [
            f"no rule decides {w.function.name}'s {a.name}, so it takes a raw address; settle it in functions.toml "
            f'[parameters] with "{w.function.name}.{a.name}" = {{ role = "device" }}, or another role'
            for w in self.wrappers
            for a in w.arguments
            if a.role == Role.RAW
        ]
        arrays = [
            f"the array {struct.name}.{field.name} is left out of its named tuple, and passed as zeros"
            for struct in self.api.structs.values()
            for field in struct.fields
            if field.length and not field.name.lower().startswith("reserved")
        ]
        return raw + arrays + self.backend.untyped

    @property
    def unused(self) -> list[str]:
        return [f"{table.source} {key} matches nothing" for table in self.overrides.tables for key in table.unused()]

    @property
    def warnings(self) -> list[str]:
        return self.undecided + self.unused


def bind(api: Api, overrides: Overrides) -> Bindings:
    _check_bindable(api)
    enums, new_prefixes = [], {}
    for enum in api.enums.values():
        prefix = overrides.prefixes.get(enum.name)
        if prefix is None:
            prefix = new_prefixes[enum.name] = naming.new_prefix(enum)
        members = {member.name: naming.member_name(member.name, prefix) for member in enum.members}
        enums.append(EnumClass(enum, naming.type_name(enum.name), members))

    check_names(api, {enum.enum.name: enum.members for enum in enums})
    backend = build_backend(api, overrides)
    kinds = {kind.short for kind in backend.kinds}
    wrappers = []
    written_out: dict[str, list[Function]] = {}
    for function in api.functions.values():
        override = overrides.functions.get(function.name) or {}
        if "module" in override:
            written_out.setdefault(override["module"], []).append(function)
        elif not is_destructor(function):
            arguments, checks = decide(function, overrides.parameters), overrides.checks.get(function.name) or ()
            wrappers.append(wrap(function, arguments, kinds, "needs_gpu" in override, checks))
            if setter := api.functions.get(override.get("zeroed_by", "")):
                zero_after_creating(wrappers[-1], setter)

    fused_labels = {
        enum.name: {name: ctype for name in enum.members if (ctype := overrides.fused_labels.get(name))}
        for enum in enums
        if enum.name.endswith("ParamLabel")
    }
    classes = build_classes(api, wrappers, overrides.functions)
    errors = build_errors(api.enums["cudnnStatus_t"])
    past = history.load()
    since = {
        name: _version_number(release)
        for enum in enums
        if enum.name == "DataType"
        for name in enum.members.values()
        if (release := overrides.data_types.get(name))
    }
    return Bindings(
        api, overrides, enums, new_prefixes, errors, wrappers, written_out, classes, backend, fused_labels, since, past
    )


def _check_bindable(api: Api) -> None:
    """Refuses what no release has so far, and the templates would turn into wrong code."""
    for name in BACKEND_ENUMS:
        if name not in api.enums:
            raise GeneratorError(f"these headers lack {name}, so they are not those of cuDNN 9")
    for struct in api.structs.values():
        if struct.shares_bytes or any(f.type.category == "struct" and not f.type.depth for f in struct.fields):
            raise GeneratorError(f"{struct.name} has a union, a bit field or an inner struct, which cannot be bound")
    for function in api.functions.values():
        if function.result.category == "struct":
            raise GeneratorError(f"{function.name} returns a struct, which cannot be bound")


def _version_number(release: str) -> int:
    major, minor = release.split(".")
    return int(major) * 10000 + int(minor) * 100
