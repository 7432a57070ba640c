"""Qwen2, Qwen3, and its mixture of experts."""

from __future__ import annotations

from typing import ClassVar

import kernelwire as kw
from kernelwire.models.layers.architecture import Sequences
from kernelwire.models.layers.experts import Mixture, Routes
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


class Qwen3Moe(Mixture, Qwen3):
    """Has a mixture of experts in most layers, and a window in all or none."""

    DEFAULTS: ClassVar = {**Qwen2.DEFAULTS, "num_experts_per_tok": 8}
    COUNT_SETTING, WIDTH_SETTING = "num_experts", "moe_intermediate_size"

    def layer_types(self) -> list[str]:
        config = self.config
        has_window = config.flag("use_sliding_window") and config.has("sliding_window")
        return self.uniform_layer_types(has_window)

    def feed_forward(self, x: kw.Tensor, layer: str, index: int) -> kw.Tensor:
        is_dense = index in self.config.array("mlp_only_layers")
        if is_dense or (index + 1) % self.config.integer("decoder_sparse_step", 1):
            return self.mlp(x, f"{layer}.mlp")
        return self.mixture(x, f"{layer}.mlp")

    def route(self, x: kw.Tensor, name: str) -> Routes:
        if self.config.flag("norm_topk_prob"):
            return super().route(x, name)
        return self.best(self.graph.softmax(self.router_logits(x, f"{name}.gate")))
