from collections.abc import Sequence

from cudnn_cy._core import cublas
from cudnn_cy._runtime.steps import Launch

class Matmul(Launch):
    def __init__(
        self,
        product: cublas.Descriptors,
        algorithm: cublas.Algorithm,
        alpha: float,
        beta: float,
        addresses: Sequence[tuple[int, int]],
    ) -> None: ...
