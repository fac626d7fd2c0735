"""Float arguments are run-time values, unless an operation has to know one to build its graph."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cudnn_cy._core import inspection
from cudnn_cy._ir.graph import Value, ancestors
from cudnn_cy._ir.leaves import LITERAL, SCALAR
from cudnn_cy._tracing import nests
from cudnn_cy._tracing.trace import Traced, active_trace

_RENAMED = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "true_divide",
    "neg": "negative",
    "pow": "power",
    "atan2": "arctan2",
    "eq": "equal",
    "ne": "not_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "lt": "less",
    "le": "less_equal",
}
_SAME = "add maximum minimum fmod where abs ceil floor reciprocal sqrt exp log sin cos tan tanh"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{mode: getattr(np, name) for mode, name in _RENAMED.items()},
    **{mode: getattr(np, mode) for mode in (*_SAME.split(), "logical_and", "logical_or", "logical_not")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def static(argument: Any) -> Any:
    """The Python value of an argument that must be known at compile time.

    If it depends on float arguments, the function is traced again for each new value of theirs.
    """
    return nests.map_leaves(_known, argument) if isinstance(argument, tuple | list) else _known(argument)


def _known(leaf: Any) -> Any:
    value = leaf.value if isinstance(leaf, Traced) else leaf
    if not isinstance(value, Value) and not inspection.is_array(value):
        return leaf
    trace = active_trace()
    if trace is None or not isinstance(value, Value) or not value.weak:
        raise TypeError("Expected a Python value, which is known when the graph is built, not an array.")
    numbers: dict[Value, Any] = {}
    for node in ancestors([value]):
        if node.op is SCALAR:
            index = trace.scalars.index(node.output)
            trace.guards[index] = None
            number = trace.floats[index]
        elif node.op is LITERAL:
            number = node.params["value"]
        elif node.name in _FUNCTIONS:
            with np.errstate(all="ignore"):
                number = _FUNCTIONS[node.name](*(numbers[each] for each in node.inputs))
        else:
            raise TypeError(f"Expected a number that is known when the graph is built, not the {node.name} of one.")
        numbers[node.output] = np.array(number).astype(node.output.dtype)
    return numbers[value].item()
