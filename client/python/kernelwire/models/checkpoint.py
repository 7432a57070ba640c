"""A model's files, from a folder or from the Hugging Face hub."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeAlias

import grpc
import safetensors
import tqdm

from kernelwire._dtypes import Array
from kernelwire._error import Error, Fault, invalid

# A hub name or a folder.
Source: TypeAlias = str | os.PathLike[str]

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    *("config.json", "generation_config.json", "tokenizer.json", _INDEX),
    *("modules.json", "sentence_bert_config.json", "*Pooling/config.json"),
    "config_sentence_transformers.json",
]


def _error(code: grpc.StatusCode, reason: str, field: str, message: str) -> Error:
    return Error(code, message, [Fault(reason, field, message)])


def require(setting: str, value: Any, supported: Collection[Any]) -> None:
    """Refuses a configuration that would otherwise run with a wrong result."""
    if value not in list(supported):
        message = f"{setting} is {value!r}; kernelwire.models supports {list(supported)}"
        raise _error(grpc.StatusCode.UNIMPLEMENTED, "UNSUPPORTED_MODEL", setting, message)


def _plain_name(name: str) -> str:
    """Drops the prefix that a model with a head adds, and renames old LayerNorm parameters."""
    name = re.sub(r"^(model|transformer|bert)\.", "", name)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


class _NoBar(tqdm.tqdm):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "disable": True})


class Checkpoint:
    """Weights are downloaded only when first needed, so a refused model costs no download."""

    def __init__(self, source: Source, progress: bool = True) -> None:
        self.progress = progress
        self.name = os.fspath(source)
        self._is_local = not isinstance(source, str) or Path(source).is_dir()
        self.folder = self._fetch(_SMALL_FILES, progress=False)
        self._path("config.json")
        self.config: dict[str, Any] = self.read_json("config.json")
        for setting in ("quantization_config", "auto_map", "pruned_heads"):
            require(setting, self.config.get(setting) or None, [None])

    def setting(self, name: str) -> Any:
        """A setting of config.json that has no default."""
        if self.config.get(name) is None:
            raise invalid(f"config.json of {self.name} lacks {name}", "ATTRIBUTE_NOT_SET")
        return self.config[name]

    def read_json(self, name: str) -> Any:
        """An empty dict if there is no such file."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise invalid(f"{path} is not JSON: {error}") from None

    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` that neither pads nor truncates."""
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_file(str(self._path("tokenizer.json")))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def names(self) -> list[str]:
        """Of the weights, without a "model.", "transformer." or "bert." in front."""
        return list(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> list[int]:
        file, key = self._find(name)
        return list(file.get_slice(key).get_shape())

    def read(self, name: str) -> Array:
        file, key = self._find(name)
        array: Array = file.get_tensor(key)
        return array

    def _find(self, name: str) -> tuple[Any, str]:
        if name not in self:
            raise invalid(f"{self.name} has no weight {name!r}", "TENSOR_NOT_FOUND")
        return self._tensors[name]

    @functools.cached_property
    def _tensors(self) -> dict[str, tuple[Any, str]]:
        shards = sorted(set(self.read_json(_INDEX).get("weight_map", {}).values())) or [_WEIGHTS]
        self.folder = self._fetch(shards, self.progress)
        tensors = {}
        for shard in shards:
            try:
                file = safetensors.safe_open(self._path(shard), framework="numpy")
            except safetensors.SafetensorError as error:
                raise invalid(f"{self.folder / shard} is damaged: {error}") from None
            tensors.update({_plain_name(key): (file, key) for key in file.keys()})  # noqa: SIM118
        return tensors

    def _path(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise self._unavailable(f"{self.name} has no {name}")
        return self.folder / name

    def _fetch(self, patterns: list[str], progress: bool) -> Path:
        if self._is_local:
            return Path(self.name)
        import huggingface_hub

        try:
            folder = huggingface_hub.snapshot_download(
                self.name, allow_patterns=patterns, tqdm_class=None if progress else _NoBar
            )
        # The hub's client lets its HTTP library's errors through, and they share no other base.
        except Exception as error:
            message = f"{self.name} is no folder, and could not be downloaded: {error}"
            raise self._unavailable(message) from error
        return Path(folder)

    def _unavailable(self, message: str) -> Error:
        return _error(grpc.StatusCode.NOT_FOUND, "MODEL_UNAVAILABLE", "", message)
