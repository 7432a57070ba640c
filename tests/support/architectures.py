"""The architectures that kernelwire.torch is held to: tiny configurations, checkpoints, inputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

VOCABULARY = 50
LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER = {**LAYER, "intermediate_size": 48}
TEXT = {**ENCODER, "vocab_size": VOCABULARY}
VISION = {**ENCODER, "image_size": 16, "patch_size": 4}
SEQ2SEQ = {"d_model": 32, "vocab_size": VOCABULARY, "pad_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 48)]
}


# Each of these gives a module's arguments by name, as a value and the names of its dynamic axes.
def tokens(config, batch, length):
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    axes = {0: "batch", 1: "length"}
    ids = torch.randint(3, VOCABULARY, (batch, length))
    return {"input_ids": (ids, axes), "attention_mask": (mask.long(), axes)}


def no_cache(config, batch, length):
    return {"use_cache": (False, None)}


def answers(config, batch, length):
    ids = torch.randint(3, VOCABULARY, (batch, length + 2))
    return {"decoder_input_ids": (ids, {0: "batch", 1: "answer"}), "use_cache": (False, None)}


def images(config, batch, length):
    config = getattr(config, "vision_config", config)
    side = min(config.image_size, 224)
    return {"pixel_values": (torch.randn(batch, 3, side, side), {0: "batch"})}


def images_of_any_size(config, batch, length):
    pixels = torch.randn(batch, 3, 64 + 3 * length, 70 + length)
    return {"pixel_values": (pixels, {0: "batch", 2: "height", 3: "width"})}


def spectrograms(config, batch, length):
    features = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": (features, {0: "batch"})}


def waveforms(config, batch, length):
    count, axes = 2000 + 331 * length, {0: "batch", 1: "samples"}
    mask = torch.arange(count) < count - 500 * torch.arange(batch)[:, None]
    return {
        "input_values": (torch.randn(batch, count), axes),
        "attention_mask": (mask.long(), axes),
    }


class Architecture(NamedTuple):
    model_class: str
    tiny: dict
    checkpoint: str | None
    sources: list[Callable]

    def random(self, attention):
        model_class = getattr(transformers, self.model_class)
        config = model_class.config_class(**self.tiny, attn_implementation=attention)
        torch.manual_seed(0)
        model = model_class(config).eval()
        # As they are initialized, biases and the norms' weights would hide mistakes.
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) * 0.2 - (0 if "running_var" in name else 0.1))
        return model

    def pretrained(self, attention):
        model_class = getattr(transformers, self.model_class)
        return model_class.from_pretrained(self.checkpoint, attn_implementation=attention).eval()

    def arguments(self, model, batch, length):
        """The keyword arguments, and their dynamic shapes."""
        pairs = {}
        for source in self.sources:
            pairs |= source(model.config, batch, length)
        return tuple({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))


ARCHITECTURES = {
    "vit": Architecture(
        "ViTForImageClassification", VISION, "google/vit-base-patch16-224", [images]
    ),
    "dinov2": Architecture(
        "Dinov2Model", {**LAYER, "image_size": 252}, "facebook/dinov2-small", [images]
    ),
    "whisper": Architecture(
        "WhisperForConditionalGeneration",
        {**SEQ2SEQ, "num_mel_bins": 8, "max_source_positions": 12},
        "openai/whisper-tiny",
        [spectrograms, answers],
    ),
    "wav2vec2": Architecture(
        "Wav2Vec2ForCTC",
        {**ENCODER, "conv_dim": [8] * 7, "num_conv_pos_embeddings": 16},
        "facebook/wav2vec2-base-960h",
        [waveforms],
    ),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "vocab_size": VOCABULARY},
        "google-t5/t5-small",
        [tokens, answers],
    ),
    "bart": Architecture(
        "BartForConditionalGeneration", SEQ2SEQ, "facebook/bart-base", [tokens, answers]
    ),
    "distilbert": Architecture(
        "DistilBertModel",
        {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 48, "vocab_size": VOCABULARY},
        "distilbert/distilbert-base-uncased",
        [tokens],
    ),
    "xlm-roberta": Architecture("XLMRobertaModel", TEXT, "FacebookAI/xlm-roberta-base", [tokens]),
    "gpt2": Architecture(
        "GPT2LMHeadModel",
        {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": VOCABULARY},
        "distilbert/distilgpt2",
        [tokens, no_cache],
    ),
    "llama": Architecture(
        "LlamaForCausalLM", {**TEXT, "num_key_value_heads": 1}, None, [tokens, no_cache]
    ),
    "clip": Architecture(
        "CLIPModel",
        {"text_config": {**TEXT, "eos_token_id": 7}, "vision_config": VISION, "projection_dim": 8},
        None,
        [tokens, images],
    ),
    "resnet": Architecture(
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"},
        "microsoft/resnet-18",
        [images_of_any_size],
    ),
}
