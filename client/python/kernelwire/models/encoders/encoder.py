"""Sentence embeddings, for the blocking client."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import kernelwire as kw
from kernelwire._arguments import Prompt
from kernelwire._rpc.blocking import block
from kernelwire._tensors.dtypes import Array
from kernelwire.models.checkpoint import Source
from kernelwire.models.encoders.handles import Handle, Uploaded
from kernelwire.models.encoders.recipe import EmbedderRecipe, LoadOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ServedEncoder(Handle):
    """An embedder on a server, such as `client.encoder(name)` gives. Thread-safe."""

    RECIPE = EmbedderRecipe

    def embed(
        self,
        sentences: Iterable[Prompt],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> Array:
        """A float32 row for each text or list of token ids.

        Each text is put after `prompt`, the checkpoint's prompt of that name, or its default one.
        """
        sequences = self._preprocessor.texts(sentences, prompt, prompt_name)
        return block(self._batches.by_sequence(sequences))


class Encoder(Uploaded, ServedEncoder):
    """An embedder whose weights stay on the server. Thread-safe.

    Args:
        client: The server's. Without one, the model can only be saved.
        source: A hub name or a folder.
        pooling: A mode of sentence-transformers, such as "mean", "cls", "max" or "lasttoken". It
            defaults to the checkpoint's.
        normalize: Scales embeddings to length 1. It defaults to what the checkpoint says.
    """

    def __init__(
        self,
        client: kw.Client | None,
        source: Source,
        *,
        pooling: str | None = None,
        normalize: bool | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        super().__init__(client, EmbedderRecipe(source, pooling, normalize, **options))
        if client is not None:
            self._states = self._bind(self._recipe.hidden_states_graph(self._weights))

    def hidden_states(self, sentences: Iterable[Prompt]) -> list[Array]:
        """The last layer's [tokens, width] for each."""
        self._weights.require_client()
        return block(self._states.by_token(self._preprocessor.texts(sentences)))
