"""What autograd does with a module's forward pass, of which export records only the operators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cudnn_cy.interop.torch._translation import tensors_in


class Tracking(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Detaches what a `no_grad` block reads. `obstacle` says why the gradient is not that of the operators."""

    def __init__(self) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self._tracked: set[Any] = set()  # the storages of tensors that require grad

    @contextlib.contextmanager
    def of(self, module: Any) -> Iterator[None]:
        """It is active within `forward` alone, since export has `no_grad` blocks of its own."""
        with contextlib.ExitStack() as hooks, contextlib.ExitStack() as call:

            def before(*_: Any) -> None:
                call.enter_context(self)

            def after(module: Any, args: Any, result: Any) -> None:
                call.close()
                self.obstacle = _custom_backward(tensors_in(pytree.tree_leaves(result))) or self.obstacle

            hooks.enter_context(module.register_forward_pre_hook(before, prepend=True))
            hooks.enter_context(module.register_forward_hook(after, always_call=True))
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if is_in_function or name == "__set__":  # an autograd.Function's forward is judged by its backward
            return function(*args, **kwargs)
        if name == "register_hook":
            self.obstacle = "a tensor has a backward hook"
        given = list(filter(_has_storage, tensors_in((args, kwargs))))
        self._tracked.update(x.untyped_storage() for x in given if x.requires_grad)
        is_tracked = torch.is_grad_enabled()
        aliases = [x for x in given if not (is_tracked and x.requires_grad) and x.untyped_storage() in self._tracked]
        versions = [x._version for x in aliases]
        result = (_tracked if is_tracked else _untracked)(function, args, kwargs)
        if versions != [x._version for x in aliases]:
            self.obstacle = f"{name} overwrites a tensor out of autograd's sight"
        return result


def _has_storage(x: Any) -> bool:
    return x.layout == torch.strided and not (x.is_inference() or torch._C._functorch.is_functorch_wrapped_tensor(x))


def _tracked(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Autograd cannot save a tensor from inference mode, such as a table in a cache, so it gets a copy."""
    given = tensors_in((args, kwargs))
    copies = {x: x.clone() for x in given if x.is_inference()} if any(x.requires_grad for x in given) else {}
    if copies:
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: copies.get(x, x), (args, kwargs))
    result = function(*args, **kwargs)
    for x in (x for x, copy in copies.items() if copy._version):
        x.copy_(copies[x])
    return result


def _untracked(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if getattr(function, "__name__", "") == "__get__":  # such as .T, or .requires_grad
        result = function(*args)
        return result.detach() if torch.is_tensor(result) else result
    originals = {}

    def detached(x: Any) -> Any:
        if not (torch.is_tensor(x) and x.requires_grad):
            return x
        alias = x.detach()
        originals[id(alias)] = x
        return alias

    args, kwargs = pytree.tree_map(detached, (args, kwargs))
    result = function(*args, **kwargs)
    return originals.get(id(result), result)  # what returns its operand, as contiguous() may, leaves it tracked


def _custom_backward(results: Sequence[Any]) -> str | None:
    pending, seen = [y.grad_fn for y in results], {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
            function = getattr(node, "_forward_cls", None)
            if function and not function.__module__.startswith("cudnn_cy."):
                return f"the autograd.Function {function.__name__} has a backward of its own"
    return None
