"""How a batch of sequences lies in a call's inputs, on the client's side and in the graph.

Two sequences, "a b c" and "x", are:

    Ragged    tokens [a b c x]          offsets [0 3 4]    positions [0 1 2 0]
    Padded    tokens [[a b c] [x 0 0]]  lengths [3 1]

Ragged batches compute no padding. Saved models are padded, as the server merges only those calls.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import kernelwire as kw
from kernelwire._tensors.dtypes import Array

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from kernelwire.builder.attention import AttentionOptions

# Padding beyond this many tokens costs more than another call.
_MAX_PADDING_TOKENS = 1024
# Pooling spreads a ragged batch out. This bounds that copy, in multiples of a call's tokens.
_MAX_SPREAD = 4


class Tokens(NamedTuple):
    """One sequence."""

    ids: Array
    types: Array | None = None  # Which text of a pair each token is from. None is all 0.
    prompt_length: int = 0  # How many tokens at its start pooling leaves out.

    def types_or_zeros(self) -> Array:
        return np.zeros_like(self.ids) if self.types is None else self.types


@dataclasses.dataclass(frozen=True)
class Limits:
    """Of one call."""

    max_batch: int
    max_length: int  # Of a sequence.
    max_tokens: int  # Of several sequences together.


class Layout(abc.ABC):
    """Declares a graph's inputs, and has the ops that must tell the sequences apart.

    Attributes:
        tokens: Their ids. Every other tensor "by token" starts with the same dimensions.
        lengths: [batch].
    """

    tokens: kw.Tensor
    lengths: kw.Tensor

    def __init__(self, graph: kw.Graph, limits: Limits) -> None:
        self._graph = graph
        self._batch = graph.dim("batch", limits.max_batch)
        self._seq = graph.dim("seq", limits.max_length)

    @staticmethod
    @abc.abstractmethod
    def fit(lengths: Array, max_tokens: int) -> Array:
        """Whether one call takes the first 1, 2, ... of these sequences. The longest is first."""

    @staticmethod
    @abc.abstractmethod
    def pack(sequences: Sequence[Tokens]) -> dict[str, Array]:
        """Every input that a graph may have."""

    @functools.cached_property
    def token_types(self) -> kw.Tensor:
        return self._graph.input("token_types", self.tokens.shape, "int32")

    @functools.cached_property
    def prompt_lengths(self) -> kw.Tensor:
        return self._graph.input("prompt_lengths", [self._batch], "int32")

    @property
    @abc.abstractmethod
    def positions(self) -> kw.Tensor:
        """By token: its place in its sequence."""

    @property
    @abc.abstractmethod
    def columns(self) -> kw.Tensor:
        """[seq]: counts from 0 along the longest sequence."""

    @abc.abstractmethod
    def attend(
        self, q: kw.Tensor, k: kw.Tensor, v: kw.Tensor, **options: Unpack[AttentionOptions]
    ) -> kw.Tensor:
        """Attention within each sequence. A mask is [heads, max_length, max_length]."""

    @abc.abstractmethod
    def count_before(self, flags: kw.Tensor) -> kw.Tensor:
        """By token: how many earlier tokens of its sequence are flagged."""

    @abc.abstractmethod
    def pick(self, x: kw.Tensor, positions: kw.Tensor | int) -> kw.Tensor:
        """[batch, width]: the row of x at one position of each sequence."""

    @abc.abstractmethod
    def spread(self, x: kw.Tensor) -> kw.Tensor:
        """[batch, seq, width]. The rows past a sequence's end hold anything."""


