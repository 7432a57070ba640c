"""What transformers computes for a checkpoint folder."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

# The float64 reference on weights rounded to the type, and the baseline in that type.
Expected = tuple[NDArray[np.float64], NDArray[np.float64]]

TINY = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def save_random(
    folder: Path, model_type: str, shard_size: str = "1GB", task: str = "", **settings: Any
) -> None:
    """Saves a small model in which every parameter matters: no bias is 0, and no scale is 1.

    `task` gives it another head than its usual one: "SequenceClassification".
    """
    config = transformers.AutoConfig.for_model(model_type, **{**TINY, **settings})
    kind = transformers.AutoModel if model_type == "bert" else transformers.AutoModelForCausalLM
    kind = getattr(transformers, f"AutoModelFor{task}") if task else kind
    torch.manual_seed(0)
    model = kind.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        spread = 0.1 if parameter.ndim == 1 else config.hidden_size**-0.5
        parameter.add_(spread * torch.randn_like(parameter))
    model.save_pretrained(folder, max_shard_size=shard_size)


def _run(
    kind: Any,
    folder: Path,
    sequences: Sequence[Sequence[int]],
    dtype: str,
    pick: Callable[[Any], Any],
) -> Expected:
    def run(model: Any) -> NDArray[np.float64]:
        rows = [pick(model(torch.tensor([sequence]))) for sequence in sequences]
        return np.asarray(torch.cat(rows).double())

    model = kind.from_pretrained(folder, dtype=getattr(torch, dtype)).requires_grad_(False)
    baseline = run(model)
    return run(model.double()), baseline


def next_logits(folder: Path, prompts: Sequence[Sequence[int]], dtype: str) -> Expected:
    kind = transformers.AutoModelForCausalLM
    return _run(kind, folder, prompts, dtype, lambda output: output.logits[:, -1])


def hidden_states(folder: Path, sequences: Sequence[Sequence[int]], dtype: str) -> Expected:
    """Of every token, end to end."""
    kind = transformers.AutoModel
    return _run(kind, folder, sequences, dtype, lambda output: output.last_hidden_state[0])


def greedy(
    folder: Path, prompts: Sequence[Sequence[int]], count: int, **settings: Any
) -> list[list[int]]:
    """So many tokens after each prompt, in float32, whether or not one of them ends the text."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    # One at a time, since a repetition penalty would count padding as text.
    def continuation(prompt: Sequence[int]) -> list[int]:
        tokens = torch.tensor([prompt])
        options = {"attention_mask": torch.ones_like(tokens), "do_sample": False, **settings}
        return list(
            model.generate(tokens, max_new_tokens=count, **options)[0, len(prompt) :].tolist()
        )

    return list(map(continuation, prompts))


def tokenizer(folder: Path) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder)
