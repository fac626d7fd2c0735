"""The names that a function and all that it calls use, taken together."""

from __future__ import annotations

from typing import Any

from cudnn_cy._tracing.bytecode import Names, Sign

_PROTOCOLS = (
    "call get getattr getattribute getitem class_getitem missing iter next reversed contains len hash "
    "bool int float complex index array round floor ceil trunc eq ne lt le gt ge neg pos abs invert instancecheck"
)
_OPERATORS = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift"
_IMPLICIT = {"forward", "_forward_hooks", "_forward_pre_hooks"}  # what runs without being named
_IMPLICIT |= {f"__{name}__" for name in _PROTOCOLS.split()}
_IMPLICIT |= {f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")}
TO_TEXT = {"__str__", "__repr__", "__format__"}  # these tend to read all of an object, so they need a sign of use
_PARTS = ("children", "modules", "parameters", "buffers")
_LISTINGS = {"state_dict", *_PARTS, *(f"named_{kind}" for kind in _PARTS)}


class Vocabulary:
    """The union of the fields of `Names`."""

    def __init__(self) -> None:
        self.attributes, self.reads = set(_IMPLICIT), set(_IMPLICIT)
        self.globals: set[str] = set()
        self.fragments: set[str] = set()
        self.stores: set[str] = set()
        self.wholes: set[str] = set()
        self.callees: set[str] = set()
        self.signs: set[Sign] = set()
        self.items: dict[str, set[Any]] = {}  # by the name of a container, its constant keys
        self.texts: set[str] = set()  # the strings that were reached
        self.of_tensors: set[str] = set()  # the attributes of autograd that the code reads

    def add(self, names: Names) -> None:
        self.attributes |= names.attributes
        self.reads |= names.reads
        self.globals |= names.globals
        self.fragments |= {part for _, part in names.fragments}
        self.stores |= names.stores
        self.wholes |= names.wholes
        self.callees |= names.callees
        self.signs |= names.signs
        for name, key in names.items:
            self.items.setdefault(name, set()).add(key)

    @property
    def names(self) -> set[str]:
        return self.attributes | self.globals

    @property
    def probes(self) -> bool:
        """Whether the code may ask for an attribute that is not there yet."""
        return bool(self.fragments) or Sign.PROBES in self.signs

    @property
    def lists_parts(self) -> bool:
        """Whether the code may go through all that a module of PyTorch has registered."""
        return self.probes or not self.attributes.isdisjoint(_LISTINGS)
