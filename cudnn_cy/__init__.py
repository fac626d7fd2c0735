"""All of cuDNN 9 for Python and Cython. Importing it loads neither cuDNN nor the CUDA driver."""

import typing as _typing
from importlib import import_module as _import_module

__version__ = "0.2.0"

if _typing.TYPE_CHECKING:
    from cudnn_cy import bindings as bindings
    from cudnn_cy import cache as cache
    from cudnn_cy import errata as errata
    from cudnn_cy import interop as interop
    from cudnn_cy import layers as layers
    from cudnn_cy._ops.exports import *  # noqa: F403
    from cudnn_cy._public import *  # noqa: F403
    from cudnn_cy.bindings.errors import *  # noqa: F403
else:
    # Everything is imported on first use, so that importing the package costs next to nothing.
    def __getattr__(name: str) -> object:
        if name in ("bindings", "cache", "errata", "interop", "layers"):
            return _import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            public = _import_module(f"{__name__}._public")
            globals().update({each: getattr(public, each) for each in public.__all__}, __all__=public.__all__)
            if name in globals():
                return globals()[name]
            raise _import_module(f"{__name__}._core.spelling").missing(f"module {__name__!r}", name, __dir__())
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), "bindings", "cache", "errata", "interop", "layers", "__version__"})
