"""The functions of ONNX's backend interface."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import onnx

from kernelwire._client.client import Client
from kernelwire._error import Error, invalid
from kernelwire._tensors.resident import ResidentTensor
from kernelwire.onnx_backend._importer import import_model
from kernelwire.onnx_backend._inputs import by_name, fed_inputs
from kernelwire.onnx_backend._prepared import PreparedModel
from kernelwire.onnx_backend._source import Model, Source, load
from kernelwire.onnx_backend._table import LATEST_OPSET

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Options(TypedDict, total=False):
    # It defaults to a connection to KERNELWIRE_SERVER, or else to 127.0.0.1:50051.
    client: Client | None
    # The largest size of each symbolic dimension, by its name in the model.
    max_dims: Mapping[str, int] | None
    allow_tf32: bool  # Lets float32 matmuls round their inputs to TF32.


def supports_device(device: str) -> bool:
    """The server decides where a model runs, so ONNX's "CPU" and "CUDA" mean the same here."""
    return device.partition(":")[0] in ("CPU", "CUDA")


def is_compatible(model: Model, device: str = "CPU", **options: Unpack[Options]) -> bool:
    """Whether the model converts. It asks no server."""
    try:
        import_model(load(model), options.get("max_dims") or {}, False, {})
    except Error:
        return False
    return supports_device(device)


def prepare(model: Model, device: str = "CPU", **options: Unpack[Options]) -> PreparedModel:
    """Compiles a model as one graph, and uploads its weights. A path may have external data.

    Raises one `Error` with the code UNIMPLEMENTED, and a fault for each node that it cannot take.
    """
    return _prepare(load(model), device, {}, **options)


def run_model(
    model: Model, inputs: Any, device: str = "CPU", **options: Unpack[Options]
) -> tuple[Any, ...]:
    """Runs a model once. Unlike with `prepare`, shapes and axes may be among its inputs."""
    loaded = load(model)
    named = by_name(inputs, [each.name for each in fed_inputs(loaded.proto.graph)])
    samples = {name: a for name, a in named.items() if not isinstance(a, ResidentTensor)}
    with _prepare(loaded, device, samples, **options) as prepared:
        return prepared.run(named)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Sequence[object] | None = None,  # noqa: ARG001 (The outputs are inferred.)
    *,
    opset_version: int = LATEST_OPSET,
    **options: Unpack[Options],
) -> tuple[Any, ...]:
    """Runs one node, on an input for each distinct name that it reads."""
    named = by_name(inputs, list(dict.fromkeys(filter(None, node.input))))
    arrays = {n: a if isinstance(a, ResidentTensor) else np.asarray(a) for n, a in named.items()}
    declared = [
        onnx.helper.make_tensor_value_info(
            n, onnx.helper.np_dtype_to_tensor_dtype(a.dtype), a.shape
        )
        for n, a in arrays.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = onnx.helper.make_graph([node], node.op_type, declared, outputs)
    opsets = [onnx.helper.make_opsetid("", opset_version)]
    return run_model(onnx.helper.make_model(graph, opset_imports=opsets), arrays, device, **options)


def _prepare(
    model: Source,
    device: str,
    samples: Mapping[str, Any],
    *,
    client: Client | None = None,
    max_dims: Mapping[str, int] | None = None,
    allow_tf32: bool = False,
) -> PreparedModel:
    if not supports_device(device):
        raise invalid(f"device is {device!r}; expected 'CPU' or 'CUDA'")
    imported = import_model(model, max_dims or {}, allow_tf32, samples)
    if client is not None:
        return PreparedModel(imported, client, owns_client=False)
    client = Client(os.environ.get("KERNELWIRE_SERVER", "127.0.0.1:50051"))
    try:
        return PreparedModel(imported, client, owns_client=True)
    except Error:
        client.close()
        raise
