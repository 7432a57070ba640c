"""How tokens are chosen and when a sequence ends: by the caller, and else by the checkpoint."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelwire._tensors.dtypes import Array
from kernelwire.models.arguments import to_integer, to_real
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.config import Config
from kernelwire.models.errors import unsupported

_FILE = "generation_config.json"
# Settings that change transformers' tokens and are not implemented, with the values at which they
# do nothing. The second table's take effect only in sampling.
_UNIMPLEMENTED = {
    **dict.fromkeys(["bad_words_ids", "begin_suppress_tokens", "suppress_tokens", "sequence_bias"]),
    **dict.fromkeys(["constraints", "force_words_ids", "forced_bos_token_id"]),
    **dict.fromkeys(["forced_eos_token_id", "exponential_decay_length_penalty", "stop_strings"]),
    **dict.fromkeys(["dola_layers", "max_time", "watermarking_config"]),
    **dict.fromkeys(["min_length", "min_new_tokens", "penalty_alpha", "token_healing"], 0),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["num_beams", "num_return_sequences"], 1),
}
_UNIMPLEMENTED_IN_SAMPLING = {
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "min_p"], 0),
    "top_h": None,
    "typical_p": 1,
}


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How the server draws each token. A setting left at None is the checkpoint's, if it has one.

    Attributes:
        temperature: 0 takes the likeliest token. The default is 1.
        top_k: 0, the default, keeps all tokens.
        top_p: 1, the default, keeps all tokens.
        seed: With one, a prompt gets the same tokens whatever other prompts are in the call, and
            copies of it within a call each get a sample of their own. Without, every call differs.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None


class GenerationConfig:
    """A checkpoint's generation settings, with `overrides` laid over them."""

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        # Checkpoints from before generation_config.json keep these settings in config.json.
        stored = checkpoint.settings(_FILE) if checkpoint.has(_FILE) else checkpoint.config
        place = f"{stored.place} with generation_config" if overrides else stored.place
        self._config = config = Config(place, stored | Config("generation_config", overrides))
        self._refuse(_UNIMPLEMENTED)
        if config.get("cache_implementation") == "quantized":
            self._refuse({"cache_implementation": None})
        self.repetition_penalty = config.number("repetition_penalty", 1)
        ends = config if "eos_token_id" in config else checkpoint.config
        self.end_tokens = ends.token_ids("eos_token_id")

    def scalars(self, sampling: Sampling) -> dict[str, float]:
        """The run-time scalars of a decoder's graphs."""
        config = self._config
        temperature, top_k, top_p = sampling.temperature, sampling.top_k, sampling.top_p
        if temperature is None:
            temperature = config.number("temperature", 1, may_be_0=True)
        if to_real("temperature", temperature, 0) == 0:
            return {"temperature": 0.0}
        self._refuse(_UNIMPLEMENTED_IN_SAMPLING)
        top_k = config.integer("top_k", 0, minimum=0) if top_k is None else top_k
        top_p = config.number("top_p", 1, may_be_0=True) if top_p is None else top_p
        return {
            "temperature": float(temperature),
            "top_k": to_integer("top_k", top_k, 0),
            "top_p": to_real("top_p", top_p, 0, 1),
        }

    def _refuse(self, defaults: Mapping[str, Any]) -> None:
        for name, default in defaults.items():
            if not self._config.is_default(name, default):
                raise unsupported(
                    name,
                    f"{self._config.place}: {name} is {self._config[name]!r}, which is not"
                    f" implemented; generation_config={{{name!r}: None}} generates without it",
                )


def sequence_seeds(seed: int | None, prompts: Sequence[Array]) -> Array:
    """A seed for each prompt, from `seed`, its tokens, and how many copies of it came before."""
    seed = secrets.randbits(64) if seed is None else to_integer("seed", seed)
    copies: collections.Counter[bytes] = collections.Counter()
    digests = []
    for prompt in prompts:
        tokens = prompt.astype("<i4").tobytes()
        key = f"{seed} {copies[tokens]} ".encode() + tokens
        digests.append(hashlib.blake2b(key, digest_size=8).digest())
        copies[tokens] += 1
    return np.frombuffer(b"".join(digests), "<i8")
