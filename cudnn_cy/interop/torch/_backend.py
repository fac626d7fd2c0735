"""`torch.compile(model, backend="cudnn_cy")`."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from cudnn_cy._tracing.options import checked
from cudnn_cy.interop.torch._assembly import assemble
from cudnn_cy.interop.torch._causal import find_causal_masks
from cudnn_cy.interop.torch._constants import move_constants
from cudnn_cy.interop.torch._freezing import Frozen, kinds_of
from cudnn_cy.interop.torch._partition import partition
from cudnn_cy.interop.torch._saving import copy_overwritten, recompute_casts, recompute_norms
from cudnn_cy.interop.torch._translation import decompositions
from cudnn_cy.interop.torch._wholes import kept_whole, opens_dual_level

DEVICE_TYPE = "cuda"
_MODES: dict[str | None, dict[str, Any]] = {
    None: {},
    "default": {},
    "reduce-overhead": {"cudagraphs": True},
    "max-autotune": {"cudagraphs": True, "autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}
_FLAGS = ("freeze", "cudagraphs")
_logger = logging.getLogger("cudnn_cy.torch")


class _Compiler:
    """Of the ATen graphs that come from one of Dynamo's. `kinds` has the inputs that `freeze` applies to."""

    def __init__(self, options: dict[str, Any], kinds: dict[int, str] | None, cudagraphs: bool) -> None:
        self._options, self._kinds, self._recorder = options, kinds, None
        if cudagraphs:
            from cudnn_cy.interop.torch._cudagraphs import Recorder  # which imports much of Inductor

            self._recorder = Recorder()

    def compile(self, kind: str, module: Any, examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
        if kind == "inference":
            find_causal_masks(module.graph)
            move_constants(module.graph, DEVICE_TYPE)
        parts = partition(module.graph, DEVICE_TYPE)
        if parts.device is None:
            _logger.warning("The %s graph runs in PyTorch: it has no tensor on a GPU.", kind)
        for operator, reason in parts.fallbacks.items() if parts.device else ():
            _logger.warning("%s runs in PyTorch: %s", operator, reason)
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        visible = None
        if kind == "backward":
            static = [index for index, node in enumerate(inputs) if not node.name.startswith("tangents")]
        else:
            metadata = torch._guards.TracingContext.get().fw_metadata
            static = list(metadata.static_input_indices)
            visible = metadata.num_forward if kind == "forward" else None
        frozen = Frozen(module.graph, self._kinds) if self._kinds is not None and kind == "inference" else None
        constants = frozen.nodes if frozen else ()
        assembled = assemble(
            module, parts, kind, self._options, visible=visible, is_backward=kind == "backward", frozen=constants
        )
        run = assembled.forward
        run = self._recorder.wrap(run, module, kind, static, frozen) if self._recorder else run

        def boxed(args: list[Any]) -> Any:
            if frozen:
                frozen.thaw(args)
            return run(args)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed


def _divide(joint: Any, *args: Any, **kwargs: Any) -> Any:
    """Into the forward and the backward graph. Constants move first, or the second would get them as inputs."""
    find_causal_masks(joint.graph)
    move_constants(joint.graph, DEVICE_TYPE)
    recompute_norms(joint.graph)
    recompute_casts(joint.graph)
    joint.recompile()
    forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    copy_overwritten(forward, kwargs["num_fwd_outputs"])
    return forward, backward


def backend(
    module: Any, examples: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Any:
    """What PyTorch finds under the name "cudnn_cy". `options` are those of `fuse`, "freeze" and "cudagraphs"."""
    if mode not in _MODES:
        raise ValueError(f"torch.compile: cudnn_cy has no mode {mode!r}. It has {', '.join(filter(None, _MODES))}.")
    given = _MODES[mode] | dict(options or {})
    flags = {name: given.pop(name, False) for name in _FLAGS}
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"torch.compile: {name} must be bool, not {flag!r}.")
    kinds = kinds_of(module, examples) if flags["freeze"] else None
    compiler = _Compiler(checked("torch.compile", given, _FLAGS), kinds, flags["cudagraphs"])
    trace = aot_autograd(
        fw_compiler=functools.partial(compiler.compile, "forward"),
        bw_compiler=functools.partial(compiler.compile, "backward"),
        inference_compiler=functools.partial(compiler.compile, "inference"),
        decompositions=decompositions(),
        partition_fn=_divide,
        keep_inference_input_mutations=True,
    )
    with kept_whole(None if opens_dual_level(module) else DEVICE_TYPE):
        return trace(module, examples)
