"""What every decoder's graphs have: new tokens in, a paged KV cache, one sampled token out."""

from __future__ import annotations

import abc
import dataclasses
from typing import ClassVar, Literal, TypeAlias

import kernelwire as kw
from kernelwire.models.network import Network, Weights

# "prefill" gives each sequence any number of new tokens, and "decode" gives each one.
Phase: TypeAlias = Literal["prefill", "decode"]


@dataclasses.dataclass(frozen=True)
class Capacity:
    max_batch: int
    max_tokens: int  # In one call.
    pages: int
    page_size: int


@dataclasses.dataclass(frozen=True)
class Step:
    """Which of a model's graphs to build."""

    phase: Phase
    capacity: Capacity
    repetition_penalty: float


class Decoder(Network, abc.ABC):
    """One step of generation. A subclass supplies the layers."""

    EMBEDDING: ClassVar[str]  # The layer that holds a row for each token.
    TIED_BY_DEFAULT: ClassVar[bool]

    def __init__(self, weights: Weights, step: Step, *, width: int, max_positions: int) -> None:
        super().__init__(weights)
        self.config.require_default("is_causal", True)
        self.width, self.vocabulary = width, self.config.integer("vocab_size")
        capacity = step.capacity
        self._capacity = capacity
        self.max_length = min(max_positions, capacity.pages * capacity.page_size)
        batch = self.dim("batch", capacity.max_batch)
        pages = self.dim("pages", -(-self.max_length // capacity.page_size))

        self._embedding, self._head = self.EMBEDDING, "lm_head"
        if self.config.flag("tie_word_embeddings", self.TIED_BY_DEFAULT):
            shape = (self.vocabulary, width)
            self._embedding, self._head = self.checkpoint.tensors.tie(
                self._embedding, self._head, shape
            )

        # Each sequence's pages of the cache, and its length before this call.
        self._page_table = self.input("page_table", [batch, pages], "int32")
        self._starts = self.input("starts", [batch], "int32")
        if step.phase == "decode":
            self.tokens = self.input("tokens", [batch], "int32")
            self.positions = self._starts
            self._offsets = None
            self._lengths = self._starts + 1
            last_states = self.layers()
        else:
            # The new tokens lie end to end. Offsets tell where each sequence's begin.
            tokens = self.dim("tokens", capacity.max_tokens)
            self.tokens = self.input("tokens", [tokens], "int32")
            self.positions = self.input("positions", [tokens], "int32")
            self._offsets = self.input("offsets", [batch + 1], "int32")
            begins, ends = self._offsets[:-1], self._offsets[1:]
            self._lengths = self._starts + (ends - begins)
            last_states = self.layers()[self.maximum(ends - 1, 0)]

        logits = self.linear(
            self.final_norm(last_states),
            self._head,
            outputs=[self.vocabulary],
            bias=False,
            may_quantize=False,
        )
        scores = self.output("logits", logits)
        seen = None
        if step.repetition_penalty != 1:
            # Whether each token of the vocabulary is in the sequence.
            seen = self.input("seen", [batch, self.vocabulary], "bool")
            scores = self._penalize(scores, seen, step.repetition_penalty)
        sampled = self.sample(
            scores,
            temperature=self.scalar("temperature", 0.0, "float32"),
            top_k=self.scalar("top_k", 0),
            top_p=self.scalar("top_p", 1.0, "float32"),
            seed=self.input("seeds", [batch], "int64"),
            offset=self.scalar("draw", 0, "int64"),
        )
        self.output("sampled", sampled)
        # These stay on the server, as the inputs of the next decode step.
        self.output("next_tokens", sampled)
        self.output("next_starts", self._lengths)
        if seen is not None:
            drawn = self.iota(self.vocabulary) == sampled[:, None]
            self.output("next_seen", seen | drawn)

    @abc.abstractmethod
    def layers(self) -> kw.Tensor:
        """The hidden state of every token: [tokens, hidden]."""

    @abc.abstractmethod
    def final_norm(self, x: kw.Tensor) -> kw.Tensor:
        """What comes between the layers and the output head."""

    def embed_tokens(self) -> kw.Tensor:
        return self.look_up(self._embedding, self.tokens, [self.vocabulary, self.width])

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
            new = self._by_sequence(rows)
            return self.cache_append(cache, new, self._starts, page_table=self._page_table)

        attended: kw.Tensor = self.attention(
            self._by_sequence(q),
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

    def _penalize(self, logits: kw.Tensor, seen: kw.Tensor, penalty: float) -> kw.Tensor:
        x = logits.astype("float32")
        lowered = self.select(x < 0, x * penalty, x / penalty)
        return self.select(seen, lowered, x, dtype="float32")

    def _by_sequence(self, x: kw.Tensor) -> kw.Tensor:
        """Splits [tokens, heads, head_dim]. A fixed length of 1 gets the fastest kernels."""
        return x[:, None] if self._offsets is None else x.ragged(self._offsets)
