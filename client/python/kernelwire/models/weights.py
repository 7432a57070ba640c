"""A model's weights on the server: their type, whether they fit, and their upload."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping

import grpc

import kernelwire as kw
from kernelwire import proto
from kernelwire._error import invalid, refusal
from kernelwire._saving.saved_model import LazyWeight
from kernelwire._tensors.dtypes import DType, DTypeLike, as_dtype, size_bytes
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.errors import require
from kernelwire.models.formats import reader_of
from kernelwire.models.formats.stored_layer import Reader, StoredLayer
from kernelwire.models.matrix import Matrix, places
from kernelwire.models.quantization import FORMATS, Quantization, QuantizedFormat

# A larger weight that has parts, such as a layer's experts, goes up a part at a time.
_MAX_JOINED_BYTES = 32 << 20
# Their activations exceed float16's range.
_NEED_BFLOAT16 = ("gemma2", "gemma3", "gemma3_text")


@dataclasses.dataclass
class Weights:
    """A model's resident tensors, which its graphs share. Without a client, it has none."""

    client: kw.Client | None
    checkpoint: Checkpoint
    dtype: DType
    read_quantized: Reader | None = None  # For a checkpoint that comes quantized.
    quantized_format: QuantizedFormat | None = None  # What the matrices of another are rounded to.
    fp8_activations: bool = False  # Whether FP8 matrices get FP8 inputs.
    resident: dict[str, kw.ResidentTensor] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        client: kw.Client | None,
        checkpoint: Checkpoint,
        dtype: DTypeLike,
        quantize: Quantization | None = None,
        fp8_activations: bool = False,
    ) -> Weights:
        """The default type is float32 on a CPU, and otherwise 16 bits."""
        config = checkpoint.config
        if dtype is None and client is not None and client.server_info().device.kind == "cpu":
            dtype = "float32"
        elif dtype is None:
            stored = config.get("dtype") or config.get("torch_dtype")
            is_mxfp4 = config.section("quantization_config").get("quant_method") == "mxfp4"
            needs_range = is_mxfp4 or config.get("model_type") in _NEED_BFLOAT16
            dtype = "bfloat16" if stored == "bfloat16" or needs_range else "float16"
        require("dtype", as_dtype(dtype).name, ["float16", "bfloat16", "float32", "float64"])
        require("quantize", quantize, [None, *FORMATS])
        reader = reader_of(config)
        if reader and quantize:
            raise invalid(f"{checkpoint.name} is quantized already; leave out quantize=")
        target = FORMATS[quantize] if quantize else None
        return cls(client, checkpoint, as_dtype(dtype), reader, target, fp8_activations)

    def matrix(self, layer: StoredLayer, may_quantize: bool = True) -> Matrix:
        """A layer's weights as the server will hold them."""
        if self.read_quantized and (quantized := self.read_quantized(layer)):
            return quantized
        matrix = layer.unquantized()
        target = self.quantized_format
        return target.round(matrix) if target and may_quantize else matrix

    def require_client(self) -> kw.Client:
        if self.client is None:
            raise invalid(
                f"{self.checkpoint.name} was loaded without a client; it can only be saved"
            )
        return self.client

    def missing(self, weights: Mapping[str, LazyWeight]) -> dict[str, LazyWeight]:
        return {name: weight for name, weight in weights.items() if name not in self.resident}

    def require_room(
        self,
        weights: Mapping[str, LazyWeight],
        info: proto.GetServerInfoResponse,
        cache_bytes: int = 0,
    ) -> None:
        """Refuses a model that exceeds what the server's limits have left for this caller."""
        held = {
            "max_resident_bytes": info.memory.resident_bytes,
            "max_tenant_resident_bytes": info.memory.tenant_resident_bytes,
        }
        flag = min(held, key=lambda flag: info.limits[flag] - held[flag])
        needed, room = total_bytes(self.missing(weights).values()), info.limits[flag] - held[flag]
        if needed + cache_bytes > room:
            cache = f", its cache_tokens take {_readable(cache_bytes)}" if cache_bytes else ""
            message = (
                f"the weights of {self.checkpoint.name} take {_readable(needed)}{cache}, and the"
                f" server has room for {_readable(room)} of its --{flag},"
                f" {_readable(info.limits[flag])}"
            )
            raise refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, "OUT_OF_MEMORY", message)

    def upload(self, name: str, weight: LazyWeight, on_bytes: Callable[[int], object]) -> None:
        client = self.require_client()
        if not weight.parts or total_bytes([weight]) <= _MAX_JOINED_BYTES:
            self.resident[name] = client.upload(weight.load())
            on_bytes(total_bytes([weight]))
            return
        tensor = self.resident[name] = client.allocate(weight.shape, weight.dtype)
        for place, part in places(weight.parts):
            tensor.view(part.shape, offset=place.start).write(part.load())
            on_bytes(total_bytes([part]))

    def drop_with(self, model: object) -> None:
        """Its graphs refer to themselves, and would keep the tensors until a garbage collection."""
        weakref.finalize(model, self.resident.clear)

    def release(self) -> None:
        while self.resident:
            self.resident.popitem()[1].release()

    @contextlib.contextmanager
    def released_on_failure(self) -> Iterator[None]:
        """Leaves the room to the next attempt. The error's traceback would keep the weights."""
        try:
            yield
        except BaseException:
            with contextlib.suppress(kw.Error):
                self.release()
            raise


def total_bytes(weights: Iterable[LazyWeight]) -> int:
    return sum(size_bytes(weight.dtype, math.prod(weight.shape)) for weight in weights)


def _readable(count_bytes: int) -> str:
    return (
        f"{count_bytes / 2**30:.2f} GiB" if count_bytes >> 30 else f"{count_bytes / 2**20:.2f} MiB"
    )
