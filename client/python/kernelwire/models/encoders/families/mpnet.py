"""MPNet: RoBERTa without token types, and with a learned bias by the distance of two tokens."""

from __future__ import annotations

import dataclasses

import numpy as np

import kernelwire as kw
from kernelwire._saving.saved_model import LazyWeight
from kernelwire._tensors.dtypes import Array
from kernelwire.models.config import Config
from kernelwire.models.encoders.families.roberta import Roberta

_BIAS = "encoder.relative_attention_bias.weight"
# The shortest distance in each bucket but the first. From 8 on they grow by a factor of √2.
_BUCKET_STARTS = [*range(1, 9), 12, 16, 23, 32, 46, 64, 91]
_BUCKETS_EACH_WAY = len(_BUCKET_STARTS) + 1


class MpNet(Roberta):
    NAMES = dataclasses.replace(
        Roberta.NAMES,
        qkv=tuple(f"attention.attn.{each}" for each in "qkv"),
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )
    HAS_TOKEN_TYPES = False

    @staticmethod
    def padding_id(config: Config) -> int:  # noqa: ARG004
        """transformers does not read it from the config."""
        return 1

    def attention_bias(self) -> kw.Tensor:
        buckets, heads = 2 * _BUCKETS_EACH_WAY, self.config.integer(self.NAMES.heads)
        self.config.require_default("relative_attention_num_buckets", buckets)
        by_bucket, length = self.stored(_BIAS, [buckets, heads]), self.limits.max_length

        def load() -> Array:
            return by_bucket.load().T.take(_buckets(length), axis=1)

        return self.declare(_BIAS, LazyWeight((heads, length, length), self.dtype, load))


def _buckets(length: int) -> Array:
    """[query, key]. The later keys have the upper half."""
    ahead = np.arange(length) - np.arange(length)[:, None]
    buckets = np.searchsorted(_BUCKET_STARTS, np.abs(ahead), side="right")
    return np.asarray(buckets + _BUCKETS_EACH_WAY * (ahead > 0))
