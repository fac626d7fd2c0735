"""Finds the folder that holds cudnn.h."""

from __future__ import annotations

import sys
from pathlib import Path

from .errors import GeneratorError


def find_headers(folder: Path | None = None) -> Path:
    """The folder with cudnn.h: `folder` or its `include`, or by default that of the installed cuDNN wheel."""
    if folder is not None:
        if not folder.is_dir():
            raise GeneratorError(f"{folder} is not a folder")
        places = [folder, folder / "include"]
        advice = f"there is no cudnn.h in {folder} or in {folder / 'include'}"
    else:
        places = [Path(entry, "nvidia", "cudnn", "include") for entry in sys.path]
        advice = "no cuDNN wheel is installed: run `pip install nvidia-cudnn-cu12`, or give --headers DIR"
    for place in places:
        if (place / "cudnn.h").is_file():
            return place.absolute()
    raise GeneratorError(advice)
