"""A graph whose inputs include a checkpoint's weights."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tqdm

import kernelwire as kw
from kernelwire import proto
from kernelwire._error import invalid
from kernelwire._execution.graph_io import IoTensor
from kernelwire._rpc.blocking import block
from kernelwire._saving import saved_model
from kernelwire._saving.saved_model import BatchOptions, Folder, LazyWeight
from kernelwire._tensors.dtypes import Array, DType, DTypeLike, as_dtype, size_bytes
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.config import Config
from kernelwire.models.errors import require
from kernelwire.models.quantization import FORMATS, Quantization, QuantizedFormat

if TYPE_CHECKING:
    from typing_extensions import Unpack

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
    """A model's resident tensors, which its graphs share. Without a client, it has none."""

    client: kw.Client | None
    checkpoint: Checkpoint
    dtype: DType
    quantized_format: QuantizedFormat | None = None  # Of the layers' matrices.
    resident: dict[str, kw.ResidentTensor] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        client: kw.Client | None,
        checkpoint: Checkpoint,
        dtype: DTypeLike,
        quantize: Quantization | None = None,
    ) -> Weights:
        """The default type is float32 on a CPU, and otherwise 16 bits."""
        if dtype is None and client is not None and client.server_info().device.kind == "cpu":
            dtype = "float32"
        elif dtype is None:
            stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
            dtype = "bfloat16" if stored == "bfloat16" else "float16"
        require("dtype", as_dtype(dtype).name, ["float16", "bfloat16", "float32", "float64"])
        require("quantize", quantize, [None, *FORMATS])
        return cls(client, checkpoint, as_dtype(dtype), FORMATS[quantize] if quantize else None)

    def require_client(self) -> kw.Client:
        if self.client is None:
            raise invalid(
                f"{self.checkpoint.name} was loaded without a client; it can only be saved"
            )
        return self.client

    def release(self) -> None:
        while self.resident:
            self.resident.popitem()[1].release()


class Network(kw.Graph):
    """Declares each weight where the formula uses it. `bind` or `save` then reads them."""

    # Patterns of the tensors that a checkpoint may hold and that have no bearing on the result.
    HARMLESS_TENSORS: tuple[str, ...] = ()

    def __init__(self, weights: Weights, **graph_options: Any) -> None:
        super().__init__(weights.dtype, name=weights.checkpoint.name, **graph_options)
        self.checkpoint, self.config = weights.checkpoint, weights.checkpoint.config
        self._weights = weights
        self._declared: dict[str, tuple[kw.Tensor, LazyWeight]] = {}

    def weight(self, name: str, shape: Sequence[int | None]) -> kw.Tensor:
        """A weight of the checkpoint, which must have this shape. None stands for any size."""
        return self._stack([name], self.checkpoint.tensors.claim(name, shape))

    def table(self, name: str, values: Array) -> kw.Tensor:
        return self._declare(name, values.shape, values.dtype, lambda: values)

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
        """Compiles the graph, and binds its weights."""
        return self.compile().bind(self.upload())

    def compile(self) -> kw.Plan:
        """Comes before `upload`, so that a refused model costs no upload."""
        self.checkpoint.tensors.require_all_claimed(self.HARMLESS_TENSORS)
        return self._weights.require_client().compile(self)

    def upload(self) -> dict[str, kw.ResidentTensor]:
        """The graph's weights by name. It uploads those that are not yet resident."""
        client, resident = self._weights.require_client(), self._weights.resident
        missing = {name: w for name, (_, w) in self._declared.items() if name not in resident}
        with self._progress("Uploading", missing.values()) as bar:
            for name, weight in missing.items():
                resident[name] = client.upload(_load(weight, bar))
        return {name: resident[name] for name in self._declared}

    def save(
        self,
        folder: Folder,
        *,
        files: Mapping[str, bytes] | None = None,
        generation: proto.Generation | None = None,
        **batching: Unpack[BatchOptions],
    ) -> None:
        """Writes a saved model from the checkpoint, one weight at a time. It asks no server."""
        self.checkpoint.tensors.require_all_claimed(self.HARMLESS_TENSORS)
        with self._progress("Saving", (w for _, w in self._declared.values())) as bar:
            weights = {
                IoTensor(tensor.descriptor): LazyWeight(
                    weight.shape, weight.dtype, functools.partial(_load, weight, bar)
                )
                for tensor, weight in self._declared.values()
            }
            block(saved_model.save(folder, self.proto, weights, batching, files, generation))

    def _progress(self, activity: str, weights: Iterable[LazyWeight]) -> Any:
        total_bytes = sum(map(_size_bytes, weights))
        hidden = not (self.checkpoint.progress and total_bytes)
        return tqdm.tqdm(
            desc=activity, total=total_bytes, unit="B", unit_scale=True, disable=hidden
        )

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
        self, name: str, shape: Sequence[int], dtype: Any, load: Callable[[], Array]
    ) -> kw.Tensor:
        if name not in self._declared:
            tensor = self.input(name, shape, dtype)
            self._declared[name] = tensor, LazyWeight(tuple(shape), tensor.dtype, load)
        return self._declared[name][0]


def _width(x: kw.Tensor) -> int:
    width = x.shape[-1]
    assert isinstance(width, int)
    return width


def _size_bytes(weight: LazyWeight) -> int:
    return size_bytes(weight.dtype, math.prod(weight.shape))


def _load(weight: LazyWeight, bar: Any) -> Array:
    array = weight.load()
    bar.update(_size_bytes(weight))
    return array
