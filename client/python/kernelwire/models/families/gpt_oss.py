"""gpt-oss."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

import kernelwire as kw
from kernelwire.models.config import Config
from kernelwire.models.layers.architecture import Sequences
from kernelwire.models.layers.experts import Mixture, Routes, expert_linear
from kernelwire.models.layers.rope import ORIGINAL_CONTEXT
from kernelwire.models.matrix import mapped
from kernelwire.models.network import Network

_LIMIT, _SWISH_BETA = 7.0, 1.702
_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, ORIGINAL_CONTEXT: 4096}


class GptOss(Mixture):
    """Has attention sinks, a window in every other layer, biases, and a clamped SwiGLU."""

    DEFAULTS: ClassVar = {
        "head_dim": 64,
        "num_experts_per_tok": 4,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "sliding_window": 128,
    }

    def __init__(self, graph: Network, sequences: Sequences) -> None:
        super().__init__(graph, sequences)
        self.config.require_default("swiglu_limit", _LIMIT)  # transformers passes it over.
        self.qkv_bias = self.output_bias = self.config.flag("attention_bias", True)

    @classmethod
    def settings(cls, stored: Config) -> Config:
        config = super().settings(stored)
        if not config.has("rope_parameters"):
            config["rope_parameters"] = _YARN
        return config

    def layer_types(self) -> list[str]:
        return self.stored_layer_types(lambda index: index % 2 == 0)

    def attention_options(self, name: str) -> dict[str, Any]:
        return {"sinks": self.graph.weight(f"{name}.sinks", [self.heads], dtype="float32")}

    def feed_forward(self, x: kw.Tensor, layer: str, _index: int) -> kw.Tensor:
        return self.mixture(x, f"{layer}.mlp")

    def route(self, x: kw.Tensor, name: str) -> Routes:
        return self.softmax_of_best(self.router_logits(x, f"{name}.router", bias=True))

    def project_experts(
        self, x: kw.Tensor, experts: kw.Tensor, name: str, projection: str
    ) -> kw.Tensor:
        name, is_down = f"{name}.{projection}", projection == "down_proj"
        matrices = self.stacked(name, is_down, transposed=True)
        rows = np.arange(matrices[0].outputs)
        if not is_down:  # Gate and up are stored interleaved, and are read faster side by side.
            rows = rows.reshape(-1, 2).T.reshape(-1)
            matrices = [matrix.with_rows(rows) for matrix in matrices]
        stored = self.graph.stored(f"{name}_bias", [self.experts, len(rows)])
        bias = self.graph.declare(f"{name}_bias", mapped(stored, lambda bias: bias[:, rows]))
        return expert_linear(self.graph, x, experts, [[matrix] for matrix in matrices], bias)

    def gate(self, gate_up: kw.Tensor) -> kw.Tensor:
        g, half = self.graph, self.expert_width
        gate = g.swish(g.minimum(gate_up[..., :half], _LIMIT), _SWISH_BETA)
        return gate * (g.relu(gate_up[..., half:], lower=-_LIMIT, upper=_LIMIT) + 1)
