"""Mixtral: Mistral with a mixture of experts in every layer."""

from __future__ import annotations

from typing import ClassVar

import kernelwire as kw
from kernelwire.models.layers.experts import Mixture


class Mixtral(Mixture):
    DEFAULTS: ClassVar = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2}
    PROJECTIONS = ("w1", "w3", "w2")

    def layer_types(self) -> list[str]:
        return self.uniform_layer_types(self.config.has("sliding_window"))

    def feed_forward(self, x: kw.Tensor, layer: str, _index: int) -> kw.Tensor:
        original = f"{layer}.block_sparse_moe"
        is_original = self.graph.checkpoint.tensors.has_module(original)
        return self.mixture(x, original if is_original else f"{layer}.mlp")
