"""A model's files, from a folder or from the Hugging Face hub."""

from __future__ import annotations

import copy
import functools
import os
from pathlib import Path
from typing import Any, TypeAlias

import tqdm

from kernelwire._tensors.dtypes import Array
from kernelwire.models.config import Config, read_json
from kernelwire.models.errors import unavailable, unsupported
from kernelwire.models.tensor_files import HubTensors, TensorFiles
from kernelwire.models.tokenizer import TOKENIZER_FILES, load_tokenizer

# A hub name or a folder.
Source: TypeAlias = str | os.PathLike[str]

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
_SMALL_FILES = [
    *("config.json", "generation_config.json", _INDEX, _ADAPTER, *TOKENIZER_FILES),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *("[0-9]*/config.json", f"[0-9]*_Dense/{_WEIGHTS}"),
]
# Settings of config.json that no family implements, with the values at which they do nothing.
_UNIMPLEMENTED = {
    "add_cross_attention": False,
    "compression_config": None,
    "is_encoder_decoder": False,
    "per_layer_config": None,
    "pruned_heads": None,
    "quantization": None,
    "transformers_weights": _WEIGHTS,
}
# These were published with code of their own, and transformers has since taken them in.
_PUBLISHED_WITH_CODE = ("deepseek_v3", "phi3")


class _NoBar(tqdm.tqdm):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "disable": True})


class Checkpoint:
    """Weights are downloaded only when first needed, so a refused setting costs no download."""

    def __init__(self, source: Source, progress: bool = True) -> None:
        self.progress = progress
        self.name = os.fspath(source)
        self._is_local = not isinstance(source, str) or Path(source).is_dir()
        self._is_preview = False
        self.folder = Path(self.name) if self._is_local else self._download(_SMALL_FILES)
        if self.has(_ADAPTER):
            advice = "merge it into its base first, as with PEFT's merge_and_unload()"
            raise unsupported(_ADAPTER, f"{self.name} holds an adapter ({_ADAPTER}); {advice}")
        self.config = self.settings("config.json", required=True)
        for setting, default in _UNIMPLEMENTED.items():
            self.config.require_default(setting, default)
        if self.config.get("model_type") not in _PUBLISHED_WITH_CODE:
            self.config.require_default("auto_map")

    def has(self, file: str) -> bool:
        """A broken link counts, so that reading it fails and its settings are not passed over."""
        return os.path.lexists(self.folder / file)

    def path(self, file: str) -> Path:
        if not self.has(file):
            raise unavailable(f"{self.name} has no {file}")
        return self.folder / file

    def settings(self, file: str, *, required: bool = False) -> Config:
        """Those in a JSON file. There are none if it is absent."""
        values = read_json(self.path(file)) if required or self.has(file) else {}
        return Config(str(self.folder / file), values)

    def tokenizer(self, max_length: int | None = None) -> Any:
        """A `tokenizers.Tokenizer` that never pads, and truncates only to a `max_length`."""
        return load_tokenizer(self, max_length)

    def names(self) -> list[str]:
        """Of the weights."""
        return self.tensors.names()

    def read(self, name: str) -> Array:
        return self.tensors.read(name)

    @functools.cached_property
    def tensors(self) -> TensorFiles:
        if self._is_preview:
            return HubTensors(self.name, self.folder.name)
        self._fetch([_WEIGHTS])
        self._fetch(self._weight_files())
        return TensorFiles(self.name, map(self.path, self._weight_files()))

    def preview(self) -> Checkpoint | None:
        """While the weights are yet to be downloaded, a copy that knows only their headers."""
        if self._is_local or all(map(self.has, self._weight_files())):
            return None
        preview = copy.copy(self)
        preview._is_preview = True
        return preview

    def _weight_files(self) -> list[str]:
        """As in transformers, a single file wins over an index of shards."""
        if self.has(_WEIGHTS) or not self.has(_INDEX):
            return [_WEIGHTS]
        shards = self.settings(_INDEX).section("weight_map")
        if not shards:
            raise self.settings(_INDEX).mistake("weight_map", "the file of each tensor")
        return sorted({shards.text(tensor) for tensor in shards})

    def _fetch(self, files: list[str]) -> None:
        if not self._is_local and not all(map(self.has, files)):
            # A snapshot's folder is named after its commit, which keeps all files to one version.
            self._download(files, self.folder.name, self.progress)

    def _download(
        self, patterns: list[str], revision: str | None = None, progress: bool = False
    ) -> Path:
        import huggingface_hub

        try:
            folder = huggingface_hub.snapshot_download(
                self.name,
                revision=revision,
                allow_patterns=patterns,
                tqdm_class=None if progress else _NoBar,
            )
        # The hub's client lets its HTTP library's errors through, and they share no other base.
        except Exception as error:
            message = f"{self.name} is no folder, and could not be downloaded: {error}"
            raise unavailable(message) from error
        return Path(folder)
