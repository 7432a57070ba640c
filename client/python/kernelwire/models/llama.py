"""The Llama family: Llama, SmolLM2, Mistral and Qwen2."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import kernelwire as kw
from kernelwire._dtypes import Array
from kernelwire._error import invalid
from kernelwire.models.checkpoint import Checkpoint, require
from kernelwire.models.decoder import Capacity, Decoder, Phase
from kernelwire.models.network import Weights, activation_mode

# The kinds of RoPE, and the parameters that each must be given.
_ROPE_PARAMETERS = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
}
_COMMON_ROPE_PARAMETERS = ["type", "rope_type", "rope_theta", "partial_rotary_factor"]


class Llama(Decoder):
    def __init__(self, weights: Weights, capacity: Capacity, phase: Phase) -> None:
        checkpoint, config = weights.checkpoint, weights.checkpoint.config
        self._heads = checkpoint.setting("num_attention_heads")
        self._kv_heads = config.get("num_key_value_heads") or self._heads
        self._head_dim = config.get("head_dim") or checkpoint.setting("hidden_size") // self._heads
        self._epsilon = config.get("rms_norm_eps", 1e-6)
        self._activation = activation_mode(checkpoint, "hidden_act", "silu")
        self._frequencies = _rope_frequencies(config, self._head_dim)
        self._windows = _windows(checkpoint)
        super().__init__(weights, capacity, phase, checkpoint.setting("max_position_embeddings"))

    def layers(self) -> kw.Tensor:
        angles = np.outer(np.arange(self.max_length, dtype=np.float32), self._frequencies)
        cos, sin = self.table("rope.cos", np.cos(angles)), self.table("rope.sin", np.sin(angles))
        k_begin, v_begin = self._heads, self._heads + self._kv_heads

        x = self.look_up("embed_tokens", self.tokens)
        for index, window in enumerate(self._windows):
            layer = f"layers.{index}"
            h = self._norm(x, f"{layer}.input_layernorm")
            qkv = self.linear(h, *(f"{layer}.self_attn.{each}_proj" for each in "qkv"))
            qkv = qkv.reshape(0, -1, self._head_dim)
            qk = self.rope(qkv[:, :v_begin], cos, sin, self.positions)
            h = self.attend(index, qk[:, :k_begin], qk[:, k_begin:], qkv[:, v_begin:], None, window)
            x = x + self.linear(h, f"{layer}.self_attn.o_proj")

            h = self._norm(x, f"{layer}.post_attention_layernorm")
            h = self.linear(h, f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj")
            half = h.shape[-1] // 2
            h = self.pointwise(self._activation, h[:, :half]) * h[:, half:]
            x = x + self.linear(h, f"{layer}.mlp.down_proj")
        return x

    def head(self, x: kw.Tensor) -> kw.Tensor:
        return self.unembed(self._norm(x, "norm"), "embed_tokens", tied_by_default=False)

    def _norm(self, x: kw.Tensor, layer: str) -> kw.Tensor:
        return self.rms_norm(x, self.weight(f"{layer}.weight"), epsilon=self._epsilon, name=layer)


def _rope_frequencies(config: Mapping[str, Any], head_dim: int) -> Array:
    """The angle that each pair turns by per position, in float32 as the models were trained."""
    setting = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(setting) or {}
    kind = given.get("rope_type", given.get("type", "default"))
    require(f"{setting}.rope_type", kind, _ROPE_PARAMETERS)
    for name in given:
        require(f"a key of {setting}", name, _COMMON_ROPE_PARAMETERS + _ROPE_PARAMETERS[kind])
    rope = {**config, **given}
    if missing := [name for name in _ROPE_PARAMETERS[kind] if rope.get(name) is None]:
        raise invalid(f"{setting} lacks {', '.join(missing)}", "ATTRIBUTE_NOT_SET")
    require("partial_rotary_factor", rope.get("partial_rotary_factor") or 1, [1])
    require("rope_interleaved", rope.get("rope_interleaved", False), [False])

    frequencies = rope.get("rope_theta", 10000.0) ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        # Pairs that turn often within the original context keep their speed; slow ones are
        # stretched by `factor`; those between are blended.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    return np.asarray(frequencies, np.float32)


def _windows(checkpoint: Checkpoint) -> list[int | None]:
    """How many keys a query sees in each layer, its own included. None is all."""
    config, count = checkpoint.config, checkpoint.setting("num_hidden_layers")
    full, sliding = "full_attention", "sliding_attention"
    if config["model_type"] == "mistral":
        first_sliding = 0
    elif config["model_type"] == "qwen2" and config.get("use_sliding_window"):
        first_sliding = config.get("max_window_layers", 28)
    else:
        for kind in config.get("layer_types") or []:
            require("layer_types", kind, [full])
        return [None] * count
    kinds = config.get("layer_types") or ([full] * first_sliding + [sliding] * count)[:count]
    require("the length of layer_types", len(kinds), [count])
    for kind in kinds:
        require("layer_types", kind, [full, sliding])
    return [config.get("sliding_window", 4096) if kind == sliding else None for kind in kinds]
