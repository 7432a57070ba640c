"""Language models as embedders and classifiers: their own layers, run once and with no cache."""

from __future__ import annotations

from typing import ClassVar

import kernelwire as kw
from kernelwire.models.config import Config
from kernelwire.models.encoders.backbone import Backbone
from kernelwire.models.layers.architecture import Architecture


class Causal(Backbone):
    ARCHITECTURE: ClassVar[type[Architecture]]

    @classmethod
    def of(cls, architecture: type[Architecture]) -> type[Causal]:
        return type(architecture.__name__, (cls,), {"ARCHITECTURE": architecture})

    @classmethod
    def max_length(cls, config: Config) -> int:
        return cls.ARCHITECTURE.max_length(config)

    def hidden_states(self) -> kw.Tensor:
        model = self.ARCHITECTURE(self, self.sequences(self._attend))
        self.HARMLESS_TENSORS = (*model.harmless_tensors, r"lm_head\.weight")
        return model.final_norm(model.layers(model.embed(model.EMBEDDING)))

    def logits(self, labels: int) -> kw.Tensor:
        """Of the last token that is not the padding token."""
        layout = self.layout
        last = layout.lengths - 1
        if self.config.has("pad_token_id"):
            is_text = layout.spread(layout.tokens) != self.config.integer(
                "pad_token_id", minimum=-1
            )
            is_text &= layout.columns <= last[:, None]
            last = self.reduce("max", self.select(is_text, layout.columns, 0), 1)
        x = layout.pick(self.hidden_states(), last)
        return self.linear(x, "score", outputs=[labels], bias=False)

    def _attend(self, q: kw.Tensor, k: kw.Tensor, v: kw.Tensor, window: int | None) -> kw.Tensor:
        """`window` counts the query's own key."""
        reach = None if window is None else (window - 1, None)
        return self.attend(q, k, v, causal=True, window=reach)
