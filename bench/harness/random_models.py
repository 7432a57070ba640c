"""Models of published shapes with random weights, as kernelwire.models builds them.

The server fills the weights from a small random buffer, so a model of any size takes seconds.
"""

import functools
import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
import transformers
from numpy.typing import NDArray

import kernelwire as kw
from kernelwire.models import LanguageModel
from kernelwire.models.decoder import Decoder

DEVIATION = 0.02
# A weight is made of pieces, each of which is copied from a random place in the buffer.
_PIECE, _PLACES, _ALIGNMENT = 1 << 24, 1 << 15, 64
_MXFP4_GROUP = 32


def step_graph(config: Mapping[str, Any], **options: Any) -> Decoder:
    """`config` is a config.json, and the options are LanguageModel's."""
    with tempfile.TemporaryDirectory() as checkpoint:
        _write_empty_checkpoint(Path(checkpoint), config)
        return LanguageModel(None, checkpoint, dtype="bfloat16", progress=False, **options).graph


def random_weights(client: kw.Client, graph: kw.StepGraph) -> dict[str, kw.ResidentTensor]:
    """For `client.bind_language_model`."""
    random = np.random.default_rng(0)
    has_experts = any(node.HasField("grouped_matmul") for node in graph.proto.nodes)
    sources: dict[object, tuple[kw.ResidentTensor, kw.Plan]] = {}
    weights = {}
    for name, io in graph.weight_inputs().items():
        kind = io.dtype, *_distribution(name, io.dtype, has_experts)
        if kind not in sources:
            sources[kind] = client.upload(_buffer(*kind)), _copier(client, io.dtype)
        buffer, copy = sources[kind]
        weight = weights[name] = client.allocate(io.descriptor.dims, io.dtype)
        for start in range(0, weight.size, _PIECE):
            shape = [min(_PIECE, weight.size - start)]
            piece = buffer.view(shape, offset=int(random.integers(_PLACES)) * _ALIGNMENT)
            copy(x=piece, y=weight.view(shape, offset=start))
    return weights


def _distribution(name: str, dtype: np.dtype[Any], has_experts: bool) -> tuple[float, float]:
    """The mean and the deviation."""
    if name.endswith("scale"):  # Quantized codes are wider than weights, which this makes up for.
        return DEVIATION / 3, 0
    if dtype.itemsize == 1:
        return 0, 3
    if "norm" in name or name.endswith(".cos"):
        return 1, 0
    # Random layers make all tokens alike, and they would then all choose the same experts.
    return 0, 8 if has_experts and "embed" in name else DEVIATION


@functools.cache
def _buffer(dtype: np.dtype[Any], mean: float, deviation: float) -> NDArray[Any]:
    normal = np.random.default_rng(0).standard_normal(_PIECE + _PLACES * _ALIGNMENT, np.float32)
    numbers = mean + deviation * np.clip(normal, -2, 2)
    return (numbers.round() if dtype == ml_dtypes.int4 else numbers).astype(dtype)


def _copier(client: kw.Client, dtype: np.dtype[Any]) -> kw.Plan:
    g = kw.Graph()
    x = g.input("x", [2 * g.dim("pairs", _PIECE // 2)], dtype)
    g.output("y", g.concatenate([x]))
    return client.compile(g)


def _write_empty_checkpoint(folder: Path, config: Mapping[str, Any]) -> None:
    """Its weights file is sparse: it has the names and shapes, and takes no room."""
    (folder / "config.json").write_text(json.dumps(config))
    header, size_bytes = {}, 0
    for name, dtype, shape in _stored_tensors(folder, "quantization_config" in config):
        end = size_bytes + math.prod(shape) * (2 if dtype == "BF16" else 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [size_bytes, end]}
        size_bytes = end
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size_bytes)


def _stored_tensors(folder: Path, has_mxfp4_experts: bool) -> Iterator[tuple[str, str, list[int]]]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
    for name, tensor in model.named_parameters():
        if has_mxfp4_experts and tensor.ndim == 3:
            experts, inputs, outputs = tensor.shape
            groups = [experts, outputs, inputs // _MXFP4_GROUP]
            yield f"{name}_blocks", "U8", [*groups, _MXFP4_GROUP // 2]
            yield f"{name}_scales", "U8", groups
        else:
            yield name, "BF16", list(tensor.shape)
