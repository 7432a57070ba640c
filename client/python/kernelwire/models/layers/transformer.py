"""Llama's layers, as methods that a family overrides where it differs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import kernelwire as kw
from kernelwire._saving.saved_model import LazyWeight
from kernelwire.models.config import Config
from kernelwire.models.errors import require
from kernelwire.models.layers.architecture import Architecture, Sequences
from kernelwire.models.layers.rope import Rope, rope_settings
from kernelwire.models.matrix import join
from kernelwire.models.network import Network, activation_mode

FULL, SLIDING = "full_attention", "sliding_attention"


class Transformer(Architecture):
    """RMS norms, grouped-query attention with RoPE, and a gated MLP."""

    EMBEDDING = "embed_tokens"
    ACTIVATION_SETTING: ClassVar[str] = "hidden_act"
    NORMALIZES_HEADS: ClassVar[bool] = False  # Those of Q and K, before RoPE.

    def __init__(self, graph: Network, sequences: Sequences) -> None:
        super().__init__(graph, sequences)
        config = self.config
        config.require_default("attention_chunk_size")
        config.require_default("rope_interleaved", False)
        self.harmless_tensors.append(r"(.*\.)?rotary_emb\.inv_freq")  # Computed from the config.
        self.depth = config.integer("num_hidden_layers")
        self.heads = config.integer("num_attention_heads")
        self.kv_heads = config.integer("num_key_value_heads", self.heads)
        self.head_dim = config.integer("head_dim", self.width // self.heads)
        self.epsilon = config.number("rms_norm_eps", 1e-6, may_be_0=True)
        self.activation = activation_mode(config, self.ACTIVATION_SETTING, "silu")
        self.qkv_bias = self.output_bias = self.mlp_bias = self.rope_interleaved = False
        self._layer_types = self.layer_types()
        self._window = config.integer("sliding_window") if SLIDING in self._layer_types else None
        self._ropes = self.ropes()

    def layer_types(self) -> list[str]:
        """Which layers have a window."""
        for kind in self.config.array("layer_types"):
            require("layer_types", kind, [FULL], self.config.place)
        return [FULL] * self.depth

    def stored_layer_types(self, is_sliding: Callable[[int], bool]) -> list[str]:
        """Those in config.json, or else by a rule. A null window turns them all to full ones."""
        config = self.config
        kinds = config.array("layer_types")
        kinds = kinds or [SLIDING if is_sliding(index) else FULL for index in range(self.depth)]
        require("the length of layer_types", len(kinds), [self.depth], config.place)
        for kind in kinds:
            require("layer_types", kind, [FULL, SLIDING], config.place)
        return kinds if config.has("sliding_window") else [FULL] * self.depth

    def uniform_layer_types(self, has_window: bool) -> list[str]:
        """For a family that gives either every layer a window, or none."""
        kind = SLIDING if has_window else FULL
        for stored in self.config.array("layer_types"):
            require("layer_types", stored, [kind], self.config.place)
        return [kind] * self.depth

    def ropes(self) -> dict[str, Rope]:
        """By the type of layer. Those with a window need none of their own."""
        return {FULL: self.whole_rope(rope_settings(self.config))}

    def whole_rope(self, rope: Config) -> Rope:
        """For a family that cannot leave a part of its heads unrotated."""
        for settings in (self.config, rope):
            settings.require_default("partial_rotary_factor", 1)
        return Rope(self.config, rope, self.rotated_size())

    def rotated_size(self) -> int:
        return self.head_dim

    def layers(self, x: kw.Tensor) -> kw.Tensor:
        for index in range(self.depth):
            x = self.layer(x, f"layers.{index}", index)
        return x

    def layer(self, x: kw.Tensor, name: str, index: int) -> kw.Tensor:
        x = x + self.attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", index)
        return x + self.feed_forward(self.norm(x, f"{name}.post_attention_layernorm"), name, index)

    def final_norm(self, x: kw.Tensor) -> kw.Tensor:
        return self.norm(x, "norm")

    def norm(self, x: kw.Tensor, name: str) -> kw.Tensor:
        scale = self.graph.declare(f"{name}.weight", self.norm_scale(name, self.width))
        return self.graph.rms_norm(x, scale, epsilon=self.epsilon, name=name)

    def norm_scale(self, name: str, size: int) -> LazyWeight:
        return self.graph.stored(f"{name}.weight", [size])

    def attention(self, x: kw.Tensor, name: str, index: int) -> kw.Tensor:
        k_begin, v_begin = self.heads, self.heads + self.kv_heads
        qkv = self.project_qkv(x, name).reshape(*[0] * (x.ndim - 1), -1, self.head_dim)
        qk = qkv[..., :v_begin, :]
        qk = self.rotate(self._norm_heads(qk, name) if self.NORMALIZES_HEADS else qk, index)
        q, k, v = qk[..., :k_begin, :], qk[..., k_begin:, :], qkv[..., v_begin:, :]
        window = self._window if self._layer_types[index] == SLIDING else None
        h = self.sequences.attend(q, k, v, window=window, **self.attention_options(name))
        return self.graph.linear(h, f"{name}.o_proj", outputs=[self.width], bias=self.output_bias)

    def project_qkv(self, x: kw.Tensor, name: str) -> kw.Tensor:
        """Side by side."""
        widths = [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)]
        layers = (f"{name}.{each}_proj" for each in "qkv")
        return self.graph.linear(x, *layers, outputs=widths, bias=self.qkv_bias)

    def rotate(self, x: kw.Tensor, index: int) -> kw.Tensor:
        kind = self._layer_types[index] if SLIDING in self._ropes else FULL
        return self._ropes[kind].rotate(
            self.graph, self.sequences, x, f"rope.{kind}", self.rope_interleaved
        )

    def attention_options(self, _name: str) -> dict[str, Any]:
        """Further arguments of `attend`."""
        return {}

    def feed_forward(self, x: kw.Tensor, layer: str, _index: int) -> kw.Tensor:
        return self.mlp(x, f"{layer}.mlp")

    def mlp(self, x: kw.Tensor, name: str) -> kw.Tensor:
        h = self.gate(self.project_gate_up(x, name))
        return self.graph.linear(h, f"{name}.down_proj", outputs=[self.width], bias=self.mlp_bias)

    def project_gate_up(self, x: kw.Tensor, name: str) -> kw.Tensor:
        """Side by side."""
        return self.graph.linear(x, f"{name}.gate_proj", f"{name}.up_proj", bias=self.mlp_bias)

    def gate(self, gate_up: kw.Tensor) -> kw.Tensor:
        half = gate_up.shape[-1] // 2
        return self.graph.pointwise(self.activation, gate_up[..., :half]) * gate_up[..., half:]

    def _norm_heads(self, qk: kw.Tensor, name: str) -> kw.Tensor:
        """With a row of scales for each head, Q and K take one launch."""
        q, k = (self.norm_scale(f"{name}.{each}_norm", self.head_dim) for each in "qk")
        rows = [q] * self.heads + [k] * self.kv_heads
        scale = self.graph.declare(f"{name}.qk_norm.weight", join(rows, (len(rows), self.head_dim)))
        return self.graph.rms_norm(qk, scale, epsilon=self.epsilon, name=f"{name}.qk_norm")
