"""Tells from an installer's traces which release a file of cuDNN belongs to.

The dispatcher, the heuristics and the engines hold no version, and those of neighbouring releases link with each other.
But archives, conda and distributions put the version in the file's name, and a wheel lists its files in its RECORD.
"""

import csv
import glob
import os
import re
from collections.abc import Sequence
from typing import NamedTuple


class Wheel(NamedTuple):
    """An installed cuDNN wheel. `files` gives the size and the RECORD's digest of each library, by its real path."""

    name: str
    version: str
    files: dict[str, tuple[int, str]]

    @property
    def pin(self) -> str:
        return f"{self.name}=={self.version}"

    def lists(self, path: str) -> bool:
        """Whether the file has the place and the size that this wheel gave it."""
        entry = self.files.get(os.path.realpath(path))
        return entry is not None and os.path.isfile(path) and entry[0] == os.path.getsize(path)


def wheels_in(site: str) -> list[Wheel]:
    """The cuDNN wheels of a folder on sys.path."""
    found = []
    for folder in sorted(glob.glob(f"{glob.escape(site)}/nvidia_cudnn_*cu*.dist-info")):
        name, _, version = os.path.basename(folder).removesuffix(".dist-info").partition("-")
        if files := _recorded(site, os.path.join(folder, "RECORD")):
            found.append(Wheel(name.replace("_", "-"), version, files))
    return found


def wheels_of(folder: str) -> list[Wheel]:
    """The wheels that install into a folder such as site-packages/nvidia/cudnn/lib."""
    folder = os.path.realpath(folder)
    wheels = wheels_in(os.path.normpath(os.path.join(folder, "..", "..", "..")))
    return [wheel for wheel in wheels if any(os.path.dirname(path) == folder for path in wheel.files)]


def mixture(paths: Sequence[str]) -> str | None:
    """Which two of these files are known not to belong together, in words; None if no two are."""
    real = {path: os.path.realpath(path) for path in paths}
    wheels = {folder: wheels_of(folder) for folder in set(map(os.path.dirname, real.values()))}
    known: list[tuple[str, set[str]]] = []  # the releases that each file may be of
    strangers = []
    for path in paths:
        beside = wheels[os.path.dirname(real[path])]
        if named := re.search(r"\.so\.(\d+\.\d+\.\d+)$", real[path]):
            known.append((path, {named[1]}))
        elif versions := {".".join(wheel.version.split(".")[:3]) for wheel in beside if wheel.lists(path)}:
            known.append((path, versions))
        elif any(real[path] in wheel.files for wheel in beside):
            strangers.append(path)
    for path, versions in known:
        for other, others in known:
            if versions.isdisjoint(others):
                return f"{path} is {' or '.join(sorted(versions))}, {other} is {' or '.join(sorted(others))}"
    # Stripping or relinking a whole installation changes most of its files, and mixes nothing.
    if strangers and len(strangers) < len(known):
        return f"{known[0][0]} is {' or '.join(sorted(known[0][1]))}, {strangers[0]} is not the file of that wheel"
    return None


def _recorded(site: str, record: str) -> dict[str, tuple[int, str]]:
    try:
        with open(record, encoding="utf-8", newline="") as file:
            rows = [row for row in csv.reader(file) if len(row) == 3 and "/libcudnn" in row[0] and row[2].isdecimal()]
    except (OSError, ValueError, csv.Error):
        return {}
    # Only the folder is resolved, so that a link put in a file's place does not pass for the file.
    places = (os.path.split(os.path.join(site, row[0])) for row in rows)
    paths = (os.path.join(os.path.realpath(folder), name) for folder, name in places)
    return {path: (int(size), digest) for path, (_, digest, size) in zip(paths, rows, strict=True)}
