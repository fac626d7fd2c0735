"""Compares the rendered files with a folder, and replaces its content all at once."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from .errors import GeneratorError
from .render import BANNER


def stale_files(folder: Path, files: dict[str, str]) -> list[str]:
    """The names that are missing from `folder`, different there, or left over."""
    present = {path.name: path.read_bytes() for path in _sources(folder)}
    wanted = {name: text.encode() for name, text in files.items()}
    return sorted(name for name in present.keys() | wanted.keys() if present.get(name) != wanted.get(name))


def write(folder: Path, files: dict[str, str]) -> list[str]:
    """Makes `folder` hold `files`, and returns the names that changed. On any failure it stays as it was."""
    folder = folder.resolve()
    for path in _sources(folder):
        if not path.is_file() or BANNER.encode() not in path.read_bytes()[:200]:
            raise GeneratorError(f"{folder} holds {path.name}, which was not generated; give an empty folder")
    changed = stale_files(folder, files)
    if not changed:
        return changed
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        # Unchanged files keep their dates and compiled modules stay, so that the next build is incremental.
        if folder.exists():
            shutil.copytree(folder, new)
        new.mkdir(exist_ok=True)
        for name in changed:
            if name in files:
                (new / name).write_bytes(files[name].encode())
            else:
                (new / name).unlink()
        if folder.exists():
            folder.rename(old)
        try:
            new.rename(folder)
        except BaseException:
            if old.exists():
                old.rename(folder)
            raise
    return changed


def _sources(folder: Path) -> list[Path]:
    if not folder.exists():
        return []
    return [path for path in folder.iterdir() if path.suffix != ".so" and path.name != "__pycache__"]
