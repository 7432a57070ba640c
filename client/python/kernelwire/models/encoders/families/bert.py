"""BERT, and the layers that its descendants share: learned positions, and a norm after each add."""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import kernelwire as kw
from kernelwire.models.encoders.backbone import Backbone
from kernelwire.models.network import activation_mode, head_size


@dataclasses.dataclass(frozen=True)
class Names:
    """What a family calls the settings and the layers. The defaults are BERT's."""

    width: str = "hidden_size"
    heads: str = "num_attention_heads"
    layer_count: str = "num_hidden_layers"
    activation: str = "hidden_act"

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = tuple(f"attention.self.{each}" for each in ("query", "key", "value"))
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    mlp_up: str = "intermediate.dense"
    mlp_down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"

    head_hidden: str = "pooler.dense"
    head_output: str = "classifier"


class Bert(Backbone):
    NAMES: ClassVar[Names] = Names()
    HEAD_ACTIVATION: ClassVar[str] = "tanh"
    HAS_TOKEN_TYPES: ClassVar[bool] = True
    # The heads of pre-training, which no embedding passes through, and two stored counters.
    HARMLESS_TENSORS: tuple[str, ...] = (
        r"pooler\.dense\.(weight|bias)",
        r"(cls\.predictions|cls\.seq_relationship|lm_head)\..*",
        r"embeddings\.(position_ids|token_type_ids)",
    )

    @property
    def width(self) -> int:
        return self.config.integer(self.NAMES.width)

    def epsilon(self) -> float:
        return self.config.number("layer_norm_eps", 1e-12, may_be_0=True)

    def position_ids(self) -> kw.Tensor:
        return self.layout.positions

    def attention_bias(self) -> kw.Tensor | None:
        """What every layer adds to its scores."""
        return None

    def hidden_states(self) -> kw.Tensor:
        return self._encode(reads_pairs=False)

    def logits(self, labels: int) -> kw.Tensor:
        x = self.layout.pick(self._encode(reads_pairs=True), 0)
        x = self.linear(x, self.NAMES.head_hidden, outputs=[self.width])
        x = self.pointwise(self.HEAD_ACTIVATION, x)
        return self.linear(x, self.NAMES.head_output, outputs=[labels])

    def _encode(self, reads_pairs: bool) -> kw.Tensor:
        config, names, width, epsilon = self.config, self.NAMES, self.width, self.epsilon()
        config.require_default("is_decoder", False)
        config.require_default("is_causal", False)
        config.require_default("position_embedding_type", "absolute")
        activation = activation_mode(config, names.activation, "gelu")
        head_dim = head_size(config, names.width, names.heads)
        heads = width // head_dim

        x = self.norm(self._embed(reads_pairs), "embeddings.LayerNorm", epsilon)
        bias = self.attention_bias()
        for index in range(config.integer(names.layer_count)):
            layer = f"{names.layers}.{index}"
            qkv = self.linear(x, *(f"{layer}.{name}" for name in names.qkv), outputs=[width] * 3)
            qkv = self.split_heads(qkv, head_dim)
            q, k, v = (qkv[..., part * heads : (part + 1) * heads, :] for part in range(3))
            h = self.attend(q, k, v, mask=bias, name=f"{layer}.attention")
            x = x + self.linear(h, f"{layer}.{names.attention_output}", outputs=[width])
            x = self.norm(x, f"{layer}.{names.attention_norm}", epsilon)

            h = self.pointwise(activation, self.linear(x, f"{layer}.{names.mlp_up}"))
            x = x + self.linear(h, f"{layer}.{names.mlp_down}", outputs=[width])
            x = self.norm(x, f"{layer}.{names.mlp_norm}", epsilon)
        return x

    def _embed(self, reads_pairs: bool) -> kw.Tensor:
        def look_up(kind: str, indices: kw.Tensor, rows_setting: str) -> kw.Tensor:
            shape = [self.config.integer(rows_setting), self.width]
            return self.look_up(f"embeddings.{kind}_embeddings", indices, shape)

        x = look_up("word", self.layout.tokens, "vocab_size")
        if self.HAS_TOKEN_TYPES:
            types = self.weight("embeddings.token_type_embeddings.weight", [None, self.width])
            x = x + (types[self.layout.token_types] if reads_pairs else types[0])
        return x + look_up("position", self.position_ids(), "max_position_embeddings")
