"""Small random encoders that transformers saves, and what it computes for them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from reference.models import Expected

_BERT = {
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_act": "gelu_new",
    "layer_norm_eps": 1e-3,
}
_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_act": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
}
# Each has every setting off its default.
FAMILIES: dict[str, dict[str, Any]] = {
    "bert": {**_BERT, "type_vocab_size": 3},
    "roberta": {**_BERT, "type_vocab_size": 3, "pad_token_id": 3},
    "xlm-roberta": {**_BERT, "type_vocab_size": 3, "pad_token_id": 0, "hidden_act": "relu"},
    "mpnet": {**_BERT, "pad_token_id": 3},
    "distilbert": {"dim": 64, "hidden_dim": 80, "n_layers": 2, "n_heads": 4, "activation": "silu"},
    "modernbert": {
        "hidden_size": 64,
        "intermediate_size": 80,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "hidden_activation": "silu",
        "norm_eps": 1e-3,
        "local_attention": 6,
        "global_attn_every_n_layers": 2,
        "global_rope_theta": 900.0,
        "local_rope_theta": 50.0,
        "classifier_pooling": "mean",
        "classifier_activation": "relu",
        **dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True),
    },
    "qwen3": {
        **_LLAMA,
        "head_dim": 32,
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
        "pad_token_id": 30,
    },
    "qwen2": {**_LLAMA, "pad_token_id": 5},
    "mistral": {**_LLAMA, "sliding_window": 6},
    "llama": {**_LLAMA, "mlp_bias": True, "pad_token_id": None},
}
_COMMON = {
    "vocab_size": 96,
    "max_position_embeddings": 160,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}


def save_random(folder: Path, model_type: str, task: str = "", **settings: Any) -> Path:
    """Every parameter matters: no bias is 0, and no scale is 1. `task` names a head: "MaskedLM"."""
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | settings)
    torch.manual_seed(0)
    kind = getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")
    model = kind.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        spread = 0.1 if parameter.ndim == 1 else config.hidden_size**-0.5
        parameter.add_((1 if "attention_bias" in name else spread) * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


def _run(kind: Any, folder: Path, dtype: str, compute: Callable[[Any], Any]) -> Expected:
    model = kind.from_pretrained(folder, dtype=getattr(torch, dtype)).requires_grad_(False)
    baseline = np.asarray(compute(model).double())
    return np.asarray(compute(model.double())), baseline


def embeddings(
    folder: Path, sequences: Sequence[Sequence[int]], dtype: str, head: Callable[[Any], Any]
) -> Expected:
    """`head` makes a vector of a sequence's [tokens, width]."""

    def compute(model: Any) -> Any:
        states = (model(torch.tensor([ids])).last_hidden_state[0] for ids in sequences)
        return torch.stack([head(each) for each in states])

    return _run(transformers.AutoModel, folder, dtype, compute)


def logits(folder: Path, inputs: Sequence[Mapping[str, Sequence[int]]], dtype: str) -> Expected:
    """An input has `input_ids`, and may have `token_type_ids`."""

    def compute(model: Any) -> Any:
        batches = ({name: torch.tensor([ids]) for name, ids in each.items()} for each in inputs)
        return torch.cat([model(**batch).logits for batch in batches])

    return _run(transformers.AutoModelForSequenceClassification, folder, dtype, compute)


def tokenized(folder: Path, items: Sequence[Any], **options: Any) -> list[dict[str, list[int]]]:
    """Of texts and pairs, truncated."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(list(items), truncation=True, return_attention_mask=False, **options)
    return [{name: rows[index] for name, rows in batch.items()} for index in range(len(items))]
