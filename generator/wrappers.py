"""Builds the Python wrapper of one C function from the roles of its parameters."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from . import values
from .errors import GeneratorError
from .model import Function
from .naming import snake, type_name
from .roles import RANKS, TENSORS, Argument, Role
from .values import c_type, label

BACKEND = "cudnnBackendDescriptor_t"
DEFAULT_RESULT_COUNT = 16  # more than any algorithm enum has members


@dataclass
class Item:
    """A parameter or a result, as Python sees it."""

    name: str
    annotation: str
    doc: str
    default: str = ""
    expression: str = ""


@dataclass
class Wrapper:
    function: Function
    name: str
    arguments: list[Argument]
    parameters: list[Item] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    first_call: list[str] = field(default_factory=list)  # C arguments of a call that asks for a length, or rehearses
    resize: list[str] = field(default_factory=list)
    call: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)  # what the descriptor that is set or made remembers
    results: list[Item] = field(default_factory=list)

    @property
    def returns_status(self) -> bool:
        return returns_status(self.function)

    @property
    def result_class(self) -> str:
        """The named tuple that holds several results."""
        name = type_name(self.function.name).replace("Get", "", 1).replace("_v", "V")
        return f"{name}Result" if len(self.results) > 1 else ""

    @property
    def annotation(self) -> str:
        if self.result_class:
            return f"results.{self.result_class}"
        return self.results[0].annotation if self.results else "None"


def returns_status(function: Function) -> bool:
    return function.result.spelling == "cudnnStatus_t"


def wrap(
    function: Function, arguments: list[Argument], kinds: Collection[str], needs_gpu: bool, checks: Sequence[str]
) -> Wrapper:
    """`kinds` are the short names of the backend's descriptor kinds."""
    builder = _Builder(Wrapper(function, snake(function.name), arguments), kinds)
    wrapper = builder.wrapper
    if needs_gpu:
        wrapper.setup.append("driver.require_device()")
    order = list(_HANDLERS)
    for argument in sorted(arguments, key=lambda a: (order.index(a.role), a.length.startswith("sum("))):
        _HANDLERS[argument.role](builder, argument)
    for check in checks:
        builder.check(check)
    wrapper.notes = {snake(a.name): _converted(a) for a in arguments if a.noted}
    wrapper.parameters = [builder.parameters[a.name] for a in arguments if a.name in builder.parameters]
    wrapper.results = [builder.results[a.name] for a in arguments if a.name in builder.results]
    wrapper.call = [builder.passed[a.name] for a in arguments]
    if wrapper.resize:
        wrapper.first_call = ["NULL" if builder.is_asked(a.length) else builder.passed[a.name] for a in arguments]
    if _is_setter(wrapper):
        builder.rehearse()
    if not wrapper.returns_status and function.result.spelling != "void":
        expression = values.to_python(function.result, "_result")
        wrapper.results.insert(0, Item("result", values.annotation(function.result), "", expression=expression))
    trailing = True
    for parameter in reversed(wrapper.parameters):
        trailing = trailing and bool(parameter.default)
        parameter.default = parameter.default if trailing else ""
    return wrapper


def zero_after_creating(wrapper: Wrapper, setter: Function) -> None:
    zeros = [f"<{c_type(parameter.type)}>0" for parameter in setter.parameters[1:]]
    wrapper.after += ["with nogil:", f"    capi.{setter.name}({', '.join([_local(wrapper.arguments[0]), *zeros])})"]


def _is_setter(wrapper: Wrapper) -> bool:
    """Whether it sets a whole descriptor, and does no work on the GPU."""
    is_named_so = re.fullmatch(r"cudnnSet\w+Descriptor(Ex|_v\d+)?", wrapper.function.name)
    owners = [a for a in wrapper.arguments[:1] if a.role == Role.DESCRIPTOR]
    return bool(is_named_so and owners) and all(a.type.name != "cudnnHandle_t" for a in wrapper.arguments)


