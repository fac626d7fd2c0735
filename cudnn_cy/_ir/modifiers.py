"""A `score_mod` as plain data, so that it can be a parameter of attention.

A modifier is a tuple of steps, and the last gives the result. A step is (kind, earlier steps, parameters).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cudnn_cy._ir.graph import Node, Value, ancestors, made_since
from cudnn_cy._ir.leaves import LITERAL, literal, literal_value
from cudnn_cy._ir.pointwise import COMPARISONS, LOGICAL, POINTWISE, cast
from cudnn_cy._ir.sampling import LAID_OUT_LIKE
from cudnn_cy._ir.views import VIEWS, base, with_rank

Modifier: TypeAlias = tuple[tuple[str, tuple[int, ...], tuple[tuple[str, Any], ...]], ...]

_CHEAP = {"add", "sub", "mul", "neg", "abs", "maximum", "minimum", "where", *COMPARISONS}


def _is_worth_repeating(value: Value) -> bool:
    """Of work that does not read the scores. What varies with both positions is better not kept in memory."""
    node = value.node
    if node.op is not POINTWISE or value.ndim != 4 or min(value.shape[2:]) == 1:
        return False
    data = node.inputs[node.name == "where" :]
    is_plain = node.params["compute"] in ("float32", "int32") and all(x.dtype != "bool" for x in data)
    return node.name in LOGICAL or (node.name in _CHEAP and is_plain)


def extract(result: Value, score: Value, positions: Sequence[Value]) -> tuple[Modifier, list[Value]]:
    """The steps from `score` and the positions of queries and keys to `result`, and the other arrays that they read."""
    result, varying = _without_models(result, score), {score}
    for node in made_since([result], score.node.serial + 1):
        if not varying.isdisjoint(node.inputs):
            if node.op is not POINTWISE and not (node.op in VIEWS and _is_identity(node.output)):
                raise ValueError(f"score_mod may apply only elementwise functions to the score, not {node.name}")
            varying.update(node.outputs)
    steps: list[Any] = []
    numbers: dict[Value, int] = {}
    extras: list[Value] = []

    def add(value: Value, kind: str, inputs: Sequence[int] = (), /, **parameters: Any) -> None:
        numbers[value] = len(steps)
        steps.append((kind, tuple(inputs), tuple(sorted(parameters.items()))))

    def number_of(value: Value) -> int:
        if value in numbers:
            pass
        elif value is score:
            add(value, "score")
        elif value in positions:
            add(value, "position", axis=2 + positions.index(value), start=0)
        elif (source := _source(value)).op is LITERAL:
            add(value, "literal", **source.node.params)
        else:
            dtype = "int32" if value.dtype == "bool" else score.dtype if value.weak else value.dtype
            add(value, "extra", number=len(extras))
            extras.append(with_rank(cast(value, dtype), 4))
        return numbers[value]

    for node in ancestors([result], stop=lambda x: x is score or not (x in varying or _is_worth_repeating(x))):
        if node.op is POINTWISE:
            add(node.output, "pointwise", [number_of(x) for x in node.inputs], **node.params)
        else:
            numbers[node.output] = number_of(node.inputs[0])
    last = number_of(result)
    return tuple(steps[: last + 1]), extras


def _without_models(result: Value, score: Value) -> Value:
    """`full_like` and its kin take only a shape and a layout from the score."""
    new: dict[Value, Value] = {}
    for node in made_since([result], score.node.serial + 1):
        inputs = tuple(new.get(x, x) for x in node.inputs)
        if node.op is LAID_OUT_LIKE:
            new[node.output] = inputs[1]
        elif any(x in new for x in node.inputs):
            new.update(zip(node.outputs, Node(node.op, inputs, node.params).outputs, strict=True))
    return new.get(result, result)


def _source(value: Value) -> Value:
    """The literal, if `value` is filled with one."""
    value = base(value)
    if value.node.name == "cast" and value.dtype == "float32":
        number = literal_value(value.node.inputs[0])
        return value if number is None else literal(float(number), value.dtype)
    return value


def _is_identity(view: Value) -> bool:
    return view.node.name == "reshape" and view.shape == view.node.inputs[0].shape


def apply(modifier: Modifier, score: Value, extras: Sequence[Value], position: Callable[[int, int], Value]) -> Value:
    """`position(axis, start)` gives the positions along an axis of the scores, counted from `start`."""
    made: list[Value] = []
    for kind, inputs, pairs in modifier:
        parameters = dict(pairs)
        if kind == "pointwise":
            made.append(POINTWISE(*(made[number] for number in inputs), **parameters))
        elif kind == "literal":
            made.append(LITERAL(**parameters))
        elif kind == "position":
            made.append(position(parameters["axis"], parameters["start"]))
        else:
            made.append(score if kind == "score" else extras[parameters["number"]])
    return cast(made[-1], score.dtype)


def shifted(modifier: Modifier, axis: int, start: int) -> Modifier:
    """For the part of the scores that begins at `start` along `axis`."""
    return tuple(
        (kind, inputs, (("axis", axis), ("start", dict(pairs)["start"] + start)))
        if kind == "position" and dict(pairs)["axis"] == axis
        else (kind, inputs, pairs)
        for kind, inputs, pairs in modifier
    )


def reads_positions(modifier: Modifier) -> bool:
    return any(kind == "position" for kind, _, _ in modifier)


def count_of_extras(modifier: Modifier) -> int:
    return sum(kind == "extra" for kind, _, _ in modifier)
