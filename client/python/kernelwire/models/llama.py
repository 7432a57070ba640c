"""The Llama family: Llama, SmolLM2, Mistral and Qwen2."""

from __future__ import annotations

import numpy as np

import kernelwire as kw
from kernelwire._generation.step_graph import StepOptions
from kernelwire._tensors.dtypes import Array
from kernelwire.models.config import Config
from kernelwire.models.decoder import Decoder
from kernelwire.models.errors import require
from kernelwire.models.network import Weights, activation_mode

# The kinds of RoPE, and the parameters that each takes.
_ROPE_PARAMETERS = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"],
}
_COMMON_ROPE_PARAMETERS = ["type", "rope_type", "rope_theta", "partial_rotary_factor"]


class Llama(Decoder):
    EMBEDDING = "embed_tokens"
    TIED_BY_DEFAULT = False
    HARMLESS_TENSORS = (r"(.*\.)?rotary_emb\.inv_freq",)  # Computed from the config.

    def __init__(self, weights: Weights, step: StepOptions) -> None:
        config = weights.checkpoint.config
        width = config.integer("hidden_size")
        self._heads = config.integer("num_attention_heads")
        self._kv_heads = config.integer("num_key_value_heads", self._heads)
        self._head_dim = config.integer("head_dim", width // self._heads)
        self._epsilon = config.number("rms_norm_eps", 1e-6, may_be_0=True)
        self._activation = activation_mode(config, "hidden_act", "silu")
        is_llama = config["model_type"] == "llama"
        self._output_bias = is_llama and config.flag("attention_bias")
        self._qkv_bias = self._output_bias or config["model_type"] == "qwen2"
        self._mlp_bias = is_llama and config.flag("mlp_bias")
        self._frequencies = _rope_frequencies(config, self._head_dim)
        self._windows = _windows(config)
        max_positions = config.integer("max_position_embeddings")
        super().__init__(weights, step, width=width, max_positions=max_positions)
        # transformers gives a Llama no window, yet its cache keeps only this many keys.
        longest = min(self.max_length, self.generation.cache_tokens or self.max_length)
        if is_llama and config.integer("sliding_window", longest) < longest:
            config.require_default("sliding_window")

    def layers(self) -> kw.Tensor:
        angles = np.outer(np.arange(self.max_length, dtype=np.float32), self._frequencies)
        cos, sin = self.table("rope.cos", np.cos(angles)), self.table("rope.sin", np.sin(angles))
        k_begin, v_begin = self._heads, self._heads + self._kv_heads
        qkv_widths = [n * self._head_dim for n in (self._heads, self._kv_heads, self._kv_heads)]

        x = self.embed_tokens()
        for index, window in enumerate(self._windows):
            layer = f"layers.{index}"
            h = self._norm(x, f"{layer}.input_layernorm")
            projections = (f"{layer}.self_attn.{each}_proj" for each in "qkv")
            qkv = self.linear(h, *projections, outputs=qkv_widths, bias=self._qkv_bias)
            qkv = qkv.reshape(0, -1, self._head_dim)
            qk = self.rope(qkv[:, :v_begin], cos, sin, self.positions)
            h = self.attend(qk[:, :k_begin], qk[:, k_begin:], qkv[:, v_begin:], window=window)
            x = x + self._project(h, f"{layer}.self_attn.o_proj", self._output_bias)

            h = self._norm(x, f"{layer}.post_attention_layernorm")
            projections = (f"{layer}.mlp.{each}_proj" for each in ("gate", "up"))
            h = self.linear(h, *projections, bias=self._mlp_bias)
            half = h.shape[-1] // 2
            h = self.pointwise(self._activation, h[:, :half]) * h[:, half:]
            x = x + self._project(h, f"{layer}.mlp.down_proj", self._mlp_bias)
        return x

    def final_norm(self, x: kw.Tensor) -> kw.Tensor:
        return self._norm(x, "norm")

    def _norm(self, x: kw.Tensor, layer: str) -> kw.Tensor:
        scale = self.weight(f"{layer}.weight", [self.width])
        return self.rms_norm(x, scale, epsilon=self._epsilon, name=layer)

    def _project(self, x: kw.Tensor, layer: str, bias: bool) -> kw.Tensor:
        """Back to the model's width."""
        return self.linear(x, layer, outputs=[self.width], bias=bias)


def _rope_frequencies(config: Config, head_dim: int) -> Array:
    """The angle that each pair turns by per position, in float32 as the models were trained."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind = rope.choice("rope_type", _ROPE_PARAMETERS, rope.text("type", "default"))
    for name in rope:
        require("a key", name, _COMMON_ROPE_PARAMETERS + _ROPE_PARAMETERS[kind], rope.place)
    for settings in (config, rope):
        settings.require_default("partial_rotary_factor", 1)
    config.require_default("rope_interleaved", False)

    theta = rope.number("rope_theta", config.number("rope_theta", 10000))
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "llama3":
        original = "original_max_position_embeddings"
        context = rope.integer(original, config.integer("max_position_embeddings"))
        # Pairs that turn often within the original context keep their speed; slow ones are
        # stretched by `factor`; those between are blended.
        turns = frequencies * config.integer(original, context) / (2 * np.pi)
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high < low:
            raise rope.mistake("high_freq_factor", "at least low_freq_factor")
        kept = np.interp(turns, [low, high], [0, 1])
        frequencies *= kept + (1 - kept) / rope.number("factor")
    return np.asarray(frequencies, np.float32)


def _windows(config: Config) -> list[int | None]:
    """How many keys a query sees in each layer, its own included. None is all."""
    count, kinds = config.integer("num_hidden_layers"), config.array("layer_types")
    full, sliding = "full_attention", "sliding_attention"
    config.require_default("attention_chunk_size")
    if config["model_type"] == "mistral":
        first_sliding = 0
    elif config["model_type"] == "qwen2" and config.flag("use_sliding_window"):
        first_sliding = config.integer("max_window_layers", 28, minimum=0)
    else:
        for kind in kinds:
            require("layer_types", kind, [full], config.place)
        return [None] * count
    kinds = kinds or ([full] * first_sliding + [sliding] * count)[:count]
    require("the length of layer_types", len(kinds), [count], config.place)
    for kind in kinds:
        require("layer_types", kind, [full, sliding], config.place)
    # Null turns the window off, whereas leaving it out gives the default.
    is_off = config.get("sliding_window", ...) is None
    window = None if is_off else config.integer("sliding_window", 4096)
    return [window if kind == sliding else None for kind in kinds]
