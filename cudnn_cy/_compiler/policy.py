"""The options that change what is compiled."""

from dataclasses import dataclass

from cudnn_cy import bindings as b

FixedAlgorithm = b.ConvolutionFwdAlgo | b.ConvolutionBwdDataAlgo | b.ConvolutionBwdFilterAlgo


@dataclass(frozen=True, eq=False, kw_only=True)
class Policy:
    allow_tf32: bool = False
    deterministic: bool = False
    autotune: bool = False
    verify: bool = False
    dynamic: bool = False
    workspace_limit: int | None = None  # bytes, for each step
    # Of every convolution and matmul: a backend engine's global index, or a fixed-function algorithm.
    engine: int | FixedAlgorithm | None = None

    def _key(self) -> tuple[object, ...]:
        # An algorithm is an int, and must not be taken for the engine of the same number.
        return (*vars(self).values(), type(self.engine))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())
