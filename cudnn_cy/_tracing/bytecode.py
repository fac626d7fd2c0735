"""What a function's bytecode names, in every branch."""

from __future__ import annotations

import dis
import enum
import functools
import itertools
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_READERS_OF_ALL = {"vars", "__dict__", "asdict", "astuple", "attrgetter"}
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS = (*_VARIABLES, "LOAD_ATTR")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
COLLECTORS = {"append", "add", "extend", "appendleft"}
_INDICES = {"BINARY_SLICE": 2, "STORE_SLICE": 2, "STORE_SUBSCR": 1}  # how many an instruction takes from the stack
_ENDS = ("STORE_", "POP_", "RETURN_", "RAISE_", "YIELD_")  # of a statement or a condition
_FILLER = ("EXTENDED_ARG", "TO_BOOL", "NOT_TAKEN", "NOP")


class Sign(enum.Enum):
    """What code may do, whichever objects it does that with."""

    DECIDES = enum.auto()  # a computed value picks a branch or an item
    SLICES = enum.auto()  # one is an index, or the bound of a slice
    COMPARES = enum.auto()
    EQUATES = enum.auto()  # it tests for equality with more than a constant
    PROBES = enum.auto()  # it asks for an attribute that may be absent
    FORMATS = enum.auto()  # it makes text of an object, for more than a message


class Import(NamedTuple):
    variable: str
    module: str  # a relative one starts with its dots
    path: tuple[str, ...]  # the attributes that lead from the module to the variable's value


