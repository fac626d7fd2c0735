"""A program as plain data. The names and parameters of the primitives are therefore a stored format."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cudnn_cy._core import pickling
from cudnn_cy._ir import attention, leaves, linear, pooling, recurrent
from cudnn_cy._ir.graph import PRIMITIVES, Node, Program, Shape, Value, ancestors
from cudnn_cy._ir.normalization import NORM_BACKWARD
from cudnn_cy._ir.pointwise import pointwise
from cudnn_cy._ir.views import full

_VALUE_LISTS = ("inputs", "outputs", "scalars", "effects")  # the fields of a Program that hold values alone
# The parameters that are records, by name.
_RECORDS: dict[str, Any] = {
    "geometry": linear.Geometry,
    "network": recurrent.Network,
    "settings": attention.Settings,
    "windows": pooling.Windows,
}


def _norm_relu_backward(dy: Value, y: Value, _: Value, *others: Value, mode: str, axes: Shape) -> Sequence[Value]:
    passed = pointwise("relu_backward", y, dy)
    return [passed, *NORM_BACKWARD.apply(passed, *others, mode="batch_norm_backward", axes=axes)]


# Primitives that stored programs may hold, and what takes their place on loading.
_RETIRED: dict[str, Callable[..., Sequence[Value]]] = {
    "finite_max_pool": pooling.POOL.apply,
    "norm_relu_backward": _norm_relu_backward,
    "sign_bits": lambda y: [full((y.size // 8,), 0, "uint8")],  # only norm_relu_backward read them
}


def describe(program: Program) -> dict[str, Any]:
    """A flat list of nodes, so that pickle needs no recursion however deep the graph is. Values are numbered."""
    numbers: dict[Value, int] = {}
    nodes = []
    for node in ancestors([*program.inputs, *program.scalars, *program.results]):
        params = {name: _parameter(name, value) for name, value in node.params.items()}
        nodes.append((node.op.name, [numbers[value] for value in node.inputs], params, _types(node)))
        for value in node.outputs:
            numbers[value] = len(numbers)
    return {
        "nodes": nodes,
        **{name: [numbers[value] for value in getattr(program, name)] for name in _VALUE_LISTS},
        "stores": [(slot, numbers[value]) for slot, value in program.stores],
        "any_layout": sorted(program.any_layout),
    }


def restore(description: pickling.Plain) -> Program:
    values: list[Value] = []
    for name, inputs, params, types in description["nodes"]:
        if name in _RETIRED:
            values += _RETIRED[name](*(values[index] for index in inputs), **_with_records(params))
            continue
        if name not in PRIMITIVES:
            raise ValueError(f"The pickle has an operation {name!r}, which this release lacks. Upgrade cudnn-cy.")
        if name == leaves.CONSTANT.name:
            node = leaves.constant(pickling.array_of(params["data"])).node
        else:
            node = Node(PRIMITIVES[name], tuple(values[index] for index in inputs), _with_records(params))
        if _types(node) != types:
            raise ValueError(f"The pickle is damaged: its {node!r} should give {types}, but gives {_types(node)}.")
        values += node.outputs
    return Program(
        **{name: tuple(values[index] for index in description[name]) for name in _VALUE_LISTS},
        stores=tuple((slot, values[index]) for slot, index in description["stores"]),
        any_layout=frozenset(description["any_layout"]),
    )


def _with_records(params: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _RECORDS[key](**value) if key in _RECORDS else value for key, value in params.items()}


def _types(node: Node) -> list[tuple[Any, str]]:
    return [(_plain(value.shape), value.dtype) for value in node.outputs]


def _parameter(name: str, value: Any) -> Any:
    if isinstance(value, leaves.Data):
        return pickling.held(value.array)
    return {field: _plain(item) for field, item in value._asdict().items()} if name in _RECORDS else _plain(value)


def _plain(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_plain, value))
    value = value.item() if isinstance(value, np.generic) else value
    assert value is None or isinstance(value, int | float | str), f"a parameter is a {type(value).__name__}"
    return value
