"""The cudnn-cy command."""

import argparse
from collections.abc import Sequence

from cudnn_cy import __version__
from cudnn_cy._codegen import cli as codegen


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cudnn-cy", description="cuDNN 9 for Python and Cython.")
    parser.add_argument("--version", action="version", version=f"cudnn-cy {__version__}")
    codegen.add_commands(parser.add_subparsers(required=True, metavar="COMMAND"))
    return codegen.run(parser.parse_args(argv))
