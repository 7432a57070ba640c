"""GPT-2."""

from __future__ import annotations

import kernelwire as kw
from kernelwire._generation.step_graph import StepOptions
from kernelwire.models.decoder import Decoder
from kernelwire.models.network import Weights, activation_mode, head_size

# transformers takes each of the common names for GPT-2's own.
_ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


class Gpt2(Decoder):
    EMBEDDING = "wte"
    TIED_BY_DEFAULT = True
    HARMLESS_TENSORS = (r"h\.\d+\.attn\.(bias|masked_bias)",)  # The causal mask.

    def __init__(self, weights: Weights, step: StepOptions) -> None:
        config = weights.checkpoint.config
        width, heads, layers, positions = (
            alias if config.has(alias) else own for own, alias in _ALIASES.items()
        )
        self._activation = activation_mode(config, "activation_function", "gelu_new")
        self._epsilon = config.number("layer_norm_epsilon", 1e-5, may_be_0=True)
        self._head_dim = head_size(config, width, heads)
        self._layers, self._max_positions = config.integer(layers), config.integer(positions)
        super().__init__(
            weights, step, width=config.integer(width), max_positions=self._max_positions
        )

    def layers(self) -> kw.Tensor:
        x = self.embed_tokens()
        x = x + self.look_up("wpe", self.positions, [self._max_positions, self.width])
        for index in range(self._layers):
            layer = f"h.{index}"
            h = self.norm(x, f"{layer}.ln_1", self._epsilon)
            qkv = self._dense(h, f"{layer}.attn.c_attn", 3 * self.width)
            qkv = qkv.reshape(0, 3, -1, self._head_dim)
            h = self.attend(qkv[:, 0], qkv[:, 1], qkv[:, 2], scale=self._scale(index))
            x = x + self._dense(h, f"{layer}.attn.c_proj", self.width)

            h = self.norm(x, f"{layer}.ln_2", self._epsilon)
            h = self.pointwise(self._activation, self._dense(h, f"{layer}.mlp.c_fc"))
            x = x + self._dense(h, f"{layer}.mlp.c_proj", self.width)
        return x

    def final_norm(self, x: kw.Tensor) -> kw.Tensor:
        return self.norm(x, "ln_f", self._epsilon)

    def _dense(self, x: kw.Tensor, layer: str, outputs: int | None = None) -> kw.Tensor:
        """GPT-2 stores its weights as [in, out]."""
        return self.linear(x, layer, outputs=[outputs] if outputs else None, transposed=True)

    def _scale(self, index: int) -> float:
        scale: float = self._head_dim**-0.5 if self.config.flag("scale_attn_weights", True) else 1.0
        return scale / (index + 1) if self.config.flag("scale_attn_by_inverse_layer_idx") else scale
