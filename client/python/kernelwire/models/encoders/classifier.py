"""Sequence classifiers and rerankers, for the blocking client."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import kernelwire as kw
from kernelwire._error import invalid
from kernelwire._rpc.blocking import block
from kernelwire._tensors.dtypes import Array
from kernelwire.models.checkpoint import Source
from kernelwire.models.encoders.handles import Handle, Uploaded
from kernelwire.models.encoders.preprocessor import TextOrPair
from kernelwire.models.encoders.recipe import ClassifierRecipe, LoadOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Ranked(NamedTuple):
    """A document's index in the call, and its logit."""

    index: int  # type: ignore[assignment]
    score: float


def ranking(logits: Array) -> list[Ranked]:
    if (labels := logits.shape[1]) != 1:
        raise invalid(f"rank needs a model with one label, and this has {labels}; call logits")
    scores = logits[:, 0]
    return [Ranked(int(i), float(scores[i])) for i in np.argsort(-scores, kind="stable")]


class ServedClassifier(Handle):
    """A classifier on a server, such as `client.classifier(name)` gives. Thread-safe."""

    RECIPE = ClassifierRecipe

    def logits(self, texts_or_pairs: Iterable[TextOrPair]) -> Array:
        """float32 [count, labels].

        An item is a text, two texts, token ids, or a dict of `input_ids` and `token_type_ids`.
        A pair that is too long loses tokens from its longer text first.
        """
        return block(self._batches.by_sequence(self._preprocessor.texts_or_pairs(texts_or_pairs)))

    def rank(self, query: str, documents: Iterable[str]) -> list[Ranked]:
        """Every document, the best first."""
        return ranking(block(self._batches.by_sequence(self._preprocessor.pairs(query, documents))))


class Classifier(Uploaded, ServedClassifier):
    """A sequence classifier or a reranker whose weights stay on the server. Thread-safe.

    Args:
        client: The server's. Without one, the model can only be saved.
        source: A hub name or a folder.
    """

    def __init__(
        self, client: kw.Client | None, source: Source, **options: Unpack[LoadOptions]
    ) -> None:
        super().__init__(client, ClassifierRecipe(source, **options))
