"""What the headers cannot say, read from the TOML files in data/."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .errors import GeneratorError

DATA = Path(__file__).parent / "data"
PREFIXES = "enum-prefixes.toml"


@dataclass
class Table:
    """Entries keyed by a C name or a pattern of names. It remembers which were used."""

    source: str
    entries: dict[str, Any]
    used: set[str] = field(default_factory=set)

    def get(self, name: str) -> Any:
        """The first entry that matches, or None. A whole name goes before any pattern."""
        key = name if name in self.entries else next((k for k in self._patterns() if fnmatchcase(name, k)), None)
        if key is None:
            return None
        self.used.add(key)
        return self.entries[key]

    def _patterns(self) -> list[str]:
        return [key for key in self.entries if "*" in key]

    def unused(self) -> list[str]:
        return [key for key in self.entries if key not in self.used]


@dataclass
class Overrides:
    functions: Table
    parameters: Table
    checks: Table
    fused_labels: Table
    kinds: Table
    attributes: Table
    attribute_types: Table
    data_types: Table
    prefixes: Table

    @property
    def tables(self) -> list[Table]:
        return list(vars(self).values())


def load(folder: Path = DATA) -> Overrides:
    def tables(file: str, *sections: str) -> list[Table]:
        try:
            content = tomllib.loads((folder / file).read_text(encoding="utf-8"))
        except (OSError, tomllib.TOMLDecodeError) as error:
            raise GeneratorError(f"{folder / file}: {error}") from None
        return [Table(f"{file} [{section}]", content.get(section, {})) for section in sections]

    return Overrides(
        *tables("functions.toml", "functions", "parameters", "checks", "fused_labels"),
        *tables("backend.toml", "kinds", "attributes", "types", "data_types"),
        *tables(PREFIXES, "prefixes"),
    )
