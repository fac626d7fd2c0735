"""Generates with a Llama model on NumPy and cudnn-cy alone: a paged cache, top-k sampling, one CUDA graph a token.

python examples/generate_text.py [FOLDER] [--tokens ID ... | --text TEXT] [--count N]

FOLDER holds config.json and safetensors files, as transformers saves them. Without one, a small model has random
weights. --text needs the package tokenizers. Without a GPU, the step for one token is only planned.
"""

import argparse
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cudnn_cy as dnn

PAGE = 64  # positions
SMALL = {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def read_safetensors(path: Path) -> dict[str, Any]:
    """bfloat16, which NumPy lacks, becomes float32."""
    content = np.memmap(path, mode="r")
    size = int(content[:8].view("<u8")[0])
    header, arrays = json.loads(bytes(content[8 : 8 + size])), {}
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = (8 + size + offset for offset in entry["data_offsets"])
        array = content[start:end].view({"F32": "<f4", "F16": "<f2", "BF16": "<u2"}[entry["dtype"]])
        array = (array.astype("<u4") << 16).view("<f4") if entry["dtype"] == "BF16" else array
        arrays[name] = np.asarray(array).reshape(entry["shape"])
    return arrays


def load(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if config["model_type"] != "llama" or rope.get("rope_type", rope.get("type", "default")) != "default":
        raise SystemExit("This example takes Llama models whose rotary embedding is not scaled.")
    files = sorted(folder.glob("*.safetensors"))
    return config | rope, {name: array for path in files for name, array in read_safetensors(path).items()}


def random_weights(config: Mapping[str, Any]) -> dict[str, Any]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    shared = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        f"self_attn.{x}_proj": (rows, width) for x, rows in zip("qkvo", (width, shared, shared, width), strict=True)
    }
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
        shapes |= {f"layers.{number}.{name}_layernorm": (width,) for name in ("input", "post_attention")}
    rng = np.random.default_rng(0)
    return {
        f"model.{name}.weight": rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape) for name, shape in shapes.items()
    }


class Llama:
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
        self.config, self.weights = config, weights
        self.features = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        exponents = np.arange(0, self.features, 2) / self.features
        self.frequencies = dnn.constant((config.get("rope_theta", 10000.0) ** -exponents).astype(np.float32))

    def cache_shape(self, pages: int) -> tuple[int, ...]:
        """Of one layer's keys, or of its values."""
        return pages, self.config.get("num_key_value_heads", self.config["num_attention_heads"]), PAGE, self.features

    def logits(self, tokens: Any, counts: Any, lengths: Any, table: Any, caches: Sequence[Any]) -> Any:
        """Appends the first `counts` of each row of `tokens` to the `lengths` in the cache, and scores what follows."""
        batch, width = tokens.shape
        positions = lengths[:, None] + dnn.arange(width, dtype="int32")
        pages, slots = dnn.gather(table, 1, positions // PAGE), positions % PAGE
        angles = positions[:, :, None, None] * self.frequencies
        x = dnn.embedding(tokens, self.weights["model.embed_tokens.weight"])
        for number, (keys, values) in enumerate(caches):
            name = f"model.layers.{number}"
            normed = self.norm(x, f"{name}.input_layernorm")
            q, k, v = (
                self.linear(normed, f"{name}.self_attn.{each}_proj").view(batch, width, -1, self.features)
                for each in "qkv"
            )
            keys[pages, :, slots], values[pages, :, slots] = rotated(k, angles), v
            mixed = dnn.scaled_dot_product_attention(
                rotated(q, angles).transpose(1, 2),
                keys,
                values,
                is_causal=True,
                enable_gqa=True,
                align="bottom_right",
                query_lengths=counts,
                key_lengths=lengths + counts,
                page_table=table,
            )
            x = x + self.linear(mixed.transpose(1, 2).flatten(2), f"{name}.self_attn.o_proj")
            normed = self.norm(x, f"{name}.post_attention_layernorm")
            gate, up = (self.linear(normed, f"{name}.mlp.{each}_proj") for each in ("gate", "up"))
            x = x + self.linear(dnn.silu(gate) * up, f"{name}.mlp.down_proj")
        last = self.norm(x[dnn.arange(batch), counts - 1], "model.norm")
        return self.linear(last, "lm_head" if "lm_head.weight" in self.weights else "model.embed_tokens").float()

    def linear(self, x: Any, name: str) -> Any:
        return dnn.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, x: Any, name: str) -> Any:
        return dnn.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.config.get("rms_norm_eps", 1e-6))


