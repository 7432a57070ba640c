"""What embedders and classifiers share: the ways to reach a graph on a server."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, ClassVar

import tokenizers

import kernelwire as kw
from kernelwire import proto
from kernelwire._error import invalid
from kernelwire._execution.runner import find_model
from kernelwire._rpc.retry import Idempotence
from kernelwire._rpc.session import Session
from kernelwire._saving.saved_model import Folder
from kernelwire.models.encoders.backbone import Backbone
from kernelwire.models.encoders.batching import BatchRunner
from kernelwire.models.encoders.layouts import Padded, Ragged
from kernelwire.models.encoders.preprocessor import Preprocessor, Settings
from kernelwire.models.encoders.recipe import SETTINGS_FILE, TOKENIZER_FILE, Recipe
from kernelwire.models.weights import Weights

if TYPE_CHECKING:
    from typing_extensions import Self


class Handle:
    """A model on a server, and what makes token ids for it."""

    RECIPE: ClassVar[type[Recipe]]

    def __init__(self, preprocessor: Preprocessor, batches: BatchRunner) -> None:
        self._preprocessor, self._batches = preprocessor, batches

    @classmethod
    async def _find(cls, session: Session, name: str) -> Self:
        """A saved model that the server has loaded."""
        request = proto.GetModelRequest(model=name, return_files=True)
        files = (await session.transport.call("GetModel", request, Idempotence.STATELESS)).files
        if SETTINGS_FILE not in files:
            raise invalid(
                f"{name!r} has no {SETTINGS_FILE}; save it from an Encoder or a Classifier"
            )
        runner = await find_model(session, name)
        if (outputs := [io.key for io in runner.outputs]) != [cls.RECIPE.OUTPUT]:
            raise invalid(f"{name!r} gives {outputs}; expected {[cls.RECIPE.OUTPUT]}")
        settings = Settings.from_json(files[SETTINGS_FILE])

        def make_tokenizer() -> Any:
            if TOKENIZER_FILE not in files:
                raise invalid(f"{name!r} was saved without a tokenizer; pass token ids")
            tokenizer = tokenizers.Tokenizer.from_buffer(files[TOKENIZER_FILE])
            tokenizer.encode_special_tokens = settings.split_special_tokens
            return tokenizer

        batches = BatchRunner(runner, Padded, settings.limits)
        return cls(Preprocessor(settings, make_tokenizer), batches)

    @property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer`, which cuts text as this model does."""
        return self._preprocessor.tokenizer

    @property
    def max_length(self) -> int:
        """The most token ids that a sequence may have."""
        return self._preprocessor.settings.limits.max_length

    @property
    def prompts(self) -> dict[str, str]:
        """The checkpoint's, by name."""
        return dict(self._preprocessor.settings.prompts)

    @property
    def labels(self) -> list[str]:
        """A classifier's name for each column of its logits."""
        return list(self._preprocessor.settings.labels)


class Uploaded(Handle):
    """A checkpoint whose weights the blocking client keeps on the server."""

    def __init__(self, client: kw.Client | None, recipe: Recipe) -> None:
        if not isinstance(client, kw.Client | None):
            advice = f"for asyncio, await Async{type(self).__name__}.load(client, source)"
            raise TypeError(f"expected a kernelwire.Client; {advice}")
        self._recipe, self._preprocessor = recipe, recipe.preprocessor
        self._weights = Weights.of(client, recipe.checkpoint, recipe.dtype)
        self._weights.drop_with(self)
        self.checkpoint, self.dtype = recipe.checkpoint, self._weights.dtype
        self._bound: list[kw.BoundPlan] = []
        if client is not None:
            self._batches = self._bind(recipe.checked_graph(self._weights, client.server_info()))

    @functools.cached_property
    def _batches(self) -> BatchRunner:  # type: ignore[override]
        raise invalid(f"{self.checkpoint.name} was loaded without a client; it can only be saved")

    @property
    def plan(self) -> kw.Plan:
        """Of the ragged graph. Its dimensions are `batch`, `tokens` and, in some, `seq`."""
        self._weights.require_client()
        return self._bound[0].plan

    def save(self, folder: Folder) -> None:
        """Writes a saved model with its tokenizer. A server batches its calls."""
        self._recipe.save(self._weights, folder)

    def release(self) -> None:
        """Frees the weights."""
        for bound in self._bound:
            bound.release()
        self._weights.release()

    def _bind(self, graph: Backbone) -> BatchRunner:
        self._bound.append(bound := graph.bind())
        return BatchRunner(bound._runner, Ragged, graph.limits)
