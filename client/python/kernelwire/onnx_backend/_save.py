"""Turns an ONNX model into a saved model, whose graph does what `PreparedModel` does in a call."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kernelwire import proto
from kernelwire._error import invalid
from kernelwire._execution.graph_io import IoTensor
from kernelwire._rpc.blocking import block
from kernelwire._saving import saved_model
from kernelwire._tensors.dim import Dim, bounds
from kernelwire._tensors.dtypes import INT64
from kernelwire.builder import Graph, Tensor
from kernelwire.onnx_backend._importer import Importer, import_model
from kernelwire.onnx_backend._sizes import substituted
from kernelwire.onnx_backend._source import Model, load

if TYPE_CHECKING:
    from typing_extensions import Unpack


def save(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    max_dims: Mapping[str, int] | None = None,
    allow_tf32: bool = False,
    **batching: Unpack[saved_model.BatchOptions],
) -> None:
    """Writes a folder for `kernelwire-server --model_dir`, like `Plan.save`. It asks no server."""
    imported = import_model(load(model), max_dims or {}, allow_tf32, {})
    target, graph = imported.target, imported.target.graph
    for dividend, divisor in target.quotients.definitions.values():
        raise invalid(
            f"the model has a size of ({dividend}) // {divisor}, which a server cannot work out "
            f"from a call; export it with a fixed {' and '.join(dividend.maxima)} to save it"
        )
    _name_outputs(imported)
    for size, scalar in target.size_scalars.items():
        _compute_size(graph, size, scalar)
    for margin in sorted(target.assumptions, key=str):
        _require_not_negative(graph, margin)
    tensors = {tensor.uid: tensor for tensor in graph.proto.tensors}
    weights = {IoTensor(tensors[uid]): array for uid, array in target.weights.items()}
    block(saved_model.save(folder, graph.proto, weights, batching))


def _name_outputs(imported: Importer) -> None:
    for name, value in [*imported.inputs.items(), *imported.outputs]:
        if 0 in value.shape:
            raise invalid(f"{name!r} is always empty, which no tensor of a saved model can be")
    for name, value in imported.outputs:
        if name in imported.inputs:
            raise invalid(f"{name!r} is both an input and an output; rename the output")
        if value.data is None:
            value.tensor.descriptor.name = name
        else:
            imported.target.graph.output(name, value.tensor, value.dtype)


def _compute_size(graph: Graph, size: Dim, scalar: Tensor) -> None:
    """Makes the graph produce what was a run-time scalar."""
    names: dict[str, Any] = {}
    for name, maximum in size.maxima.items():
        dim = Dim(name, maximum)
        names[name] = graph.iota(dim + 1, dtype=INT64)[dim:]
    value = substituted(size, names)
    scalar.descriptor.is_runtime_value, scalar.descriptor.is_virtual = False, True
    identity = {"mode": proto.POINTWISE_MODE_IDENTITY, "inputs": [value.uid], "output": scalar.uid}
    graph.proto.nodes.add(pointwise=identity, compute_data_type=proto.DATA_TYPE_INT64)


def _require_not_negative(graph: Graph, margin: Dim) -> None:
    """Adds a slice that never runs, and is out of range exactly when `margin` is negative."""
    room = bounds(margin)[1] + 1
    graph.slice(graph.iota(room), slice(room - margin), name=f"the model needs {margin} >= 0")
