"""A graph whose inputs include a checkpoint's weights."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import tqdm

import kernelwire as kw
from kernelwire._error import invalid
from kernelwire._tensors.dtypes import Array, DType, DTypeLike, as_dtype, size_bytes
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.config import Config
from kernelwire.models.errors import require
from kernelwire.models.quantization import FORMATS, Quantization, QuantizedFormat

# From the names in config.json to pointwise modes.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "swish",
    "swish": "swish",
}


def activation_mode(config: Config, setting: str, default: str) -> str:
    return _ACTIVATIONS[config.choice(setting, _ACTIVATIONS, default)]


def head_size(config: Config, width_setting: str, heads_setting: str) -> int:
    """For a model whose heads share its width out among them."""
    size, remainder = divmod(config.integer(width_setting), config.integer(heads_setting))
    if remainder:
        raise config.mistake(heads_setting, f"a divisor of {width_setting}")
    return size


@dataclasses.dataclass
class Weights:
    """A model's resident tensors, which its graphs share."""

    client: kw.Client
    checkpoint: Checkpoint
    dtype: DType
    quantized_format: QuantizedFormat | None = None  # Of the layers' matrices.
    resident: dict[str, kw.ResidentTensor] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        client: kw.Client,
        checkpoint: Checkpoint,
        dtype: DTypeLike,
        quantize: Quantization | None = None,
    ) -> Weights:
        """The default type is float32 on a CPU, and 16 bits on a GPU."""
        if dtype is None and client.server_info().device.kind == "cpu":
            dtype = "float32"
        elif dtype is None:
            stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
            dtype = "bfloat16" if stored == "bfloat16" else "float16"
        require("dtype", as_dtype(dtype).name, ["float16", "bfloat16", "float32", "float64"])
        require("quantize", quantize, [None, *FORMATS])
        return cls(client, checkpoint, as_dtype(dtype), FORMATS[quantize] if quantize else None)

    def release(self) -> None:
        while self.resident:
            self.resident.popitem()[1].release()