class Ragged(Layout):
    def __init__(self, graph: kw.Graph, limits: Limits) -> None:
        super().__init__(graph, limits)
        count = graph.dim("tokens", max(limits.max_tokens, limits.max_length))
        self.tokens = graph.input("tokens", [count], "int32")
        self._offsets = graph.input("offsets", [self._batch + 1], "int32")
        self._begins, self._ends = self._offsets[:-1], self._offsets[1:]

    @staticmethod
    def fit(lengths: Array, max_tokens: int) -> Array:
        spread = lengths[0] * np.arange(1, len(lengths) + 1)
        return np.asarray((np.cumsum(lengths) <= max_tokens) & (spread <= _MAX_SPREAD * max_tokens))

    @staticmethod
    def pack(sequences: Sequence[Tokens]) -> dict[str, Array]:
        lengths = [len(each.ids) for each in sequences]
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        return {
            "tokens": np.concatenate([each.ids for each in sequences]),
            "token_types": np.concatenate([each.types_or_zeros() for each in sequences]),
            "offsets": offsets,
            "positions": np.arange(offsets[-1], dtype=np.int32) - offsets[:-1].repeat(lengths),
            "columns": np.arange(max(lengths), dtype=np.int32),
            "prompt_lengths": np.array([each.prompt_length for each in sequences], np.int32),
        }

    @functools.cached_property
    def lengths(self) -> kw.Tensor:  # type: ignore[override]
        return self._ends - self._begins

    @functools.cached_property
    def positions(self) -> kw.Tensor:
        return self._graph.input("positions", self.tokens.shape, "int32")

    @functools.cached_property
    def columns(self) -> kw.Tensor:
        return self._graph.input("columns", [self._seq], "int32")

    def attend(
        self, q: kw.Tensor, k: kw.Tensor, v: kw.Tensor, **options: Unpack[AttentionOptions]
    ) -> kw.Tensor:
        q, k, v = (each.ragged(self._offsets) for each in (q, k, v))
        attended: kw.Tensor = self._graph.attention(q, k, v, **options)
        return attended

    def count_before(self, flags: kw.Tensor) -> kw.Tensor:
        counts = self._graph.cumsum(flags, exclusive=True, dtype="int32")
        return counts - counts[self._graph.iota("tokens") - self.positions]

    def pick(self, x: kw.Tensor, positions: kw.Tensor | int) -> kw.Tensor:
        return x[self._begins + positions]

    def spread(self, x: kw.Tensor) -> kw.Tensor:
        return x[self._graph.minimum(self._begins[:, None] + self.columns, self._ends[:, None] - 1)]


class Padded(Layout):
    def __init__(self, graph: kw.Graph, limits: Limits) -> None:
        super().__init__(graph, limits)
        self.tokens = graph.input("tokens", [self._batch, self._seq], "int32")
        self.lengths = graph.input("lengths", [self._batch], "int32")

    @staticmethod
    def fit(lengths: Array, max_tokens: int) -> Array:
        padded = lengths[0] * np.arange(1, len(lengths) + 1)
        padding = padded - np.cumsum(lengths)
        return np.asarray((padded <= max_tokens) & (padding <= _MAX_PADDING_TOKENS))

    @staticmethod
    def pack(sequences: Sequence[Tokens]) -> dict[str, Array]:
        ragged = Ragged.pack(sequences)
        lengths = np.diff(ragged["offsets"])
        is_token = ragged["columns"] < lengths[:, None]
        inputs = {"lengths": lengths, "prompt_lengths": ragged["prompt_lengths"]}
        for name in ("tokens", "token_types"):
            inputs[name] = np.zeros(is_token.shape, np.int32)
            inputs[name][is_token] = ragged[name]
        return inputs

    @functools.cached_property
    def positions(self) -> kw.Tensor:
        return self._graph.broadcast(self.columns, self.tokens.shape)

    @functools.cached_property
    def columns(self) -> kw.Tensor:
        return self._graph.iota(self._seq)

    def attend(
        self, q: kw.Tensor, k: kw.Tensor, v: kw.Tensor, **options: Unpack[AttentionOptions]
    ) -> kw.Tensor:
        if (mask := options.get("mask")) is not None:
            options["mask"] = mask[:, : self._seq, : self._seq]
        # Query i stands at key i, though there are more queries than keys.
        options["alignment"], options["kv_lens"] = "top_left", self.lengths
        attended: kw.Tensor = self._graph.attention(q, k, v, **options)
        return attended

    def count_before(self, flags: kw.Tensor) -> kw.Tensor:
        return self._graph.cumsum(flags, exclusive=True, dtype="int32")

    def pick(self, x: kw.Tensor, positions: kw.Tensor | int) -> kw.Tensor:
        if isinstance(positions, int):
            return x[:, positions]
        # The server fills a batch up with empty sequences, whose last position is -1.
        rows = self._graph.iota(self._batch * self._seq).reshape(self._batch, self._seq)[:, 0]
        return x.reshape(-1, x.shape[-1])[rows + self._graph.maximum(positions, 0)]

    def spread(self, x: kw.Tensor) -> kw.Tensor:
        return x
