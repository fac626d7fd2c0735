"""The public Python names and the cimport ABI, as facts. `make snapshot` records them."""

import ast
import dataclasses
import enum
import importlib
import inspect
import re
import sys
from pathlib import Path

import cudnn_cy
from cudnn_cy import bindings
from cudnn_cy._compiler.policy import Policy

SNAPSHOT = Path(__file__).parents[2] / "data" / "public-names.txt"
MODULES = ("", ".layers", ".cache", ".errata", ".bindings", ".bindings.backend")
PACKAGE = Path(cudnn_cy.__file__).parent
# Counts and versions, which each release of cuDNN may change.
VARYING = re.compile(r"(?:^|_)(?:COUNTS?|MAJOR|MINOR|PATCH|PATCHLEVEL|VERSION|NUMBER)$")
# Python and Cython add these to classes of their own accord, and differently from version to version.
MACHINERY = re.compile(
    r"__(new|.*init.*|class_getitem|get.*args|replace|annotate.*|reduce.*|.etstate.*|.*attr.*|del)__"
)
# Only the package makes these, so how it does is no promise.
HANDED_OUT = ("DeviceArray", "Plan", "Step", "Tensor")


def facts(inherited=True):
    """Name -> what is promised of it. Without `inherited`, what a class has from a public base is left to the base."""
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"cudnn_cy{suffix}")
        own = (name for name, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
        for name in getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]:
            found |= _describe(f"{module.__name__}.{name}", getattr(module, name), inherited)
    found |= {f"cudnn_cy.options.{name}": f"= {x!r}" for name, x in dataclasses.asdict(Policy()).items()}
    return found | _unimported("interop.torch") | _abi()


def is_generated(name):
    """Whether the fact depends on the headers that the bindings came from."""
    return ".bindings" in name or name.split(".")[1].endswith("Error")


def read():
    """The version of the headers that it was taken with, and its facts."""
    header, *lines = SNAPSHOT.read_text().splitlines()
    return int(header.rpartition(" ")[2]), dict(line.split(" :: ") for line in lines)


def broken(old, new):
    """What of the facts `old` no longer holds in `new`."""
    return [
        f"{name}: was {promise}, is {new.get(name, 'gone')}"
        for name, promise in old.items()
        if name not in new or not _keeps(promise, new[name])
    ]


def _keeps(old, new):
    if old == new or old == "exists":
        return True
    if not (old.startswith("(") and new.startswith("(")):
        return False
    before, after = (ast.parse(f"def f{text}: pass").body[0].args for text in (old, new))
    defaults, new_defaults = _defaults(before), _defaults(after)
    ordered, new_ordered = (side.posonlyargs + side.args for side in (before, after))
    only = {x.arg for x in before.posonlyargs}
    keywords = {x.arg for x in after.args + after.kwonlyargs}
    renamed = {y.arg: x.arg for x, y in zip(before.posonlyargs, new_ordered, strict=False)}
    new_defaults = {renamed.get(name, name): value for name, value in new_defaults.items()}
    return (len(new_ordered) == len(ordered) if before.vararg else len(new_ordered) >= len(ordered)) and all(
        [
            all(x.arg in only or x.arg == y.arg for x, y in zip(ordered, new_ordered, strict=False)),
            all(x.arg in keywords for x in before.args + before.kwonlyargs),
            all(value is None or new_defaults.get(name) == value for name, value in defaults.items()),
            all(value is not None or name in defaults for name, value in new_defaults.items()),
            after.vararg or not before.vararg,
            after.kwarg or not before.kwarg,
        ]
    )


