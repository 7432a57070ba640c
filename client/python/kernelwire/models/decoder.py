"""A checkpoint's step graph: a family's layers, between the embedding and the output head."""

from __future__ import annotations

import dataclasses
import math

import kernelwire as kw
from kernelwire._generation.step_graph import StepOptions
from kernelwire._tensors.dim import maximum_of
from kernelwire.models.layers.architecture import Architecture, Sequences
from kernelwire.models.network import Network
from kernelwire.models.weights import Weights


class Decoder(Network, kw.StepGraph):
    def __init__(self, family: type[Architecture], weights: Weights, step: StepOptions) -> None:
        super().__init__(weights, max_length=family.max_length(weights.checkpoint.config), **step)
        longest = min(self.max_length, self.generation.cache_tokens or self.max_length)
        model = family(self, Sequences(self.tokens, self.positions, longest, self.attend))
        self.HARMLESS_TENSORS = tuple(model.harmless_tensors)
        self.width, self.vocabulary = model.width, model.vocabulary

        embedding, head = family.EMBEDDING, "lm_head"
        if model.config.flag("tie_word_embeddings"):
            shape = (self.vocabulary, self.width)
            embedding, head = self.checkpoint.tensors.tie(embedding, head, shape)
        x = self.last(model.layers(model.embed(embedding)))
        self.output_logits(model.logits(model.final_norm(x), head))

    def cache(self, rows: kw.Tensor) -> kw.Tensor:
        pool = super().cache(rows)
        row_bytes = math.prod(map(maximum_of, rows.shape[1:])) * pool.dtype.itemsize
        self._cache_bytes += self.generation.cache_tokens * row_bytes
        return pool


def build_decoder(family: type[Architecture], weights: Weights, step: StepOptions) -> Decoder:
    """A model on the hub is first built from its files' headers, so a refusal costs no download."""
    if preview := weights.checkpoint.preview():
        Decoder(family, dataclasses.replace(weights, checkpoint=preview), step).check()
    return Decoder(family, weights, step)
