"""Llama, which SmolLM2 is too, and Mistral."""

from __future__ import annotations

from typing import ClassVar

from kernelwire.models.layers.architecture import Sequences
from kernelwire.models.layers.transformer import Transformer
from kernelwire.models.network import Network


class Llama(Transformer):
    def __init__(self, graph: Network, sequences: Sequences) -> None:
        super().__init__(graph, sequences)
        self.qkv_bias = self.output_bias = self.config.flag("attention_bias")
        self.mlp_bias = self.config.flag("mlp_bias")
        # transformers gives a Llama no window, yet its cache keeps only this many keys.
        if self.config.integer("sliding_window", sequences.max_length) < sequences.max_length:
            self.config.require_default("sliding_window")


class Mistral(Transformer):
    DEFAULTS: ClassVar = {"sliding_window": 4096}

    def layer_types(self) -> list[str]:
        return self.stored_layer_types(lambda _: True)