class Path(NamedTuple):
    """A variable and its attributes, as in `torch.backends.cudnn.version()`."""

    variable: str
    attributes: tuple[str, ...]
    arguments: tuple[Any, ...] | None  # if it is called at once, and with constants alone


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[Import]
    # For each getattr of a computed name: the variable that it is taken of, and a part of the name. "" stands for any.
    fragments: frozenset[tuple[str, str]]
    items: frozenset[tuple[str, Any]]  # each name[constant]
    wholes: frozenset[str]  # the names that are used in another way
    reads: frozenset[str]  # the names that are loaded for more than their own update, as in `calls += 1`
    paths: frozenset[Path]
    callees: frozenset[str]  # the names that are loaded for more than isinstance and the like
    signs: frozenset[Sign]
    texts: frozenset[str]  # its constant strings
    stores: frozenset[str]  # the attributes that it assigns


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    steps = [each for each in dis.get_instructions(code) if each.opname not in _FILLER]

    def named(*operations: str) -> frozenset[str]:
        return frozenset(each.argval for each in steps if each.opname in operations)

    constants = (each for x in code.co_consts for each in (x if isinstance(x, tuple | frozenset) else [x]))
    strings = {x for x in constants if type(x) is str}
    found, texts = named("LOAD_GLOBAL", "LOAD_NAME"), set(filter(str.isidentifier, strings))
    attributes = named(*_ATTRIBUTES, "LOAD_SUPER_ATTR", "IMPORT_FROM")
    fields = _fields(code) if attributes & {"format", "format_map"} else set()
    attributes |= fields | ({"__enter__", "__exit__"} if named("WITH_EXCEPT_START") else set())
    stores = named("STORE_ATTR") | (texts if "setattr" in found else set())
    attributes |= {"__setattr__", "__set__"} if stores or "setattr" in found else set()
    attributes |= {"__setitem__"} if named("STORE_SUBSCR", "STORE_SLICE") else set()
    reads_all = _READERS_OF_ALL & (found | attributes) or named("MATCH_CLASS")
    lookups = list(_lookups(code, steps, texts))
    parts = {each.part for each in lookups}
    attributes |= {each.part for each in lookups if each.is_whole}
    fragments = {(each.subject, each.part) for each in lookups if not each.is_whole}
    fragments |= {("", each) for each in ([""] if reads_all else (texts or [""]) if "globals" in found else [])}
    items, wholes = set(), set(named("LOAD_METHOD", "IMPORT_FROM"))
    for at, load in enumerate(steps):
        if load.opname in _LOADS:
            if steps[at + 1].opname in _CONSTANTS and _is_subscript(steps[at + 2]):
                items.add((load.argval, steps[at + 1].argval))
            else:
                wholes.add(load.argval)
    computed = texts if "globals" in found else set()
    updates = set(_updates(steps))
    reads = {x.argval for x in steps if x.opname in (*_VARIABLES, *_ATTRIBUTES) and x.offset not in updates}
    reads |= computed | fields | parts | named("LOAD_SUPER_ATTR", "IMPORT_FROM")
    callees = computed | set(_callees(steps)) | parts
    wholes |= parts
    signs = {*_signs(steps, callees), *[Sign.PROBES] * bool(lookups)}
    uses = wholes, reads, _paths([x for x in steps if not _is_of_call(x)]), callees, signs
    own = found | computed, attributes, set(_imports(steps)), fragments, items, *uses, strings, stores
    inner = [names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return Names(*(frozenset().union(*parts) for parts in zip(own, *inner, strict=True)))


class _Lookup(NamedTuple):
    subject: str
    part: str
    is_whole: bool = False


def _lookups(code: types.CodeType, steps: Sequence[dis.Instruction], texts: set[str]) -> Iterator[_Lookup]:
    """What each getattr or hasattr may ask for. `texts` are the identifiers among the code's constants."""
    for at, load in enumerate(steps):
        if load.opname not in _VARIABLES or load.argval not in ("getattr", "hasattr"):
            continue
        spans = [(n, x.positions) for n, x in enumerate(steps[at:], at) if x.opname == "CALL" and x.positions]
        end = next((n for n, span in spans if load.positions and span[::2] == load.positions[::2]), at)
        between = steps[at + 1 : end - _is_of_call(steps[end - 1])]
        arguments = _arguments(list(itertools.dropwhile(_is_of_call, between)))
        if len(arguments) < 2 or len(arguments) != steps[end].arg:  # it is passed on, or an argument has a branch
            yield _Lookup("", "")
            continue
        (first, *path), name = arguments[:2]
        subject = first.argval if first.opname in _VARIABLES and not path else ""
        parts = texts & {x.argval for x in name if x.opname in _CONSTANTS and type(x.argval) is str}
        if len(name) == 1 and parts:
            yield _Lookup(subject, name[0].argval, is_whole=True)
            continue
        if len(name) == 1 and name[0].argval in code.co_varnames[code.co_argcount + code.co_kwonlyargcount :]:
            parts = texts  # a local variable, which the code has made of those
        elif name[-1].opname not in ("BUILD_STRING", "BINARY_OP") or _is_subscript(name[-1]):
            parts = set()
        yield from (_Lookup(subject, part) for part in parts or [""])


def _is_of_call(step: dis.Instruction) -> bool:
    return step.opname in ("PUSH_NULL", "PRECALL")


def _arguments(steps: Sequence[dis.Instruction]) -> list[Sequence[dis.Instruction]]:
    """The steps that make each of the values which all of them leave on the stack."""
    depths = list(itertools.accumulate(dis.stack_effect(x.opcode, x.arg) for x in steps))
    ends = {depth: at + 1 for at, depth in enumerate(depths)}
    edges = [0, *(ends.get(depth, 0) for depth in range(1, depths[-1] + 1))] if depths else []
    return [steps[start:end] for start, end in itertools.pairwise(edges) if start < end]


def _fields(code: types.CodeType) -> set[str]:
    """The attributes that its format strings name, as "{0.scale}" does."""
    paths = (path for text in code.co_consts if type(text) is str for path in re.findall(r"\{\w*\.([\w.]+)", text))
    return {name for path in paths for name in path.split(".")}


def _imports(steps: Sequence[dis.Instruction]) -> Iterator[Import]:
    for at in (at for at, step in enumerate(steps) if step.opname == "IMPORT_NAME"):
        level, members, module = (step.argval for step in steps[at - 2 : at + 1])
        stores = (step.argval for step in steps[at:] if step.opname.startswith("STORE_"))
        variables = (each if isinstance(each, str) else each[0] for each in stores)
        if members:
            yield from (Import(next(variables), "." * level + module, (each,)) for each in members)
        else:  # `import a.b` binds a, and `import a.b as c` its attribute b
            package, *path = module.split(".")
            yield Import(next(variables), package, tuple(path) if steps[at + 1].opname == "IMPORT_FROM" else ())


def _is_subscript(step: dis.Instruction) -> bool:
    """From Python 3.14 on, a subscript is a BINARY_OP."""
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def _decides(value: dis.Instruction, use: dis.Instruction) -> bool:
    if _is_subscript(use):
        return value.opname not in (*_CONSTANTS, "BUILD_SLICE", "BUILD_TUPLE")
    return any(test in use.opname for test in ("IF_TRUE", "IF_FALSE", "UNARY_NOT")) and value.opname != "IS_OP"


def _is_constant(steps: Sequence[dis.Instruction], end: int, count: int) -> bool:
    """Whether the top `count` values of the stack are made of constants alone, before the step at `end`."""
    while count > 0 and (step := steps[end := end - 1]).opname in (*_CONSTANTS, "BUILD_SLICE", "BUILD_TUPLE"):
        count -= dis.stack_effect(step.opcode, step.arg)
    return count <= 0


def _formats(step: dis.Instruction, callees: set[str]) -> bool:
    if step.opname in (*_VARIABLES, *_ATTRIBUTES):
        return step.argval in callees & {"str", "repr", "format", "format_map"}
    if step.opname in _CONSTANTS:
        return isinstance(step.argval, str) and ("%s" in step.argval or "%r" in step.argval)
    return step.opname.startswith("FORMAT_")


def _end(steps: Sequence[dis.Instruction], at: int) -> str | None:
    """The instruction that takes the value of the statement or condition. POP_TOP drops it, as after a `print`."""
    return next((steps[n].opname for n in range(at, len(steps)) if steps[n].opname.startswith(_ENDS)), None)


def _catches_absence(steps: Sequence[dis.Instruction], at: int) -> bool:
    if steps[at].opname == "PUSH_EXC_INFO":
        return steps[at + 1].opname == "POP_TOP"  # a bare except
    is_named = steps[at].opname in _VARIABLES and steps[at].argval in ("AttributeError", "Exception", "BaseException")
    return is_named and _end(steps, at) != "RAISE_VARARGS"


def _signs(steps: Sequence[dis.Instruction], callees: set[str]) -> Iterator[Sign]:
    for at, step in enumerate(steps):
        if at and _decides(steps[at - 1], step):
            yield Sign.DECIDES
        if not _is_constant(steps, at, _INDICES.get(step.opname, _is_subscript(step))):
            yield Sign.SLICES
        if step.opname == "COMPARE_OP":
            yield Sign.COMPARES
        is_equality = step.opname == "CONTAINS_OP" or (step.opname == "COMPARE_OP" and step.argval in ("==", "!="))
        if is_equality and steps[at - 1].opname not in _CONSTANTS:
            yield Sign.EQUATES
        if _catches_absence(steps, at):
            yield Sign.PROBES
        if _formats(step, callees) and _end(steps, at) not in ("RAISE_VARARGS", "POP_TOP"):
            yield Sign.FORMATS


def _callees(steps: Sequence[dis.Instruction]) -> Iterator[str]:
    is_tested = False
    for step in steps:
        if step.opname in (*_VARIABLES, *_ATTRIBUTES, "IMPORT_FROM"):
            is_tested |= step.argval in ("isinstance", "issubclass", "super")
            yield from [step.argval] * (not is_tested)
        elif step.opname.startswith("CALL") or step.opname == "LOAD_SUPER_ATTR":
            is_tested = False


def _paths(steps: Sequence[dis.Instruction]) -> Iterator[Path]:
    for at, step in enumerate(steps):
        if step.opname in _VARIABLES or "LOAD_FAST" in step.opname:
            *others, last = [step.argval] if isinstance(step.argval, str) else step.argval  # two, from Python 3.13 on
            yield from (Path(each, (), None) for each in others)
            attributes = _run_of(steps, at + 1, _ATTRIBUTES)
            constants = _run_of(steps, end := at + 1 + len(attributes), _CONSTANTS)
            call = steps[end + len(constants)]
            yield Path(last, attributes, constants if (call.opname, call.arg) == ("CALL", len(constants)) else None)


def _run_of(steps: Sequence[dis.Instruction], start: int, operations: Sequence[str]) -> tuple[Any, ...]:
    following = (steps[n] for n in range(start, len(steps)))
    return tuple(x.argval for x in itertools.takewhile(lambda x: x.opname in operations, following))


def _updates(steps: Sequence[dis.Instruction]) -> Iterator[int]:
    """The offsets of the loads whose value only goes back to where it came from."""
    statement: list[dis.Instruction] = []
    for previous, step in itertools.pairwise(steps):
        if step.opname in _ATTRIBUTES and step.argval in COLLECTORS:
            yield previous.offset
        statement.append(step)
        if step.opname.startswith(("STORE_", "POP_", "JUMP_", "RETURN_", "RESUME", "FOR_ITER")):
            is_whole = sum(dis.stack_effect(each.opcode, each.arg) for each in statement) == 0
            if is_whole and (target := _target(step, statement)):
                yield from (each.offset for each in statement if each.argval == target)
            statement = []


def _target(store: dis.Instruction, statement: Sequence[dis.Instruction]) -> str | None:
    """The name that an assignment writes, or of the container whose item it writes."""
    if store.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
        return str(store.argval)
    if store.opname != "STORE_SUBSCR" or store.positions is None or store.positions.col_offset is None:
        return None
    start = store.positions[::2]
    loads = [x for x in statement if x.opname in _LOADS and x.positions and x.positions[::2] == start]
    return str(loads[-1].argval) if loads else None
