"""Checks that each C name gives a Python name, and one of its own."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Mapping

from .errors import GeneratorError
from .model import Api
from .naming import snake, type_name


def check_names(api: Api, members: Mapping[str, Mapping[str, str]]) -> None:
    """`members` has the Python name of each enumerator of each enum."""
    types = [(name, type_name(name)) for name in (*api.enums, *api.opaques, *api.structs)]
    functions = [(name, snake(name)) for name in api.functions]
    _check("", [*types, *functions, *((name, name.removeprefix("CUDNN_")) for name in api.macros)])
    for enum, names in members.items():
        _check(f"in {enum}, ", names.items())
    for function in api.functions.values():
        _check(f"in {function.name}, ", [(p.name, snake(p.name)) for p in function.parameters])
    for struct in api.structs.values():
        _check(f"in {struct.name}, ", [(f.name, snake(f.name)) for f in struct.fields if f.length is None])


def _check(scope: str, names: Iterable[tuple[str, str]]) -> None:
    taken: dict[str, str] = {}
    for c_name, name in names:
        # Enums and named tuples reserve the names that begin with an underscore.
        if not re.fullmatch(r"[A-Za-z]\w*", name) or keyword.iskeyword(name):
            raise GeneratorError(f"{scope}{c_name} would be {name!r} in Python, which is no public name")
        if name in taken:
            raise GeneratorError(f"{scope}{taken[name]} and {c_name} would both be {name} in Python")
        taken[name] = c_name
