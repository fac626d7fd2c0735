"""The API reference as Markdown, from the built package's docstrings and stubs."""

import ast
import enum
import html
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import cudnn_cy as dnn
from cudnn_cy import bindings
from cudnn_cy._codegen import history
from cudnn_cy._codegen.naming import snake
from cudnn_cy._compiler.cudnn import faults

PACKAGE = Path(dnn.__file__).parent
WIDTH = 100
PARAMETER = re.compile(r"(?m)^([a-z_]\w*): ")


def pages() -> dict[str, str]:
    """The address and the text of each page."""
    stubs = {
        node.name: node
        for path in (*PACKAGE.glob("bindings/*.pyi"), *PACKAGE.glob("_wrapping/*.pyi"))
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    ours, generated = _members(dnn), _members(bindings)
    own = {name: x for name, x in ours.items() if generated.get(name) is not x}
    functions = {name: x for name, x in generated.items() if isinstance(stubs.get(name), ast.FunctionDef)}
    classes = {name: x for name, x in generated.items() if isinstance(x, type)}
    enums = {name: x for name, x in classes.items() if issubclass(x, enum.Enum)}
    content = {
        "functions": ("Functions", _entries({n: x for n, x in own.items() if not isinstance(x, type)})),
        "classes": ("Classes", _entries({n: x for n, x in own.items() if isinstance(x, type)})),
        "layers": ("Layers", _entries(_members(dnn.layers), "layers.")),
        "cache": ("Cache", _entries(_members(dnn.cache), "cache.")),
        "errata": ("Errata", _entries(_members(dnn.errata), "errata.")),
        "interop": ("Interop", _interop()),
        "faults": ("Known faults", _faults()),
        "bindings": ("Bindings: functions", _bindings(functions, stubs)),
        "types": ("Bindings: classes", _entries({n: x for n, x in classes.items() if n not in enums}, stubs=stubs)),
        "backend": ("Bindings: backend", _entries(_members(bindings.backend), "backend.")),
        "enums": ("Bindings: enums and constants", _values(enums, generated)),
    }
    return {f"api/{name}.md": "\n\n".join([f"# {title}", *parts]) for name, (title, parts) in content.items()}


def _members(module: ModuleType) -> dict[str, Any]:
    defined = [name for name, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__]
    return {name: getattr(module, name) for name in sorted(getattr(module, "__all__", defined)) if name[0] != "_"}


def _entries(members: dict[str, Any], prefix: str = "", stubs: dict[str, Any] | None = None) -> Iterator[str]:
    for name, value in members.items():
        stub = (stubs or {}).get(name)
        methods = {node.name: node for node in stub.body if isinstance(node, ast.FunctionDef)} if stub else {}
        yield from (f"## `{prefix}{name}`", _signature(name, value), _prose(value.__doc__))
        for member, content in _class_members(value, members.values()) if isinstance(value, type) else ():
            yield f"### `{name}.{member}`"
            if content.__doc__ and content.__doc__ == getattr(dnn, member, value).__doc__:
                yield f"[`{member}`](functions.md#{member}), with this array as its first argument."
                continue
            if callable(content):
                yield _declared(methods[member]) if member in methods else _signature(member, content)
            yield _prose(content.__doc__)


def _class_members(kind: type, listed: Iterable[Any]) -> list[tuple[str, Any]]:
    """The public members, without those of a base class that has an entry of its own."""
    if issubclass(kind, tuple):  # the signature shows the fields
        return []
    entered = {base for base in kind.__mro__[1:] if any(base is x for x in listed)}
    covered = {ancestor for base in entered for ancestor in base.__mro__}
    bases = [base for base in kind.__mro__ if base.__module__.startswith("cudnn_cy") and base not in covered]
    names = {name for base in bases for name in vars(base) if not name.startswith("_")}
    members = [(name, getattr(kind, name)) for name in sorted(names)]
    members = [(name, x) for name, x in members if callable(x) or inspect.isdatadescriptor(x)]
    return [(name, x) for name, x in members if x.__doc__ or not any(hasattr(base, name) for base in entered)]


def _interop() -> Iterator[str]:
    """Read from the source, since each of these modules imports its framework."""
    for name in dnn.interop.torch.__all__:
        for node in ast.parse((PACKAGE / f"interop/torch/_{name}.py").read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.name == name:
                yield from (f"## `interop.torch.{name}`", _declared(node), _prose(ast.get_docstring(node)))


def _faults() -> Iterator[str]:
    def row(fault: Any) -> str:
        scope = "; ".join(filter(None, [fault.cudnn, *fault.gpus])) or "all"
        symptom = fault.symptom
        if fault.erratum and (erratum := fault.as_erratum()).engines:
            symptom = f"`{erratum.operations[0]}`, engine {' and '.join(map(str, erratum.engines))}: {symptom}"
        return f"| {' | '.join([fault.name, scope, symptom, fault.remedy, fault.source])} |"

    yield "A scope is a range of releases, and compute capabilities. [Faults](../faults.md) has the check for others."
    yield "\n".join(["| Name | Scope | cuDNN | The compiler | Source |", "|---" * 5 + "|", *map(row, faults.known())])


def _bindings(functions: dict[str, Any], stubs: dict[str, Any]) -> Iterator[str]:
    introduced = history.load().introduced
    yield "These are in `cudnn_cy.bindings`. [The manual](../bindings.md#parameters) explains the roles of arguments."
    rows = [
        f"| `{c_name}` | [`{snake(c_name)}`](#{snake(c_name)}) | {release} |"
        for c_name, release in sorted(introduced.items())
        if snake(c_name) in functions
    ]
    for name, function in functions.items():
        yield from (f"## `{name}`", _declared(stubs[name]), _prose(function.__doc__))
    yield from ("## By C name", "\n".join(["| C | Python | In cuDNN 9 since |", "|---|---|---|", *rows]))


def _values(enums: dict[str, Any], generated: dict[str, Any]) -> Iterator[str]:
    def table(values: Iterable[tuple[str, Any]]) -> str:
        return "\n".join(["| Name | Value |", "|---|---|", *(f"| `{name}` | {value} |" for name, value in values)])

    yield from ("## Constants", table((name, x) for name, x in generated.items() if isinstance(x, int | float)))
    for name, kind in enums.items():
        yield from (f"## `{name}`", _prose(kind.__doc__), table((n, x.value) for n, x in kind.__members__.items()))


class _Bare(str):
    """An annotation that prints without quotes."""

    __repr__ = str.__str__


def _signature(name: str, value: Any) -> str:
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):  # a class that has a built-in constructor
        return ""

    def bare(annotation: Any) -> Any:
        annotation = getattr(annotation, "__forward_arg__", annotation)
        return _Bare(annotation) if isinstance(annotation, str) else annotation

    parameters = [p.replace(annotation=bare(p.annotation)) for p in signature.parameters.values()]
    result = signature.empty if isinstance(value, type) else bare(signature.return_annotation)
    return _code(name + str(signature.replace(parameters=parameters, return_annotation=result)))


def _declared(node: ast.FunctionDef) -> str:
    return _code(
        f"{node.name}({ast.unparse(node.args)})" + (f" -> {ast.unparse(node.returns)}" if node.returns else "")
    )


def _code(signature: str) -> str:
    if len(signature) > WIDTH:
        signature = re.sub(r"(?<=\w)\((?!\))|, (?=\*|\w+:)", lambda m: f"{m[0].strip()}\n    ", signature)
    return f"```python\n{signature}\n```"


def _prose(docstring: str | None) -> str:
    """Docstrings are plain text with `code`, in which Markdown must find no tags, links or emphasis."""

    def escape(match: re.Match[str]) -> str:
        return match[0] if len(match[0]) > 1 else html.escape(match[0]) if match[0] == "<" else f"\\{match[0]}"

    paragraphs = re.sub(r"(?m)^    .*|`[^`]+`|[<\[*]", escape, inspect.cleandoc(docstring or "")).split("\n\n")
    return "\n\n".join(PARAMETER.sub(r"- `\1`: ", text) if PARAMETER.match(text) else text for text in paragraphs)
