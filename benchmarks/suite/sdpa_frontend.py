"""The variants of attention in nvidia-cudnn-frontend. Each function gives a call, or None if that refuses the graph."""

from collections.abc import Callable
from typing import Any

import cudnn
import torch

Call = Callable[[], Any]
TYPES = cudnn.data_type


class Graph:
    def __init__(self, dtype: Any = TYPES.BFLOAT16) -> None:
        self.handle, self.arrays = cudnn.create_handle(), {}  # type: ignore[var-annotated]
        self.graph = cudnn.pygraph(
            handle=self.handle, io_data_type=dtype, intermediate_data_type=TYPES.FLOAT, compute_data_type=TYPES.FLOAT
        )

    def read(self, x: Any) -> Any:
        """A vector becomes (length, 1, 1, 1), and what is no tensor stays as it is."""
        if not torch.is_tensor(x):
            return x
        x = x.view(-1, 1, 1, 1) if x.ndim == 1 else x
        self.arrays[tensor := self.graph.tensor_like(x)] = x
        return tensor

    def write(self, tensor: Any, x: Any) -> Any:
        self.arrays[tensor.set_output(True).set_dim(list(x.shape)).set_stride(list(x.stride()))] = x
        return x

    def sdpa(self, q: Any, k: Any, v: Any, **options: Any) -> Any:
        options = {name: self.read(x) for name, x in options.items()}
        return self.graph.sdpa(*map(self.read, (q, k, v)), generate_stats=False, attn_scale=128**-0.5, **options)[0]

    def built(self, result: Any) -> Call | None:
        try:
            self.graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        except cudnn.cudnnGraphNotSupportedError:
            return None
        workspace = torch.empty(self.graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")

        def call() -> Any:
            cudnn.set_stream(self.handle, torch.cuda.current_stream().cuda_stream)
            self.graph.execute(self.arrays, workspace, handle=self.handle)
            return result

        return call


def sdpa(q: Any, k: Any, v: Any, graph: Graph | None = None, **options: Any) -> Call | None:
    graph = graph or Graph()
    return graph.built(graph.write(graph.sdpa(q, k, v, **options), torch.empty_like(q)))


def packed(q: Any, k: Any, v: Any, edges: Any, longest: int) -> Call | None:
    graph, y, (_, heads, features) = Graph(), torch.empty_like(q), q.shape
    shape, strides = [len(edges) - 1, heads, longest, features], [longest * q.stride(0), features, q.stride(0), 1]

    def ragged(tensor: Any, x: Any) -> Any:
        tensor.set_ragged_offset(graph.read(edges * q.stride(0)))
        graph.arrays[tensor] = x
        return tensor

    operands = (ragged(graph.graph.tensor(dim=shape, stride=strides, data_type=TYPES.BFLOAT16), x) for x in (q, k, v))
    masks = {"use_causal_mask": True, "use_padding_mask": True, "seq_len_q": edges.diff(), "seq_len_kv": edges.diff()}
    ragged(graph.sdpa(*operands, **masks).set_output(True).set_dim(shape).set_stride(strides), y)
    return graph.built(y)


def fp8(q: Any, k: Any, v: Any, one: Any) -> Call | None:
    graph = Graph(TYPES.FP8_E4M3)
    operands = map(graph.read, (q, k, v, one, one, one, one / 256, one * 256, one))
    y, _, *largest = graph.graph.sdpa_fp8(*operands, generate_stats=False, attn_scale=128**-0.5, use_causal_mask=True)
    for tensor in largest:
        graph.write(tensor.set_data_type(TYPES.FLOAT), torch.empty_like(one))
    return graph.built(graph.write(y, torch.empty_like(q)))


def soft_cap(q: Any, k: Any, v: Any, cap: float) -> Call | None:
    graph = Graph()
    down, up = (graph.read(torch.full((1, 1, 1, 1), x)) for x in (1 / cap, cap))
    return sdpa(q, k, v, graph, score_mod=lambda inner, x: inner.mul(inner.tanh(inner.mul(x, down)), up))


def documents(q: Any, k: Any, v: Any, starts: Any) -> Call | None:
    graph = Graph()
    first, hidden = graph.read(starts.view(1, 1, -1, 1)), graph.read(torch.full((1, 1, 1, 1), -torch.inf))

    def masked(inner: Any, score: Any) -> Any:
        rows, columns = (inner.gen_index(score, axis).set_data_type(TYPES.INT32) for axis in (2, 3))
        for pair in ((columns, first), (rows, columns)):
            is_seen = inner.cmp_ge(*pair, compute_data_type=TYPES.BOOLEAN).set_data_type(TYPES.BOOLEAN)
            score = inner.binary_select(score, hidden, is_seen)
        return score

    return sdpa(q, k, v, graph, score_mod=masked)
