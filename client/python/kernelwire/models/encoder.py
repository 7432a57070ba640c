"""Sentence embeddings: the client's side of an encoder."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

import kernelwire as kw
from kernelwire._error import invalid
from kernelwire._saving.saved_model import Folder
from kernelwire._tensors.dtypes import Array, DTypeLike
from kernelwire.models.arguments import Prompt, to_integer, to_token_ids
from kernelwire.models.bert import Bert
from kernelwire.models.checkpoint import Checkpoint, Source
from kernelwire.models.errors import require
from kernelwire.models.network import Weights
from kernelwire.models.sentence_config import SentenceConfig
from kernelwire.models.tokenizer import encode


class Encoder:
    """A BERT model whose weights stay on the server. Thread-safe.

    Args:
        client: The server's.
        source: A hub name or a folder.
        dtype: With the default of `LanguageModel`.
        pooling: "mean", "cls" or "max". It defaults to the checkpoint's, or else to "mean".
        normalize: Scales embeddings to length 1. It defaults to what the checkpoint says.
        max_batch: The most sequences in one call.
        progress: Shows bars while weights download and upload.
    """

    def __init__(
        self,
        client: kw.Client,
        source: Source,
        *,
        dtype: DTypeLike = None,
        pooling: str | None = None,
        normalize: bool | None = None,
        max_batch: int = 32,
        progress: bool = True,
    ) -> None:
        self._max_batch = max_batch = to_integer("max_batch", max_batch, 1)
        self.checkpoint = Checkpoint(source, progress)
        self.checkpoint.config.choice("model_type", ["bert"])
        self._stored = SentenceConfig(self.checkpoint)
        pooling = pooling or self._stored.pooling
        require("pooling", pooling, ["mean", "cls", "max"])
        self.max_length = self.checkpoint.config.integer("max_position_embeddings")
        self._weights = Weights.of(client, self.checkpoint, dtype)
        self.dtype = self._weights.dtype
        graph = Bert(self._weights, max_batch, self.max_length)
        pooled = graph.pool(pooling, self._stored.normalize if normalize is None else normalize)
        graph.output("embeddings", pooled, "float32")
        self._width = graph.width
        self._embed = graph.bind()
        self.plan = self._embed.plan
        graph = Bert(self._weights, max_batch, self.max_length)
        graph.output("hidden", graph.hidden)
        self._encode = graph.bind()

    def release(self) -> None:
        """Frees the weights."""
        for part in (self._embed, self._encode, self._weights):
            part.release()

    def save(self, folder: Folder) -> None:
        """Writes a saved model from `tokens` and `lengths` to `embeddings`, fit for batching."""
        self._embed.save(
            folder, batch_dim="batch", padded_dims=["seq"], length_inputs={"lengths": "seq"}
        )

    @functools.cached_property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` that cuts text to the length that the model was trained for."""
        return self._stored.tokenizer(self.max_length)

    def embed(self, sentences: Iterable[Prompt]) -> Array:
        """A float32 row for each text or list of token ids."""
        sequences = self._sequences(sentences)
        rows = np.empty((len(sequences), self._width), np.float32)
        for indices, inputs in self._batches(sequences):
            rows[indices] = self._embed(inputs)["embeddings"]
        return rows

    def hidden_states(self, sentences: Iterable[Prompt]) -> list[Array]:
        """The last layer's [tokens, width] for each."""
        states = {}
        for indices, inputs in self._batches(self._sequences(sentences)):
            hidden = self._encode(inputs)["hidden"]
            for index, padded, length in zip(indices, hidden, inputs["lengths"], strict=True):
                states[index] = padded[:length]
        return [states[index] for index in range(len(states))]

    def _sequences(self, sentences: Iterable[Prompt]) -> list[Array]:
        sequences = to_token_ids(sentences, lambda text: encode(self.tokenizer, text))
        for index, sequence in enumerate(sequences):
            if len(sequence) > self.max_length:
                limit = f"the model reads at most {self.max_length}"
                raise invalid(f"sequence {index} has {len(sequence)} tokens; {limit}")
        return sequences

    def _batches(self, sequences: list[Array]) -> Iterator[tuple[list[int], dict[str, Array]]]:
        """Groups sequences of similar length, to save padding. Gives their indices too."""
        order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
        for first in range(0, len(order), self._max_batch):
            indices = order[first : first + self._max_batch]
            lengths = np.array([len(sequences[index]) for index in indices], np.int32)
            tokens = np.zeros((len(indices), lengths.max()), np.int32)
            for row, index in enumerate(indices):
                tokens[row, : lengths[row]] = sequences[index]
            yield indices, {"tokens": tokens, "lengths": lengths}
