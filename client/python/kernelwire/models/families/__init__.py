"""The families of language models, by the `model_type` in config.json."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

from kernelwire._generation.step_graph import StepOptions
from kernelwire.models.config import Config
from kernelwire.models.decoder import Decoder
from kernelwire.models.errors import unsupported
from kernelwire.models.families.gpt2 import Gpt2
from kernelwire.models.families.llama import Llama, Mistral
from kernelwire.models.families.qwen import Qwen2, Qwen3
from kernelwire.models.layers.architecture import Architecture
from kernelwire.models.network import Weights

Family: TypeAlias = Callable[[Weights, StepOptions], Decoder]

FAMILIES: dict[str, type[Architecture]] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}
# The endings of `architectures` whose head scores something other than the next token.
_OTHER_TASKS = ("Classification", "QuestionAnswering", "RewardModel")


def family_of(config: Config) -> Family:
    family = FAMILIES[config.choice("model_type", FAMILIES)]
    for name in config.array("architectures"):
        if str(name).endswith(_OTHER_TASKS):
            message = f"{config.place}: architectures has {name}, whose head generates no text"
            raise unsupported("architectures", message)
    return functools.partial(Decoder, family)
