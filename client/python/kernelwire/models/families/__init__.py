"""The families of language models, by the `model_type` in config.json."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TypeAlias

from kernelwire._error import invalid
from kernelwire._generation.step_graph import StepOptions
from kernelwire.models.config import Config
from kernelwire.models.decoder import Decoder, build_decoder
from kernelwire.models.errors import unsupported
from kernelwire.models.families.deepseek import DeepSeekV3
from kernelwire.models.families.gemma import Gemma2, Gemma3, Gemma3WithVision
from kernelwire.models.families.gpt2 import Gpt2
from kernelwire.models.families.gpt_oss import GptOss
from kernelwire.models.families.llama import Llama, Mistral
from kernelwire.models.families.mixtral import Mixtral
from kernelwire.models.families.phi3 import LongPhi3, Phi3, has_long_rope
from kernelwire.models.families.qwen import Qwen2, Qwen3, Qwen3Moe
from kernelwire.models.layers.architecture import Architecture
from kernelwire.models.weights import Weights

Family: TypeAlias = Callable[[Weights, StepOptions], Decoder]

FAMILIES: dict[str, type[Architecture]] = {
    "deepseek_v3": DeepSeekV3,
    "gemma2": Gemma2,
    "gemma3": Gemma3WithVision,
    "gemma3_text": Gemma3,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}
# The endings of `architectures` whose head scores something other than the next token.
_OTHER_TASKS = ("Classification", "QuestionAnswering", "RewardModel")


def family_of(config: Config, long_rope: bool | None = None) -> Family:
    """`long_rope` is as for `LanguageModel`."""
    family = FAMILIES[config.choice("model_type", FAMILIES)]
    for name in config.array("architectures"):
        if str(name).endswith(_OTHER_TASKS):
            message = f"{config.place}: architectures has {name}, whose head generates no text"
            raise unsupported("architectures", message)
    if long_rope and not has_long_rope(config):
        raise invalid(f"long_rope is set, but {config.place} has no long RoPE")
    if long_rope is None and has_long_rope(config):
        warnings.warn(
            f"{config.place} has long RoPE, so sequences end at {Phi3.max_length(config)} tokens;"
            " long_rope=True is for longer ones, and long_rope=False silences this",
            stacklevel=3,
        )
    return functools.partial(build_decoder, LongPhi3 if long_rope else family)
