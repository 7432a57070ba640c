"""Qwen2 and Qwen3."""

from __future__ import annotations

from typing import ClassVar

from kernelwire.models.layers.architecture import Sequences
from kernelwire.models.layers.transformer import Transformer
from kernelwire.models.network import Network


class Qwen2(Transformer):
    """Has biases on Q, K and V, and may have windows from some layer on."""

    DEFAULTS: ClassVar = {"sliding_window": 4096}

    def __init__(self, graph: Network, sequences: Sequences) -> None:
        super().__init__(graph, sequences)
        self.qkv_bias = True

    def layer_types(self) -> list[str]:
        if not self.config.flag("use_sliding_window"):
            return super().layer_types()
        first = self.config.integer("max_window_layers", 28, minimum=0)
        return self.stored_layer_types(lambda index: index >= first)


class Qwen3(Qwen2):
    """Normalizes each head of Q and K, in place of the biases."""

    DEFAULTS: ClassVar = {**Qwen2.DEFAULTS, "head_dim": 128}
    NORMALIZES_HEADS = True

    def __init__(self, graph: Network, sequences: Sequences) -> None:
        super().__init__(graph, sequences)
        self.qkv_bias = self.output_bias = self.config.flag("attention_bias")
