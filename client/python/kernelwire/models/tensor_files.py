"""The tensors in a checkpoint's safetensors files, and the account of which have been used."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from kernelwire._error import invalid
from kernelwire._tensors.dtypes import Array
from kernelwire.models.errors import require, unsupported

# A weight of any other type is quantized, and means nothing without its scales.
_WEIGHT_TYPES = ["F16", "BF16", "F32", "F64"]
_MAX_NAMES_SHOWN = 4


class _Stored(NamedTuple):
    path: Path
    file: Any
    key: str


class TensorFiles:
    """Tensors go by their names without a prefix such as "model." or "bert." in front."""

    def __init__(self, model_name: str, paths: Iterable[Path]) -> None:
        self._model_name = model_name
        self._stored: dict[str, _Stored] = {}
        self._claimed: set[str] = set()
        self._ties: dict[tuple[str, str], tuple[str, str]] = {}
        for path in paths:
            try:
                # A mapped file that is cut short meanwhile would end the process with SIGBUS.
                file = safetensors.safe_open(path, framework="numpy", backend="pread")
            except (safetensors.SafetensorError, OSError) as error:
                raise invalid(f"{path} cannot be read as safetensors: {error}") from None
            for key in file.keys():  # noqa: SIM118
                name = _plain_name(key)
                if first := self._stored.get(name):
                    places = f"as {first.key} in {first.path.name} and as {key} in {path.name}"
                    raise invalid(f"{model_name} holds one weight twice: {places}")
                self._stored[name] = _Stored(path, file, key)

    def names(self) -> list[str]:
        return list(self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def claim(self, name: str, shape: Collection[int | None]) -> list[int]:
        """Marks a weight as used, and gives its shape. None in `shape` stands for any size."""
        path, file, key = self._find(name)
        header = file.get_slice(key)
        require(f"the type of {key}", header.get_dtype(), _WEIGHT_TYPES, str(path))
        found = list(header.get_shape())
        pairs = zip(shape, found, strict=False)
        if len(found) != len(shape) or any(want not in (None, size) for want, size in pairs):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise invalid(f"{path}: {key} is {found}; config.json calls for [{expected}]")
        self._claimed.add(name)
        return found

    def read(self, name: str) -> Array:
        path, file, key = self._find(name)
        try:
            array: Array = file.get_tensor(key)
        except (safetensors.SafetensorError, OSError) as error:
            raise invalid(f"{path} cannot be read, or has changed meanwhile: {error}") from None
        return array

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
            is_one = len(names) == 1 or np.array_equal(self.read(names[0]), self.read(names[1]))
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

    def _find(self, name: str) -> _Stored:
        if name not in self:
            raise invalid(f"{self._model_name} has no weight {name!r}", "TENSOR_NOT_FOUND")
        return self._stored[name]


def _plain_name(key: str) -> str:
    """Drops the prefix that a model with a head adds, and renames old LayerNorm parameters."""
    name = re.sub(r"^((model|transformer|bert|roberta|distilbert|mpnet)\.)+", "", key)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
