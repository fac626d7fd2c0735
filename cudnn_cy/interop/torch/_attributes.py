"""State that a module keeps outside its state dict. Export reads its present value, and drops what is assigned."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from cudnn_cy._tracing import nests, packages
from cudnn_cy.interop.torch._globals import OF_EVERY_MODULE, Watch
from cudnn_cy.interop.torch._snapshots import CONTAINERS, Snapshot, is_same

_PLAIN = torch.Tensor, torch.SymInt, torch.SymFloat, int, float, str


class _Survey:
    """The attributes of the modules, and of the other objects in those, such as a cache or a configuration."""

    def __init__(self, module: Any) -> None:
        self.attributes: dict[str, list[Any]] = {}  # by path, the tensors and plain values in each
        self.snapshots: list[Snapshot] = []
        self._owners = list(module.named_modules())
        self._seen = {id(each) for _, each in self._owners}
        for path, owner in self._owners:
            is_module = isinstance(owner, torch.nn.Module)
            self.snapshots.append(Snapshot(vars(owner)))
            for name in vars(owner).keys() - (OF_EVERY_MODULE if is_module else set()):
                key = f"{path}.{name}" if path else name
                self.attributes[key] = self._contents(key, vars(owner)[name])

    def _contents(self, path: str, nest: Any) -> list[Any]:
        found, pending, seen = [], [(path, nest)], set()
        for place, value in pending:
            if isinstance(value, _PLAIN):
                found.append(value)
            elif isinstance(value, (*CONTAINERS, tuple)) and id(value) not in seen:
                seen.add(id(value))
                self.snapshots += [] if isinstance(value, tuple) else [Snapshot(value)]
                items = value.items() if isinstance(value, dict) else enumerate(value)
                pending += ((place if isinstance(x, _PLAIN) else f"{place}[{key!r}]", x) for key, x in items)
            elif id(value) not in self._seen and _is_helper(value):
                self._seen.add(id(value))
                self._owners.append((place, value))
        return found


def _is_helper(value: Any) -> bool:
    if packages.is_library(type(value).__module__) or isinstance(value, type):
        return type(value) is types.SimpleNamespace
    return packages.dict_of(value) is not packages.NO_ATTRIBUTES


@contextlib.contextmanager
def noting_writes(module: Any, written: set[str]) -> Iterator[None]:
    """Adds the attributes that a call changes to `written`, and afterwards undoes all changes."""
    before = _Survey(module)

    def note(*_: Any) -> None:
        now = _Survey(module).attributes
        written.update(name for name, new in now.items() if not is_same(before.attributes.get(name, []), new))

    try:
        with module.register_forward_hook(note):
            yield
    finally:
        for snapshot in before.snapshots:
            snapshot.restore()


class _Twice(torch.nn.Module):  # type: ignore[misc]
    """The attributes `names` and the result after each of two calls, which both start from the same state dict."""

    def __init__(self, module: Any, names: Collection[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *calls: Any) -> list[list[Any]]:
        found, tensors = [], self.module.state_dict(keep_vars=True)
        paths = dict(self.module.named_modules())  # one for a module that is used twice
        for args, kwargs in calls:
            state = {key: x.clone() for key, x in tensors.items() if key.rpartition(".")[0] in paths}
            result = torch.func.functional_call(self.module, state, args, kwargs, tie_weights=False)
            attributes, results = _Survey(self.module).attributes, pytree.tree_leaves(result)
            found.append(
                [*(attributes.get(name, []) for name in self.names), [y for y in results if isinstance(y, _PLAIN)]]
            )
        return found


def carried(module: Any, arguments: Any, written: Set[str], changes: Mapping[str, object]) -> list[str]:
    """Those of one call's writes through which it affects the next, unlike a cache or a derived weight."""
    names, later = sorted(written | changes.keys()), Watch(module)
    calls = [nests.map_leaves(lambda x: x.detach().clone() if torch.is_tensor(x) else x, arguments) for _ in range(2)]
    try:
        with later.active(), noting_writes(module, set()):
            program = torch.export.export(_Twice(module, names), tuple(calls), strict=False).run_decompositions({})
    except Exception:  # one call did not fail, so the second has read what the first left
        return names
    if counters := sorted(name for name, now in later.changes.items() if changes.get(name) != now):
        return counters
    outputs = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
    results = [y for y, spec in outputs if spec.kind is OutputKind.USER_OUTPUT]
    first, second = pytree.tree_unflatten(results, program.call_spec.out_spec)
    *are_alike, is_result_alike = (_is_alike(program, a, b) for a, b in zip(first, second, strict=True))
    differing = [name for name, is_alike in zip(names, are_alike, strict=True) if not is_alike]
    return differing or ([] if is_result_alike else names)


def _is_alike(program: Any, first: Any, second: Any) -> bool:
    """Whether the second call computes `second` from its inputs as the first computes `first` from its own."""
    specs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    inputs = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
    twins = dict(zip(inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :], strict=True))
    pending, seen = [(first, second)], set()
    while pending:
        ours, theirs = map(nests.leaves, pending.pop())
        if len(ours) != len(theirs):
            return False
        for a, b in zip(ours, theirs, strict=True):
            if not (isinstance(a, torch.fx.Node) and isinstance(b, torch.fx.Node)):
                is_equal = repr(a) == repr(b)
            elif a in inputs or b in inputs:
                is_equal = twins.get(a) is b
            elif a in specs and b in specs:  # each call has its own constant for a `torch.tensor(...)`
                x, y = (program.constants.get(specs[node].target) for node in (a, b))
                is_equal = a is b or (x is not None and y is not None and torch.equal(x.cpu(), y.cpu()))
            else:
                is_kept_draw = a is b and torch.Tag.nondeterministic_seeded in getattr(a.target, "tags", ())
                is_equal = a.target == b.target and not is_kept_draw
                if (a, b) not in seen:
                    seen.add((a, b))
                    pending.append(((a.args, a.kwargs), (b.args, b.kwargs)))
            if not is_equal:
                return False
    return True
