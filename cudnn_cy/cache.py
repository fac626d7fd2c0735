"""Inspects and clears what cudnn-cy keeps so that it need not compile or tune twice."""

from cudnn_cy._compiler.caching import disk as _disk
from cudnn_cy._compiler.caching import process as _compiled
from cudnn_cy._compiler.caching.disk import Entry, entries, limit
from cudnn_cy._core.cache_folder import directory
from cudnn_cy._tracing import signature_tables as _signature_tables

__all__ = ["Entry", "clear", "directory", "entries", "limit"]


def clear(*, disk: bool = True) -> None:
    """Empties the caches in memory and, unless `disk` is false, the one on disk. Plans and replays keep working."""
    _signature_tables.clear()
    _compiled.clear()
    if disk:
        _disk.clear()
