"""What every checkpoint's step graph has around its layers: the embedding and the output head."""

from __future__ import annotations

import abc
from typing import ClassVar

import kernelwire as kw
from kernelwire._generation.step_graph import StepOptions
from kernelwire.models.network import Network, Weights


class Decoder(Network, kw.StepGraph, abc.ABC):
    """One step of generation. A subclass supplies the layers."""

    EMBEDDING: ClassVar[str]  # The layer that holds a row for each token.
    TIED_BY_DEFAULT: ClassVar[bool]

    def __init__(
        self, weights: Weights, step: StepOptions, *, width: int, max_positions: int
    ) -> None:
        super().__init__(weights, max_length=max_positions, **step)
        self.config.require_default("is_causal", True)
        self.width, self.vocabulary = width, self.config.integer("vocab_size")
        self._embedding, self._head = self.EMBEDDING, "lm_head"
        if self.config.flag("tie_word_embeddings", self.TIED_BY_DEFAULT):
            shape = (self.vocabulary, width)
            self._embedding, self._head = self.checkpoint.tensors.tie(
                self._embedding, self._head, shape
            )
        self.output_logits(self.head(self.final_norm(self.last(self.layers()))))

    @abc.abstractmethod
    def layers(self) -> kw.Tensor:
        """The hidden state of every token: [tokens, hidden]."""

    @abc.abstractmethod
    def final_norm(self, x: kw.Tensor) -> kw.Tensor:
        """What comes between the layers and the output head."""

    def embed_tokens(self) -> kw.Tensor:
        return self.look_up(self._embedding, self.tokens, [self.vocabulary, self.width])

    def head(self, x: kw.Tensor) -> kw.Tensor:
        """The logits."""
        return self.linear(x, self._head, outputs=[self.vocabulary], bias=False, may_quantize=False)
