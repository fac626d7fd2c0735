"""Lists and reads wheels with pip's own finder and session, which obey every one of the user's settings.

pip has no command that reads a part of a wheel, so this uses its internals. It is therefore a script for a process of
its own, and `index.py` falls back on pip's public commands if it crashes.

    python -P pip_client.py ANSWER.json PROJECT [VERSION FOLDER]
"""

from __future__ import annotations

import importlib
import io
import json
import logging
import re
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

BLOCK = 1 << 18  # the headers lie side by side in a wheel, and one or two blocks hold them all
HEADER = re.compile(r"(?:.*/)?include/(\w+\.h)")
# Offsets count the bytes of the file itself, not those of a compressed transfer.
IDENTITY = {"Accept-Encoding": "identity"}


class NoRanges(Exception):
    """The server did not answer with the bytes that were asked for."""


class RemoteFile(io.RawIOBase):
    """A file on a server, read by range requests."""

    def __init__(self, session: Any, url: str) -> None:
        self.session, self.url, self.position, self.size = session, url, 0, 0
        self._request(0, 0)

    def _request(self, first: int, last: int) -> bytes:
        with self.session.get(self.url, headers={**IDENTITY, "Range": f"bytes={first}-{last}"}, stream=True) as reply:
            served = re.fullmatch(rf"bytes {first}-{last}/(\d+)", reply.headers.get("Content-Range", ""))
            if reply.status_code != 206 or not served:
                raise NoRanges
            self.size = int(served[1])
            return bytes(reply.content)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        end = min(self.position + len(buffer), self.size)
        data = self._request(self.position, end - 1) if self.position < end else b""
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


class Complaints(logging.Handler):
    """pip takes an index that fails for an empty one, and says why only in its log."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith("Could not fetch"):
            self.messages.append(record.getMessage().removesuffix(" - skipping"))


def extract_headers(wheel: Path | IO[bytes], folder: Path) -> None:
    """zipfile checks each file's CRC, which stands in for the hash of a wheel that is read only in part."""
    with zipfile.ZipFile(wheel) as archive:
        for member in sorted(archive.infolist(), key=lambda member: member.header_offset):
            if header := HEADER.fullmatch(member.filename):
                (folder / header[1]).write_bytes(archive.read(member))


def fetch(session: Any, link: Any, folder: Path) -> None:
    if link.is_file:
        return extract_headers(Path(link.file_path), folder)
    url = link.url_without_fragment
    try:
        return extract_headers(io.BufferedReader(RemoteFile(session, url), BLOCK), folder)
    except NoRanges:
        print(f"the server takes no range requests; downloading all of {link.filename}", file=sys.stderr)
    # Beside the result, since /tmp is often too small for a wheel of 700 MB.
    with session.get(url, headers=IDENTITY, stream=True) as reply, tempfile.TemporaryFile(dir=folder) as wheel:
        if not reply.ok:
            raise OSError(f"the server answered {reply.status_code} {reply.reason}")
        for chunk in reply.iter_content(BLOCK):
            wheel.write(chunk)
        return extract_headers(wheel, folder)


def answer(project: str, version: str = "", folder: str = "") -> dict[str, Any]:
    command = importlib.import_module("pip._internal.commands").create_command("install")
    complaints, log = Complaints(), logging.getLogger("pip")
    log.setLevel(logging.DEBUG)
    log.addHandler(complaints)
    options, _ = command.parse_args(["--no-cache-dir", *([] if sys.stdin and sys.stdin.isatty() else ["--no-input"])])
    with command._build_session(options) as session:
        found = command._build_package_finder(options, session).find_all_candidates(project)
        wheels = [candidate for candidate in found if candidate.link.is_wheel]
        if not version:
            return {
                "versions": sorted({str(wheel.version) for wheel in wheels if not wheel.link.is_yanked}),
                "yanked": sorted({str(wheel.version) for wheel in wheels if wheel.link.is_yanked}),
                "problems": complaints.messages,
            }
        problems = []
        for link in sorted((w.link for w in wheels if str(w.version) == version), key=lambda link: not link.is_file):
            try:
                fetch(session, link, Path(folder))
                return {"problems": []}
            except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                problems.append(f"{link.filename}: {error}")
        return {"problems": problems or complaints.messages or ["it is no longer offered"]}


if __name__ == "__main__":
    try:
        Path(sys.argv[1]).write_text(json.dumps(answer(*sys.argv[2:])), encoding="utf-8")
    except Exception as error:  # if the cause is a setting, pip's own commands will meet it too, and explain it
        sys.exit(f"note: pip's session failed ({type(error).__name__}); trying pip's commands instead")
