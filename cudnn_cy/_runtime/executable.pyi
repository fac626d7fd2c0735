from collections.abc import Callable, Iterable, Sequence

from cudnn_cy._runtime.steps import Launch

class Executable:
    def __init__(
        self,
        device: int,
        steps: Iterable[Launch],
        arena_size: int,
        array_count: int,
        scalar_count: int,
        derive: Callable[[tuple[float, ...]], Sequence[float]] | None = None,
        keep: object = None,
        predecessors: Sequence[Sequence[int]] | None = None,
    ) -> None: ...
    @property
    def device(self) -> int: ...
    @property
    def steps(self) -> tuple[Launch, ...]: ...
    @property
    def arena_size(self) -> int: ...
    @property
    def array_count(self) -> int: ...
    @property
    def scalar_count(self) -> int: ...
    @property
    def derive(self) -> Callable[[tuple[float, ...]], Sequence[float]] | None: ...
    def run(self, addresses: Sequence[int], scalars: Sequence[float] = (), stream: object = None) -> None: ...
