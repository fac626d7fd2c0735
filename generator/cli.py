"""The generator's commands. Each imports late what needs the codegen extra, so that the others work without it."""

from __future__ import annotations

import argparse
import os
import signal
import site
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import diff, history, overrides, releases
from .errors import GeneratorError
from .headers import Headers, dotted, find_headers, read_headers

if TYPE_CHECKING:
    from .bindings import Bindings

SUCCESS, CHECK_FAILED, BAD_INPUT = 0, 1, 2
MAJOR = 9
MANY = 10  # unused overrides. Headers older than the overrides leave hundreds, which would bury the other warnings.
PARENT = Path(__file__).resolve().parent.parent  # a checkout, or the installed package
IS_CHECKOUT = (PARENT / "pyproject.toml").is_file()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m generator", description="Generates cudnn-cy's bindings.")
    add_commands(parser.add_subparsers(required=True, metavar="COMMAND"))
    return run(parser.parse_args(argv))


def add_commands(commands: Any) -> None:
    generate = commands.add_parser("generate", help="write the bindings for a set of cuDNN headers")
    source = generate.add_mutually_exclusive_group()
    source.add_argument("--headers", type=_path, metavar="DIR", help="default: those of the installed cuDNN wheel")
    source.add_argument("--cudnn", metavar="VERSION", help="get the headers of 9.19 or 9.19.0.56 through pip's index")
    target = generate.add_mutually_exclusive_group()
    target.add_argument("--out", type=_path, metavar="DIR", help="default: generated/ in a checkout")
    target.add_argument("--wheel", type=_path, metavar="DIR", help="build a wheel of the whole package there")
    generate.add_argument("--check", action="store_true", help="write nothing; exit with 1 if the output is stale")
    generate.set_defaults(command=_generate)

    compare = commands.add_parser("diff", help="list what changed between two releases of cuDNN")
    compare.add_argument("old", metavar="OLD", help="a version, or a folder of headers")
    compare.add_argument("new", metavar="NEW", help="a version, or a folder of headers")
    compare.add_argument("--json", action="store_true", help="print JSON instead of text")
    compare.add_argument("--check", action="store_true", help="exit with 1 if a change would break callers")
    compare.set_defaults(command=_diff)

    offered = commands.add_parser("releases", help="list the releases of cuDNN 9 on pip's index")
    offered.add_argument(
        "--out", type=_path, metavar="DIR", help="generate each in DIR/VERSION; exit with 1 if one fails"
    )
    offered.set_defaults(command=_releases)

    record = commands.add_parser("history", help="record which release introduced each function")
    record.add_argument("--out", type=_path, metavar="FILE", help="default: the generator's data in a checkout")
    record.add_argument("--all", action="store_true", help="read every release, not only those newer than the record")
    record.set_defaults(command=_history)


