"""The tensors in a checkpoint's safetensors files, and the account of which have been used."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from kernelwire._error import invalid
from kernelwire._saving.saved_model import SAFETENSORS_TYPES
from kernelwire._tensors.dtypes import Array, DType
from kernelwire.models.errors import require, unavailable, unsupported

# A weight of any other type is quantized, and means nothing without its scales.
FLOAT_TYPES = ("F16", "BF16", "F32", "F64")
_TYPES = {name: dtype for dtype, name in SAFETENSORS_TYPES.items()}
_MAX_NAMES_SHOWN = 4


class _Stored(NamedTuple):
    path: Path
    key: str
    type: str
    shape: list[int]
    offset_bytes: int


class TensorFiles:
    """Tensors go by their names without a prefix such as "model." or "bert." in front."""

    def __init__(self, model_name: str, paths: Iterable[Path]) -> None:
        self._model_name = model_name
        self._stored: dict[str, _Stored] = {}
        self._claimed: set[str] = set()
        self._ties: dict[tuple[str, str], tuple[str, str]] = {}
        self._versions: dict[Path, object] = {}
        for path in paths:
            self._open(path)

    def names(self) -> list[str]:
        return list(self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def has_module(self, name: str) -> bool:
        prefix = f"{name}."
        return any(each.startswith(prefix) for each in self._stored)

    def key(self, name: str) -> str:
        """Its name in the file."""
        return self._find(name).key

    def shape(self, name: str) -> list[int]:
        return self._find(name).shape

    def claim(
        self, name: str, shape: Collection[int | None], types: Collection[str] = FLOAT_TYPES
    ) -> list[int]:
        """Marks a weight as used, and gives its shape. None in `shape` stands for any size."""
        path, key, stored_type, found, _ = self._find(name)
        require(f"the type of {key}", stored_type, types, str(path))
        pairs = zip(shape, found, strict=False)
        if len(found) != len(shape) or any(want not in (None, size) for want, size in pairs):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise invalid(f"{path}: {key} is {found}; config.json calls for [{expected}]")
        self._claimed.add(name)
        return found

    def read(self, name: str, dtype: DType | None = None, index: int | None = None) -> Array:
        """The tensor, or one `index` of its first dimension, as stored or rounded to `dtype`."""
        path, key, stored_type, shape, offset_bytes = self._find(name)
        require(f"the type of {key}", stored_type, _TYPES, str(path))
        stored = np.empty(shape if index is None else shape[1:], _TYPES[stored_type])
        try:
            # A mapped file that is cut short meanwhile would end the process with SIGBUS.
            with path.open("rb") as file:
                file.seek(offset_bytes + (index or 0) * stored.nbytes)
                read_bytes = file.readinto(stored.reshape(-1).view(np.uint8).data)
            is_intact = read_bytes == stored.nbytes and _version(path) == self._versions[path]
        except OSError as error:
            raise invalid(f"{path} cannot be read: {error}") from None
        if not is_intact:
            raise invalid(f"{path} has changed since it was opened")
        return stored if dtype is None else self._round(name, stored, dtype)

    def are_equal(self, names: Collection[str]) -> bool:
        first, *others = names
        return all(np.array_equal(self.read(first), self.read(other)) for other in others)

    def tie(self, first: str, second: str, shape: Collection[int]) -> tuple[str, str]:
        """The layers to read the weights of two tied layers from.

        Either stands in for the other if that is absent. As in transformers, two that are stored
        with different values stay apart.
        """
        if (first, second) not in self._ties:
            stored = [layer for layer in (first, second) if f"{layer}.weight" in self] or [first]
            names = [f"{layer}.weight" for layer in stored]
            for name in names:
                self.claim(name, shape)
            is_one = self.are_equal(names)
            self._ties[first, second] = (stored[0], stored[0]) if is_one else (first, second)
        return self._ties[first, second]

    def require_all_claimed(self, harmless: Collection[str]) -> None:
        """Refuses a tensor that is unused and matches none of the `harmless` patterns."""
        left = [
            stored.key
            for name, stored in self._stored.items()
            if name not in self._claimed and not any(re.fullmatch(p, name) for p in harmless)
        ]
        if left:
            shown, hidden = ", ".join(left[:_MAX_NAMES_SHOWN]), len(left) - _MAX_NAMES_SHOWN
            shown += f" and {hidden} more" if hidden > 0 else ""
            raise unsupported(
                left[0],
                f"{self._model_name} holds tensors that kernelwire.models would leave out: {shown}."
                " They may be a task's head, an adapter, scales, or layers that config.json omits",
            )

    def _open(self, path: Path) -> None:
        try:
            self._versions[path] = _version(path)
            # The library checks the file, but cannot give NumPy a tensor of FP8.
            safetensors.safe_open(path, framework="numpy", backend="pread")
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                header.pop("__metadata__", None)
                self._add(path, header, file.tell())
        except (safetensors.SafetensorError, OSError) as error:
            raise invalid(f"{path} cannot be read as safetensors: {error}") from None

    def _add(self, path: Path, header: Mapping[str, Any], start_bytes: int) -> None:
        for key, entry in sorted(header.items()):
            name = _plain_name(key)
            if first := self._stored.get(name):
                places = f"as {first.key} in {first.path.name} and as {key} in {path.name}"
                raise invalid(f"{self._model_name} holds one weight twice: {places}")
            offset_bytes = start_bytes + entry["data_offsets"][0]
            self._stored[name] = _Stored(path, key, entry["dtype"], entry["shape"], offset_bytes)

    def _find(self, name: str) -> _Stored:
        if name not in self:
            raise invalid(f"{self._model_name} has no weight {name!r}", "TENSOR_NOT_FOUND")
        return self._stored[name]

    def _round(self, name: str, stored: Array, dtype: DType) -> Array:
        with np.errstate(over="ignore"):
            weight = stored.astype(dtype, copy=False)
        # Only float16 has a range that trained weights exceed.
        if dtype == np.float16 and np.isfinite(stored[np.isinf(weight)]).any():
            problem = f"{name} has a value too large for float16"
            raise invalid(f'{self._model_name}: {problem}; pass dtype="bfloat16"')
        return weight


class HubTensors(TensorFiles):
    """The names, types and shapes in files that are still on the hub. It cannot read them."""

    def __init__(self, repository: str, revision: str) -> None:
        import huggingface_hub

        super().__init__(repository, [])
        try:
            metadata = huggingface_hub.get_safetensors_metadata(repository, revision=revision)
        # The hub's client lets its HTTP library's errors through, and they share no other base.
        except Exception as error:
            message = f"the headers of {repository}'s weights could not be downloaded: {error}"
            raise unavailable(message) from error
        for file, header in metadata.files_metadata.items():
            entries = {key: vars(tensor) for key, tensor in header.tensors.items()}
            self._add(Path(repository, file), entries, 0)

    def are_equal(self, _names: Collection[str]) -> bool:
        """Takes them to be, which gives the model its least size."""
        return True


def _version(path: Path) -> object:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _plain_name(key: str) -> str:
    """Drops the prefix that a model with a head adds, and renames old LayerNorm parameters."""
    name = re.sub(
        r"^((model|language_model|transformer|bert|roberta|distilbert|mpnet)\.)+", "", key
    )
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
