"""Gradients for a backward graph, which is traced apart from its forward graph and gets what that one saved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cudnn_cy._compiler.passes import norms
from cudnn_cy._ir.attention import ATTENTION, Operands
from cudnn_cy._ir.gradients import backward
from cudnn_cy._ir.graph import Value, made_since, next_serial, substitute
from cudnn_cy._ir.normalization import NORM
from cudnn_cy._ir.pointwise import cast
from cudnn_cy._ir.views import RESHAPE, full, reshape
from cudnn_cy._tracing import nests
from cudnn_cy._tracing.trace import new_tensor, trace_of


def _tensor(value: Value) -> Any:
    return new_tensor(value, trace_of(()))


def _replaced(values: Sequence[Value], mapping: dict[Value, Value], serial: int) -> list[Value]:
    """As `substitute`, but nothing older than `serial` is copied."""
    read = [*values, *(x for node in made_since(values, serial) for x in node.inputs)]
    return substitute(values, {x: x for x in read if x.node.serial < serial} | mapping)


def _statistics(result: Value, serial: int) -> Sequence[Value]:
    """The mean and the inverse deviation of a norm, or the log-sum-exp of fused attention."""
    return next((node.outputs[1:3] for node in made_since([result], serial) if node.op in (NORM, ATTENTION)), ())


def with_statistics(function: Callable[[], Any]) -> tuple[list[Any], list[Any]]:
    """The results of `function`, and the statistics that its gradient reads."""
    serial = next_serial()
    results = nests.leaves(function())
    return results, list(map(_tensor, _statistics(results[0].value, serial)))


def from_statistics(function: Callable[[], Any], statistics: Sequence[Any]) -> Any:
    """The result of a norm whose statistics are known. An RMS norm has only the last."""
    serial = next_serial()
    result = function().value
    known = {}
    for node in (node for node in made_since([result], serial) if node.op is NORM):
        like, *given = node.outputs[1], *(reshape(x.value, node.outputs[1].shape) for x in statistics)
        mean, inverse = [full(like.shape, 0, like.dtype), *(cast(x, like.dtype) for x in given)][-2:]
        known[node.output] = norms.normalized(node, mean, inverse, by_channel=node.name == "group_norm")
    return _tensor(_replaced([result], known, serial)[0])


def with_draw(attend: Callable[[], Any], draw: Any) -> Any:
    """Fused attention whose dropout follows from the two integers in `draw`."""
    serial = next_serial()
    result = attend().value
    (node,) = (node for node in made_since([result], serial) if node.op is ATTENTION)
    own = Operands.of(node.inputs, node.params["settings"]).draw
    assert own is not None
    return _tensor(_replaced([result], {own: draw.value}, serial)[0])


def pullback(
    function: Callable[..., Any],
    operands: Sequence[Any],
    cotangents: Sequence[Any],
    results: Sequence[Any] = (),
    statistics: Sequence[Any] = (),
) -> list[Any]:
    """The gradient of each operand. What it needs beyond the saved `results` and last `statistics` is recomputed."""
    apart = [RESHAPE(x.value, shape=x.shape) for x in operands]  # one value may be two of the operands
    serial = next_serial()
    made = [y.value for y in nests.leaves(function(*map(_tensor, apart)))]
    gradients = backward(
        made, [dy and cast(dy, y.dtype) for y, dy in zip(made, _values(cotangents), strict=True)], apart
    )
    own = _statistics(made[0], serial)
    saved: dict[Value, Value] = {}
    for value, given in (*zip(made, results, strict=False), *zip(own[::-1], statistics[::-1], strict=False)):
        while value.node.serial > serial:
            saved[value] = reshape(cast(given.value, value.dtype), value.shape)
            if value.op is not RESHAPE:
                break
            value = value.node.inputs[0]
    return list(map(_tensor, _replaced(gradients, saved, serial) if saved else gradients))


def _values(tensors: Sequence[Any]) -> list[Value | None]:
    return [None if x is None else x.value for x in tensors]
