"""RoBERTa and XLM-RoBERTa: BERT, with positions that start after the padding token's id."""

from __future__ import annotations

import kernelwire as kw
from kernelwire.models.config import Config
from kernelwire.models.encoders.families.bert import Bert, Names


class Roberta(Bert):
    NAMES = Names(head_hidden="classifier.dense", head_output="classifier.out_proj")

    @staticmethod
    def padding_id(config: Config) -> int:
        return config.integer("pad_token_id", 1, minimum=0)

    @classmethod
    def max_length(cls, config: Config) -> int:
        unused = cls.padding_id(config) + 1
        return config.integer("max_position_embeddings", minimum=unused + 1) - unused

    def position_ids(self) -> kw.Tensor:
        """A padding token within a text is not counted, and has a position of its own."""
        padding = self.padding_id(self.config)
        is_counted = self.layout.tokens != padding
        return self.select(is_counted, self.layout.count_before(is_counted) + 1, 0) + padding
