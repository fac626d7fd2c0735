"""The cudnn-cy command."""

import argparse
import sys
from collections.abc import Sequence

from cudnn_cy import __version__
from cudnn_cy._codegen import cli as codegen


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cudnn-cy", description="cuDNN 9 for Python and Cython.")
    parser.add_argument("--version", action="version", version=f"cudnn-cy {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    codegen.add_commands(commands)
    cache = commands.add_parser("cache", help="list the compiled kernels and tuned choices on disk")
    cache.add_argument("--clear", action="store_true", help="remove them first")
    cache.set_defaults(command=_cache)
    doctor = commands.add_parser("doctor", help="show the copies of cuDNN, the driver and the GPUs, and check them")
    doctor.add_argument("--numerics", action="store_true", help="instead, test results on this GPU for about a minute")
    doctor.add_argument("--graphs", type=int, default=64, metavar="N", help="how many random graphs --numerics tries")
    doctor.set_defaults(command=_doctor)
    return codegen.run(parser.parse_args(argv))


def _doctor(arguments: argparse.Namespace) -> int:
    from cudnn_cy._core.errors import LibraryError, NoDeviceError
    from cudnn_cy._doctor import diagnose

    if arguments.numerics:
        from cudnn_cy._numerics import report

        try:
            return codegen.SUCCESS if report.diagnose(max(arguments.graphs, 0)) else codegen.CHECK_FAILED
        except (LibraryError, NoDeviceError) as error:
            print(f"error: --numerics needs cuDNN and a GPU. {error}", file=sys.stderr)
            return codegen.CHECK_FAILED
    return codegen.SUCCESS if diagnose() else codegen.CHECK_FAILED


def _cache(arguments: argparse.Namespace) -> int:
    from cudnn_cy._compiler.caching import disk
    from cudnn_cy._core.cache_folder import directory

    if arguments.clear:
        disk.clear()
    entries = disk.entries()
    for entry in entries:
        print(f"{entry.kind:<9}{entry.size:>10}  {entry.label}")
    total = f"{directory()}: {len(entries)} entries, {sum(entry.size for entry in entries)} bytes"
    print(total if directory() else "The disk cache is off.")
    return codegen.SUCCESS