def run(arguments: argparse.Namespace) -> int:
    try:
        status = int(arguments.command(arguments))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `diff OLD NEW | head`. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except ModuleNotFoundError as error:
        if error.name not in ("clang", "jinja2"):
            raise
        print("error: the generator needs libclang and Jinja2: run `pip install libclang jinja2`", file=sys.stderr)
    except (GeneratorError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    return BAD_INPUT


def _generate(arguments: argparse.Namespace) -> int:
    from . import output
    from .render import render
    from .wheel import build_wheel

    if arguments.check and arguments.wheel:
        raise GeneratorError("--check compares a folder of bindings, so it goes with --out and not with --wheel")
    if not (arguments.out or arguments.wheel or IS_CHECKOUT or arguments.check):
        raise GeneratorError("this is an installed copy, whose bindings are never overwritten: give --wheel DIR")
    folder = arguments.out or arguments.wheel or PARENT / ("generated" if IS_CHECKOUT else "bindings")
    if not arguments.check:
        _check_target(folder)
    if arguments.cudnn is not None:
        _check_major(releases.numbers(arguments.cudnn), "--cudnn asks for")
    place = find_headers(arguments.headers if arguments.cudnn is None else releases.headers_of(arguments.cudnn))
    bindings = _bind(place)
    files = render(bindings)
    _warn(*bindings.undecided, *_unused(bindings))
    version = f"cuDNN {bindings.api.version_text}"
    if arguments.check:
        stale = output.stale_files(folder, files)
        print(f"{folder} is stale for {version}: {', '.join(stale)}" if stale else f"{folder} is current for {version}")
        return CHECK_FAILED if stale else SUCCESS
    summary = f"{len(bindings.api.functions)} functions of {version}"
    if arguments.wheel:
        print(f"compiling the package with {summary}; this takes some minutes", file=sys.stderr)
        print(build_wheel(PARENT / "cudnn_cy" if IS_CHECKOUT else PARENT, files, bindings.api.version_text, folder))
        return SUCCESS
    changed = output.write(folder, files)
    if arguments.out is None:
        _record_prefixes(bindings.new_prefixes)
    print(f"{folder}: {summary}; {len(changed)} of {len(files)} files changed")
    return SUCCESS


def _diff(arguments: argparse.Namespace) -> int:
    from .parse import parse

    old, new = (parse(_read(_version_or_folder(word))) for word in (arguments.old, arguments.new))
    changes = diff.compare(old, new)
    print((diff.as_json if arguments.json else diff.as_text)(old, new, changes))
    return CHECK_FAILED if arguments.check and any(change.breaking for change in changes) else SUCCESS


def _releases(arguments: argparse.Namespace) -> int:
    versions = _offered()
    if arguments.out is None:
        print("\n".join(versions))
        return SUCCESS
    from . import output
    from .render import render

    _check_target(arguments.out)
    failures = 0
    for version in versions:
        try:
            bindings = _bind(releases.headers_of(version))
            output.write(arguments.out / version, render(bindings))
            result = f"{len(bindings.api.functions)} functions, {len(bindings.backend.attributes)} attributes"
            result += f", {len(bindings.undecided)} undecided" if bindings.undecided else ""
        except GeneratorError as error:
            failures += 1
            result = f"error: {error}"
        print(f"{version:<12}{result}", flush=True)
    print(f"{arguments.out}: {len(versions) - failures} of {len(versions)} releases generated")
    return CHECK_FAILED if failures else SUCCESS


def _history(arguments: argparse.Namespace) -> int:
    from .parse import parse

    if not (arguments.out or IS_CHECKOUT):
        raise GeneratorError("this is an installed copy, whose data is never overwritten: give --out FILE")
    record = history.History() if arguments.all else history.load()
    for version in _offered():
        if not record.through or releases.numbers(version) > releases.numbers(record.through):
            record.add(version, parse(_read(releases.headers_of(version))))
    path = arguments.out or history.FILE
    history.save(record, path)
    print(f"{path}: {len(record.introduced)} functions, through cuDNN {record.through}")
    return SUCCESS


def _offered() -> list[str]:
    versions = [version for version in releases.available() if releases.numbers(version)[0] == MAJOR]
    if not versions:
        raise GeneratorError(f"pip finds no release of cuDNN {MAJOR}")
    return versions


def _path(word: str) -> Path:
    """A shell leaves the tilde of `--out=~/bindings` alone."""
    return Path(os.path.expanduser(word))


def _version_or_folder(word: str) -> Path:
    is_version = releases.VERSION.fullmatch(word) and not Path(word).is_dir()
    return find_headers(releases.headers_of(word) if is_version else _path(word))


def _read(folder: Path) -> Headers:
    headers = read_headers(folder)
    _warn(*headers.warnings)
    return headers


def _bind(folder: Path) -> Bindings:
    from .bindings import bind
    from .parse import parse

    headers = _read(folder)
    _check_major(headers.version, f"{folder} holds")
    return bind(parse(headers), overrides.load())


def _check_major(version: tuple[int, ...], subject: str) -> None:
    if version[0] != MAJOR:
        advice = f"only cuDNN {MAJOR} can be bound. The command `diff` lists what differs"
        raise GeneratorError(f"{subject} cuDNN {dotted(version)}; {advice}")


def _check_target(folder: Path) -> None:
    installed = [*site.getsitepackages(), site.getusersitepackages(), *([] if IS_CHECKOUT else [str(PARENT)])]
    if any(folder.resolve().is_relative_to(Path(place).resolve()) for place in installed):
        raise GeneratorError(f"{folder} is among the installed packages, which only pip may change: give --wheel DIR")
    if folder.exists() and not folder.is_dir():
        raise GeneratorError(f"{folder} is not a folder")


def _unused(bindings: Bindings) -> list[str]:
    if len(bindings.unused) <= MANY:
        return bindings.unused
    tables = Counter(table.source for table in bindings.overrides.tables for _ in table.unused())
    counts = ", ".join(f"{count} in {source}" for source, count in tables.items())
    return [f"overrides match nothing, as is usual for an older release: {counts}. REPORT.md lists them"]


def _warn(*warnings: str) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def _record_prefixes(prefixes: dict[str, str]) -> None:
    """Fixes the names of a new enum's members, so that no later sibling changes them."""
    if prefixes:
        with (overrides.DATA / overrides.PREFIXES).open("a", encoding="utf-8") as file:
            file.writelines(f'{enum} = "{prefix}"\n' for enum, prefix in prefixes.items())
        print(f"recorded in {overrides.PREFIXES}, to be corrected there if poor: {', '.join(prefixes)}")
