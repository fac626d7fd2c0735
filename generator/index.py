"""Gets the list of cuDNN's releases, and the headers of one, through pip's commands and so with the user's settings."""

from __future__ import annotations

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from .errors import GeneratorError

PROJECT = "nvidia-cudnn-cu12"
HEADER = re.compile(r"(?:.*/)?include/(\w+\.h)")


@dataclass
class Listing:
    versions: list[str]  # without those that were yanked
    problems: list[str]  # of the indexes that could not be read


def list_releases() -> Listing:
    with tempfile.TemporaryDirectory() as scratch:
        log = _query(Path(scratch), "index", "versions", PROJECT)
    listed = re.search(r"Available versions: (.*)", log)
    return Listing(listed[1].split(", ") if listed else [], _problems(log))


def fetch_headers(version: str, folder: Path) -> None:
    """Writes the headers of exactly that release into `folder`."""
    print(f"downloading {PROJECT} {version} for its headers", file=sys.stderr)
    # Beside the result, since /tmp is often too small for a wheel of 700 MB.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        log = _query(Path(scratch), "download", "--no-deps", "--dest", scratch, f"{PROJECT}=={version}")
        wheel = next(Path(scratch).glob("*.whl"), None)
        if wheel is None:
            raise GeneratorError("\n  ".join([f"pip cannot get {PROJECT} {version}", *_problems(log)]))
        _extract_headers(wheel, folder)
    if not any(folder.glob("cudnn*.h")):
        raise GeneratorError(f"the wheel of {PROJECT} {version} holds no headers")


def pip(*arguments: str | Path, **environment: str) -> subprocess.CompletedProcess[str]:
    if not importlib.util.find_spec("pip"):
        raise GeneratorError(f"this needs pip, which this Python lacks: run `{sys.executable} -m ensurepip`")
    command = [sys.executable, "-P", "-m", "pip", "--disable-pip-version-check", "--no-input", *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", env=os.environ | environment)


def _query(scratch: Path, *arguments: str) -> str:
    """Runs a pip command on wheels alone, and returns its log: only there does pip say why an index failed."""
    log = scratch / "pip.log"
    done = pip(*arguments, "--only-binary=:all:", "--no-cache-dir", "--log", log, TMPDIR=str(scratch))
    if not log.exists():
        raise GeneratorError(f"pip does not start: {(done.stderr or done.stdout).strip()}")
    return log.read_text(encoding="utf-8", errors="replace")


def _problems(log: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"^\S+ +(?:ERROR: )?((?<=ERROR: ).*|Could not fetch .*)", log, flags=re.M)))


def _extract_headers(wheel: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.namelist():
                if header := HEADER.fullmatch(member):
                    (folder / header[1]).write_bytes(archive.read(member))
    except (zipfile.BadZipFile, zlib.error) as error:
        raise GeneratorError(f"{wheel.name} is damaged: {error}") from None
