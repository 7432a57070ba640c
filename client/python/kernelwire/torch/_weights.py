"""Notices when a module is no longer the one that was compiled."""

from __future__ import annotations

import itertools
import operator
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from kernelwire._tensors.dtypes import as_array

# A write through `.data` or NumPy leaves no mark on a tensor, and reading all weights would take
# longer than the call. So a call compares a few bytes of each tensor, and the next stretch of all.
SAMPLES = 64
STRETCH_BYTES = 256 << 10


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
            is_dense = isinstance(member, torch.Tensor) and member.layout == torch.strided
            if is_dense and id(member) not in tensors:
                tensors[id(member)] = _Watched(name, member)
        self._tensors = list(tensors.values())
        self._stretches = _stretches(self._tensors)
        self._turn = 0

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

    def first_change(self, *, reads_all: bool = False) -> str | None:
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
        for each in self._tensors:
            if each.has_changed():
                return each.name
        turn = self._turn
        for block in itertools.chain(*self._stretches) if reads_all else self._stretches[turn]:
            if zlib.crc32(block.data) != block.checksum:
                return block.name
        self._turn = (turn + 1) % len(self._stretches)
        return None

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
        self.bytes = as_array(_memory_of(tensor))
        # An odd step meets different columns, and each byte of an element.
        self._samples = self.bytes[:: self.bytes.size // SAMPLES | 1]
        self._first_marks, self._first_samples = self._marks(), self._samples.tobytes()

    def has_changed(self) -> bool:
        # The marks come first: once a tensor has moved, its old memory may be gone.
        return self._marks() != self._first_marks or self._samples.tobytes() != self._first_samples

    def _marks(self) -> tuple[object, ...]:
        version = self.tensor._version if self._has_version else 0
        return version, self.tensor.data_ptr(), self.tensor.stride()


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes from its first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    width = tensor.element_size()
    return view.set_(tensor.untyped_storage(), tensor.storage_offset() * width, [count * width])


class _Block(NamedTuple):
    name: str  # Of its tensor.
    data: memoryview
    checksum: int


def _stretches(tensors: Iterable[_Watched]) -> list[list[_Block]]:
    """All their bytes, in at least one stretch."""
    stretches: list[list[_Block]] = [[]]
    room = STRETCH_BYTES
    for each in tensors:
        rest = each.bytes.data
        while rest:
            if not room:
                stretches.append([])
                room = STRETCH_BYTES
            data, rest = rest[:room], rest[room:]
            stretches[-1].append(_Block(each.name, data, zlib.crc32(data)))
            room -= len(data)
    return stretches
