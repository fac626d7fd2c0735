"""Hand-written code uses cuDNN's names. If the headers drop or change one, say so here and not from the compiler."""

from __future__ import annotations

import re
from pathlib import Path

import cudnn_cy

from .bindings import Bindings
from .errors import GeneratorError

HAND_WRITTEN = Path(cudnn_cy.__file__).parent / "_wrapping"
# Members that a file looks up by a string.
_BY_STRING = {"attributes.pyx": [f"enums.BackendAttributeType.{name}" for name in ("VOID_PTR", "BACKEND_DESCRIPTOR")]}


def check_references(bindings: Bindings, files: dict[str, str]) -> None:
    declared = {f"capi.{word}" for word in re.findall(r"\w+", files["capi.pxd"])}
    declared |= {f"{module}.{name}" for module, names in bindings.exports.items() for name in names}
    declared |= {f"enums.{enum.name}.{member}" for enum in bindings.enums for member in enum.members.values()}
    sources = {path.name: path.read_text(encoding="utf-8") for path in sorted(HAND_WRITTEN.glob("*.pyx"))}
    for file, text in (files | sources).items():
        if file.endswith(".md"):
            continue
        used = re.findall(r"\bcapi\.(?:cudnn|CUDNN)\w+|\b(?:descriptors|errors|structs)\.[A-Z]\w*", text)
        used += re.findall(r"\benums\.[A-Z]\w*(?:\.[A-Z]\w*)?", text) + _BY_STRING.get(file, [])
        used += [f"enums.{name}" for name in re.findall(r"= (Status\.[A-Z]\w*)", text)]
        if missing := sorted(name.partition(".")[2] for name in set(used) - declared):
            raise GeneratorError(f"these headers lack {', '.join(missing)}, which {file} uses")
        for call in re.finditer(r"\bcapi\.(cudnn\w+)\(", text):
            takes, given = len(bindings.api.functions[call[1]].parameters), _count_arguments(text, call.end())
            if takes != given:
                raise GeneratorError(f"{call[1]} takes {takes} arguments, but {file} passes {given}")


def _count_arguments(text: str, start: int) -> int:
    """Of the call whose opening parenthesis is just before `start`."""
    depth = commas = 0
    for mark in re.compile("[(),]").finditer(text, start):
        depth += (mark[0] == "(") - (mark[0] == ")")
        if depth < 0:
            inside = text[start : mark.start()].strip()
            return commas + (inside[-1:] not in ("", ","))
        commas += mark[0] == "," and depth == 0
    return commas
