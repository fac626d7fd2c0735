"""`mode="reduce-overhead"`. PyTorch's own manager records the graphs, and knows when their memory may be reused."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor import cudagraph_trees, cudagraph_utils, utils

from cudnn_cy.interop.torch._freezing import Frozen
from cudnn_cy.interop.torch._partition import STORE
from cudnn_cy.interop.torch._translation import shown, tensors_in, value_of

Boxed = Callable[[list[Any]], Any]
_logger = logging.getLogger("cudnn_cy.torch")


def _obstacle(module: Any) -> str | None:
    devices = {x.device for node in module.graph.nodes for x in tensors_in(value_of(node))}
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        return f"its tensors are on {sorted(map(str, devices))}"
    node = utils.get_first_incompatible_cudagraph_node(module)
    return None if node is None else f"{shown(node.target)} cannot be captured"


class Recorder:
    """For an inference graph, or for a forward graph and its backward graph."""

    def __init__(self) -> None:
        self._device: int | None = None  # of the forward graph, if that is recorded

    def wrap(self, run: Boxed, module: Any, kind: str, static: Sequence[int], frozen: Frozen | None) -> Boxed:
        """`static` are the inputs that keep their addresses."""
        if kind == "backward" and self._device is None:
            return run
        if obstacle := _obstacle(module):
            _logger.warning("The %s graph runs without a CUDA graph: %s.", kind, obstacle)
            return self._unrecorded_backward(run) if kind == "backward" else run
        nodes = list(module.graph.nodes)
        self._device = next(x.device.index for node in nodes for x in tensors_in(value_of(node)))
        inputs = [node for node in nodes if node.op == "placeholder"]
        written = {node.args[0] for node in nodes if node.target is STORE}
        settings = {
            "device_index": self._device,
            "is_backward": kind == "backward",
            "is_inference": kind == "inference",
            "stack_traces": [getattr(node, "stack_trace", None) for node in module.graph.output_node().args[0]],
            "placeholders": tuple(cudagraph_utils.get_placeholder_info(module.graph)),
            "mutated_input_idxs": tuple(index for index, node in enumerate(inputs) if node in written),
        }
        recorded: dict[tuple[int, ...], tuple[Boxed, list[weakref.ref[Any]]]] = {}

        def replay(args: list[Any]) -> Any:
            """A recording reads the snapshots of certain tensors. Others need a new one, with its own warm-up."""
            sources = frozen.among(args) if frozen else []
            if (key := tuple(map(id, sources))) not in recorded:
                made = cudagraph_trees.cudagraphify_impl(lambda xs: list(run(xs)), args, static, **settings)
                recorded[key] = made, [weakref.ref(x, lambda _: recorded.pop(key, None)) for x in sources]
            return recorded[key][0](args)

        return replay

    def _unrecorded_backward(self, run: Boxed) -> Boxed:
        def backward(args: list[Any]) -> Any:
            if manager := cudagraph_trees.get_manager(self._device, create_if_none_exists=False):
                manager.set_to_running_backward()
            return run(args)

        return backward
