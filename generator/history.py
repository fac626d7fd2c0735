"""The release that introduced each function, derived from the releases' headers and kept in data/."""

from __future__ import annotations

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from .errors import GeneratorError
from .model import Api

FILE = Path(__file__).parent / "data" / "introduced.toml"
FIRST = "9.0.0"
_PREAMBLE = "# Written by `make history`: the first release whose headers declare each function. Do not edit."


@dataclass
class History:
    through: str = ""  # the newest release that was read, such as 9.29.0.40
    introduced: dict[str, str] = field(default_factory=dict)  # C name -> a release such as 9.5.0

    def add(self, release: str, api: Api) -> None:
        """Releases must be added oldest first."""
        self.through = release
        for name in api.functions:
            self.introduced.setdefault(name, api.version_text)

    def sentence(self, function: str) -> str:
        """For a docstring. Empty for a function that is newer than the record."""
        release = self.introduced.get(function)
        return "" if release is None else "In every cuDNN 9." if release == FIRST else f"New in cuDNN {release}."

    def newer_than_first(self, functions: Iterable[str]) -> dict[str, str]:
        return {name: self.introduced[name] for name in functions if self.introduced.get(name, FIRST) != FIRST}


def load(path: Path = FILE) -> History:
    try:
        return History(**tomllib.loads(path.read_text(encoding="utf-8")))
    except (OSError, TypeError, tomllib.TOMLDecodeError) as error:
        raise GeneratorError(f"{path}: {error}") from None


def save(history: History, path: Path) -> None:
    lines = [_PREAMBLE, f'through = "{history.through}"', "", "[introduced]"]
    lines += [f'{name} = "{release}"' for name, release in history.introduced.items()]
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text("\n".join([*lines, ""]), encoding="utf-8")
    partial.replace(path)
