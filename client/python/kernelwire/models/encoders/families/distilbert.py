"""DistilBERT: BERT under other names, without token types."""

from __future__ import annotations

from kernelwire.models.encoders.families.bert import Bert, Names


class DistilBert(Bert):
    NAMES = Names(
        width="dim",
        heads="n_heads",
        layer_count="n_layers",
        activation="activation",
        layers="layer",
        qkv=tuple(f"attention.{each}_lin" for each in "qkv"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        mlp_up="ffn.lin1",
        mlp_down="ffn.lin2",
        mlp_norm="output_layer_norm",
        head_hidden="pre_classifier",
    )
    HEAD_ACTIVATION = "relu"
    HAS_TOKEN_TYPES = False
    HARMLESS_TENSORS = (r"vocab_(transform|layer_norm|projector)\..*", r"embeddings\.position_ids")

    def epsilon(self) -> float:
        return 1e-12
