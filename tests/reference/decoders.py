"""Tiny random language models of each family, and what transformers computes for them."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from reference.models import TINY, Expected

# transformers' other kernels leave softcaps out, or have no float64.
_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
_TINY_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}


def save_random(folder: Path, model_type: str, *, stacked: bool = False, **settings: Any) -> None:
    """Saves a model in which every parameter matters. Experts are `stacked`, or a tensor each."""
    settings = copy.deepcopy({**TINY, "pad_token_id": 0, "rms_norm_eps": 1e-3, **settings})
    width = settings["hidden_size"]
    if model_type == "gemma3":
        settings = {"text_config": settings, "vision_config": _TINY_VISION}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, tensor in model.state_dict().items():
        spread = 0.1 if tensor.ndim == 1 else width**-0.5
        # Large enough for the sinks to count, and for gpt-oss to clamp some activations.
        spread = 4 if name.endswith(("sinks", "gate_up_proj_bias")) else spread
        tensor.add_(spread * torch.randn_like(tensor))
    model.save_pretrained(folder, save_original_format=not stacked)


def next_logits(folder: Path, prompts: Sequence[Sequence[int]], dtype: str) -> Expected:
    def run(model: Any) -> Any:
        rows = [model(torch.tensor([prompt]), use_cache=False).logits[:, -1] for prompt in prompts]
        return np.asarray(torch.cat(rows).double())

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), output_loading_info=True, **_PLAIN
    )
    assert not report["missing_keys"], report
    baseline = run(model.requires_grad_(False))
    return run(model.double()), baseline


def shapes(model_type: str, **settings: Any) -> tuple[str, dict[str, list[int]]]:
    """The text of config.json and the shape of each tensor, for a model of any size."""
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return config.to_json_string(), {name: list(tensor.shape) for name, tensor in tensors.items()}
