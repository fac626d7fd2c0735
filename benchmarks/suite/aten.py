"""Runs an exported PyTorch model through cudnn_cy's public functions."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

import cudnn_cy as dnn


def index(x: Any, dim: int, item: int | slice) -> Any:
    return x[(slice(None),) * (dim % x.ndim) + (item,)]


def roll(x: Any, shifts: Sequence[int], dims: Sequence[int]) -> Any:
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = dnn.cat([index(x, dim, slice(cut, None)), index(x, dim, slice(cut))], dim)
    return x


def batch_norm(
    x: Any, w: Any, b: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float, _: bool
) -> Any:
    return dnn.batch_norm(x, mean, var, w, b, training, momentum, eps)


def instance_norm(x: Any, w: Any, b: Any, mean: Any, var: Any, own: bool, momentum: float, eps: float, _: bool) -> Any:
    return dnn.instance_norm(x, mean, var, w, b, own, momentum, eps)


_UNCHANGED = ("contiguous", "clone", "detach", "alias", "dropout", "to", "_assert_tensor_metadata")
# The operators whose namesake here is missing, or takes other arguments.
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_UNCHANGED, lambda x, *args, **kwargs: x),
    "view": dnn.reshape,
    "_unsafe_view": dnn.reshape,
    "t": lambda x: x.T,
    "roll": roll,
    "addcmul": lambda x, a, b: x + a * b,
    "index": lambda table, rows: dnn.one_hot(dnn.constant(rows[0]), table.shape[0]).to(table.dtype) @ table,
    "expand": lambda x, size: x.expand(*size),
    "select": index,
    "slice": lambda x, dim=0, start=None, end=None, step=1: index(x, dim, slice(start, end, step)),
    "unbind": lambda x, dim=0: [index(x, dim, i) for i in range(x.shape[dim])],
    "split_with_sizes": dnn.split,
    "layer_norm": lambda x, shape, w=None, b=None, eps=1e-5, _=True: dnn.layer_norm(x, shape, w, b, eps),
    "group_norm": lambda x, n, w=None, b=None, eps=1e-5, _=True: dnn.group_norm(x, n, w, b, eps),
    "batch_norm": batch_norm,
    "instance_norm": instance_norm,
    "max_pool2d": lambda x, size, stride=(), *args: dnn.max_pool2d(x, size, stride or size, *args),
    "upsample_nearest2d": dnn.interpolate,
    "upsample_bilinear2d": lambda x, size, corners, scale: dnn.interpolate(x, size, scale, "bilinear", corners),
}


class Ours(fx.Interpreter):  # type: ignore[misc]
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is operator.getitem:
            return target(*args)
        if not any(isinstance(leaf, dnn.Tensor) for leaf in torch.utils._pytree.tree_leaves(args)):
            return target(*args, **kwargs)  # integer tables and counters
        name = target.overloadpacket.__name__.removesuffix("_")
        return (RULES.get(name) or getattr(dnn, name))(*args, **kwargs)


def exported(model: Any, x: Any) -> tuple[Callable[[dict[str, Any], Any], Any], dict[str, Any]]:
    """A function of the model's state and its input, and that state: the parameters and buffers by name."""
    program = torch.export.export(model, (x,))
    specs, arrays = program.graph_signature.input_specs, {**program.state_dict, **program.constants}

    def function(state: dict[str, Any], x: Any) -> Any:
        return Ours(program.graph_module).run(*[x if s.target is None else state[s.target] for s in specs])[0]

    return function, {spec.target: arrays[spec.target].detach() for spec in specs if spec.target}
