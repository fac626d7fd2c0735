"""Element types. Python code names them by strings; a View holds DLPack's type code << 8 | bits."""

from typing import Any

import numpy as np

_INT, _UINT, _FLOAT, _BFLOAT, _COMPLEX, _BOOL, _E4M3FN, _E5M2 = 0, 1, 2, 4, 5, 6, 10, 12
_OPAQUE = 3

CODES: dict[str, int] = {
    "float16": _FLOAT << 8 | 16,
    "bfloat16": _BFLOAT << 8 | 16,
    "float32": _FLOAT << 8 | 32,
    "float64": _FLOAT << 8 | 64,
    "int8": _INT << 8 | 8,
    "uint8": _UINT << 8 | 8,
    "int16": _INT << 8 | 16,
    "int32": _INT << 8 | 32,
    "int64": _INT << 8 | 64,
    "bool": _BOOL << 8 | 8,
    "float8_e4m3fn": _E4M3FN << 8 | 8,
    "float8_e5m2": _E5M2 << 8 | 8,
}
NAMES: dict[int, str] = {code: name for name, code in CODES.items()}

_KINDS = {_INT: "int", _UINT: "uint", _FLOAT: "float", _COMPLEX: "complex"}
_NUMPY_KINDS = {"i": _INT, "u": _UINT, "f": _FLOAT, "c": _COMPLEX}
# "float" is left out: it is 32 bits to PyTorch and 64 to NumPy.
_ALIASES = {"half": "float16", "double": "float64"}


def canonical(dtype: Any) -> str:
    """The name of a type given as a string, a NumPy, ml_dtypes, PyTorch or JAX dtype, or bool, int or float."""
    if isinstance(dtype, str):
        text = _ALIASES.get(dtype, dtype)
    elif type(dtype).__module__ == "torch":
        text = str(dtype).removeprefix("torch.")
    elif isinstance(dtype, np.dtype | type):
        try:
            text = np.dtype(dtype).name
        except TypeError:
            text = repr(dtype)
    else:
        raise TypeError(f"{dtype!r} is not a dtype. Use one of {', '.join(CODES)}.")
    if text not in CODES:
        raise _unsupported(text)
    return str(text)


class Name(str):
    """The name of a dtype, which also equals that dtype of NumPy, PyTorch or JAX."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return str.__eq__(self, other)
        try:
            return canonical(other) == str(self)
        except TypeError:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def code(dtype: str) -> int:
    """The View code of a canonical name."""
    return CODES[dtype]


def name(code: int) -> str:
    """The name of a View code. A View may describe any array, so this is where unsupported types are refused."""
    if code in NAMES:
        return NAMES[code]
    kind, bits = divmod(code, 256)
    raise _unsupported(f"{_KINDS[kind]}{bits}" if kind in _KINDS else "of this array")


def itemsize(dtype: str) -> int:
    """Bytes in one element."""
    return (CODES[dtype] & 0xFF) // 8


def is_floating(dtype: str) -> bool:
    return CODES[dtype] >> 8 not in (_INT, _UINT, _BOOL)


def code_of_numpy(dtype: np.dtype[Any]) -> int:
    """The View code of a NumPy dtype, supported or not, as long as its elements are numbers."""
    if dtype.name in CODES:
        return CODES[dtype.name]
    if dtype.kind in "OSUTmM" or dtype.names or not 0 < dtype.itemsize <= 16:
        raise _unsupported(str(dtype))
    kind = _NUMPY_KINDS.get(dtype.kind, _OPAQUE) if dtype.itemsize > 1 else _OPAQUE
    return kind << 8 | dtype.itemsize * 8


def _unsupported(text: str) -> TypeError:
    return TypeError(f"The dtype {text} is not supported. Use one of {', '.join(CODES)}.")
