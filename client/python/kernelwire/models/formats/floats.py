"""Weights of FP8, with a scale for each tensor, output or block, and of MXFP4."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from kernelwire._error import invalid
from kernelwire._tensors.dtypes import FLOAT32, Array, as_dtype
from kernelwire.models.config import Config
from kernelwire.models.formats.stored_layer import Reader, StoredLayer, count_blocks, unpack
from kernelwire.models.matrix import Matrix
from kernelwire.models.tensor_files import FLOAT_TYPES

_E4M3, _E2M1, _E8M0 = map(as_dtype, ("fp8_e4m3", "fp4_e2m1", "fp8_e8m0"))
_MXFP4_GROUP = 32


def fp8(settings: Config) -> Reader:
    settings.choice("activation_scheme", ["dynamic", "static"], "dynamic")
    settings.choice("fmt", ["e4m3"], "e4m3")
    settings.require_default("kv_cache_scheme")
    blocks = [block_of(settings, "weight_block_size")] if settings.get("weight_block_size") else []
    return lambda layer: scaled_fp8(layer, blocks)


def block_of(settings: Config, name: str) -> tuple[int, int]:
    rows, columns = settings.numbers(name, 2)
    if not (rows.is_integer() and columns.is_integer()):
        raise settings.mistake(name, "whole numbers")
    return int(rows), int(columns)


def scaled_fp8(layer: StoredLayer, blocks: Collection[tuple[int, int]]) -> Matrix | None:
    """The scales' shape tells whether they are for the tensor, its outputs, or one of `blocks`."""
    # Both multiply, whatever the name says.
    part = next(filter(layer.has, ("weight_scale", "weight_scale_inv")), None)
    if part is None:
        return None
    outputs, inputs = layer.claim("weight", [layer.outputs, layer.inputs], ["F8_E4M3"])
    stored = layer.claim(part, layer.shape_of(part), [*FLOAT_TYPES, "F8_E8M0"])
    shape = (*stored, 1, 1)[: max(2, len(stored))]
    # Stacked experts may have a scale for the gate, and one for the up projection.
    has_halves = layer.expert and layer.name.endswith("gate_up_proj") and not layer.transposed
    halves = [(count_blocks(outputs, 2), inputs)] if has_halves else []
    for block in (*blocks, (outputs, inputs), (1, inputs), *halves):
        if shape == (count_blocks(outputs, block[0]), count_blocks(inputs, block[1])):
            break
    else:
        expected = f"one scale for each tensor, output or block of a [{outputs}, {inputs}] weight"
        raise invalid(f"{layer.name_of(part)} is {stored}; expected {expected}")
    scales = layer.by_group(outputs, block, FLOAT32, lambda: layer.read(part).reshape(shape))
    matrix = layer.matrix(outputs, _E4M3, lambda: layer.read("weight"))
    return dataclasses.replace(matrix, scales=scales)


def mxfp4(_settings: Config) -> Reader:
    def read(layer: StoredLayer) -> Matrix | None:
        if not layer.has("weight_blocks"):
            return None
        groups = count_blocks(layer.inputs, _MXFP4_GROUP)
        shape = [layer.outputs, groups, _MXFP4_GROUP // 2]
        outputs = layer.claim("weight_blocks", shape, ["U8"])[0]
        layer.claim("weight_scales", [outputs, groups], ["U8"])

        def values() -> Array:
            codes = unpack(layer.read("weight_blocks").reshape(outputs, -1), 4)
            return codes[:, : layer.inputs].view(_E2M1)

        scales = layer.by_group(
            outputs, (1, _MXFP4_GROUP), _E8M0, lambda: layer.read("weight_scales").view(_E8M0)
        )
        return dataclasses.replace(layer.matrix(outputs, _E2M1, values), scales=scales)

    return read
