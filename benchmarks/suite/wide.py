"""One model of transformers or timm at its full width, through our backend, beside eager PyTorch and Inductor.

The argument is its name, after a "+" for a training step under autocast.
"""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from timing import WITH_COMPILE, alone, distance, microseconds, report, seconds

transformers = importlib.import_module("transformers")
Case = tuple[Any, dict[str, Any]]  # a model, and its keyword arguments


def tokens(batch: int, length: int) -> Any:
    return torch.randint(1000, (batch, length))


def padded(batch: int, length: int) -> dict[str, Any]:
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    return {"input_ids": tokens(batch, length), "attention_mask": mask.long()}


def labelled(batch: int, length: int) -> dict[str, Any]:
    return dict.fromkeys(("input_ids", "labels"), tokens(batch, length))


def model_of(family: str, head: str, **settings: Any) -> Any:
    return getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(use_cache=False, **settings))


def llama() -> Any:
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    return model_of("Llama", "ForCausalLM", hidden_size=2048, intermediate_size=5632, num_hidden_layers=2, **heads)


CASES: dict[str, Callable[[], Case]] = {
    "bert": lambda: (
        model_of("Bert", "ForMaskedLM", num_hidden_layers=3, hidden_dropout_prob=0, attention_probs_dropout_prob=0),
        labelled(32, 256),
    ),
    "gpt2": lambda: (
        model_of("GPT2", "LMHeadModel", n_layer=3, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
        labelled(8, 1024),
    ),
    "llama": lambda: (llama(), labelled(2, 4096)),
    "padded-llama": lambda: (llama(), padded(2, 4096)),
    "whisper": lambda: (
        model_of("Whisper", "ForConditionalGeneration", encoder_layers=2, decoder_layers=2),
        {"input_features": torch.randn(32, 80, 3000), "decoder_input_ids": tokens(32, 256)},
    ),
    "vit": lambda: (timm.create_model("vit_base_patch16_224", depth=4), {"x": torch.randn(128, 3, 224, 224)}),
}


def main(name: str) -> None:
    is_training = name.startswith("+")
    torch.manual_seed(0)
    torch.set_grad_enabled(is_training)
    importlib.import_module("torch._inductor.config").freezing = not is_training  # type: ignore[attr-defined]
    dtype = torch.float32 if is_training else torch.float16
    model, given = CASES[name.lstrip("+")]()
    model = model.to("cuda", dtype).train(is_training)
    given = {key: x.to("cuda", dtype if x.is_floating_point() else x.dtype) for key, x in given.items()}
    weights = [x for x in model.parameters() if x.requires_grad]

    def call(run: Any) -> Any:
        """The logits, or the gradients of the loss."""
        with torch.autocast("cuda", torch.bfloat16, enabled=is_training):
            results = run(**given)
        logits = getattr(results, "logits", results)
        if not is_training:
            return [logits]
        return torch.autograd.grad(results.loss if "labels" in given else logits.float().square().mean(), weights)

    ours = torch.compile(model, backend="cudnn_cy", options={"freeze": not is_training})
    calls = [partial(call, run) for run in (ours, model, *[torch.compile(model)] * WITH_COMPILE)]
    ready = [round(seconds(each), 2) for each in calls]
    error = distance(*(torch.cat([y.flatten()[-1 << 22 :].float() for y in each()]) for each in calls[:2]))
    with alone():
        report(case=name, times=microseconds(*calls, calls=3, rounds=5), ready=ready, errors=[error])


if __name__ == "__main__":
    main(sys.argv[1])