class _Builder:
    """One method a role. The local `c_x` holds what the argument `x` became in C."""

    def __init__(self, wrapper: Wrapper, kinds: Collection[str]) -> None:
        self.wrapper = wrapper
        self.kinds = kinds
        self.by_name = {argument.name: argument for argument in wrapper.arguments}
        self.parameters: dict[str, Item] = {}
        self.results: dict[str, Item] = {}
        self.passed: dict[str, str] = {}
        self.measured: set[str] = set()

    def where(self, argument: Argument) -> str:
        return f"{self.wrapper.name}: {snake(argument.name)}"

    def other(self, name: str) -> Argument:
        if name not in self.by_name:
            raise GeneratorError(f"an override of {self.wrapper.function.name} names {name!r}, not a parameter of it")
        return self.by_name[name]

    def is_asked(self, name: str) -> bool:
        return name in self.by_name and self.by_name[name].value == "ask"

    def accept(self, argument: Argument, annotation: str, doc: str, default: str = "") -> str:
        name = snake(argument.name)
        if argument.optional:
            annotation, doc = f"{annotation} | None", f"{doc}, or None"
        if argument.kept:
            doc += "; kept alive"
            held = _local(argument) if argument.role == Role.DESCRIPTOR else name
            self.wrapper.after.append(f'{_local(self.wrapper.arguments[0])}.keep("{name}", {held})')
        self.parameters[argument.name] = Item(name, annotation, doc, default)
        return name

    def declare(self, argument: Argument, ctype: str, value: str, passed: str = "{}") -> str:
        local = _local(argument)
        self.wrapper.setup.append(f"cdef {ctype} {local}" + (f" = {value}" if value else ""))
        self.passed[argument.name] = passed.format(local)
        return local

    def give(self, argument: Argument, annotation: str, expression: str) -> None:
        self.results[argument.name] = Item(snake(argument.name), annotation, "", expression=expression)

    def size(self, expression: str) -> str:
        """Translates a length or a value from the overrides into Cython."""
        if match := re.fullmatch(r"(rank|dim|steps)\((\w+)(, \d+)?\)", expression):
            return f"_tensors.{match[1]}({_local(self.other(match[2]))}.ptr{match[3] or ''})"
        if match := re.fullmatch(r"sum\((\w+)\)", expression):
            return f"{_local(self.other(match[1]))}.total()"
        if match := re.fullmatch(r"([a-zA-Z]\w*)( - \d+)?", expression):
            return f"<Py_ssize_t>{_local(self.other(match[1]))}{match[2] or ''}"
        return expression

    def data_type(self, argument: Argument) -> str:
        sources = [self.other(name) for name in argument.typed_by.split(" or ")]
        types = [
            f"_tensors.{_family(s)}_type({_local(s)}.ptr)" if s.type.name in TENSORS else _local(s) for s in sources
        ]
        return types[0] if len(types) == 1 else f"_tensors.double_if_either({', '.join(types)})"

    def rehearse(self) -> None:
        """A refused setter leaves its descriptor half written, and cuDNN later divides by the zeros in it."""
        owner = self.wrapper.arguments[0]
        self.wrapper.setup.append(
            f"cdef marshal.Resource spare = _handles.spare(descriptors.{type_name(owner.type.name)})"
        )
        self.wrapper.first_call = [f"<{c_type(owner.type)}>spare.ptr", *self.wrapper.call[1:]]

    def check(self, written: str) -> None:
        """`written` is as in functions.toml: `present(probs, costs)`."""
        name, *parameters = re.findall(r"\w+", written)
        given = [f"_checks.Given({label(self.where(a))}, {_converted(a)})" for a in map(self.other, parameters)]
        self.wrapper.setup.append(f"_checks.{name}({', '.join(given)})")

    def value(self, argument: Argument) -> None:
        is_count = any(a.role == Role.STRUCTS_OUT and a.length == argument.name for a in self.wrapper.arguments)
        doc = "the most results to return" if is_count else argument.type.name
        name = self.accept(argument, values.annotation(argument.type), doc, str(DEFAULT_RESULT_COUNT) * is_count)
        self.declare(argument, c_type(argument.type), values.to_c(argument.type, name, self.where(argument)))

    def descriptor(self, argument: Argument) -> None:
        cls, where = type_name(argument.type.name), label(self.where(argument))
        kind = snake(argument.name).upper()
        if argument.type.name == BACKEND and kind in self.kinds:
            name = self.accept(argument, f"descriptors.{cls}", f"a finalized {kind.lower().replace('_', ' ')}")
            value = f"_handles.finalized({name}, capi.CUDNN_BACKEND_{kind}_DESCRIPTOR, {where})"
        else:
            name = self.accept(argument, f"descriptors.{cls}", f"an open {cls}")
            value = f"_handles.{'optional' if argument.optional else 'required'}({name}, descriptors.{cls}, {where})"
        self.declare(argument, "marshal.Resource", value, f"<{c_type(argument.type)}>{{}}.ptr")

    def address(self, argument: Argument) -> None:
        convert, annotation, doc = {
            Role.STREAM: ("stream", "_types.Stream", "a CUDA stream, its address, or None for the default stream"),
            Role.ADDRESS: ("address", "SupportsInt", f"the address of a {argument.type.name}"),
            Role.RAW: ("raw_address", "int", f"a raw address ({argument.type.spelling}), unchecked"),
        }[argument.role]
        name = self.accept(argument, annotation, doc)
        value = f"marshal.{convert}({name}, {label(self.where(argument))})"
        self.declare(argument, "void*", value, f"<{c_type(argument.type)}>{{}}")

    def device(self, argument: Argument) -> None:
        written, where = not argument.type.const, label(self.where(argument))
        doc = "device memory, " + ("written" if written else "read")
        extent = self.other(argument.extent) if argument.extent else None
        doc += f", of the extent that {snake(extent.name)} gives" if extent else ""
        name = self.accept(argument, "_types.DevicePointer", doc)
        if extent and extent.type.name in TENSORS:
            value = f"_tensors.{_family(extent)}_data({name}, {_local(extent)}.ptr, {written}, {where})"
        else:
            element = {"void": "None", "real": '"float{}"'}.get(argument.type.category, '"int{}"')
            dtype = element.format(argument.type.size * 8)
            value = f"marshal.device_pointer({name}, {_local(extent) if extent else 0}, {dtype}, {written}, {where})"
        typed = argument.type.category != "void"
        self.declare(argument, "void*", value, f"<{c_type(argument.type)}>{{}}" if typed else "{}")

    def scale(self, argument: Argument) -> None:
        sources = " or ".join(map(snake, argument.typed_by.split(" or ")))
        name = self.accept(
            argument, "float", f"a number, passed as a double if {sources} is of doubles, else as a float"
        )
        value = f"_tensors.scale({name}, {self.data_type(argument)}, {label(self.where(argument))})"
        self.declare(argument, "marshal.Scalar", value, "&{}")

    def element(self, argument: Argument) -> None:
        name = self.accept(argument, "float", f"one value, stored in the data type of {snake(argument.typed_by)}", "")
        where = label(self.where(argument))
        if argument.optional:
            self.parameters[argument.name].default = "None"
        value = f"_tensors.pack({name}, {self.data_type(argument)}, {argument.optional}, {where})"
        self.declare(argument, "marshal.Buffer", value, "{}.data")

    def array(self, argument: Argument) -> None:
        where = label(self.where(argument))
        name = self.accept(argument, f"Sequence[{values.annotation(argument.type)}]", "a host sequence")
        value = f"marshal.integers({name}, {values.element_format(argument.type)}, {where})"
        local = self.declare(argument, "marshal.Integers", value, f"<{c_type(argument.type)}>{{}}.data")
        length = self.by_name.get(argument.length)
        if length and length.name not in self.measured:
            self.measured.add(length.name)
            is_rank = re.match(RANKS, length.name)
            measure = f"_tensors.checked_rank({local}.length, {where})" if is_rank else f"{local}.length"
            self.declare(length, c_type(length.type), measure)
        else:
            self.wrapper.setup.append(f"{local}.expect({self.size(argument.length)}, {where})")

    def struct(self, argument: Argument) -> None:
        cls = type_name(argument.type.name)
        name = self.accept(argument, f"structs.{cls}", f"a {cls}")
        value = f"_structs.{snake(cls)}_to_c({name}, {label(self.where(argument))})"
        self.declare(argument, c_type(argument.type, 0), value, "&" * argument.type.depth + "{}")

    def text(self, argument: Argument) -> None:
        name = self.accept(argument, "str", "text")
        self.declare(
            argument, "marshal.Buffer", f"marshal.encoded({name}, {label(self.where(argument))})", "<char*>{}.data"
        )

    def capacity(self, argument: Argument) -> None:
        self.declare(argument, c_type(argument.type), "0" if argument.value == "ask" else self.size(argument.value))

    def null(self, argument: Argument) -> None:
        self.passed[argument.name] = "NULL"

    def output(self, argument: Argument) -> None:
        ctype = c_type(argument.type, argument.type.depth - 1)
        is_number = argument.role in (Role.VALUE_OUT, Role.COUNT)
        local = self.declare(argument, ctype, f"<{ctype}>0" if is_number else "NULL", "&{}")
        if argument.role == Role.DESCRIPTOR_OUT:
            cls, owner = f"descriptors.{type_name(argument.type.name)}", self.wrapper.arguments[0]
            holder = _local(owner) if owner.role == Role.DESCRIPTOR else "None"
            self.give(argument, f"{cls} | None", f"_handles.held_by({holder}, {local}, {cls})")
        elif argument.role in (Role.VALUE_OUT, Role.ADDRESS_OUT):
            self.give(argument, values.annotation(argument.type), values.to_python(argument.type, local))

    def element_out(self, argument: Argument) -> None:
        local = self.declare(argument, "marshal.Buffer", "marshal.Buffer(sizeof(marshal.Scalar))", "{}.data")
        self.give(argument, "float", f"_tensors.unpack({local}, {self.data_type(argument)})")

    def array_out(self, argument: Argument) -> None:
        def allocate(size: str) -> str:
            return f"marshal.Integers({size}, {values.element_format(argument.type)})"

        size = self.size(argument.length)
        # A rank that the caller gives may be anything; cuDNN refuses one above the greatest.
        is_given = re.match(RANKS, argument.length) and self.other(argument.length.split()[0]).role == Role.VALUE
        room = f"min({size}, capi.CUDNN_DIM_MAX)" if is_given else size
        local = self.declare(argument, "marshal.Integers", allocate(room), f"<{c_type(argument.type)}>{{}}.data")
        count = _local(self.other(argument.count)) if argument.count else size
        if self.is_asked(argument.length):
            self.wrapper.resize += [f"{_local(self.other(argument.length))} = {count}", f"{local} = {allocate(count)}"]
        self.give(argument, f"tuple[{values.annotation(argument.type)}, ...]", f"{local}.first({count})")

    def structs_out(self, argument: Argument) -> None:
        cls, pointer, capacity = type_name(argument.type.name), c_type(argument.type), self.other(argument.length)
        value = (
            f"marshal.records({_local(capacity)}, sizeof({c_type(argument.type, 0)}), {label(self.where(capacity))})"
        )
        local = self.declare(argument, "marshal.Buffer", value, f"<{pointer}>{{}}.data")
        expression = f"_structs.{snake(cls)}_list(<{pointer}>{local}.data, {_local(self.other(argument.count))})"
        self.give(argument, f"list[structs.{cls}]", expression)

    def text_out(self, argument: Argument) -> None:
        local = self.declare(
            argument, "marshal.Buffer", f"marshal.Buffer({self.size(argument.length)})", "<char*>{}.data"
        )
        self.give(argument, "str", f"marshal.text(<char*>{local}.data)")


