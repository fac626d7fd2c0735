"""Builds a wheel of the whole package around other bindings, from a copy of the sources that are installed with it."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

from . import index, output
from .errors import GeneratorError
from .render import TEMPLATES

# Links to the project's own build files. Their suffix ships them with the templates; they are copied unchanged.
PROJECT = TEMPLATES / "project"


def build_wheel(package: Path, files: dict[str, str], version: str, folder: Path) -> Path:
    """`package` is the folder cudnn_cy, `files` replace its bindings, and `version` is that of their headers."""
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):  # found out now, and not after minutes of compiling
        raise GeneratorError(f"{folder} cannot be written to")
    with tempfile.TemporaryDirectory(prefix="cudnn-cy-") as scratch:
        source, built = Path(scratch, "source"), Path(scratch, "built")
        shutil.copytree(package, source / "cudnn_cy", ignore=shutil.ignore_patterns("*.so", "__pycache__", "bindings"))
        output.write(source / "cudnn_cy" / "bindings", files)
        for path in PROJECT.glob("*.j2"):
            shutil.copyfile(path, source / path.stem)
        # pip would not replace an installed copy by a wheel of the very same version.
        (source / "setup.cfg").write_text(f"[egg_info]\ntag_build = +cudnn{version}\n", encoding="utf-8")
        done = index.pip("wheel", "--no-deps", "--wheel-dir", built, source)
        if done.returncode:
            raise GeneratorError(f"pip could not build the wheel:\n{done.stderr.rstrip()}")
        [wheel] = built.glob("*.whl")
        return Path(shutil.move(wheel, folder / wheel.name))
