"""Notices when a module is no longer the one that was compiled."""

from __future__ import annotations

import operator

import torch

from kernelwire._tensors import dtypes

# A write through `.data` or NumPy leaves no mark on a tensor. Reading all weights would take longer
# than the call, so about this many elements of each are compared.
SAMPLES = 32


class WeightWatch:
    def __init__(self, root: torch.nn.Module) -> None:
        self._modules = list(root.modules())
        self._modes = [module.training for module in self._modules]
        # Each weight and submodule, as the table that holds it, its key there and its full name.
        self._slots = [
            (table, key, f"{prefix}.{key}".lstrip("."))
            for prefix, module in root.named_modules()
            for table in (module._parameters, module._buffers, module._modules, vars(module))
            for key, value in table.items()
            if table is not vars(module) or isinstance(value, torch.Tensor)
        ]
        self._members = [table[key] for table, key, _ in self._slots]
        self._tensors = [
            _Watched(name, member)
            for (_, _, name), member in zip(self._slots, self._members, strict=True)
            if isinstance(member, torch.Tensor)
        ]

    def first_change(self) -> str | None:
        if list(map(operator.attrgetter("training"), self._modules)) != self._modes:
            return "the training mode"
        for (table, key, name), member in zip(self._slots, self._members, strict=True):
            if table.get(key) is not member:
                return name
        return next((each.name for each in self._tensors if each.state() != each.first), None)

    def first_trainable(self) -> torch.Tensor | None:
        return next((each.tensor for each in self._tensors if each.tensor.requires_grad), None)


class _Watched:
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.tensor = name, tensor
        self._has_version = not tensor.is_inference()
        elements = dtypes.as_array(tensor).ravel("K")
        # An odd step meets different columns.
        self._samples = elements[:: elements.size // SAMPLES | 1]
        self.first = self.state()

    def state(self) -> tuple[int, int, bytes]:
        version = self.tensor._version if self._has_version else 0
        return version, self.tensor.data_ptr(), self._samples.tobytes()