def _local(argument: Argument) -> str:
    return f"c_{snake(argument.name)}"


def _converted(argument: Argument) -> str:
    """The argument for Python code. A host sequence is read back from C, since it may have been an iterator."""
    local = _local(argument)
    return {Role.ARRAY: f"{local}.first({local}.length)", Role.VALUE: local}.get(argument.role, snake(argument.name))


def _family(tensor: Argument) -> str:
    return snake(type_name(tensor.type.name)).removesuffix("_descriptor")


# In the order of conversion: each role may use what those before it have produced.
_HANDLERS: dict[Role, Callable[[_Builder, Argument], None]] = {
    Role.DESCRIPTOR: _Builder.descriptor,
    Role.STREAM: _Builder.address,
    Role.ADDRESS: _Builder.address,
    Role.RAW: _Builder.address,
    Role.VALUE: _Builder.value,
    Role.TEXT: _Builder.text,
    Role.STRUCT: _Builder.struct,
    Role.ARRAY: _Builder.array,
    Role.LENGTH: lambda builder, argument: None,  # declared with its first array
    Role.SCALE: _Builder.scale,
    Role.ELEMENT: _Builder.element,
    Role.DEVICE: _Builder.device,
    Role.NULL: _Builder.null,
    Role.CAPACITY: _Builder.capacity,
    Role.NEW: _Builder.output,
    Role.COUNT: _Builder.output,
    Role.VALUE_OUT: _Builder.output,
    Role.ADDRESS_OUT: _Builder.output,
    Role.DESCRIPTOR_OUT: _Builder.output,
    Role.ELEMENT_OUT: _Builder.element_out,
    Role.ARRAY_OUT: _Builder.array_out,
    Role.STRUCTS_OUT: _Builder.structs_out,
    Role.TEXT_OUT: _Builder.text_out,
}
