"""From a PyTorch module to a layer of ours."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch._subclasses.meta_utils import disable_inference_mode_for_fake_prop
from torch.export.graph_signature import InputKind, OutputKind

from cudnn_cy._ir import leaves
from cudnn_cy._tracing import nests
from cudnn_cy._tracing.dispatch import Ref
from cudnn_cy._tracing.trace import new_tensor
from cudnn_cy.bindings import NotSupportedError
from cudnn_cy.interop.torch._attributes import carried, noting_writes
from cudnn_cy.interop.torch._converted import Converted
from cudnn_cy.interop.torch._globals import Watch
from cudnn_cy.interop.torch._table import RULES
from cudnn_cy.interop.torch._tracking import Tracking
from cudnn_cy.interop.torch._translation import decompositions, dtype_name, name_of, refusal, shown, translate, value_of
from cudnn_cy.layers import Layer
from cudnn_cy.layers._stored import Stored, owned_copy

_BATCHES_TRIED = 256
_WRITING = {"batch_norm.default", "instance_norm.default"}


def convert(module: Any, /, *examples: Any, **keywords: Any) -> Layer:
    """A layer that computes what `module(*examples, **keywords)` does, with copies of its parameters and buffers.

    It has the module's state-dict keys, mode and dtypes. It takes arrays of any library with the examples' shapes, but
    with any batch size if the module does. It pickles, and loads in a process that has no PyTorch.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"convert: expected a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("convert: a ScriptModule cannot be exported. Pass the module that it was made from.")
    given = nests.leaves((examples, keywords))
    if strange := [x for x in given if not isinstance(x, torch.Tensor | int | float | str | None)]:
        raise TypeError(f"convert: an example must be a PyTorch tensor, not {type(strange[0]).__name__}.")
    if not any(map(torch.is_tensor, given)):
        raise TypeError("convert: give an example of the module's input, as in convert(module, x).")
    arguments, copies = (examples, keywords), dict[int, Any]()
    program = _exported(module, arguments, frees_batch=True)
    if not _is_batch_free(program):
        program = _exported(module, arguments, frees_batch=False)
    layer = Converted()
    _copy_arrays(module, layer)
    layer._model = _model(module, program, arguments, copies)
    if _batch_sizes(program) and layer._model["batches"][0] == 1:
        _add_single(layer._model, module, arguments, copies)
    return layer.train(module.training)


def _add_single(model: dict[str, Any], module: Any, arguments: Any, copies: dict[int, Any]) -> None:
    """Export takes a free size to be at least 2 and records no branch on that, so a batch of 1 is exported apart."""
    given, shapes = nests.leaves(arguments), (shape for shape, _ in model["inputs"])
    single = nests.map_leaves(lambda x: x[:1] if torch.is_tensor(x) and None in next(shapes) else x, arguments)
    try:
        model["single"] = _model(module, _exported(module, single, frees_batch=False), single, copies)
    except Exception:
        if all(x.shape == y.shape for x, y in zip(given, nests.leaves(single), strict=True) if torch.is_tensor(x)):
            raise
        model["batches"] = 2, model["batches"][1]


@torch.inference_mode(False)  # type: ignore[untyped-decorator]
@torch.enable_grad()  # type: ignore[untyped-decorator]
@disable_inference_mode_for_fake_prop()  # type: ignore[untyped-decorator]
def _exported(module: Any, arguments: Any, frees_batch: bool, is_settled: bool = False) -> Any:
    """It is traced with autograd on, whatever mode the caller is in or the tensors were made in."""
    batch = next((x.shape[0] for x in nests.leaves(arguments) if torch.is_tensor(x) and x.ndim), None)
    sizes = torch.export.ShapesCollection()

    def example(x: Any) -> Any:
        if not torch.is_tensor(x):
            return x
        x = x.detach().clone()  # export would take a tensor that is given twice for one input
        x = x.requires_grad_().clone() if x.is_floating_point() else x  # not a leaf, so the module may overwrite it
        if frees_batch and x.ndim and x.shape[0] == batch:
            x = torch.cat([x, x]) if batch == 1 else x  # export takes a size of 1 for fixed
            sizes[x] = {0: torch.export.Dim.AUTO}
        return x

    (args, kwargs), tracking = nests.map_leaves(example, arguments), Tracking()
    written, watch = set[str](), Watch(module)
    try:
        with watch.active(), tracking.of(module), noting_writes(module, written):
            program = torch.export.export(
                module, args, kwargs, dynamic_shapes=sizes if frees_batch else None, strict=False
            )
    except Exception:
        if frees_batch:
            return None
        raise
    if (written or watch.changes) and (names := carried(module, (args, kwargs), written, watch.changes)):
        raise _not_in_state_dict(", ".join(names))
    if watch.changes and not (watch.is_undone or is_settled):  # later calls may differ from one that sets something up
        return _exported(module, arguments, frees_batch, is_settled=True)
    table = torch.export.default_decompositions()
    for target in list(table.keys()):
        name = name_of(target)
        is_composite = target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        if (name in RULES and name not in _WRITING) or not (is_composite or target in decompositions()):
            del table[target]
    table.update(decompositions())
    program = program.run_decompositions(table)
    program.graph_module.meta["no_gradient"] = tracking.obstacle
    return program


def _not_in_state_dict(name: str) -> NotSupportedError:
    return NotSupportedError(f"convert: the module writes to {name}, which is not in its state dict.")


