"""What a checkpoint computes as an embedder or as a classifier. It needs no server."""

from __future__ import annotations

import abc
import dataclasses
import warnings
from typing import TYPE_CHECKING, ClassVar, TypedDict

import kernelwire as kw
from kernelwire import proto
from kernelwire._arguments import to_integer
from kernelwire._error import invalid
from kernelwire._saving.saved_model import Folder
from kernelwire._tensors.dtypes import DTypeLike
from kernelwire.models.checkpoint import Checkpoint, Source
from kernelwire.models.encoders.backbone import Backbone
from kernelwire.models.encoders.embedding_head import EmbeddingHead
from kernelwire.models.encoders.families import FAMILIES
from kernelwire.models.encoders.layouts import Layout, Limits, Padded, Ragged
from kernelwire.models.encoders.preprocessor import Preprocessor, Settings
from kernelwire.models.encoders.sentence_config import (
    CROSS_ENCODER,
    EMBEDDER,
    ModelKind,
    SentenceConfig,
)
from kernelwire.models.errors import require, unsupported
from kernelwire.models.tokenizer import gives_token_types, has_tokenizer
from kernelwire.models.weights import Weights

if TYPE_CHECKING:
    from typing_extensions import Unpack

# What a saved model holds for its callers.
SETTINGS_FILE, TOKENIZER_FILE = "encoder.json", "tokenizer.json"


class LoadOptions(TypedDict, total=False):
    """What embedders and classifiers take as they load."""

    # float32 on a CPU. On a GPU float16, or bfloat16 if the checkpoint is.
    dtype: DTypeLike
    # Text is cut to this many tokens, and more ids are refused. By default, text is cut to the
    # length that the model was trained for.
    max_length: int | None
    max_batch: int  # Sequences in one call.
    max_tokens: int  # Tokens in one call. A longer sequence has a call to itself.
    progress: bool  # Shows bars while weights download and upload.


class Recipe(abc.ABC):
    OUTPUT: ClassVar[str]
    KIND: ClassVar[ModelKind]

    def __init__(
        self,
        source: Source,
        *,
        dtype: DTypeLike = None,
        max_length: int | None = None,
        max_batch: int = 128,
        max_tokens: int = 16384,
        progress: bool = True,
    ) -> None:
        max_batch = to_integer("max_batch", max_batch, 1)
        max_tokens = to_integer("max_tokens", max_tokens, 1)
        self.dtype = dtype
        self.checkpoint = Checkpoint(source, progress)
        self._family = FAMILIES[self.checkpoint.config.choice("model_type", FAMILIES)]
        self._stored = stored = SentenceConfig(self.checkpoint, self.KIND)

        positions = self._family.max_length(self.checkpoint.config)
        longest = positions if max_length is None else to_integer("max_length", max_length, 1)
        if longest > positions:
            raise invalid(f"max_length is {longest}; the model reads at most {positions} tokens")
        text_length = stored.trained_length(positions) if max_length is None else longest
        self._limits = Limits(max_batch, longest, max_tokens)
        settings = Settings(self._limits, stored.prompts, stored.default_prompt)
        self.preprocessor = Preprocessor(settings, lambda: stored.tokenizer(text_length))

    def graph(self, weights: Weights, layout: type[Layout] = Ragged) -> Backbone:
        graph = self._family(weights, layout, self._limits)
        graph.output(self.OUTPUT, self._result(graph), "float32")
        return graph

    def checked_graph(self, weights: Weights, server: proto.GetServerInfoResponse) -> Backbone:
        """A model on the hub is first built from its headers, so a refusal costs no download."""
        for checkpoint in filter(None, [self.checkpoint.preview(), self.checkpoint]):
            graph = self.graph(dataclasses.replace(weights, checkpoint=checkpoint))
            weights.require_room(graph.lazy_weights(), server)
        return graph

    def hidden_states_graph(self, weights: Weights) -> Backbone:
        graph = self._family(weights, Ragged, self._limits)
        graph.output("hidden", graph.hidden_states())
        return graph

    def save(self, weights: Weights, folder: Folder) -> None:
        self.graph(weights, Padded).save(
            folder,
            files=self._files(),
            batch_dim="batch",
            padded_dims=["seq"],
            length_inputs={"lengths": "seq"},
        )

    @abc.abstractmethod
    def _result(self, graph: Backbone) -> kw.Tensor:
        """A row for each sequence."""

    def _files(self) -> dict[str, bytes]:
        files, settings = {}, self.preprocessor.settings
        try:
            if has_tokenizer(self.checkpoint):
                tokenizer = self.preprocessor.tokenizer
                files[TOKENIZER_FILE] = tokenizer.to_str().encode()
                splits = tokenizer.encode_special_tokens
                settings = dataclasses.replace(settings, split_special_tokens=splits)
        except kw.Error as error:
            if error.reason != "UNSUPPORTED_MODEL":
                raise
            warnings.warn(f"the saved model takes only token ids: {error.message}", stacklevel=4)
        return {**files, SETTINGS_FILE: settings.to_json()}


class EmbedderRecipe(Recipe):
    OUTPUT, KIND = "embeddings", EMBEDDER

    def __init__(
        self,
        source: Source,
        pooling: str | None,
        normalize: bool | None,
        **options: Unpack[LoadOptions],
    ) -> None:
        super().__init__(source, **options)
        self._head = EmbeddingHead(self.checkpoint, self._stored, pooling, normalize)

    def _result(self, graph: Backbone) -> kw.Tensor:
        return self._head(graph)


class ClassifierRecipe(Recipe):
    OUTPUT, KIND = "logits", CROSS_ENCODER

    def __init__(self, source: Source, **options: Unpack[LoadOptions]) -> None:
        super().__init__(source, **options)
        config = self.checkpoint.config
        kinds = [module.kind for module in self._stored.modules]
        require("the list of modules after the Transformer", kinds, [[]], "modules.json")
        # Other heads, such as one for each token, may have the same tensors.
        for name in config.array("architectures"):
            if not str(name).endswith("ForSequenceClassification"):
                problem = f"architectures has {name!r}, which is no sequence classifier"
                raise unsupported("architectures", f"{config.place}: {problem}")
        names = config.section("id2label")
        self._labels = [
            str(names.get(str(index), f"LABEL_{index}"))
            for index in range(len(names) or config.integer("num_labels", 2))
        ]
        self.preprocessor.settings = dataclasses.replace(
            self.preprocessor.settings,
            labels=self._labels,
            has_token_types=gives_token_types(self.checkpoint),
        )

    def _result(self, graph: Backbone) -> kw.Tensor:
        return graph.logits(len(self._labels))
