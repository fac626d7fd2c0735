"""Inspects and clears what cudnn-cy keeps so that it need not compile or tune twice."""

from cudnn_cy._compiler import cache as _compiled
from cudnn_cy._compiler import disk as _disk
from cudnn_cy._compiler.disk import Entry, directory, entries, limit
from cudnn_cy._tracing import cache as _signatures

__all__ = ["Entry", "clear", "directory", "entries", "limit"]


def clear(*, disk: bool = True) -> None:
    """Empties the caches in memory and, unless `disk` is false, the one on disk. Plans and replays keep working."""
    _signatures.clear()
    _compiled.clear()
    if disk:
        _disk.clear()
