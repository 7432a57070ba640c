"""Embedders and classifiers for the asyncio client. Files and tokenizers work on other threads."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from kernelwire import aio
from kernelwire._arguments import Prompt
from kernelwire._saving.saved_model import Folder
from kernelwire._tensors.dtypes import Array
from kernelwire.models.checkpoint import Source
from kernelwire.models.encoders.batching import BatchRunner
from kernelwire.models.encoders.classifier import Ranked, ranking
from kernelwire.models.encoders.handles import Handle
from kernelwire.models.encoders.layouts import Ragged
from kernelwire.models.encoders.preprocessor import TextOrPair
from kernelwire.models.encoders.recipe import ClassifierRecipe, EmbedderRecipe, LoadOptions, Recipe
from kernelwire.models.weights import Weights, total_bytes

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class AsyncUploaded(Handle):
    """A checkpoint whose weights the asyncio client keeps on the server."""

    _recipe: Recipe
    _weights: Weights
    _held: contextlib.AsyncExitStack

    @classmethod
    async def _upload(cls, client: aio.Client, recipe: Recipe) -> Self:
        dtype, server = recipe.dtype, await client.server_info()
        if dtype is None and server.device.kind == "cpu":
            dtype = "float32"
        weights = Weights.of(None, recipe.checkpoint, dtype)
        graph = await asyncio.to_thread(recipe.checked_graph, weights, server)
        lazy_weights = graph.lazy_weights()
        plan = await client.compile(graph)
        async with contextlib.AsyncExitStack() as held:
            resident = {}
            with graph.progress("Uploading", lazy_weights.values()) as bar:
                for name, weight in lazy_weights.items():
                    tensor = await client.upload(await asyncio.to_thread(weight.load))
                    resident[name] = await held.enter_async_context(tensor)
                    bar.update(total_bytes([weight]))
            bound = await held.enter_async_context(await plan.bind(resident))
            model = cls(recipe.preprocessor, BatchRunner(bound._runner, Ragged, graph.limits))
            model._recipe, model._weights, model._held = recipe, weights, held.pop_all()
        return model

    async def save(self, folder: Folder) -> None:
        await asyncio.to_thread(self._recipe.save, self._weights, folder)

    async def release(self) -> None:
        await self._held.aclose()


class AsyncServedEncoder(Handle):
    """Like `ServedEncoder`."""

    RECIPE = EmbedderRecipe

    async def embed(
        self,
        sentences: Iterable[Prompt],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> Array:
        read = self._preprocessor.texts
        sequences = await asyncio.to_thread(read, sentences, prompt, prompt_name)
        return await self._batches.by_sequence(sequences)


class AsyncEncoder(AsyncUploaded, AsyncServedEncoder):
    """Like `Encoder`, and made by `load`."""

    @classmethod
    async def load(
        cls,
        client: aio.Client,
        source: Source,
        *,
        pooling: str | None = None,
        normalize: bool | None = None,
        **options: Unpack[LoadOptions],
    ) -> Self:
        recipe = await asyncio.to_thread(EmbedderRecipe, source, pooling, normalize, **options)
        return await cls._upload(client, recipe)


class AsyncServedClassifier(Handle):
    """Like `ServedClassifier`."""

    RECIPE = ClassifierRecipe

    async def logits(self, texts_or_pairs: Iterable[TextOrPair]) -> Array:
        sequences = await asyncio.to_thread(self._preprocessor.texts_or_pairs, texts_or_pairs)
        return await self._batches.by_sequence(sequences)

    async def rank(self, query: str, documents: Iterable[str]) -> list[Ranked]:
        sequences = await asyncio.to_thread(self._preprocessor.pairs, query, documents)
        return ranking(await self._batches.by_sequence(sequences))


class AsyncClassifier(AsyncUploaded, AsyncServedClassifier):
    """Like `Classifier`, and made by `load`."""

    @classmethod
    async def load(cls, client: aio.Client, source: Source, **options: Unpack[LoadOptions]) -> Self:
        recipe = await asyncio.to_thread(ClassifierRecipe, source, **options)
        return await cls._upload(client, recipe)
