"""What sentence-transformers stores beside a model: how text is cut, and how states are pooled."""

from __future__ import annotations

from typing import Any

from tokenizers import normalizers

from kernelwire._error import invalid
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.config import Config, read_json
from kernelwire.models.errors import require

# The lists of modules that are implemented. A checkpoint with no modules.json has the first.
_PIPELINES = [
    [],
    ["Transformer"],
    ["Transformer", "Normalize"],
    ["Transformer", "Pooling"],
    ["Transformer", "Pooling", "Normalize"],
]
# The Transformer module's settings that must be at their defaults.
_TRANSFORMER_DEFAULTS = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    "backend": "torch",
}
# Those that are applied, or have no effect on `encode`. Any other must be empty.
_TRANSFORMER_SETTINGS = [
    *("max_seq_length", "do_lower_case"),
    *("unpad_inputs", "query_length", "document_length"),
]


class SentenceConfig:
    """Refuses every setting that changes an embedding and is not implemented.

    Attributes:
        pooling: The mode. Several are joined by "+".
        normalize: Whether embeddings are scaled to length 1.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        usage = checkpoint.settings("config_sentence_transformers.json")
        usage.require_default("model_type", "SentenceTransformer")
        usage.require_default("default_prompt_name")
        usage.require_default("truncate_dim")

        folders = _module_folders(checkpoint)
        require("the Transformer's path", folders.get("Transformer", ""), [""], "modules.json")
        # Old versions named this file after the model's family.
        file = min(checkpoint.folder.glob("sentence_*_config.json"), default=None)
        self._transformer = checkpoint.settings(file.name if file else "sentence_bert_config.json")
        for name in self._transformer:
            if name not in _TRANSFORMER_SETTINGS:
                self._transformer.require_default(name, _TRANSFORMER_DEFAULTS.get(name))

        self.pooling = "mean"
        if "Pooling" in folders:
            file_name = f"{folders['Pooling'] or '.'}/config.json"
            self.pooling = _pooling_mode(checkpoint.settings(file_name, required=True))
        self.normalize = "Normalize" in folders
        if self.normalize:
            config = checkpoint.settings(f"{folders['Normalize'] or '.'}/config.json")
            for name in ("module_input_name", "module_output_name"):
                config.require_default(name, "sentence_embedding")

    def tokenizer(self, max_positions: int) -> Any:
        """It cuts text to the length that the model was trained for."""
        config = self._checkpoint.settings("tokenizer_config.json")
        # transformers writes "no limit" as 1e30.
        trained = config.number("model_max_length", config.number("max_len", max_positions))
        trained = self._transformer.number("max_seq_length", trained)
        tokenizer = self._checkpoint.tokenizer(int(min(trained, max_positions)))
        if self._transformer.flag("do_lower_case"):
            steps = [normalizers.Lowercase(), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        return tokenizer


def _module_folders(checkpoint: Checkpoint) -> dict[str, str]:
    """By the name of each module's class."""
    path = checkpoint.folder / "modules.json"
    entries = read_json(path) if checkpoint.has(path.name) else []
    if not isinstance(entries, list):
        raise invalid(f"{path} is not a JSON list")
    modules = [Config(f"{path}: module {index}", entry) for index, entry in enumerate(entries)]
    # Another package's class keeps its full name, since it may do anything.
    kinds = [
        kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        for kind in (module.text("type") for module in modules)
    ]
    require("the list of modules", kinds, _PIPELINES, str(path))
    return {kind: module.text("path", "") for kind, module in zip(kinds, modules, strict=True)}


def _pooling_mode(config: Config) -> str:
    """Written as a name, as a list of names, or as a flag for each mode."""
    if isinstance(config.get("pooling_mode"), list):
        return "+".join(map(str, config["pooling_mode"]))
    flags = [name for name in config if name.startswith("pooling_mode_") and config.flag(name)]
    modes = [flag.removeprefix("pooling_mode_").partition("_token")[0] for flag in flags]
    return config.text("pooling_mode", "+".join(modes) or "mean")
