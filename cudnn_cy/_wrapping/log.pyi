from collections.abc import Callable
from typing import TypeAlias

from cudnn_cy.bindings import enums, structs

_Callback: TypeAlias = Callable[[enums.Severity, structs.Debug, str], object]

def set_callback(mask: int, fptr: _Callback | None) -> None: ...
def get_callback() -> tuple[int, _Callback | int | None]: ...
