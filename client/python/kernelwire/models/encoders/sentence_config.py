"""What sentence-transformers stores beside a model: how text is cut, and what follows the layers.

Every setting that changes a result is applied, or else refused.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from tokenizers import normalizers

from kernelwire._error import invalid
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.config import Config, read_json
from kernelwire.models.errors import require

# The Transformer module's settings that are applied, or have no effect on `encode` and `predict`.
_TRANSFORMER_SETTINGS = [
    *("max_seq_length", "do_lower_case"),
    *("unpad_inputs", "query_length", "document_length"),
]


@dataclasses.dataclass(frozen=True)
class ModelKind:
    """A class of sentence-transformers, and what it asks of its Transformer module."""

    name: str
    task: str
    model_output: str
    module_output: str

    def transformer_defaults(self) -> dict[str, Any]:
        """Any other of the module's settings must be empty."""
        text = {"method": "forward", "method_output_name": self.model_output}
        return {
            "transformer_task": self.task,
            "modality_config": {"text": text},
            "module_output_name": self.module_output,
            "backend": "torch",
        }


EMBEDDER = ModelKind(
    "SentenceTransformer", "feature-extraction", "last_hidden_state", "token_embeddings"
)
CROSS_ENCODER = ModelKind("CrossEncoder", "sequence-classification", "logits", "scores")


class Module(NamedTuple):
    kind: str  # The name of its class.
    folder: str


class SentenceConfig:
    """A checkpoint without these files has the defaults.

    Attributes:
        usage: config_sentence_transformers.json.
        modules: Those after the Transformer.
        prompts: By name.
        default_prompt: What goes before a text unless the call chooses another.
    """

    def __init__(self, checkpoint: Checkpoint, kind: ModelKind) -> None:
        self._checkpoint = checkpoint
        self.usage = checkpoint.settings("config_sentence_transformers.json")
        self.usage.require_default("model_type", kind.name)
        prompts = self.usage.section("prompts")
        self.prompts = {name: prompts.text(name, "") for name in prompts}
        self.default_prompt = ""
        if self.usage.has("default_prompt_name"):
            if (name := self.usage.text("default_prompt_name")) not in self.prompts:
                raise self.usage.mistake("default_prompt_name", f"one of {list(self.prompts)}")
            self.default_prompt = self.prompts[name]

        first, *self.modules = _modules(checkpoint) or [Module("Transformer", ".")]
        require("the first module", first.kind, ["Transformer"], "modules.json")
        require("the Transformer's path", first.folder, ["."], "modules.json")
        # Old versions named this file after the model's family.
        file = min(checkpoint.folder.glob("sentence_*_config.json"), default=None)
        self._transformer = checkpoint.settings(file.name if file else "sentence_bert_config.json")
        defaults = kind.transformer_defaults()
        for name in self._transformer:
            if name not in _TRANSFORMER_SETTINGS:
                self._transformer.require_default(name, defaults.get(name))

    def trained_length(self, max_positions: int) -> int:
        config = self._checkpoint.settings("tokenizer_config.json")
        # transformers writes "no limit" as 1e30.
        trained = config.number("model_max_length", config.number("max_len", max_positions))
        return int(min(self._transformer.number("max_seq_length", trained), max_positions))

    def tokenizer(self, max_length: int) -> Any:
        tokenizer = self._checkpoint.tokenizer(max_length)
        if self._transformer.flag("do_lower_case"):
            steps = [normalizers.Lowercase(), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        return tokenizer


def _modules(checkpoint: Checkpoint) -> list[Module]:
    path = checkpoint.folder / "modules.json"
    entries = read_json(path) if checkpoint.has(path.name) else []
    if not isinstance(entries, list):
        raise invalid(f"{path} is not a JSON list")
    modules = []
    for index, entry in enumerate(entries):
        config = Config(f"{path}: module {index}", entry)
        kind = config.text("type")
        # Another package's class keeps its full name, since it may do anything.
        if kind.startswith("sentence_transformers."):
            kind = kind.rpartition(".")[2]
        modules.append(Module(kind, config.text("path", "") or "."))
    return modules
