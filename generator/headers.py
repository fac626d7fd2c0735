"""Finds a release's headers wherever its packaging puts them, reads them, and checks that they belong together."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from .errors import GeneratorError

MAIN = "cudnn.h"
# Where to look below the given folder. The first pattern that finds anything decides.
PLACES = (
    "",
    "include/",  # a wheel's nvidia/cudnn, a conda environment, NVIDIA's archive
    "include/*/",  # Debian's /usr
    "nvidia/cudnn/include/",  # site-packages, an unpacked wheel
    "lib/python*/site-packages/nvidia/cudnn/include/",  # a virtual environment
    "*/",  # Debian's /usr/include
    "*/include/",  # the folder in which an archive was unpacked
    "*/include/*/",  # an unpacked Debian package
    "targets/*/include/",  # the CUDA toolkit
)

_NAME = re.compile(r"(cudnn\w*?)(?:_v(\d+))?\.h")
_COMMENT_OR_STRING = re.compile(r'"(?:\\.|[^"\\\n])*"|/\*.*?(?:\*/|\Z)|//[^\n]*', flags=re.S)
_STRAY = re.compile(r"[^\t\v\f -~]|\$")
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<](cudnn\w*\.h)[">]', flags=re.M)
_VERSION_PART = re.compile(r"^\s*#\s*define\s+CUDNN_(?:\w+_)?(MAJOR|MINOR|PATCH)(?:LEVEL)?\s+(\d+)\b", flags=re.M)


@dataclass(frozen=True)
class Header:
    path: Path
    text: str
    code: str  # the text without its comments, line for line

    @property
    def version(self) -> tuple[int, ...] | None:
        """The release that it says it belongs to. Not every header says."""
        parts = dict(_VERSION_PART.findall(self.code))
        return tuple(int(parts[part]) for part in ("MAJOR", "MINOR", "PATCH")) if len(parts) == 3 else None


@dataclass
class Headers:
    files: dict[str, Header]  # cudnn.h and all that it includes, by the names under which they are included
    warnings: list[str] = field(default_factory=list)

    @property
    def version(self) -> tuple[int, ...]:
        versions = [header.version for header in self.files.values() if header.version]
        if not versions:
            raise GeneratorError(f"{self.files[MAIN].path} does not declare cuDNN: it has no version")
        return versions[0]


def find_headers(folder: Path | None = None) -> Path:
    """The folder with cudnn.h in or below `folder`, or by default that of the installed cuDNN wheel."""
    if folder is None:
        for place in (Path(entry, "nvidia", "cudnn", "include") for entry in sys.path):
            if (place / MAIN).is_file():
                return place.absolute()
        raise GeneratorError(
            "no cuDNN wheel is installed: run `pip install nvidia-cudnn-cu12`, or give --cudnn VERSION or --headers DIR"
        )
    if folder.is_file() and _NAME.fullmatch(folder.name):
        folder = folder.parent
    if not folder.is_dir():
        raise GeneratorError(f"{folder} is not a folder" + (": unpack it first" if folder.is_file() else ""))
    for pattern in PLACES:
        mains = [path for name in (MAIN, "cudnn_v[0-9]*.h") for path in sorted(folder.glob(pattern + name))]
        places = list({path.parent.resolve(): path.parent for path in mains if path.is_file()}.values())
        if len(places) > 1:
            raise GeneratorError(f"{folder} holds several sets of headers; give one of {', '.join(map(str, places))}")
        if places:
            return places[0].absolute()
    raise GeneratorError(f"there is no cudnn.h in {folder}, nor in a folder `include` below it")


def read_headers(folder: Path) -> Headers:
    """cudnn.h and its includes. The folder's other files stay out: it may be /usr/include, or hold an older release."""
    spellings = _spellings(folder)
    headers = Headers({})

    def read(name: str, includer: Path) -> None:
        paths = spellings.get(_plain(name))
        if not paths:
            raise GeneratorError(f"{folder / name} is missing; {includer} needs it")
        header = headers.files[name] = _read(paths[0])
        _check_whole(header)
        # A stale twin is the only sign of a mixture that a header without a version can give.
        if paths[1:] and _read(paths[1]).code.split() != header.code.split():
            headers.warnings.append(f"{paths[0]} differs from its twin {paths[1].name}, which is ignored")
        for included in _INCLUDE.findall(header.code):
            if included not in headers.files:
                read(included, header.path)

    read(MAIN, folder)
    _check_one_release(headers)
    included = set(map(_plain, headers.files))
    for name in sorted(spellings.keys() - included):
        other = _read(spellings[name][0])
        if "CUDNNWINAPI" in other.code and other.version in (None, headers.version):
            headers.warnings.append(f"{other.path} is left out, because {headers.files[MAIN].path} does not include it")
    return headers


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _plain(name: str) -> str:
    return re.sub(r"_v\d+\.h$", ".h", name)


def _spellings(folder: Path) -> dict[str, list[Path]]:
    """cudnn_ops.h -> that file, then cudnn_ops_v9.h. Debian ships only the latter, and links to it on installing."""
    names = [match for path in folder.glob("cudnn*.h") if path.is_file() and (match := _NAME.fullmatch(path.name))]
    spellings: dict[str, list[Path]] = {}
    for match in sorted(names, key=lambda match: -int(match[2] or sys.maxsize)):
        spellings.setdefault(f"{match[1]}.h", []).append(folder / match[0])
    return spellings


def _read(path: Path) -> Header:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise GeneratorError(f"{path} is not UTF-8: {error}") from None
    return Header(path, text, _COMMENT_OR_STRING.sub(_blank_comment, text))


def _blank_comment(found: re.Match[str]) -> str:
    return found[0] if found[0].startswith('"') else " " + "\n" * found[0].count("\n")


def _check_whole(header: Header) -> None:
    """A compiler accepts a header cut short before its include guard, and then blames another file, or none."""
    opened, closed = (len(re.findall(rf"^\s*#\s*{word}", header.code, flags=re.M)) for word in ("if", "endif"))
    if opened > closed:
        raise GeneratorError(f"{header.path} is truncated: it ends inside an #if")
    if not re.search(r";|#\s*(define|include)", header.code):
        raise GeneratorError(f"{header.path} is truncated, or no header: it declares nothing")
    for number, line in enumerate(header.code.split("\n"), 1):
        # In a macro, such a character is no error to the compiler, and the constant would just be lost.
        if stray := _STRAY.search(_COMMENT_OR_STRING.sub("", line)):
            raise GeneratorError(f"{header.path}:{number}: the stray character {stray[0]!a}, in code")


def _check_one_release(headers: Headers) -> None:
    by_version: dict[tuple[int, ...], list[Path]] = {}
    for header in headers.files.values():
        if header.version:
            by_version.setdefault(header.version, []).append(header.path)
    if len(by_version) > 1:
        *odd, (usual, others) = sorted(by_version.items(), key=lambda item: len(item[1]))
        strays = "; ".join(f"{path} is of {dotted(version)}" for version, paths in odd for path in paths)
        rest = ", ".join(path.name for path in others)
        raise GeneratorError(f"the headers mix releases of cuDNN: {strays}, but {dotted(usual)} is that of {rest}")
