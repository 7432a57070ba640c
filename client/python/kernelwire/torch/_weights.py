"""Notices when a module is no longer the one that was compiled."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch

from kernelwire._tensors import dtypes

# A write through `.data` or NumPy leaves no mark on a tensor. Reading all weights would take longer
# than the call, so about this many elements of each are compared.
SAMPLES = 32


class WeightWatch:
    def __init__(self, root: torch.nn.Module, constants: Iterable[tuple[str, object]] = ()) -> None:
        """`constants` are what else the trace read, such as global tensors, with their names."""
        self._modules = list(root.modules())
        self._modes = [module.training for module in self._modules]
        # Each weight and submodule, as the table that holds it, its key there and its full name.
        self._slots: list[tuple[Any, Any, str]] = []
        # The tables in which a new entry is a change too, and their names.
        self._tables: list[Any] = []
        self._table_names: list[str] = []
        for prefix, module in root.named_modules():
            for table in (module._parameters, module._buffers, module._modules):
                self._add_table(table, prefix)
            for key, value in vars(module).items():
                if key not in ("_parameters", "_buffers") and _holds_tensors(value):
                    self._add_slot(vars(module), key, prefix)
        self._lengths = list(map(len, self._tables))
        self._members = [table[key] for table, key, _ in self._slots]
        named = zip((name for _, _, name in self._slots), self._members, strict=True)
        tensors: dict[int, _Watched] = {}
        for name, member in (*named, *constants):
            if isinstance(member, torch.Tensor) and id(member) not in tensors:
                tensors[id(member)] = _Watched(name, member)
        self._tensors = list(tensors.values())

    def _add_table(self, table: Any, name: str) -> None:
        self._tables.append(table)
        self._table_names.append(name or "the set of weights and submodules")
        for key in table if isinstance(table, dict) else range(len(table)):
            self._add_slot(table, key, name)

    def _add_slot(self, table: Any, key: Any, prefix: str) -> None:
        name = f"{prefix}.{key}".lstrip(".")
        self._slots.append((table, key, name))
        member = table[key]
        is_table = isinstance(member, (dict, list, tuple)) and _holds_tensors(member)
        if is_table and not any(member is each for each in self._tables):
            self._add_table(member, name)

    def first_change(self) -> str | None:
        if list(map(operator.attrgetter("training"), self._modules)) != self._modes:
            return "the training mode"
        try:
            for (table, key, name), member in zip(self._slots, self._members, strict=True):
                if table[key] is not member:
                    return name
        except LookupError:
            return name
        if (lengths := list(map(len, self._tables))) != self._lengths:
            return self._table_names[list(map(operator.eq, lengths, self._lengths)).index(False)]
        return next((each.name for each in self._tensors if each.state() != each.first), None)

    def first_trainable(self) -> torch.Tensor | None:
        return next((each.tensor for each in self._tensors if each.tensor.requires_grad), None)


def _holds_tensors(value: object, depth: int = 4) -> bool:
    """The depth ends the search in a container that holds itself."""
    if depth and isinstance(value, (dict, list, tuple)):
        members = value.values() if isinstance(value, dict) else value
        return any(_holds_tensors(member, depth - 1) for member in members)
    return isinstance(value, torch.Tensor)


class _Watched:
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.tensor = name, tensor
        self._has_version = not tensor.is_inference()
        elements = dtypes.as_array(tensor).ravel("K")
        # An odd step meets different columns.
        self._samples = elements[:: elements.size // SAMPLES | 1]
        self.first = self.state()

    def state(self) -> tuple[object, ...]:
        version = self.tensor._version if self._has_version else 0
        return version, self.tensor.data_ptr(), self.tensor.stride(), self._samples.tobytes()
