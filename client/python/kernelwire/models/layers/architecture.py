"""What a family of language models supplies: its layers, apart from the graph that runs them."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import kernelwire as kw
from kernelwire.models.config import Config
from kernelwire.models.network import Network

# Null turns other settings off, such as a window. These cannot be off, so null is their default.
_ALWAYS_SET = (
    "hidden_activation",
    "original_max_position_embeddings",
    "rms_norm_eps",
    "rope_theta",
)


@dataclasses.dataclass(frozen=True)
class Sequences:
    """The text that a graph reads: a step of generation, or an embedder's batch."""

    tokens: kw.Tensor
    positions: kw.Tensor
    max_length: int  # Every position is below it.
    attend: Callable[..., kw.Tensor]  # Causal attention, with the arguments of StepGraph.attend.


class Architecture(abc.ABC):
    """Adds a model's layers to a graph. Its constructor reads the settings, and no weight.

    Attributes:
        harmless_tensors: Patterns of those that a checkpoint may hold to no effect.
    """

    EMBEDDING: ClassVar[str]  # The layer that holds a row for each token.
    DEFAULTS: ClassVar[Mapping[str, Any]] = {}  # For the settings that config.json leaves out.

    def __init__(self, graph: Network, sequences: Sequences) -> None:
        self.graph, self.sequences = graph, sequences
        self.config = self.settings(graph.config)
        self.config.require_default("is_causal", True)
        self.width = self.config.integer("hidden_size")
        self.vocabulary = self.config.integer("vocab_size")
        self.harmless_tensors: list[str] = []

    @classmethod
    def settings(cls, stored: Config) -> Config:
        given = {k: v for k, v in stored.items() if v is not None or k not in _ALWAYS_SET}
        return Config(stored.place, {**cls.DEFAULTS, **given})

    @classmethod
    def max_length(cls, stored: Config) -> int:
        """The most tokens that a sequence may have."""
        return cls.settings(stored).integer("max_position_embeddings")

    def embed(self, layer: str) -> kw.Tensor:
        return self.graph.look_up(layer, self.sequences.tokens, [self.vocabulary, self.width])

    @abc.abstractmethod
    def layers(self, x: kw.Tensor) -> kw.Tensor:
        """From each token's embedding to its hidden state: [..., width]."""

    @abc.abstractmethod
    def final_norm(self, x: kw.Tensor) -> kw.Tensor:
        """What comes between the layers and the output head."""

    def logits(self, x: kw.Tensor, layer: str) -> kw.Tensor:
        return self.graph.linear(
            x, layer, outputs=[self.vocabulary], bias=False, may_quantize=False
        )
