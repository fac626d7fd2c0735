"""The cache on disk: compiled kernels and tuned choices, one file each. Whatever goes wrong with it is a miss.

A file is one line of JSON, then the payload. The line holds the format's version, the digest of the key, which is also
the file's name, and a checksum of the payload. Files are replaced whole, so processes need no lock to share them.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from cudnn_cy import __version__
from cudnn_cy._core.cache_folder import directory

FORMAT = 1
DEFAULT_LIMIT = 1 << 30
_NAME = re.compile(r"[0-9a-f]{64}\.entry(\..+\.part)?")
_ABANDONED_AFTER = 3600  # seconds, for a file that a process began and never finished
_written_since_trim: int | None = None


class Entry(NamedTuple):
    """One file of the disk cache."""

    path: Path
    kind: str  # "plan", "kernel", "verdict" or "strategy"; "damaged" if it cannot be read
    label: str
    size: int


def limit() -> int:
    """The most bytes that the disk cache keeps: CUDNN_CY_CACHE_LIMIT, or 1 GiB."""
    text = os.environ.get("CUDNN_CY_CACHE_LIMIT") or str(DEFAULT_LIMIT)
    if not text.isdecimal():
        raise ValueError(f"CUDNN_CY_CACHE_LIMIT must be a number of bytes, not {text!r}")
    return int(text)


def load(key: object) -> bytes | None:
    """`key` is anything whose repr says all that the payload depends on."""
    folder, digest = directory(), _digest(key)
    if folder is None:
        return None
    path = folder / f"{digest}.entry"
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid not in (os.getuid(), 0):  # it holds code for the GPU, so another user's is not trusted
                return None
            header, payload = json.loads(file.readline()), file.read()
        if (header["format"], header["key"], header["sha256"]) != (FORMAT, digest, hashlib.sha256(payload).hexdigest()):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    return payload


def store(key: object, kind: str, label: str, payload: bytes) -> None:
    folder, digest, most = directory(), _digest(key), limit()
    if folder is None or len(payload) > most:
        return
    header = {"format": FORMAT, "key": digest, "kind": kind, "label": label}
    header["sha256"] = hashlib.sha256(payload).hexdigest()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".part", f"{digest}.entry.", folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(json.dumps(header).encode() + b"\n" + payload)
            os.replace(partial, folder / f"{digest}.entry")
        except BaseException:
            os.unlink(partial)
            raise
        _trim(len(payload), most)


def entries() -> list[Entry]:
    """What the disk cache holds, the most recently used first."""
    found = []
    for path, status in _files():
        if path.suffix == ".entry":
            try:
                with path.open("rb") as file:
                    header = json.loads(file.readline())
                found.append(Entry(path, str(header["kind"]), str(header["label"]), status.st_size))
            except (OSError, ValueError, KeyError, TypeError):
                found.append(Entry(path, "damaged", "", status.st_size))
    return found


def clear() -> None:
    """Removes the cache's own files, and nothing else in its folder."""
    for path, _ in _files():
        path.unlink(missing_ok=True)


def _digest(key: object) -> str:
    return hashlib.sha256(repr((__version__, key)).encode()).hexdigest()


def _files() -> list[tuple[Path, os.stat_result]]:
    folder, found = directory(), []
    with contextlib.suppress(OSError):
        for path in folder.iterdir() if folder else ():
            with contextlib.suppress(OSError):  # another process may remove it meanwhile
                if _NAME.fullmatch(path.name):
                    found.append((path, path.stat()))
    return sorted(found, key=lambda file: -file[1].st_mtime_ns)


def _trim(written: int, most: int) -> None:
    """Lists the folder at a process's first write, and again whenever it has written a fiftieth of the limit."""
    global _written_since_trim
    if _written_since_trim is not None and _written_since_trim + written < most // 50:
        _written_since_trim += written
        return
    _written_since_trim = total = 0
    for path, status in _files():
        total += status.st_size
        is_stale = time.time() - status.st_mtime > _ABANDONED_AFTER if path.suffix == ".part" else total > most
        if is_stale:
            path.unlink(missing_ok=True)
