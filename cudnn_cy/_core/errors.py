"""What can go wrong below cuDNN's own statuses."""


class LibraryError(RuntimeError):
    """cuDNN, or a library that it needs, cannot be loaded."""

    __module__ = "cudnn_cy"


class NoDeviceError(RuntimeError):
    """This process has no GPU that it can use."""

    __module__ = "cudnn_cy"


class VerificationError(RuntimeError):
    """With `verify=True`, a step disagreed with its unfused run. `engine` and `operations` are the step's."""

    __module__ = "cudnn_cy"

    def __init__(self, message: str, engine: int | str | None = None, operations: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.engine, self.operations = engine, operations


class DriverError(RuntimeError):
    """A call into the CUDA driver failed; `code` is its CUresult."""

    __module__ = "cudnn_cy"

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code
