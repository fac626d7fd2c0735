"""The generator's commands."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import overrides, releases
from .errors import GeneratorError
from .headers import find_headers

SUCCESS, CHECK_FAILED, BAD_INPUT = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m generator", description="Generates cudnn-cy's bindings.")
    add_commands(parser.add_subparsers(required=True, metavar="COMMAND"))
    return run(parser.parse_args(argv))


def add_commands(commands: Any) -> None:
    generate = commands.add_parser("generate", help="write the bindings for a set of cuDNN headers")
    source = generate.add_mutually_exclusive_group()
    source.add_argument("--headers", type=Path, metavar="DIR", help="default: those of the installed cuDNN wheel")
    source.add_argument("--cudnn", metavar="VERSION", help="get the headers of 9.19 or 9.19.0.56 through pip's index")
    generate.add_argument("--out", type=Path, metavar="DIR", help="default: generated/ in a checkout")
    generate.add_argument("--check", action="store_true", help="write nothing; exit with 1 if the output is stale")
    generate.set_defaults(command=_generate)


def run(arguments: argparse.Namespace) -> int:
    try:
        return int(arguments.command(arguments))
    except ModuleNotFoundError as error:
        if error.name not in ("clang", "jinja2"):
            raise
        print("error: the generator needs libclang and Jinja2: run `pip install libclang jinja2`", file=sys.stderr)
    except (GeneratorError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    return BAD_INPUT


def _generate(arguments: argparse.Namespace) -> int:
    # Imported late, so that the other commands work without the codegen extra.
    from . import output
    from .bindings import bind
    from .parse import parse
    from .render import render

    folder = arguments.out or _checkout() / "generated"
    headers = find_headers(arguments.headers if arguments.cudnn is None else releases.headers_of(arguments.cudnn))
    bindings = bind(parse(headers), overrides.load())
    files = render(bindings)
    for warning in bindings.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    version = f"cuDNN {bindings.api.version_text}"
    if arguments.check:
        stale = output.stale_files(folder, files)
        print(f"{folder} is stale for {version}: {', '.join(stale)}" if stale else f"{folder} is current for {version}")
        return CHECK_FAILED if stale else SUCCESS
    changed = output.write(folder, files)
    if arguments.out is None:
        _record_prefixes(bindings.new_prefixes)
    print(
        f"{folder}: {len(bindings.api.functions)} functions of {version}; {len(changed)} of {len(files)} files changed"
    )
    return SUCCESS


def _checkout() -> Path:
    root = Path(__file__).resolve().parent.parent
    if not (root / "pyproject.toml").is_file():
        raise GeneratorError("this is an installed copy, whose bindings are never overwritten: give --out DIR")
    return root


def _record_prefixes(prefixes: dict[str, str]) -> None:
    """Fixes the names of a new enum's members, so that no later sibling changes them."""
    if prefixes:
        with (overrides.DATA / overrides.PREFIXES).open("a", encoding="utf-8") as file:
            file.writelines(f'{enum} = "{prefix}"\n' for enum, prefix in prefixes.items())
        print(f"recorded in {overrides.PREFIXES}, to be corrected there if poor: {', '.join(prefixes)}")
