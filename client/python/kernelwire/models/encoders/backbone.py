"""What the graph of every family of encoders has."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING

import kernelwire as kw
from kernelwire.models.config import Config
from kernelwire.models.encoders.layouts import Layout, Limits
from kernelwire.models.layers.architecture import Sequences
from kernelwire.models.network import Network
from kernelwire.models.weights import Weights

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from kernelwire.builder.attention import AttentionOptions


class Backbone(Network, abc.ABC):
    """A family's layers. They see tensors by token, [..., width], and so suit either layout."""

    def __init__(self, weights: Weights, layout: type[Layout], limits: Limits) -> None:
        super().__init__(weights)
        self.limits = limits
        self.layout = layout(self, limits)

    @classmethod
    def max_length(cls, config: Config) -> int:
        """The most tokens that a sequence may have."""
        return config.integer("max_position_embeddings")

    @abc.abstractmethod
    def hidden_states(self) -> kw.Tensor:
        """The last layer's, of single texts."""

    @abc.abstractmethod
    def logits(self, labels: int) -> kw.Tensor:
        """[batch, labels], as the family's ForSequenceClassification gives of texts or pairs."""

    def sequences(self, attend: Callable[..., kw.Tensor]) -> Sequences:
        """The batch, as the layers of language models take it."""
        return Sequences(self.layout.tokens, self.layout.positions, self.limits.max_length, attend)

    def split_heads(self, x: kw.Tensor, head_dim: int) -> kw.Tensor:
        return x.reshape(*x.shape[:-1], -1, head_dim)

    def attend(
        self, q: kw.Tensor, k: kw.Tensor, v: kw.Tensor, **options: Unpack[AttentionOptions]
    ) -> kw.Tensor:
        """Takes [..., heads, head_dim], and joins the result's heads."""
        return self.layout.attend(q, k, v, **options).reshape(*q.shape[:-2], -1)
