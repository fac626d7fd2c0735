from collections.abc import Sequence
from typing import TypeAlias

from cudnn_cy.bindings import Descriptor, backend

_Addresses: TypeAlias = Sequence[tuple[int, int]]

BASE_ABSOLUTE: int
BASE_ARENA: int
BASE_SCALARS: int
BASE_KEY: int
BASE_FIRST_ARRAY: int

class Launch:
    def __init__(self, addresses: _Addresses, keep: object = None) -> None: ...

class PlanLock: ...

class BackendLaunch(Launch):
    def __init__(
        self, plan: backend.ExecutionPlan, lock: PlanLock, uids: Sequence[int], addresses: _Addresses
    ) -> None: ...

class Module:
    def __init__(self, cubin: bytes, name: str) -> None: ...

class KernelLaunch(Launch):
    def __init__(
        self,
        kernel: Module,
        blocks: int,
        threads: tuple[int, int],
        addresses: _Addresses,
        constants: bytes,
    ) -> None: ...

class FixedLaunch(Launch):
    def __init__(
        self,
        descriptors: Sequence[Descriptor | None],
        integers: Sequence[int],
        reals: Sequence[float],
        addresses: _Addresses,
        is_double: bool,
    ) -> None: ...
