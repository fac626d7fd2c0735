"""Where the disk cache lies. The generator imports this too, in a checkout that is not built."""

import os
from pathlib import Path


def directory() -> Path | None:
    """The disk cache's folder: CUDNN_CY_CACHE_DIR, or cudnn-cy in the user's cache. None if that variable is "off"."""
    chosen = os.environ.get("CUDNN_CY_CACHE_DIR")
    if chosen:
        return None if chosen.lower() == "off" else Path(chosen).expanduser()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "cudnn-cy") if os.path.isabs(home) else None
