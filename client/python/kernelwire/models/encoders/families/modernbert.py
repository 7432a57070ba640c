"""ModernBERT: norms before each block, RoPE, a gated MLP, and a window on most layers."""

from __future__ import annotations

import numpy as np

import kernelwire as kw
from kernelwire.models.encoders.backbone import Backbone
from kernelwire.models.encoders.pooling import pool
from kernelwire.models.errors import require
from kernelwire.models.network import activation_mode, head_size

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
# For each kind of layer, the older name of RoPE's base, and its default.
_THETAS = {_GLOBAL: ("global_rope_theta", 160_000), _LOCAL: ("local_rope_theta", 10_000)}


class ModernBert(Backbone):
    HARMLESS_TENSORS = (r"(head|decoder)\..*",)  # Of pre-training.

    def hidden_states(self) -> kw.Tensor:
        config = self.config
        config.require_default("is_causal", False)
        config.require_default("rope_scaling")
        width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        head_dim = head_size(config, "hidden_size", "num_attention_heads")
        config.require_default("head_dim", head_dim)
        inner = config.integer("intermediate_size")
        activation = activation_mode(config, "hidden_activation", "gelu")
        attention_bias, mlp_bias = config.flag("attention_bias"), config.flag("mlp_bias")
        reach = config.integer("local_attention", 128) // 2
        kinds = self._layer_kinds()
        rotations = {kind: self._rotations(kind, head_dim) for kind in dict.fromkeys(kinds)}

        shape = [config.integer("vocab_size"), width]
        x = self.look_up("embeddings.tok_embeddings", self.layout.tokens, shape)
        x = self._norm(x, "embeddings.norm")
        for index, kind in enumerate(kinds):
            layer = f"layers.{index}"
            h = self._norm(x, f"{layer}.attn_norm") if index else x
            qkv = self.linear(h, f"{layer}.attn.Wqkv", outputs=[3 * width], bias=attention_bias)
            qkv = self.split_heads(qkv, head_dim)
            qk = self.rope(qkv[..., : 2 * heads, :], *rotations[kind], self.layout.positions)
            q, k, v = qk[..., :heads, :], qk[..., heads:, :], qkv[..., 2 * heads :, :]
            window = (reach, reach) if kind == _LOCAL else None
            h = self.attend(q, k, v, window=window, name=f"{layer}.attn")
            x = x + self.linear(h, f"{layer}.attn.Wo", outputs=[width], bias=attention_bias)

            h = self._norm(x, f"{layer}.mlp_norm")
            h = self.linear(h, f"{layer}.mlp.Wi", outputs=[2 * inner], bias=mlp_bias)
            h = self.pointwise(activation, h[..., :inner]) * h[..., inner:]
            x = x + self.linear(h, f"{layer}.mlp.Wo", outputs=[width], bias=mlp_bias)
        return self._norm(x, "final_norm")

    def logits(self, labels: int) -> kw.Tensor:
        config = self.config
        mode = config.choice("classifier_pooling", ["cls", "mean"], "cls")
        activation = activation_mode(config, "classifier_activation", "gelu")
        x = pool(self.layout, self.hidden_states(), mode).astype(self.dtype)
        width = config.integer("hidden_size")
        x = self.linear(x, "head.dense", outputs=[width], bias=config.flag("classifier_bias"))
        x = self._norm(self.pointwise(activation, x), "head.norm")
        return self.linear(x, "classifier", outputs=[labels])

    def _norm(self, x: kw.Tensor, layer: str) -> kw.Tensor:
        epsilon = self.config.number("norm_eps", 1e-5, may_be_0=True)
        if self.config.flag("norm_bias"):
            return self.norm(x, layer, epsilon)
        scale = self.weight(f"{layer}.weight", [self.config.integer("hidden_size")])
        return self.layer_norm(x, scale, epsilon=epsilon, name=layer)

    def _layer_kinds(self) -> list[str]:
        config = self.config
        count = config.integer("num_hidden_layers")
        period = config.integer("global_attn_every_n_layers", 3)
        by_period = [_LOCAL if index % period else _GLOBAL for index in range(count)]
        kinds = config.array("layer_types") or by_period
        require("the length of layer_types", len(kinds), [count], config.place)
        for kind in kinds:
            require("layer_types", kind, _THETAS, config.place)
        return kinds

    def _rotations(self, kind: str, head_dim: int) -> tuple[kw.Tensor, kw.Tensor]:
        """RoPE's tables of cosines and sines, in float32 as the models were trained."""
        by_kind = self.config.section("rope_parameters")
        for name in by_kind:
            require("a key", name, _THETAS, by_kind.place)
        rope = by_kind.section(kind)
        rope.choice("rope_type", ["default"], "default")
        for name in rope:
            require("a key", name, ["rope_type", "rope_theta"], rope.place)
        theta = np.float32(rope.number("rope_theta", self.config.number(*_THETAS[kind])))
        frequencies = 1 / theta ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
        angles = np.outer(np.arange(self.limits.max_length, dtype=np.float32), frequencies)
        return self.table(f"{kind}.cos", np.cos(angles)), self.table(f"{kind}.sin", np.sin(angles))
