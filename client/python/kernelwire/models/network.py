"""A graph whose inputs include a checkpoint's weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tqdm

import kernelwire as kw
from kernelwire import proto
from kernelwire._execution.graph_io import IoTensor
from kernelwire._rpc.blocking import block
from kernelwire._saving import saved_model
from kernelwire._saving.saved_model import BatchOptions, Folder, LazyWeight
from kernelwire._tensors.dtypes import Array, DTypeLike, as_dtype
from kernelwire.models.config import Config
from kernelwire.models.formats import unused_scales
from kernelwire.models.formats.stored_layer import StoredLayer
from kernelwire.models.matrix import Matrix, join
from kernelwire.models.weights import Weights, total_bytes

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


class Network(kw.Graph):
    """Declares each weight where the formula uses it. `bind` or `save` then reads them."""

    # Patterns of the tensors that a checkpoint may hold and that have no bearing on the result.
    HARMLESS_TENSORS: tuple[str, ...] = ()

    def __init__(self, weights: Weights, **graph_options: Any) -> None:
        super().__init__(weights.dtype, name=weights.checkpoint.name, **graph_options)
        self.checkpoint, self.config = weights.checkpoint, weights.checkpoint.config
        self._weights = weights
        self._declared: dict[str, tuple[kw.Tensor, LazyWeight]] = {}
        self._cache_bytes = 0  # Of a KV cache whose size the caller has set.

    def weight(self, name: str, shape: Sequence[int | None], dtype: DTypeLike = None) -> kw.Tensor:
        """A weight of the checkpoint, which must have this shape. None stands for any size."""
        return self.declare(name, self.stored(name, shape, dtype))

    def stored(self, name: str, shape: Sequence[int | None], dtype: DTypeLike = None) -> LazyWeight:
        """Like `weight`, for one that is to be changed or joined before it is declared."""
        tensors, dtype = self.checkpoint.tensors, self.dtype if dtype is None else as_dtype(dtype)
        found = tuple(tensors.claim(name, shape))
        return LazyWeight(found, dtype, lambda: tensors.read(name, dtype))

    def table(self, name: str, values: Array) -> kw.Tensor:
        return self.declare(name, LazyWeight(values.shape, values.dtype, lambda: values))

    def declare(self, name: str, weight: LazyWeight) -> kw.Tensor:
        """The input that takes a weight. A name that has one keeps it."""
        if name not in self._declared:
            self._declared[name] = self.input(name, weight.shape, weight.dtype), weight
        return self._declared[name][0]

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
        dtype: DTypeLike = None,
    ) -> kw.Tensor:
        """PyTorch's Linear. Several layers run as one, with their results side by side.

        `outputs` is the width of each layer's result. Without it, all have that of the first.
        The fastest kernels read weights as [out, in]. Those that the checkpoint holds `transposed`
        are turned as they upload.
        """

        def matrix(layer: str, size: int | None) -> Matrix:
            layout = {"has_bias": bias, "transposed": transposed}
            return self.matrix(layer, size, _width(x), may_quantize, **layout)

        sizes = outputs or [matrix(layers[0], None).outputs] * len(layers)
        matrices = list(map(matrix, layers, sizes))
        if self.can_join(matrices):
            y = self._multiply(x, Matrix.join(matrices), layers[0], dtype)
        else:
            products = zip(matrices, layers, strict=True)
            y = self.concatenate([self._multiply(x, *each, dtype) for each in products], -1)
        if not bias:
            return y
        names = [f"{layer}.bias" for layer in layers]
        biases = [self.stored(n, [size], dtype) for n, size in zip(names, sizes, strict=True)]
        return y + self.declare("+".join(names), join(biases))

    def matrix(
        self, name: str, outputs: int | None, inputs: int, may_quantize: bool = True, **layout: Any
    ) -> Matrix:
        """A linear layer's weights, in any format. `layout` has further fields of `StoredLayer`."""
        layer = StoredLayer(self.checkpoint.tensors, name, outputs, inputs, self.dtype, **layout)
        return self._weights.matrix(layer, may_quantize)

    def can_join(self, matrices: Sequence[Matrix]) -> bool:
        first = matrices[0]
        if any(matrix.kind != first.kind for matrix in matrices):
            return False
        orders = [matrix.order_name for matrix in matrices]
        return first.order is None or self.checkpoint.tensors.are_equal(orders)

    def operands(self, matrix: Matrix) -> tuple[kw.Tensor, dict[str, Any]]:
        """A product's b, and its arguments for the scales and zero points."""
        b = self.declare(matrix.name, matrix.values).T
        parts = {"scale": matrix.scales, "zero_point": matrix.zero_points}
        return b, {
            f"b_{role}": self.declare(f"{matrix.name}.{role}", part).T
            for role, part in parts.items()
            if part
        }

    def norm(self, x: kw.Tensor, layer: str, epsilon: float) -> kw.Tensor:
        """PyTorch's LayerNorm."""
        scale, bias = (self.weight(f"{layer}.{part}", [_width(x)]) for part in ("weight", "bias"))
        return self.layer_norm(x, scale, bias, epsilon=epsilon, name=layer)

    def bind(self) -> kw.BoundPlan:
        """Compiles the graph, and binds its weights."""
        with self._weights.released_on_failure():
            return self.compile().bind(self.upload())

    def lazy_weights(self) -> dict[str, LazyWeight]:
        """By the name of their input. Refuses a checkpoint that has tensors left over."""
        harmless = [*self.HARMLESS_TENSORS, *unused_scales(self.config)]
        self.checkpoint.tensors.require_all_claimed(harmless)
        return {name: weight for name, (_, weight) in self._declared.items()}

    def check(self) -> None:
        """Refuses a checkpoint with tensors left over, or one that the server has no room for."""
        weights = self.lazy_weights()
        if client := self._weights.client:
            self._weights.require_room(weights, client.server_info(), self._cache_bytes)

    def compile(self) -> kw.Plan:
        """Comes before `upload`, so that a refused model costs no upload."""
        self.check()
        return self._weights.require_client().compile(self)

    def upload(self) -> dict[str, kw.ResidentTensor]:
        """The graph's weights by name. It uploads those that are not yet resident."""
        missing = self._weights.missing(self.lazy_weights())
        with (
            self._weights.released_on_failure(),
            self.progress("Uploading", missing.values()) as bar,
        ):
            for name, weight in missing.items():
                self._weights.upload(name, weight, bar.update)
        return {name: self._weights.resident[name] for name in self._declared}

    def save(
        self,
        folder: Folder,
        *,
        files: Mapping[str, bytes] | None = None,
        generation: proto.Generation | None = None,
        **batching: Unpack[BatchOptions],
    ) -> None:
        """Writes a saved model from the checkpoint, one weight at a time. It asks no server."""
        with self.progress("Saving", self.lazy_weights().values()) as bar:
            weights = {
                IoTensor(tensor.descriptor): _counted(weight, bar)
                for tensor, weight in self._declared.values()
            }
            block(saved_model.save(folder, self.proto, weights, batching, files, generation))

    def progress(self, activity: str, weights: Iterable[LazyWeight]) -> Any:
        """A bar that counts their bytes."""
        total = total_bytes(weights)
        hidden = not (self.checkpoint.progress and total)
        return tqdm.tqdm(desc=activity, total=total, unit="B", unit_scale=True, disable=hidden)

    def _multiply(self, x: kw.Tensor, matrix: Matrix, name: str, dtype: DTypeLike) -> kw.Tensor:
        if matrix.order:
            x = self.gather(x, self.declare(f"{matrix.name}.order", matrix.order), x.ndim - 1)
        b, scales = self.operands(matrix)
        if self._weights.fp8_activations and (size := matrix.fp8_input_block) is not None:
            x, scales["a_scale"] = self.quantize_dynamic(x, block_size=size)
        return self.matmul(x, b, name=name, dtype=dtype, **scales)


def _width(x: kw.Tensor) -> int:
    width = x.shape[-1]
    assert isinstance(width, int)
    return width


def _counted(weight: LazyWeight, bar: Any) -> LazyWeight:
    """Moves the bar as it is loaded."""

    def load() -> Array:
        array = weight.load()
        bar.update(total_bytes([weight]))
        return array

    return LazyWeight(weight.shape, weight.dtype, load, [_counted(p, bar) for p in weight.parts])
