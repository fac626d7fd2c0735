"""From a version as a user writes it to a folder with that release's headers, which is kept in the cache."""

from __future__ import annotations

import atexit
import bisect
import functools
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from cudnn_cy._core import cache_folder

from . import index
from .errors import GeneratorError

VERSION = re.compile(r"\d+(\.\d+){0,3}", flags=re.ASCII)
NEAR = 3  # releases named on each side of a version that does not exist


def headers_of(wanted: str) -> Path:
    """`wanted` is a whole version such as 9.19.0.56, or the start of one, which means the newest such release."""
    cache = _cache()
    version = _resolve(wanted, [path.name for path in cache.iterdir() if VERSION.fullmatch(path.name)])
    folder = cache / version
    if not folder.is_dir():
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=cache) as scratch:
            fetched = Path(scratch, version)
            fetched.mkdir()
            index.fetch_headers(version, fetched)
            try:
                fetched.rename(folder)
            except OSError:
                if not folder.is_dir():  # else another process was first
                    raise
    return folder


def available() -> list[str]:
    """The releases on offer, oldest first."""
    listing = index.list_releases()
    if not listing.versions:
        raise GeneratorError(_nothing_offered(listing))
    return _in_order(listing.versions)


def numbers(version: str) -> tuple[int, ...]:
    if not VERSION.fullmatch(version):
        raise GeneratorError(f"{version!r} is not a version of cuDNN; write one like 9.19 or 9.19.0.56")
    return tuple(map(int, version.split(".")))


def _resolve(wanted: str, cached: list[str]) -> str:
    start = numbers(wanted)
    if len(start) == 4:  # as in pip, a whole version selects even a release that was yanked
        return ".".join(map(str, start))

    def newest(versions: Iterable[str]) -> str | None:
        return next((v for v in reversed(_in_order(versions)) if numbers(v)[: len(start)] == start), None)

    listing = index.list_releases()
    if version := newest(listing.versions):
        return version
    if version := newest(cached):
        print(f"warning: pip finds no {index.PROJECT} {wanted}; using {version} from the cache", file=sys.stderr)
        return version
    offered = _in_order(listing.versions)
    if not offered:
        raise GeneratorError(_nothing_offered(listing))
    place = bisect.bisect(offered, start, key=numbers)
    near = ", ".join(offered[max(0, place - NEAR) : place + NEAR])
    raise GeneratorError(
        "\n  ".join([f"pip finds no {index.PROJECT} {wanted}; the nearest are {near}", *listing.problems])
    )


def _in_order(versions: Iterable[str]) -> list[str]:
    return sorted(filter(VERSION.fullmatch, versions), key=numbers)


def _nothing_offered(listing: index.Listing) -> str:
    advice = f"pip finds no release of {index.PROJECT}: see `pip config list`, or give a folder of headers"
    return "\n  ".join([advice, *listing.problems])


def _cache() -> Path:
    root = cache_folder.directory()
    if root is None:
        return _temporary_cache()
    folder = root / "headers"
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(exist_ok=True)
    except OSError as error:
        print(f"warning: the headers will not be kept: {error}", file=sys.stderr)
        return _temporary_cache()
    return folder.absolute()


@functools.cache
def _temporary_cache() -> Path:
    folder = tempfile.mkdtemp(prefix="cudnn-cy-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
