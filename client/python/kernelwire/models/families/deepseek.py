"""DeepSeek-V3."""

from __future__ import annotations

import math
from typing import ClassVar

import kernelwire as kw
from kernelwire._saving.saved_model import LazyWeight
from kernelwire._tensors.dim import maximum_of
from kernelwire._tensors.dtypes import Array
from kernelwire.models.layers.architecture import Sequences
from kernelwire.models.layers.experts import Mixture, Routes, take_along_rows
from kernelwire.models.layers.rope import rope_settings, yarn_amplitude
from kernelwire.models.network import Network

# Only the model's own code reads them, and these values are what transformers computes.
_FIXED = {"moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_LATENT_EPSILON = 1e-6


class DeepSeekV3(Mixture):
    """Caches one latent row for each token. Its router picks groups first, and then experts."""

    DEFAULTS: ClassVar = {
        "first_k_dense_replace": 3,
        "n_group": 8,
        "norm_topk_prob": True,
        "num_experts_per_tok": 8,
        "q_lora_rank": 1536,
        "rope_interleave": True,
        "routed_scaling_factor": 2.5,
        "topk_group": 4,
    }
    COUNT_SETTING, WIDTH_SETTING = "n_routed_experts", "moe_intermediate_size"

    def __init__(self, graph: Network, sequences: Sequences) -> None:
        super().__init__(graph, sequences)
        config = self.config
        for setting, value in {**_FIXED, "num_key_value_heads": self.heads}.items():
            config.require_default(setting, value)
        self.qkv_bias = self.output_bias = config.flag("attention_bias")
        self.rope_interleaved = config.flag("rope_interleave")
        self._rank, self._key_size = map(config.integer, ("kv_lora_rank", "qk_nope_head_dim"))
        self._groups, self._kept_groups = map(config.integer, ("n_group", "topk_group"))
        if self.experts % self._groups or self.experts < 2 * self._groups:
            raise config.mistake("n_group", "equal groups of at least 2 experts")
        if not self.slots <= self._kept_groups * self.experts // self._groups <= self.experts:
            raise config.mistake("topk_group", "groups that hold num_experts_per_tok experts")
        # The layers after the last draft further tokens, which changes no result.
        drafts = config.integer("num_nextn_predict_layers", 1, minimum=0)
        self.harmless_tensors += [rf"layers\.{self.depth + n}\..*" for n in range(drafts)]

    def rotated_size(self) -> int:
        return self.config.integer("qk_rope_head_dim")

    def attention(self, x: kw.Tensor, name: str, index: int) -> kw.Tensor:
        """Keys and values are never made: their projections move to the queries and the results."""
        g, rank, key_size = self.graph, self._rank, self._key_size
        assert isinstance(g, kw.StepGraph)
        outputs = [rank + self.rotated_size()]
        kv = g.linear(x, f"{name}.kv_a_proj_with_mqa", outputs=outputs, bias=self.qkv_bias)
        latent = self._norm_latent(kv[:, :rank], f"{name}.kv_a_layernorm", rank)
        pool = g.cache(g.concatenate([latent[:, None], self.rotate(kv[:, None, rank:], index)], -1))

        to_key, to_value = self._expansions(f"{name}.kv_b_proj")
        q = self._queries(x, name)
        parts = [_by_head(q[..., :key_size], to_key), self.rotate(q[..., key_size:], index)]
        h = g.attend_to_pools(g.concatenate(parts, -1), pool, pool[..., :rank], scale=self._scale())
        h = _by_head(h.reshape(0, self.heads, rank), to_value.T).reshape(0, -1)
        return g.linear(h, f"{name}.o_proj", outputs=[self.width], bias=self.output_bias)

    def feed_forward(self, x: kw.Tensor, layer: str, index: int) -> kw.Tensor:
        if index < self.config.integer("first_k_dense_replace", minimum=0):
            return self.mlp(x, f"{layer}.mlp")
        return self.mixture(x, f"{layer}.mlp") + self.mlp(x, f"{layer}.mlp.shared_experts")

    def route(self, x: kw.Tensor, name: str) -> Routes:
        """A bias sways which experts are chosen, but not their weights."""
        g = self.graph
        scores = g.sigmoid(self.router_logits(x, f"{name}.gate"))
        bias_name = f"{name}.gate.e_score_correction_bias"
        biased = scores + g.weight(bias_name, [self.experts], dtype=self.score_dtype)
        biased = biased.reshape(0, self._groups, -1)
        group_scores = g.reduce("sum", g.top_k(biased, 2)[0], -1)
        is_kept = group_scores >= g.top_k(group_scores, self._kept_groups)[0][:, -1:]
        experts = self.best(g.select(is_kept[..., None], biased, -math.inf).reshape(0, -1)).experts
        weights = take_along_rows(scores, experts)
        if self.config.flag("norm_topk_prob"):
            weights = weights / (g.reduce("sum", weights, -1, keep_dims=True) + 1e-20)
        return Routes(weights * self.config.number("routed_scaling_factor"), experts)

    def _queries(self, x: kw.Tensor, name: str) -> kw.Tensor:
        g, layer = self.graph, f"{name}.q_proj"
        if self.config.has("q_lora_rank"):
            rank = self.config.integer("q_lora_rank")
            x = g.linear(x, f"{name}.q_a_proj", outputs=[rank], bias=self.qkv_bias)
            x, layer = self._norm_latent(x, f"{name}.q_a_layernorm", rank), f"{name}.q_b_proj"
        outputs = self.heads * (self._key_size + self.rotated_size())
        return g.linear(x, layer, outputs=[outputs], bias=False).reshape(0, self.heads, -1)

    def _expansions(self, name: str) -> tuple[kw.Tensor, kw.Tensor]:
        """[heads, size, rank] for keys, and for values. No kernel takes these quantized."""
        g, size = self.graph, self._key_size + self.config.integer("v_head_dim")
        matrix = g.matrix(name, self.heads * size, self._rank, may_quantize=False)
        shape = (self.heads, size, self._rank)

        def load() -> Array:
            return matrix.dequantize(g.dtype).reshape(shape)

        both = g.declare(matrix.name, LazyWeight(shape, g.dtype, load))
        return both[:, : self._key_size], both[:, self._key_size :]

    def _norm_latent(self, x: kw.Tensor, name: str, size: int) -> kw.Tensor:
        scale = self.graph.weight(f"{name}.weight", [size])
        return self.graph.rms_norm(x, scale, epsilon=_LATENT_EPSILON, name=name)

    def _scale(self) -> float:
        rope = rope_settings(self.config)
        weight = rope.number("mscale_all_dim", 0, may_be_0=True)
        sharpening = yarn_amplitude(rope.number("factor"), weight) if weight else 1
        return sharpening**2 / math.sqrt(self._key_size + self.rotated_size())


def _by_head(x: kw.Tensor, matrices: kw.Tensor) -> kw.Tensor:
    """[tokens, heads, inputs] times [heads, inputs, outputs]."""
    product = x.transpose(1, 0, 2) @ matrices
    # The matmul writes it token by token, so that putting it in that order takes no copy.
    heads, _, outputs = map(maximum_of, matrices.shape)
    product.descriptor.strides[:] = outputs, heads * outputs, 1
    return product.transpose(1, 0, 2)
