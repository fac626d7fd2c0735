"""What the recurrent layers compute."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cudnn_cy._core import dtypes
from cudnn_cy._ir import recurrent as ir
from cudnn_cy._ir.graph import Value
from cudnn_cy._ir.indexing import checked, is_outside
from cudnn_cy._ir.leaves import constant
from cudnn_cy._ir.pointwise import pointwise, where
from cudnn_cy._ir.random import keep_mask
from cudnn_cy._ir.views import cat, full, narrow, reshape, transpose
from cudnn_cy._ops import checks
from cudnn_cy._tracing import operation


@operation
def recurrent(
    name: str,
    network: ir.Network,
    input: Value,
    hx: object,
    weights: Sequence[Value],
    lengths: object,
    batch_first: bool,
    dropout: float,
) -> tuple[Value, Value | tuple[Value, ...]]:
    """The output and the final state, or states, as torch.nn's layers give them. `name` is for messages."""
    x = checks.floating(name, "input", input)
    if x.ndim not in (2, 3):
        raise ValueError(f"{name}: input must have 3 dimensions, or 2 without a batch, but has the shape {x.shape}")
    batched = x.ndim == 3
    x = reshape(x, (x.shape[0], 1, x.shape[1])) if not batched else transpose(x, 0, 1) if batch_first else x
    time, batch, _ = x.shape
    if not time:
        raise ValueError(f"{name}: input must have at least one time step, but has the shape {input.shape}")
    _check_weights(name, network, x, weights)
    states = _states(name, network, hx, x, batched)
    network, valid = _with_lengths(name, network, lengths, time, batch)
    if valid is not None:  # whatever the padding holds must not reach a gradient
        x = where(valid, x, 0)
    if batch:
        run_time = valid if network.lengths is None else None
        y, *states = _stack(network, x, states, weights, run_time, checks.number(name, "dropout", dropout))
    else:
        y = full((time, 0, network.directions * network.width), 0, x.dtype)
    if not batched:
        y, *states = (reshape(each, each.shape[::2]) for each in (y, *states))
    return transpose(y, 0, 1) if batched and batch_first else y, tuple(states) if len(states) > 1 else states[0]


def _check_weights(name: str, network: ir.Network, x: Value, weights: Sequence[Value]) -> None:
    features = checks.array(name, "weight_ih_l0", weights[0]).shape[-1]
    if x.shape[2] != features:
        raise ValueError(f"{name}: input has {x.shape[2]} features, but input_size is {features}")
    for (key, shape), weight in zip(network.weight_shapes(features).items(), weights, strict=True):
        if checks.array(name, key, weight).shape != shape:
            raise ValueError(f"{name}: {key} must have the shape {shape}, not {weight.shape}")
        if weight.dtype != x.dtype:
            raise TypeError(f"{name}: input is {x.dtype}, but {key} is {weight.dtype}; convert the layer with .to()")


def _states(name: str, network: ir.Network, hx: object, x: Value, batched: bool) -> list[Value]:
    shapes = [(network.layers * network.directions, x.shape[1], width) for width in network.state_widths]
    if hx is None:
        return [full(shape, 0, x.dtype) for shape in shapes]
    given = hx if len(shapes) > 1 else [hx]
    if not isinstance(given, tuple | list) or len(given) != len(shapes):
        raise TypeError(f"{name}: hx must be the pair (h_0, c_0), not {checks.describe(hx)}")
    for key, state, shape in zip(("h_0", "c_0"), given, shapes, strict=False):
        wanted = shape if batched else shape[::2]
        if checks.array(name, key, state).shape != wanted:
            raise ValueError(f"{name}: {key} must have the shape {wanted}, not {state.shape}")
        if state.dtype != x.dtype:
            raise TypeError(f"{name}: input is {x.dtype}, but {key} is {state.dtype}")
    return [reshape(state, shape) for state, shape in zip(given, shapes, strict=True)]


def _with_lengths(
    name: str, network: ir.Network, lengths: object, time: int, batch: int
) -> tuple[ir.Network, Value | None]:
    """The network with the lengths, if those are known now, and which steps belong to their sequence."""
    if lengths is None:
        return network, None
    if isinstance(lengths, Value) and not lengths.weak:
        if dtypes.is_floating(lengths.dtype) or lengths.dtype == "bool":
            raise TypeError(f"{name}: lengths takes integers, not {lengths.dtype}")
        if lengths.size != batch or lengths.ndim > 1:
            raise ValueError(f"{name}: lengths must have the shape ({batch},), not {lengths.shape}")
        steps = constant(np.arange(time).reshape(time, 1, 1))
        lengths = checked(lengths, is_outside(lengths, time + 1), name)
        return network, pointwise("lt", steps, reshape(lengths, (1, batch, 1)))
    known = checks.integers(name, "lengths", lengths)
    if len(known) != batch:
        raise ValueError(f"{name}: lengths has {len(known)} entries, but the batch has {batch} sequences")
    for length in known:
        if not 1 <= length <= time:
            raise ValueError(f"{name}: lengths must be between 1 and the input's {time} time steps, not {length}")
    return (network._replace(lengths=known), ir.within(time, known)) if set(known) - {time} else (network, None)


def _stack(
    network: ir.Network, x: Value, states: list[Value], weights: Sequence[Value], valid: Value | None, dropout: float
) -> Sequence[Value]:
    """With dropout each layer is a call of its own, so that the masks are values that a pullback can reuse."""
    part = network._replace(layers=1) if dropout else network
    cells, finals = part.layers * part.directions, []
    for start in range(0, network.layers * network.directions, cells):
        x = x * keep_mask(x.shape, dropout, x.dtype) if start else x
        own = weights[start * len(part.kinds) : (start + cells) * len(part.kinds)]
        operands = [x, *(narrow(state, 0, start, cells) for state in states), *own]
        # cuDNN must know the lengths on the host.
        x, *final = ir.recurrent(operands, part) if valid is None else ir.unrolled(operands, part, valid)
        finals.append(final)
    return [x, *(cat(parts, 0) for parts in zip(*finals, strict=True))]
