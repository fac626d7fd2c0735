"""Unmodified models of timm, torchvision and transformers, in tiny configurations, with inputs for them."""

import os

import pytest
import torch

TEXT = dict(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24)
DECODER = dict(TEXT, num_key_value_heads=1, use_cache=False, pad_token_id=0)
NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def _images(size=32):
    return lambda batch: (torch.randn(batch, 3, size, size, dtype=torch.float64),)


def _tokens(batch):
    mask = torch.ones(batch, 8, dtype=torch.int64)
    mask[-1, 6:] = 0
    return torch.randint(3, 50, (batch, 8)), mask


def _translation(batch):
    return *_tokens(batch), torch.randint(3, 50, (batch, 5))


def _speech(batch):
    return torch.randn(batch, 4, 16, dtype=torch.float64), torch.randint(3, 50, (batch, 5))


class Called(torch.nn.Module):
    """Passes the inputs by keyword, and keeps the first result."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _timm(name, size=32, **settings):
    return lambda: pytest.importorskip("timm").create_model(name, num_classes=5, **settings), _images(size)


def _timm_class(name, **settings):
    return lambda: getattr(pytest.importorskip("timm").models, name)(num_classes=5, **settings), _images()


def _vision(make, size=32):
    return lambda: make(pytest.importorskip("torchvision").models), _images(size)


def _text(name, inputs=_tokens, names=("input_ids", "attention_mask"), **settings):
    def make():
        kind = getattr(pytest.importorskip("transformers"), name)
        return Called(kind(kind.config_class(**settings)), *names)

    return make, inputs


def _segmenter(models):
    backbone = models.resnet.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1])
    layers = models._utils.IntermediateLayerGetter(backbone, {"layer1": "low", "layer2": "high"})
    return models.segmentation.LRASPP(layers, 64, 128, 3, 8)


class Tagger(torch.nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        self.words, self.tags = torch.nn.Embedding(50, 6), torch.nn.LazyLinear(3)
        self.cell = kind(6, 8, **settings)
        self(*_tokens(2))

    def forward(self, tokens, mask):
        return self.tags(self.cell(self.words(tokens))[0]) * mask[..., None]


_PAIRS = ("input_ids", "attention_mask", "decoder_input_ids")
_SEQUENCES = dict(vocab_size=50, d_model=16, encoder_layers=1, decoder_layers=1, use_cache=False, dropout=0.0)
_SEQUENCES |= dict(encoder_attention_heads=2, decoder_attention_heads=2, encoder_ffn_dim=24, decoder_ffn_dim=24)
_SEQUENCES |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
_T5 = dict(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, dropout_rate=0.0, use_cache=False)
_GPT2 = dict(vocab_size=50, n_embd=16, n_layer=1, n_head=2, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
_SWIN = dict(img_size=32, embed_dim=8, depths=(2, 1), num_heads=(1, 2), window_size=4, drop_path_rate=0.0)
_VIT = dict(img_size=32, patch_size=8, embed_dim=16, depth=1, num_heads=2)

MODELS = {
    "bert": _text("BertForMaskedLM", **TEXT, **NO_DROPOUT),
    "gpt2": _text("GPT2LMHeadModel", **_GPT2, use_cache=False),
    "llama": _text("LlamaForCausalLM", **DECODER),
    "t5": _text("T5ForConditionalGeneration", _translation, _PAIRS, **_T5),
    "whisper": _text(
        "WhisperForConditionalGeneration",
        _speech,
        ("input_features", "decoder_input_ids"),
        **_SEQUENCES,
        num_mel_bins=4,
        max_source_positions=8,
    ),
    "swin": _timm("swin_tiny_patch4_window7_224", **_SWIN),
    "lraspp": _vision(_segmenter),
    "lstm": (lambda: Tagger(torch.nn.LSTM, num_layers=2, bidirectional=True, batch_first=True), _tokens),
    "gru": (lambda: Tagger(torch.nn.GRU, batch_first=True), _tokens),
    "roberta": _text("RobertaModel", **TEXT, **NO_DROPOUT),
    "albert": _text("AlbertModel", **TEXT, embedding_size=8),
    "deberta": _text("DebertaV2Model", **TEXT, **NO_DROPOUT, relative_attention=True, pos_att_type=["c2p", "p2c"]),
    "bart": _text("BartModel", _translation, _PAIRS, **_SEQUENCES),
    "mistral": _text("MistralForCausalLM", **DECODER, sliding_window=4),
    "qwen3": _text("Qwen3ForCausalLM", **DECODER, head_dim=8),
    "gemma2": _text("Gemma2ForCausalLM", **DECODER, head_dim=8),
    "neox": _text("GPTNeoXForCausalLM", **TEXT, use_cache=False),
    "bloom": _text("BloomForCausalLM", vocab_size=50, hidden_size=16, n_layer=1, n_head=2, use_cache=False),
    "vit": _timm("vit_tiny_patch16_224", **_VIT),
    "beit": _timm("beit_base_patch16_224", **_VIT),
    "mixer": _timm_class("MlpMixer", img_size=32, embed_dim=16, num_blocks=1),
    "convnext": _timm("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "poolformer": _timm_class("MetaFormer", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "pvt": _timm("pvt_v2_b0", depths=(1, 1, 1, 1), embed_dims=(8, 8, 10, 16)),
    "resnet": _timm("test_resnet", 64),
    "efficientnet": _timm("test_efficientnet_gn", 64),
    "nfnet": _timm("test_nfnet", 64),
    "densenet": _vision(lambda models: models.DenseNet(4, (2, 2), 8, num_classes=5)),
    "shufflenet": _vision(lambda models: models.ShuffleNetV2([2, 1, 1], [8, 8, 16, 16, 16], 5), 64),
    "torchvision_vit": _vision(lambda models: models.VisionTransformer(32, 8, 1, 2, 16, 24, num_classes=5)),
}


def build(name):
    """The model in float64 with no layer left at zero, and the function from a batch size to its inputs."""
    make, inputs = MODELS[name]
    torch.manual_seed(0)
    model = make().double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.1
    return model, inputs


def chosen(*usual):
    """Tracing takes seconds for each model, so all are tested only if CUDNN_CY_ALL_MODELS=1."""
    return list(MODELS if os.environ.get("CUDNN_CY_ALL_MODELS") == "1" else usual)
