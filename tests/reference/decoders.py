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


def save_random(
    folder: Path, model_type: str, *, seed: int = 0, stacked: bool = False, **settings: Any
) -> None:
    """Saves a model in which every parameter matters. Experts are `stacked`, or a tensor each."""
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    width = config.get_text_config().hidden_size
    buffers = [b for name, b in model.named_buffers() if name.endswith("correction_bias")]
    for tensor in (*model.parameters(), *buffers):
        tensor.add_((0.1 if tensor.ndim == 1 else width**-0.5) * torch.randn_like(tensor))
    model.save_pretrained(folder, save_original_format=not stacked)


def tiny(**settings: Any) -> dict[str, Any]:
    return {**TINY, "pad_token_id": 0, "rms_norm_eps": 1e-3, **settings}


def load(folder: Path, dtype: str) -> Any:
    kind = transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(
        folder, dtype=getattr(torch, dtype), output_loading_info=True, **_PLAIN
    )
    assert not report["missing_keys"], report
    return model.requires_grad_(False)


def next_logits(folder: Path, prompts: Sequence[Sequence[int]], dtype: str) -> Expected:
    def run(model: Any) -> Any:
        rows = [model(torch.tensor([prompt]), use_cache=False).logits[:, -1] for prompt in prompts]
        return np.asarray(torch.cat(rows).double())

    model = load(folder, dtype)
    baseline = run(model)
    return run(model.double()), baseline
