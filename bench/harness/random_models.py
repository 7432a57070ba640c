"""Saves models of published shapes with random weights, as kernelwire.models builds them."""

import json
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from kernelwire.models import LanguageModel

DEVIATION = 0.02
_PERIOD = 16_777_259  # A prime, so that no two rows of a matrix are alike.


def save_random_model(folder: Path, config: Mapping[str, Any], **options: Any) -> None:
    """`config` is a config.json, and the options are LanguageModel's. A saved one is kept."""
    if (folder / "model.json").exists():
        return
    with tempfile.TemporaryDirectory() as checkpoint:
        _write_empty_checkpoint(Path(checkpoint), config)
        graph = LanguageModel(None, checkpoint, dtype="bfloat16", progress=False, **options).graph
    inputs = graph.weight_inputs()
    shapes = {name: tuple(io.descriptor.dims) for name, io in inputs.items()}
    # All weights of a type are views of one array, which saves the host's time and memory.
    largest = {io.dtype: 0 for io in inputs.values()}
    for name, io in inputs.items():
        largest[io.dtype] = max(largest[io.dtype], math.prod(shapes[name]))
    numbers = {dtype: _random(dtype, count + len(inputs)) for dtype, count in largest.items()}
    weights = {}
    for start, (name, io) in enumerate(inputs.items()):
        shape = shapes[name]
        weights[name] = numbers[io.dtype][start : start + math.prod(shape)].reshape(shape)
        if name.endswith("scale"):
            weights[name] = np.full(shape, DEVIATION / 3, io.dtype)
        elif "norm" in name:
            weights[name] = np.ones(shape, io.dtype)
    graph.save_model(folder, weights)


def _random(dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    """Quantized codes are wider than weights, and their scales make up for it."""
    normal = np.random.default_rng(0).standard_normal(min(count, _PERIOD), np.float32)
    is_code = dtype.itemsize == 1
    scaled = np.clip(3 * normal, -6, 6) if is_code else DEVIATION * normal
    return np.resize((scaled.round() if dtype == ml_dtypes.int4 else scaled).astype(dtype), count)


def _write_empty_checkpoint(folder: Path, config: Mapping[str, Any]) -> None:
    """Its weights file is sparse: it has the names and shapes, and takes no room."""
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
    header, size_bytes = {}, 0
    for name, tensor in model.named_parameters():
        offsets = [size_bytes, size_bytes := size_bytes + 2 * tensor.numel()]
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size_bytes)
