"""The memory caches of other libraries. They and ours share a GPU, and none can see the others."""

import contextlib
import functools
import sys


def release_those_of_others() -> None:
    """Has PyTorch and CuPy, if they are in use, give the driver what they hold and no array needs."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    with contextlib.suppress(RuntimeError):  # a capture is under way
        if torch is not None:
            torch.cuda.empty_cache()
        if cupy is not None:
            cupy.get_default_memory_pool().free_all_blocks()


def is_exhaustion(error: Exception) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(error, MemoryError) or (torch is not None and isinstance(error, torch.cuda.OutOfMemoryError))


def as_memory_error(error: Exception) -> Exception:
    """PyTorch's error for a full GPU is no MemoryError. This one is both, so either `except` catches it."""
    return error if isinstance(error, MemoryError) or not is_exhaustion(error) else _both(*error.args)


def _both(*args: object) -> Exception:
    return _class_of_both()(*args)


@functools.cache
def _class_of_both() -> type[Exception]:
    import torch  # it is loaded, unless the error is being unpickled

    members = {"__module__": "cudnn_cy", "__reduce__": lambda self: (_both, self.args)}
    return type("OutOfMemoryError", (torch.cuda.OutOfMemoryError, MemoryError), members)