def _defaults(arguments):
    """Each parameter's default as text, or None."""
    ordered = arguments.posonlyargs + arguments.args
    values = [None] * (len(ordered) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    return {
        x.arg: value and ast.unparse(value) for x, value in zip(ordered + arguments.kwonlyargs, values, strict=True)
    }


class _Text(str):
    __repr__ = str.__str__


def _signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return "exists"

    def plain(parameter):
        default = parameter.default
        if isinstance(default, enum.Enum):
            default = default.value
        elif default is not parameter.empty and not isinstance(default, int | float | str | tuple | None):
            default = _Text("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([plain(parameter) for parameter in parameters]))


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "cudnn_cy"


def _is_public(kind):
    modules = (sys.modules[f"cudnn_cy{suffix}"] for suffix in MODULES if f"cudnn_cy{suffix}" in sys.modules)
    return not kind.__name__.startswith("_") and any(getattr(m, kind.__name__, None) is kind for m in modules)


def _describe(name, value, inherited):
    if isinstance(value, int | float):
        return {name: "exists" if VARYING.search(name.rpartition(".")[2]) else f"= {value}"}
    if not isinstance(value, type):
        return {name: _signature(value) if callable(value) else "exists"}
    if issubclass(value, enum.Enum):
        members = value.__members__.items()
        return {name: "exists"} | {f"{name}.{k}": "exists" if VARYING.search(k) else f"= {v.value}" for k, v in members}
    found = {name: "exists" if name.removeprefix("cudnn_cy.") in HANDED_OUT else _signature(value)}
    bases = [base for base in value.__mro__[1:-1] if _is_public(base) or issubclass(base, BaseException)]
    found |= {f"{name}.<{base.__name__}>": "exists" for base in (bases if inherited else bases[:1])}
    if issubclass(value, tuple):  # callers unpack it, so it cannot even grow
        found[f"{name}._fields"] = " ".join(value._fields)
    for kind in reversed(value.__mro__):
        if _is_ours(kind) and (inherited or not any(issubclass(base, kind) for base in bases)):
            fields = dict.fromkeys(getattr(kind, "__dataclass_fields__", ()))
            for member, content in (fields | dict(vars(kind))).items():
                is_operator = member.endswith("__") and inspect.isroutine(content) and not MACHINERY.fullmatch(member)
                if is_operator:
                    found[f"{name}.{member}"] = "exists"
                elif not member.startswith("_"):
                    content = getattr(value, member, None)
                    is_method = callable(content) and not isinstance(content, type)
                    found[f"{name}.{member}"] = _signature(content) if is_method else "exists"
    return found


def _unimported(module):
    """The functions of a module that imports a framework, from its source."""
    files = sorted((PACKAGE / module.replace(".", "/")).glob("*.py"))  # __init__.py first
    tree = ast.parse("".join(file.read_text() for file in files))
    assignments = (node for node in tree.body if isinstance(node, ast.Assign))
    names = next(ast.literal_eval(node.value) for node in assignments if ast.unparse(node.targets[0]) == "__all__")
    found = dict.fromkeys(names, "exists")
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name in names:
            for parameter in ast.walk(node.args):
                if isinstance(parameter, ast.arg):
                    parameter.annotation = None
            found[node.name] = f"({ast.unparse(node.args)})"
    return {f"cudnn_cy.{module}.{name}": promise for name, promise in found.items()}


def _abi():
    found = {}
    for name in ("bindings.capi", "bindings.descriptors", "cython_api"):
        module, prefix = importlib.import_module(f"cudnn_cy.{name}"), f"cimport cudnn_cy.{name}"
        declared = _declarations((PACKAGE / name.replace(".", "/")).with_suffix(".pxd").read_text())
        # A compiled consumer compares these signatures, and the sizes of the classes, when it is imported.
        for function, capsule in getattr(module, "__pyx_capi__", {}).items():
            signature = re.sub(
                r"(?:enum |struct )?__pyx_t_8cudnn_cy_(?:8bindings_4capi|10cython_api)_", "", repr(capsule)
            )
            declared[function] = signature.split('"')[1] + declared[function]
        for kind in declared:
            if declared[kind].startswith("class"):
                declared[kind] += f"; {getattr(module, kind).__basicsize__} bytes"
        found |= {f"{prefix}.{each}": promise for each, promise in declared.items()}
    return found


def _declarations(pxd):
    """Of a function, only what follows its parameters: how it reports errors, and whether it needs the GIL."""
    found = {}
    for statement in re.findall(r"(?m)^(?:cdef|ctypedef) .*(?:\n[ )].*)*", re.sub(r"\s*#.*", "", pxd)):
        head, *body = (" ".join(line.split()) for line in statement.splitlines())
        if block := re.fullmatch(r"\w+ (enum|struct|union|class) ?(\w*)(.*):", head):
            kind, name, base = block.groups()
            if kind == "enum":
                members = (line.partition(" = ") for line in body)
                found |= {k: "exists" if VARYING.search(k) else f"{name or 'int'} {v}" for k, _, v in members}
            if name:
                found[name] = "enum" if kind == "enum" else f"{kind}{base}: {'; '.join(body)}"
        elif head.startswith("cdef extern"):
            found |= {line.split()[-2]: line for line in body}
        elif head.startswith("cdef") and "(" in head:
            found[re.search(r"(\w+)\(", head)[1]] = statement.rpartition(")")[2].rstrip()
        else:
            text = " ".join([head, *body])
            found[(re.search(r"\(\*(\w+)\)", text) or re.search(r"(\w+)(?:\[\w+\])?$", text))[1]] = text
    return found


if __name__ == "__main__":
    lost = broken(read()[1], facts()) if SNAPSHOT.exists() else []
    lines = [f"{name} :: {promise}\n" for name, promise in sorted(facts(inherited=False).items())]
    SNAPSHOT.write_text(
        f"# Written by `make snapshot`, with the bindings of cuDNN {bindings.VERSION}\n" + "".join(lines)
    )
    print("".join(f"no longer promised: {line}\n" for line in lost) + f"{SNAPSHOT}: {len(lines)} facts")
