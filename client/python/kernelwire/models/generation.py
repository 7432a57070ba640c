"""How a checkpoint would have its tokens chosen, and its sequences ended."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from kernelwire._arguments import to_real
from kernelwire._generation.sampling import Sampling
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.config import Config
from kernelwire.models.errors import unsupported

GENERATION_FILE = "generation_config.json"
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
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff"], 0),
    "top_h": None,
    "typical_p": 1,
}


class GenerationConfig:
    """A checkpoint's generation settings, with `overrides` laid over them."""

    def __init__(self, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> None:
        # Checkpoints from before generation_config.json keep these settings in config.json.
        stored = (
            checkpoint.settings(GENERATION_FILE)
            if checkpoint.has(GENERATION_FILE)
            else checkpoint.config
        )
        place = f"{stored.place} with generation_config" if overrides else stored.place
        self.settings = config = Config(place, stored | Config("generation_config", overrides))
        self._refuse(_UNIMPLEMENTED)
        if config.get("cache_implementation") == "quantized":
            self._refuse({"cache_implementation": None})
        self._repetition_penalty = config.number("repetition_penalty", 1)
        ends = config if "eos_token_id" in config else checkpoint.config
        self.end_tokens = ends.token_ids("eos_token_id")

    @property
    def do_sample(self) -> bool:
        return self.settings.flag("do_sample")

    def with_defaults(self, sampling: Sampling) -> Sampling:
        """Fills in what the caller has left unset."""
        config = self.settings
        stored: dict[str, Any] = {}
        if sampling.repetition_penalty is None:
            stored["repetition_penalty"] = self._repetition_penalty
        temperature = sampling.temperature
        if temperature is None:
            temperature = stored["temperature"] = config.number("temperature", 1, may_be_0=True)
        if to_real("temperature", temperature, 0) != 0:
            self._refuse(_UNIMPLEMENTED_IN_SAMPLING)
            if sampling.top_k is None:
                stored["top_k"] = config.integer("top_k", 0, minimum=0)
            if sampling.top_p is None:
                stored["top_p"] = config.number("top_p", 1, may_be_0=True)
            if sampling.min_p is None:
                stored["min_p"] = config.number("min_p", 0, may_be_0=True)
        return dataclasses.replace(sampling, **stored)

    def _refuse(self, defaults: Mapping[str, Any]) -> None:
        for name, default in defaults.items():
            if not self.settings.is_default(name, default):
                raise unsupported(
                    name,
                    f"{self.settings.place}: {name} is {self.settings[name]!r}, which is not"
                    f" implemented; generation_config={{{name!r}: None}} generates without it",
                )
