"""BERT encoders, and the pooling that makes sentence embeddings of their output."""

from __future__ import annotations

import numpy as np

import kernelwire as kw
from kernelwire.models.network import Network, Weights, activation_mode, head_size

# Keeps the embedding of a zero vector at zero.
_MIN_SQUARED_NORM = 1e-24


class Bert(Network):
    """From padded `tokens` and their `lengths` to `hidden`: [batch, seq, width]."""

    # The heads of pre-training, which no embedding passes through, and two stored counters.
    HARMLESS_TENSORS = (
        r"pooler\.dense\.(weight|bias)",
        r"cls\.(predictions|seq_relationship)\..*",
        r"embeddings\.(position_ids|token_type_ids)",
    )

    def __init__(self, weights: Weights, max_batch: int, max_length: int) -> None:
        super().__init__(weights)
        config = self.config
        config.require_default("is_decoder", False)
        config.require_default("is_causal", False)
        config.require_default("position_embedding_type", "absolute")
        activation = activation_mode(config, "hidden_act", "gelu")
        epsilon = config.number("layer_norm_eps", 1e-12, may_be_0=True)
        self.width = width = config.integer("hidden_size")
        head_dim = head_size(config, "hidden_size", "num_attention_heads")
        vocabulary, layers = config.integer("vocab_size"), config.integer("num_hidden_layers")

        batch, seq = self.dim("batch", max_batch), self.dim("seq", max_length)
        tokens = self.input("tokens", [batch, seq], "int32")
        self.lengths = self.input("lengths", [batch], "int32")
        x = (
            self.look_up("embeddings.word_embeddings", tokens, [vocabulary, width])
            + self.weight("embeddings.token_type_embeddings.weight", [None, width])[0]
            + self.weight("embeddings.position_embeddings.weight", [max_length, width])[:seq]
        )
        x = self.norm(x, "embeddings.LayerNorm", epsilon)
        for index in range(layers):
            layer = f"encoder.layer.{index}"
            projections = (f"{layer}.attention.self.{each}" for each in ("query", "key", "value"))
            qkv = self.linear(x, *projections, outputs=[width] * 3)
            qkv = qkv.reshape(batch, seq, 3, -1, head_dim)
            q, k, v = (qkv[:, :, part] for part in range(3))
            h = self.attention(q, k, v, kv_lens=self.lengths).reshape(batch, seq, -1)
            x = x + self.linear(h, f"{layer}.attention.output.dense", outputs=[width])
            x = self.norm(x, f"{layer}.attention.output.LayerNorm", epsilon)

            h = self.pointwise(activation, self.linear(x, f"{layer}.intermediate.dense"))
            x = x + self.linear(h, f"{layer}.output.dense", outputs=[width])
            x = self.norm(x, f"{layer}.output.LayerNorm", epsilon)
        self.hidden = x

    def pool(self, mode: str, normalize: bool) -> kw.Tensor:
        """One float32 vector for each sequence."""
        x, lengths = self.hidden, self.lengths[:, None]
        if mode == "cls":
            pooled = x[:, 0].astype("float32")
        else:
            is_token = (self.iota("seq") < lengths)[..., None]
            x = self.select(is_token, x, 0.0 if mode == "mean" else -np.inf)
            pooled = self.reduce("sum" if mode == "mean" else "max", x, 1, dtype="float32")
            pooled = pooled / lengths if mode == "mean" else pooled
        if not normalize:
            return pooled
        squared_norm = self.reduce("sum", pooled * pooled, -1, keep_dims=True)
        return pooled * self.rsqrt(self.maximum(squared_norm, _MIN_SQUARED_NORM))
