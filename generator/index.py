"""Asks the package indexes that pip is set up with for the releases of cuDNN, and for the headers of one."""

from __future__ import annotations

import importlib.util
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import pip_client
from .errors import GeneratorError

PROJECT = "nvidia-cudnn-cu12"
CLIENT = Path(pip_client.__file__)


@dataclass
class Listing:
    versions: list[str]
    yanked: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # of the indexes that could not be read


def list_releases() -> Listing:
    if answer := _ask_client():
        return Listing(**answer)
    done = pip("index", "versions", PROJECT)
    listed = re.search(r"^Available versions: (.*)", done.stdout, flags=re.M)
    return Listing(listed[1].split(", ")) if listed else Listing([], problems=[_last_words(done)])


def fetch_headers(version: str, folder: Path) -> None:
    """Writes the headers of exactly that release into `folder`."""
    answer = _ask_client(version, str(folder))
    problems = answer["problems"] if answer else _download(version, folder)
    if problems:
        raise GeneratorError(f"cannot get {PROJECT} {version}: {'; '.join(problems)}")
    if not any(folder.glob("cudnn*.h")):
        raise GeneratorError(f"the wheel of {PROJECT} {version} holds no headers")


def pip(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    _require_pip()
    command = [sys.executable, "-P", "-m", "pip", "--disable-pip-version-check", "--no-input", *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def _last_words(done: subprocess.CompletedProcess[str]) -> str:
    return done.stderr.strip().rpartition("\n")[2]


def _require_pip() -> None:
    if not importlib.util.find_spec("pip"):
        raise GeneratorError(f"this needs pip, which this Python lacks: run `{sys.executable} -m ensurepip`")


def _ask_client(*arguments: str) -> dict[str, Any] | None:
    """None if the client does not work with this release of pip."""
    _require_pip()
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        # The client's output is a note or pip's prompt for a password, and must stay out of our own.
        subprocess.run([sys.executable, "-P", CLIENT, answer, PROJECT, *arguments], stdout=2)
        return dict(json.loads(answer.read_bytes())) if answer.exists() else None


def _download(version: str, folder: Path) -> list[str]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        done = pip("download", "--no-deps", "--only-binary=:all:", "--dest", scratch, f"{PROJECT}=={version}")
        if done.returncode:
            return [_last_words(done)]
        try:
            pip_client.extract_headers(next(Path(scratch).glob("*.whl")), folder)
        except zipfile.BadZipFile as error:
            return [str(error)]
    return []