def _batch_sizes(program: Any) -> list[Any]:
    values = (value_of(node) for node in program.graph.nodes if node.op == "placeholder")
    return [size.node for x in values if torch.is_tensor(x) for size in x.shape if not isinstance(size, int)]


def _range(program: Any) -> tuple[int, int | None]:
    """A least size of 2 is export's own assumption."""
    ranges = [size.shape_env.bound_sympy(size.expr) for size in _batch_sizes(program)]
    least = max((int(each.lower) for each in ranges), default=1)
    return least if least > 2 else 1, min((int(each.upper) for each in ranges if each.upper < 2**62), default=None)


def _is_batch_free(program: Any) -> bool:
    """Not if the module's Python has branched on more than the range of the batch size."""
    sizes = [] if program is None else _batch_sizes(program)
    if not sizes or not all(size.expr.is_Symbol for size in sizes):
        return False
    least, most = _range(program)
    guards = [guard.expr for guard in sizes[0].shape_env.guards]
    tried = range(max(least, 2), min(most or 2**62, least + _BATCHES_TRIED) + 1)
    return all(
        guard.xreplace(dict.fromkeys(guard.free_symbols, size)) for guard, size in itertools.product(set(guards), tried)
    )


def _copy_arrays(module: Any, root: Layer) -> None:
    """Names that a Layer would refuse are allowed, so the tables are filled directly. Tied weights stay tied."""
    copies: dict[int, Stored] = {}
    for key, tensor in module.state_dict(keep_vars=True).items():
        if not torch.is_tensor(tensor):
            raise TypeError(f"convert: {key} in the state dict of {type(module).__name__} is not a tensor.")
        *path, name = key.split(".")
        layer = root
        for part in path:
            layer = layer._children.setdefault(part, Layer())
        if id(tensor) not in copies:
            is_trainable = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
            copies[id(tensor)] = Stored(owned_copy(tensor, f"convert: {key}"), is_trainable)
        layer._trainable[name] = copies[id(tensor)].trainable
        layer._replace(name, copies[id(tensor)])


def _needed(module: Any, graph: Any) -> list[Any]:
    """The nodes that a result depends on, which leaves out export's assertions."""
    live = {graph.output_node()}
    for node in reversed(graph.nodes):
        live.update(node.all_input_nodes if node in live else ())
    nodes = [node for node in graph.nodes if node in live and node.op == "call_function"]
    for node in nodes:
        if reason := refusal(node):
            path, kind = [("", type(module).__name__), *node.meta.get("nn_module_stack", {}).values()][-1]
            where = f"{path} ({str(kind).rpartition('.')[2]})" if path else type(module).__name__
            raise NotSupportedError(f"convert: {where} uses {shown(node.target)}, which cannot be converted: {reason}")
    return nodes


def _nest(result: Any) -> Any:
    """In plain containers, since the module's own classes may need PyTorch."""
    if isinstance(result, Mapping):
        return {key: _nest(item) for key, item in result.items()}
    if isinstance(result, tuple | list):
        return (list if isinstance(result, list) else tuple)(map(_nest, result))
    if dataclasses.is_dataclass(result):
        return _nest(vars(result))
    if isinstance(result, Ref | int | float | str | None):
        return result
    raise TypeError(f"convert: the module returns a {type(result).__name__}, but a layer only tuples, lists and dicts.")


def _model(module: Any, program: Any, arguments: Any, copies: dict[int, Any]) -> dict[str, Any]:
    """`copies` has the tensors that an earlier call made constants of, with those, by their ids."""
    signature, graph, state = program.graph_signature, program.graph, module.state_dict(keep_vars=True)
    placeholders = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    held = {node: spec.target for node, spec in placeholders.items() if spec.kind is not InputKind.USER_INPUT}
    inputs = [node for node in placeholders if node not in held and torch.is_tensor(value_of(node))]
    arrays = [node for node, key in held.items() if key in state]
    constants = [node for node, key in held.items() if key not in state and node.users]
    instructions, refs = translate([*inputs, *arrays, *constants], _needed(module, graph))
    written = {held[node]: node for node in arrays} | {node.name: node for node in inputs}
    results, stores = [], []
    for output, spec in zip(graph.output_node().args[0], signature.output_specs, strict=True):
        is_node = isinstance(output, torch.fx.Node)
        value = refs.get(output, value_of(output)) if is_node else output
        if spec.kind is OutputKind.USER_OUTPUT:
            results.append(value)
        elif spec.target in written:
            stores.append((refs[written[spec.target]], value))
        else:
            raise _not_in_state_dict(spec.target)
    numbers, tensors = itertools.count(), {**program.state_dict, **program.constants}
    for key in (held[node] for node in constants if id(tensors[held[node]]) not in copies):
        copies[id(tensors[key])] = tensors[key], new_tensor(leaves.constant(owned_copy(tensors[key], key)), None)
    return {
        "name": type(module).__name__,
        "training": module.training,
        "arguments": nests.map_leaves(lambda x: Ref(next(numbers)) if torch.is_tensor(x) else x, arguments),
        "inputs": [
            (tuple(size if isinstance(size, int) else None for size in x.shape), dtype_name(x.dtype))
            for x in map(value_of, inputs)
        ],
        "batches": _range(program),
        "arrays": [(held[node], dtype_name(value_of(node).dtype)) for node in arrays],
        "constants": [copies[id(tensors[held[node]])][1] for node in constants],
        "instructions": instructions,
        "result": _nest(torch.utils._pytree.tree_unflatten(results, program.call_spec.out_spec)),
        "stores": stores,
        "no_gradient": program.graph_module.meta["no_gradient"],
    }
