"""ModernBERT: norms before each block, RoPE, a gated MLP, and a window on most layers."""

from __future__ import annotations

import kernelwire as kw
from kernelwire.models.encoders.backbone import Backbone
from kernelwire.models.encoders.pooling import pool
from kernelwire.models.errors import require
from kernelwire.models.layers.rope import Rope
from kernelwire.models.layers.transformer import FULL, SLIDING
from kernelwire.models.network import activation_mode, head_size

# For each kind of layer, the older name of RoPE's base, and its default.
_THETAS = {FULL: ("global_rope_theta", 160_000), SLIDING: ("local_rope_theta", 10_000)}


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
        ropes = {kind: self._rope(kind, head_dim) for kind in kinds}
        sequences = self.sequences(self.attend)

        shape = [config.integer("vocab_size"), width]
        x = self.look_up("embeddings.tok_embeddings", self.layout.tokens, shape)
        x = self._norm(x, "embeddings.norm")
        for index, kind in enumerate(kinds):
            layer = f"layers.{index}"
            h = self._norm(x, f"{layer}.attn_norm") if index else x
            qkv = self.linear(h, f"{layer}.attn.Wqkv", outputs=[3 * width], bias=attention_bias)
            qkv = self.split_heads(qkv, head_dim)
            qk = qkv[..., : 2 * heads, :]
            qk = ropes[kind].rotate(self, sequences, qk, f"rope.{kind}", interleaved=False)
            q, k, v = qk[..., :heads, :], qk[..., heads:, :], qkv[..., 2 * heads :, :]
            window = (reach, reach) if kind == SLIDING else None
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
        by_period = [SLIDING if index % period else FULL for index in range(count)]
        kinds = config.array("layer_types") or by_period
        require("the length of layer_types", len(kinds), [count], config.place)
        for kind in kinds:
            require("layer_types", kind, _THETAS, config.place)
        return kinds

    def _rope(self, kind: str, head_dim: int) -> Rope:
        by_kind = self.config.section("rope_parameters")
        for name in by_kind:
            require("a key", name, _THETAS, by_kind.place)
        settings = by_kind.section(kind)
        settings.require_default("partial_rotary_factor", 1)
        settings.setdefault("rope_theta", self.config.number(*_THETAS[kind]))
        return Rope(self.config, settings, head_dim, ["default"])
