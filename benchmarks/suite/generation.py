"""A step of examples/generate_text.py beside the same in PyTorch with a static cache. The argument names the step."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timing import WITH_COMPILE, alone, captured, distance, microseconds, report, seconds
from torch.nn import functional

import cudnn_cy as dnn

sys.path.append(str(Path(__file__).parents[2] / "examples"))
example = __import__("generate_text")

CONFIG = {"vocab_size": 32000, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
INNER, LAYERS, FEATURES = 14336, 4, 128
# The tokens that each sequence adds, and those in its cache.
STEPS = {"decode-1": ([1], 4096), "decode-32": ([1] * 32, 4096), "prefill": ([1024, 700, 300, 900, 150, 512], 0)}


def normal(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def random_weights() -> dict[str, Any]:
    width, shared = CONFIG["hidden_size"], CONFIG["num_key_value_heads"] * FEATURES
    layer = {f"self_attn.{x}_proj": (width if x in "qo" else shared, width) for x in "qkvo"}
    layer |= {"mlp.gate_proj": (INNER, width), "mlp.up_proj": (INNER, width), "mlp.down_proj": (width, INNER)}
    shapes = {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    shapes["embed_tokens"] = CONFIG["vocab_size"], width
    norms = ["norm", *(f"layers.{i}.{name}_layernorm" for i in range(LAYERS) for name in ("input", "post_attention"))]
    weights = {name: normal(*shape) * shape[1] ** -0.5 for name, shape in shapes.items()}
    return {f"model.{name}.weight": w for name, w in (weights | {x: 1 + normal(width) / 9 for x in norms}).items()}


def logits(weights: dict[str, Any], tokens: Any, counts: Any, lengths: Any, caches: Any) -> Any:
    """A prefill is causal attention among the new tokens. One token attends to the whole cache under a mask."""
    (batch, width), device = tokens.shape, tokens.device
    rows, positions = torch.arange(batch, device=device), lengths[:, None] + torch.arange(width, device=device)
    angles = positions[:, :, None, None] * 1e4 ** -(torch.arange(0, FEATURES, 2, device=device) / FEATURES)

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, weights[f"model.{name}.weight"])

    def norm(x: Any, name: str) -> Any:
        return functional.rms_norm(x, x.shape[-1:], weights[f"model.{name}.weight"], 1e-6)

    def rotated(x: Any) -> Any:
        (a, b), cos, sin = x.float().chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    x = functional.embedding(tokens, weights["model.embed_tokens.weight"])
    for number, (keys, values) in enumerate(caches):
        name = f"layers.{number}"
        h = norm(x, f"{name}.input_layernorm")
        q, k, v = (linear(h, f"{name}.self_attn.{each}_proj").view(batch, width, -1, FEATURES) for each in "qkv")
        q, k = rotated(q).transpose(1, 2), rotated(k)
        keys[rows[:, None], :, positions], values[rows[:, None], :, positions] = k, v
        if width > 1:
            h = functional.scaled_dot_product_attention(
                q, k.transpose(1, 2), v.transpose(1, 2), is_causal=True, enable_gqa=True
            )
        else:
            mask = torch.arange(keys.shape[2], device=device) <= positions[:, None, :, None]
            h = functional.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)
        x = x + linear(h.transpose(1, 2).flatten(2), f"{name}.self_attn.o_proj")
        h = norm(x, f"{name}.post_attention_layernorm")
        h = functional.silu(linear(h, f"{name}.mlp.gate_proj")) * linear(h, f"{name}.mlp.up_proj")
        x = x + linear(h, f"{name}.mlp.down_proj")
    return linear(norm(x[rows, counts - 1], "norm"), "embed_tokens").float()


def contenders(name: str) -> list[Callable[[], Any]]:
    added, cached = STEPS[name]
    batch, pages, weights = len(added), -(-(cached + max(added)) // example.PAGE), random_weights()
    counts = torch.tensor(added, device="cuda", dtype=torch.int32)
    step = torch.randint(32000, (batch, max(added)), device="cuda"), counts, torch.full_like(counts, cached)
    static = [[normal(batch, 8, pages * example.PAGE, FEATURES) for _ in "kv"] for _ in range(LAYERS)]
    paged = [[x.unflatten(2, (pages, -1)).transpose(1, 2).flatten(0, 1).contiguous() for x in kv] for kv in static]
    table = torch.arange(batch * pages, device="cuda", dtype=torch.int32).view(batch, pages)
    model = example.Llama(CONFIG, {key: dnn.constant(w) for key, w in weights.items()})
    peers = [logits, *[torch.compile(logits, dynamic=False)] * WITH_COMPILE]
    return [partial(dnn.fuse(model.logits), *step, table, paged), *(partial(f, weights, *step, static) for f in peers)]


def main(name: str) -> None:
    torch.set_grad_enabled(False)
    calls = contenders(name)
    ready = [round(seconds(call), 2) for call in calls]
    error = distance(calls[0](), calls[1]())
    with alone():
        report(case=name, times=microseconds(*map(captured, calls), calls=3), ready=ready, errors=[error])


if __name__ == "__main__":
    main(sys.argv[1])
