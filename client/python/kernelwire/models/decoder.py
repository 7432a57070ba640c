"""What every decoder's graph has: packed tokens in, a paged KV cache, one sampled token out."""

from __future__ import annotations

import abc
import dataclasses

import kernelwire as kw
from kernelwire.models.network import Network, Weights


@dataclasses.dataclass(frozen=True)
class Capacity:
    max_batch: int
    max_tokens: int  # In one call.
    pages: int
    page_size: int


class Decoder(Network, abc.ABC):
    """One step of generation. A call gives each sequence any number of new tokens.

    The same graph thus reads prompts and decodes. A subclass supplies the layers.
    """

    def __init__(self, weights: Weights, capacity: Capacity, max_positions: int) -> None:
        super().__init__(weights)
        self._capacity = capacity
        self.max_length = min(max_positions, capacity.pages * capacity.page_size)
        batch = self.dim("batch", capacity.max_batch)
        tokens = self.dim("tokens", capacity.max_tokens)
        pages = self.dim("pages", -(-self.max_length // capacity.page_size))

        # The sequences' new tokens, end to end, and each one's place in its sequence.
        self.tokens = self.input("tokens", [tokens], "int32")
        self.positions = self.input("positions", [tokens], "int32")
        # Where each sequence's tokens begin among them, and where its last one is.
        self._offsets = self.input("offsets", [batch + 1], "int32")
        last = self.input("last", [batch], "int32")
        # Each sequence's length before this call and after it, and its pages of the cache.
        self._starts = self.input("starts", [batch], "int32")
        self._lengths = self.input("lengths", [batch], "int32")
        self._page_table = self.input("page_table", [batch, pages], "int32")

        logits = self.head(self.layers()[last])
        self.vocabulary_size = int(self.checkpoint.setting("vocab_size"))
        sampled = self.sample(
            self.output("logits", logits),
            temperature=self.scalar("temperature", 0.0, "float32"),
            top_k=self.scalar("top_k", 0),
            top_p=self.scalar("top_p", 1.0, "float32"),
            seed=self.scalar("seed", 0, "int64"),
            offset=self.scalar("draw", 0, "int64"),
        )
        # One copy goes to the client. The other stays on the server, as the next call's tokens.
        self.output("sampled", sampled)
        self.output("next_tokens", sampled)

    @abc.abstractmethod
    def layers(self) -> kw.Tensor:
        """The hidden state of every token: [tokens, hidden]."""

    @abc.abstractmethod
    def head(self, x: kw.Tensor) -> kw.Tensor:
        """From hidden states to logits."""

    def unembed(self, x: kw.Tensor, embedding: str, tied_by_default: bool) -> kw.Tensor:
        tied = self.checkpoint.config.get("tie_word_embeddings", tied_by_default)
        return self.linear(x, embedding if tied else "lm_head")

    def attend(
        self,
        layer: int,
        q: kw.Tensor,
        k: kw.Tensor,
        v: kw.Tensor,
        scale: float | None = None,
        window: int | None = None,
    ) -> kw.Tensor:
        """Appends k and v to the layer's cache, and attends to the last `window` keys in it."""

        def append(name: str, rows: kw.Tensor) -> kw.Tensor:
            heads, head_dim = (size for size in rows.shape if isinstance(size, int))
            shape = [self._capacity.pages, self._capacity.page_size, heads, head_dim]
            cache = self.state(f"cache.{layer}.{name}", shape)
            new = rows.ragged(self._offsets)
            return self.cache_append(cache, new, self._starts, page_table=self._page_table)

        attended: kw.Tensor = self.attention(
            q.ragged(self._offsets),
            append("k", k),
            append("v", v),
            page_table=self._page_table,
            kv_lens=self._lengths,
            causal=True,
            scale=scale,
            window=None if window is None else (window - 1, None),
            name=f"attention.{layer}",
        )
        return attended.reshape(0, -1)
