"""GPT-2."""

from __future__ import annotations

from typing import ClassVar

import kernelwire as kw
from kernelwire.models.config import Config
from kernelwire.models.layers.architecture import Architecture, Sequences
from kernelwire.models.network import Network, activation_mode, head_size

# transformers takes each of the common names for GPT-2's own.
_ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


class Gpt2(Architecture):
    EMBEDDING = "wte"
    DEFAULTS: ClassVar = {"tie_word_embeddings": True}

    def __init__(self, graph: Network, sequences: Sequences) -> None:
        super().__init__(graph, sequences)
        config = self.config
        self.harmless_tensors.append(r"h\.\d+\.attn\.(bias|masked_bias)")  # The causal mask.
        self._activation = activation_mode(config, "activation_function", "gelu_new")
        self._epsilon = config.number("layer_norm_epsilon", 1e-5, may_be_0=True)
        self._head_dim = head_size(config, "hidden_size", "num_attention_heads")

    @classmethod
    def settings(cls, stored: Config) -> Config:
        config = super().settings(stored)
        for own, alias in _ALIASES.items():
            config[alias] = config.integer(alias if config.has(alias) else own)
        return config

    def layers(self, x: kw.Tensor) -> kw.Tensor:
        g, sequences = self.graph, self.sequences
        x = x + g.look_up("wpe", sequences.positions, [self.max_length(self.config), self.width])
        for index in range(self.config.integer("num_hidden_layers")):
            layer = f"h.{index}"
            h = g.norm(x, f"{layer}.ln_1", self._epsilon)
            qkv = self._dense(h, f"{layer}.attn.c_attn", 3 * self.width)
            qkv = qkv.reshape(0, 3, -1, self._head_dim)
            h = sequences.attend(qkv[:, 0], qkv[:, 1], qkv[:, 2], scale=self._scale(index))
            x = x + self._dense(h, f"{layer}.attn.c_proj", self.width)

            h = g.norm(x, f"{layer}.ln_2", self._epsilon)
            h = g.pointwise(self._activation, self._dense(h, f"{layer}.mlp.c_fc"))
            x = x + self._dense(h, f"{layer}.mlp.c_proj", self.width)
        return x

    def final_norm(self, x: kw.Tensor) -> kw.Tensor:
        return self.graph.norm(x, "ln_f", self._epsilon)

    def _dense(self, x: kw.Tensor, layer: str, outputs: int | None = None) -> kw.Tensor:
        """GPT-2 stores its weights as [in, out]."""
        return self.graph.linear(x, layer, outputs=[outputs] if outputs else None, transposed=True)

    def _scale(self, index: int) -> float:
        scale: float = self._head_dim**-0.5 if self.config.flag("scale_attn_weights", True) else 1.0
        return scale / (index + 1) if self.config.flag("scale_attn_by_inverse_layer_idx") else scale