def rotated(x: Any, angles: Any) -> Any:
    first, second = x.float().chunk(2, -1)
    cos, sin = dnn.cos(angles), dnn.sin(angles)
    return dnn.cat([first * cos - second * sin, second * cos + first * sin], -1).type_as(x)


@dnn.fuse
def advance(model: Llama, tokens: Any, counts: Any, lengths: Any, table: Any, caches: Any, k: int, heat: float) -> Any:
    """Samples one more token for each sequence, and adds `counts` to `lengths`."""
    best, ids = dnn.topk(model.logits(tokens, counts, lengths, table, caches), k)
    dnn.add(lengths, counts, out=lengths)
    return dnn.gather(ids, 1, dnn.multinomial(dnn.softmax(best / heat, 1), 1))


def generate(model: Llama, prompts: Sequence[Sequence[int]], count: int, k: int = 50, heat: float = 0.8) -> Any:
    """`count` new tokens for each prompt, as an array of (prompts, count)."""
    batch, longest, dtype = len(prompts), max(map(len, prompts)), model.weights["model.norm.weight"].dtype
    pages = -(-(longest + count) // PAGE)
    table = dnn.asarray(np.arange(batch * pages, dtype=np.int32).reshape(pages, batch).T)
    layers, shape = range(model.config["num_hidden_layers"]), model.cache_shape(batch * pages)
    caches = [(dnn.empty(shape, dtype), dnn.empty(shape, dtype)) for _ in layers]
    state = dnn.zeros(batch, dtype="int32"), table, caches, k, heat

    padded = dnn.asarray(np.array([[*prompt, *[0] * (longest - len(prompt))] for prompt in prompts]))
    tokens = advance(model, padded, dnn.asarray(np.array([*map(len, prompts)], np.int32)), *state)
    arguments = model, tokens, dnn.ones(batch, dtype="int32"), *state
    replay = advance.compile(*arguments).capture(*arguments, out=tokens)
    return np.concatenate([tokens.numpy(), *(replay().numpy() for _ in range(count - 1))], 1)


def plan_for_an_h100(config: Mapping[str, Any], weights: Mapping[str, Any], dtype: str) -> dnn.Plan:
    def step(weights: Any, *arguments: Any) -> Any:
        return advance(Llama(config, weights), *arguments, 50, 0.8)

    specs = {name: dnn.Spec(array.shape, dtype) for name, array in weights.items()}
    cache, one = dnn.Spec(Llama(config, specs).cache_shape(8), dtype), dnn.Spec((1,), "int32")
    arguments = dnn.Spec((1, 1), "int64"), one, one, dnn.Spec((1, 8), "int32")
    return dnn.fuse(step).compile(specs, *arguments, [(cache, cache)] * config["num_hidden_layers"], target="h100")


def main() -> None:
    parser = argparse.ArgumentParser(description="Generates with a Llama model.")
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 2, 3], metavar="ID")
    parser.add_argument("--text")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--dtype", default="bfloat16")
    arguments = parser.parse_args()
    if arguments.text and not arguments.folder:
        parser.error("--text needs a folder with a tokenizer.json")
    config, weights = load(arguments.folder) if arguments.folder else (SMALL, random_weights(SMALL))
    try:
        model = Llama(config, {name: dnn.constant(dnn.asarray(w, arguments.dtype)) for name, w in weights.items()})
    except dnn.NoDeviceError as error:
        print(f"There is no GPU, so this is only planned. {error}")
        print(plan_for_an_h100(config, weights, arguments.dtype).explain())
        return
    tokenizer = None
    if arguments.text:
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
    start = time.perf_counter()
    prompt = tokenizer.encode(arguments.text).ids if tokenizer else arguments.tokens
    (tokens,) = generate(model, [prompt], arguments.count).tolist()
    print(tokenizer.decode(prompt + tokens) if tokenizer else tokens)
    print(f"{len(tokens)} tokens in {time.perf_counter() - start:.1f} s, compiling included.")


if __name__ == "__main__":
    main()
