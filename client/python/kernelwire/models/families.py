"""Which `Decoder` runs a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from kernelwire._generation.step_graph import StepOptions
from kernelwire.models.config import Config
from kernelwire.models.decoder import Decoder
from kernelwire.models.errors import unsupported
from kernelwire.models.gpt2 import Gpt2
from kernelwire.models.llama import Llama
from kernelwire.models.network import Weights

Family: TypeAlias = Callable[[Weights, StepOptions], Decoder]

# By model_type.
_DECODERS: dict[str, Family] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
}
# The endings of `architectures` whose head scores something other than the next token.
_OTHER_TASKS = ("Classification", "QuestionAnswering", "RewardModel")


def family_of(config: Config) -> Family:
    family = _DECODERS[config.choice("model_type", _DECODERS)]
    for name in config.array("architectures"):
        if str(name).endswith(_OTHER_TASKS):
            message = f"{config.place}: architectures has {name}, whose head generates no text"
            raise unsupported("architectures", message)
    return family
