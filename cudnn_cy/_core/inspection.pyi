from typing import TypedDict

class _Description(TypedDict):
    ptr: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: int
    read_only: bool
    library: str
    stream: int
    owner: object

class Viewable: ...

def is_array(value: object) -> bool: ...
def describe(array: object) -> _Description: ...
