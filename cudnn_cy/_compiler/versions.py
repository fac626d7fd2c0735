"""What the compiler uses that cuDNN 9.0 lacks. Both the loaded library and the bindings must be new enough for it."""

from __future__ import annotations

from cudnn_cy import bindings as b
from cudnn_cy._core import loader

ENGINE_WORKSPACE = 90200  # before it, only a built plan tells its workspace
PAGED_CACHE = 90500
DEVICE_PROPERTIES = 90800
SINKS = 91300
EXPERTS = 91800


def has(version: int) -> bool:
    return min(b.get_version(), b.VERSION) >= version


def require(version: int, feature: str) -> None:
    needed = f"{feature} needs cuDNN {version // 10000}.{version // 100 % 100} or later"
    if b.get_version() < version:
        library = loader.load()
        raise b.NotSupportedError(f"{needed}, but {library.version_text} is loaded ({library.path})")
    if not has(version):
        raise b.NotSupportedError(
            f"{needed}, but the bindings were generated from {b.MAJOR}.{b.MINOR}.{b.PATCHLEVEL}: "
            "`cudnn-cy generate` makes newer ones"
        )
