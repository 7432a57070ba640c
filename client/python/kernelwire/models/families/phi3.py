"""Phi-3, and the later models of its type."""

from __future__ import annotations

from typing import ClassVar

import kernelwire as kw
from kernelwire.models.config import Config
from kernelwire.models.layers.rope import (
    ORIGINAL_CONTEXT,
    Rope,
    original_context,
    rope_kind,
    rope_settings,
)
from kernelwire.models.layers.transformer import FULL, Transformer

_LONG_ROPE_NAMES = ("longrope", "su", "yarn")


def has_long_rope(config: Config) -> bool:
    return config.get("model_type") == "phi3" and rope_kind(rope_settings(config)) != "default"


class Phi3(Transformer):
    """Stores its projections joined, and may rotate only a part of each head.

    Long RoPE has two sets of factors. When a sequence outgrows the original context, transformers
    reads all of it again with the second. A cache cannot follow that, so sequences end there.
    """

    DEFAULTS: ClassVar = {"rms_norm_eps": 1e-5, ORIGINAL_CONTEXT: 4096}
    FACTORS: ClassVar[str] = "short_factor"

    @classmethod
    def max_length(cls, stored: Config) -> int:
        config, longest = cls.settings(stored), super().max_length(stored)
        if has_long_rope(config) and cls.FACTORS == "short_factor":
            return min(longest, original_context(config, rope_settings(config)))
        return longest

    def layer_types(self) -> list[str]:
        return self.uniform_layer_types(self.config.has("sliding_window"))

    def ropes(self) -> dict[str, Rope]:
        rope = rope_settings(self.config)
        if rope_kind(rope) in _LONG_ROPE_NAMES:
            rope.update(rope_type="longrope", short_factor=rope.get(self.FACTORS))
        setting = "partial_rotary_factor"
        holder = rope if rope.has(setting) else self.config
        size = int(self.head_dim * holder.number(setting, 1))
        if size % 2 or not 0 < size <= self.head_dim:
            raise holder.mistake(setting, f"an even part of a head of {self.head_dim}")
        return {FULL: Rope(self.config, rope, size, ["default", "longrope"])}

    def project_qkv(self, x: kw.Tensor, name: str) -> kw.Tensor:
        outputs = (self.heads + 2 * self.kv_heads) * self.head_dim
        return self.graph.linear(x, f"{name}.qkv_proj", outputs=[outputs], bias=False)

    def project_gate_up(self, x: kw.Tensor, name: str) -> kw.Tensor:
        outputs = 2 * self.config.integer("intermediate_size")
        return self.graph.linear(x, f"{name}.gate_up_proj", outputs=[outputs], bias=False)


class LongPhi3(Phi3):
    """Takes the factors for long sequences at every length."""

    FACTORS = "long_factor"