class Network(kw.Graph):
    """Declares each weight where the formula uses it. `bind` then uploads them."""

    # Patterns of the tensors that a checkpoint may hold and that have no bearing on the result.
    HARMLESS_TENSORS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights.dtype, name=weights.checkpoint.name)
        self.checkpoint, self.config = weights.checkpoint, weights.checkpoint.config
        self._weights = weights
        # A tensor without a loader starts as zeros.
        self._declared: dict[str, tuple[kw.Tensor, Callable[[], Array] | None]] = {}

    def weight(self, name: str, shape: Sequence[int | None]) -> kw.Tensor:
        """A weight of the checkpoint, which must have this shape. None stands for any size."""
        return self._stack([name], self.checkpoint.tensors.claim(name, shape))

    def table(self, name: str, values: Array) -> kw.Tensor:
        return self._declare(name, values.shape, values.dtype, lambda: values)

    def state(self, name: str, shape: Sequence[int]) -> kw.Tensor:
        return self._declare(name, shape, self.dtype, None)

    def look_up(self, layer: str, indices: kw.Tensor, shape: Sequence[int]) -> kw.Tensor:
        """PyTorch's Embedding."""
        return self.gather(self.weight(f"{layer}.weight", shape), indices, name=layer)

    def linear(
        self,
        x: kw.Tensor,
        *layers: str,
        outputs: Sequence[int] | None = None,
        bias: bool = True,
        transposed: bool = False,
        may_quantize: bool = True,
    ) -> kw.Tensor:
        """PyTorch's Linear. Several layers run as one, with their results side by side.

        `outputs` is the width of each layer's result. Without it, all have that of the first.
        The fastest kernels read weights as [out, in]. Those that the checkpoint holds `transposed`
        are turned as they upload.
        """
        tensors, inputs = self.checkpoint.tensors, _width(x)
        names = [f"{layer}.weight" for layer in layers]

        def claim(name: str, size: int | None) -> int:
            if transposed:
                return tensors.claim(name, [inputs, size])[1]
            return tensors.claim(name, [size, inputs])[0]

        sizes = outputs or [claim(names[0], None)] * len(names)
        name, shape = "+".join(names), [sum(map(claim, names, sizes)), inputs]

        def read() -> Array:
            stacked = self._read(names)
            return np.ascontiguousarray(stacked.T) if transposed else stacked

        target = self._weights.quantized_format
        if target is None or not may_quantize:
            w, scale = self._declare(name, shape, self.dtype, read), None
        else:
            scales = functools.cache(lambda: target.scales(read()))
            w = self._declare(name, shape, target.dtype, lambda: target.values(read(), scales()))
            scale = self._declare(
                f"{name}.scale",
                [shape[0], target.groups(inputs)],
                target.scale_dtype(self.dtype),
                scales,
            ).T
        y = self.matmul(x, w.T, b_scale=scale, name=layers[0])
        if not bias:
            return y
        biases = [f"{layer}.bias" for layer in layers]
        for each, size in zip(biases, sizes, strict=True):
            tensors.claim(each, [size])
        return y + self._stack(biases, shape[:1])

    def norm(self, x: kw.Tensor, layer: str, epsilon: float) -> kw.Tensor:
        """PyTorch's LayerNorm."""
        scale, bias = (self.weight(f"{layer}.{part}", [_width(x)]) for part in ("weight", "bias"))
        return self.layer_norm(x, scale, bias, epsilon=epsilon, name=layer)

    def bind(self) -> kw.BoundPlan:
        """Compiles the graph, uploads the weights that are not yet resident, and binds them all."""
        self.checkpoint.tensors.require_all_claimed(self.HARMLESS_TENSORS)
        client, resident = self._weights.client, self._weights.resident
        plan = client.compile(self)
        missing = {name: entry for name, entry in self._declared.items() if name not in resident}
        total_bytes = sum(_size_bytes(tensor) for tensor, load in missing.values() if load)
        hidden = not (self.checkpoint.progress and total_bytes)
        with tqdm.tqdm(
            desc="Uploading", total=total_bytes, unit="B", unit_scale=True, disable=hidden
        ) as bar:
            for name, (tensor, load) in missing.items():
                if load is None:
                    resident[name] = client.allocate(tensor.descriptor.dims, tensor.dtype)
                else:
                    resident[name] = client.upload(load())
                    bar.update(_size_bytes(tensor))
        return plan.bind({name: resident[name] for name in self._declared})

    def _stack(self, names: Sequence[str], shape: Sequence[int]) -> kw.Tensor:
        return self._declare("+".join(names), shape, self.dtype, lambda: self._read(names))

    def _read(self, names: Sequence[str]) -> Array:
        """Stacks weights along their first dimension."""
        return np.concatenate([self._convert(name) for name in names])

    def _convert(self, name: str) -> Array:
        stored = self.checkpoint.read(name)
        with np.errstate(over="ignore"):
            weight = stored.astype(self.dtype, copy=False)
        # Only float16 has a range that trained weights exceed.
        if self.dtype == np.float16 and np.isfinite(stored[np.isinf(weight)]).any():
            problem = f"{name} has a value too large for float16"
            raise invalid(f'{self.checkpoint.name}: {problem}; pass dtype="bfloat16"')
        return weight

    def _declare(
        self, name: str, shape: Sequence[int], dtype: Any, load: Callable[[], Array] | None
    ) -> kw.Tensor:
        if name not in self._declared:
            self._declared[name] = self.input(name, shape, dtype), load
        return self._declared[name][0]


def _width(x: kw.Tensor) -> int:
    width = x.shape[-1]
    assert isinstance(width, int)
    return width


def _size_bytes(tensor: kw.Tensor) -> int:
    return size_bytes(tensor.dtype, math.prod(tensor.descriptor.dims))
