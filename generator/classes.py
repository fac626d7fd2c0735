"""Turns each opaque type into a class: its constructor, its destructor and its methods."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from .model import Api, Function, Opaque
from .naming import snake, type_name
from .overrides import Table
from .roles import Role
from .wrappers import BACKEND, Wrapper


@dataclass
class Method:
    name: str
    wrapper: Wrapper


@dataclass
class DescriptorClass:
    opaque: Opaque
    name: str
    create: Wrapper | None = None
    destroy: Function | None = None
    methods: list[Method] = field(default_factory=list)

    @property
    def is_backend(self) -> bool:
        return self.opaque.name == BACKEND

    @property
    def new_local(self) -> str:
        """The local in which the constructor receives the new object."""
        assert self.create is not None
        return next(f"c_{snake(a.name)}" for a in self.create.arguments if a.role == Role.NEW)

    @property
    def describing_method(self) -> str:
        """The getter whose results make the repr: the newest general one."""
        getters = [m for m in self.methods if len(m.wrapper.parameters) == 1 and m.wrapper.result_class]
        return max((m.name for m in getters if re.fullmatch(r"get(_nd)?(_v\d+)?", m.name)), default="")


def is_destructor(function: Function) -> bool:
    return "Destroy" in function.name and [p.type.category for p in function.parameters] == ["opaque"]


def build_classes(api: Api, wrappers: list[Wrapper], overrides: Table) -> list[DescriptorClass]:
    classes = {name: DescriptorClass(o, type_name(name)) for name, o in api.opaques.items() if o.is_pointer}
    for function in filter(is_destructor, api.functions.values()):
        classes[function.parameters[0].type.name].destroy = function
    for wrapper in wrappers:
        created = next((a for a in wrapper.arguments if a.role == Role.NEW), None)
        if created:
            classes[created.type.name].create = wrapper
        elif wrapper.arguments and wrapper.arguments[0].role == Role.DESCRIPTOR:
            owner = classes[wrapper.arguments[0].type.name]
            name = (overrides.get(wrapper.function.name) or {}).get("method") or _method_name(wrapper, owner)
            if name:
                owner.methods.append(Method(name, wrapper))
    return list(classes.values())


def _method_name(wrapper: Wrapper, owner: DescriptorClass) -> str:
    """set_tensor_4d_descriptor -> set_4d. Empty for a function that is not named after the class."""
    stem = snake(owner.name).removesuffix("_descriptor")
    if f"_{stem}_" not in f"_{wrapper.name}_":
        return ""
    return f"_{wrapper.name}_".replace(f"_{stem}_", "_", 1).replace("_descriptor_", "_").strip("_")
