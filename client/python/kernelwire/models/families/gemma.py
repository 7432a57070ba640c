"""Gemma 2, and Gemma 3's text model."""

from __future__ import annotations

from typing import Any, ClassVar

import kernelwire as kw
from kernelwire._saving.saved_model import LazyWeight
from kernelwire.models.config import Config
from kernelwire.models.errors import require
from kernelwire.models.layers.architecture import Sequences
from kernelwire.models.layers.rope import Rope
from kernelwire.models.layers.transformer import FULL, SLIDING, Transformer
from kernelwire.models.network import Network

_DEFAULTS = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


class Gemma2(Transformer):
    """Has norms before and after each block, scaled embeddings, softcaps and windows."""

    DEFAULTS: ClassVar = {**_DEFAULTS, "attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    ACTIVATION_SETTING = "hidden_activation"

    def __init__(self, graph: Network, sequences: Sequences) -> None:
        super().__init__(graph, sequences)
        self.config.require_default("use_bidirectional_attention", False)
        self.qkv_bias = self.output_bias = self.config.flag("attention_bias")

    def layer_types(self) -> list[str]:
        return self.stored_layer_types(lambda index: index % 2 == 0)

    def embed(self, layer: str) -> kw.Tensor:
        # The models were trained with the factor rounded to their type.
        return super().embed(layer) * float(self.graph.dtype.type(self.width**0.5))

    def layer(self, x: kw.Tensor, name: str, index: int) -> kw.Tensor:
        h = self.attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", index)
        x = x + self.norm(h, f"{name}.post_attention_layernorm")
        h = self.mlp(self.norm(x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
        return x + self.norm(h, f"{name}.post_feedforward_layernorm")

    def norm_scale(self, name: str, size: int) -> LazyWeight:
        stored, dtype = self.graph.stored(f"{name}.weight", [size], "float64"), self.graph.dtype
        return LazyWeight(stored.shape, dtype, lambda: (1 + stored.load()).astype(dtype))

    def attention_options(self, _name: str) -> dict[str, Any]:
        scale = self.config.number("query_pre_attn_scalar") ** -0.5
        return {"scale": scale, "softcap": self._softcap("attn_logit_softcapping")}

    def logits(self, x: kw.Tensor, layer: str) -> kw.Tensor:
        logits, cap = super().logits(x, layer), self._softcap("final_logit_softcapping")
        return self.graph.tanh(logits / cap) * cap if cap else logits

    def _softcap(self, setting: str) -> float | None:
        return self.config.number(setting) if self.config.has(setting) else None


class Gemma3(Gemma2):
    """Normalizes each head of Q and K, and has another RoPE in the layers with a window."""

    DEFAULTS: ClassVar = {**_DEFAULTS, "vocab_size": 262208, "max_position_embeddings": 131072}
    NORMALIZES_HEADS = True

    def __init__(self, graph: Network, sequences: Sequences) -> None:
        super().__init__(graph, sequences)
        self.config.require_default("attn_logit_softcapping")  # transformers passes it over.

    def layer_types(self) -> list[str]:
        period = self.config.integer("sliding_window_pattern", 6)
        return self.stored_layer_types(lambda index: (index + 1) % period != 0)

    def ropes(self) -> dict[str, Rope]:
        config, stored = self.config, self.config.section("rope_parameters")
        for kind in stored:
            require("a key", kind, [FULL, SLIDING], stored.place)
        # Older checkpoints keep these outside.
        bases = {
            FULL: config.number("rope_theta", 1e6),
            SLIDING: config.number("rope_local_base_freq", 1e4),
        }
        ropes = {}
        for kind, base in bases.items():
            own, scaling = stored.section(kind), config.section("rope_scaling")
            rope = Config(
                own.place, {"rope_theta": base, **own, **(scaling if kind == FULL else {})}
            )
            ropes[kind] = self.whole_rope(rope)
        return ropes


class Gemma3WithVision(Gemma3):
    """The text half of a checkpoint that also reads images."""

    def __init__(self, graph: Network, sequences: Sequences) -> None:
        super().__init__(graph, sequences)
        self.config.require_default("final_logit_softcapping")  # transformers passes it over.
        self.harmless_tensors.append(r"(vision_tower|multi_modal_projector)\..*")

    @classmethod
    def settings(cls, stored: Config) -> Config:
        config = super().settings(stored.section("text_config"))
        config["tie_word_embeddings"] = stored.get("tie_word_embeddings", True)
        return config
