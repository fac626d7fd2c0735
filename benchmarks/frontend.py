"""The benchmark's graphs in nvidia-cudnn-frontend."""

import functools
from collections.abc import Callable
from typing import Any

import cudnn
import torch

Call = Callable[[], Any]
_handle = functools.cache(cudnn.create_handle)


def build(body: Callable[..., Any], *arrays: Any) -> Call | None:
    """`body(graph, *tensors)` gives a result like the first array. None if the frontend refuses the graph."""
    types = cudnn.data_type
    graph = cudnn.pygraph(
        handle=_handle(), io_data_type=types.HALF, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT
    )
    tensors, result = [graph.tensor_like(array) for array in arrays], torch.empty_like(arrays[0])
    output = body(graph, *tensors).set_output(True).set_dim(list(result.shape)).set_stride(list(result.stride()))
    try:
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    except cudnn.cudnnGraphNotSupportedError:
        return None
    workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")
    operands = {**dict(zip(tensors, arrays, strict=True)), output: result}

    def call() -> Any:
        cudnn.set_stream(_handle(), torch.cuda.current_stream().cuda_stream)
        graph.execute(operands, workspace, handle=_handle())
        return result

    return call


def convolution(x: Any, w: Any, bias: Any, skip: Any) -> Call | None:
    def body(graph: Any, x: Any, w: Any, bias: Any, skip: Any) -> Any:  # in the order that has the precompiled engines
        y = graph.conv_fprop(x, w, padding=[1, 1], stride=[1, 1], dilation=[1, 1])
        return graph.relu(graph.add(graph.add(y, skip), bias))

    return build(body, x, w, bias.view(1, 1, 1, -1).permute(0, 3, 1, 2), skip)


def gate(a: Any, b: Any, c: Any) -> Call | None:
    return build(lambda graph, a, b, c: graph.sigmoid(graph.add(a, graph.mul(b, c))), a, b, c)


def norm(kind: str, x: Any, *parameters: Any, eps: float) -> Call | None:
    """`kind` is layernorm, rmsnorm or instancenorm."""

    def body(graph: Any, x: Any, *others: Any) -> Any:
        named = dict(zip(("epsilon", "scale", "bias"), others, strict=False))
        return getattr(graph, kind)(norm_forward_phase=cudnn.norm_forward_phase.INFERENCE, input=x, **named)[0]

    wide = x if x.dim() == 4 else x[:, :, None, None]
    call = build(body, wide, torch.full((1, 1, 1, 1), eps), *(each.view(1, -1, 1, 1) for each in parameters))
    return None if call is None else lambda: call().view_as(x)


def causal_attention(q: Any, k: Any, v: Any) -> Call | None:
    def body(graph: Any, q_: Any, k: Any, v: Any) -> Any:
        return graph.sdpa(q_, k, v, generate_stats=False, attn_scale=q.shape[-1] ** -0.5, use_causal_mask=True)[0]

    return build(body, q, k, v)
