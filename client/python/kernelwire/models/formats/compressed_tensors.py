"""The settings of compressed-tensors, whose layers are packed integers or FP8."""

from __future__ import annotations

from kernelwire.models.config import Config
from kernelwire.models.errors import require
from kernelwire.models.formats.floats import block_of, scaled_fp8
from kernelwire.models.formats.integers import bits_of, pack_quantized
from kernelwire.models.formats.stored_layer import Reader, StoredLayer
from kernelwire.models.matrix import Matrix

# Of each type of weight.
_FORMATS = {"int": ["pack-quantized"], "float": ["float-quantized", "naive-quantized"]}


def compressed_tensors(settings: Config) -> Reader:
    for name in ("kv_cache_scheme", "transform_config"):
        settings.require_default(name)
    settings.section("sparsity_config").require_default("format", "dense")
    integer_schemes, blocks = [], []
    groups = settings.section("config_groups")
    for group in map(groups.section, groups):
        weights = group.section("weights")
        kind = weights.choice("type", _FORMATS, "int")
        (group if group.has("format") else settings).choice("format", _FORMATS[kind])
        group.require_default("output_activations")
        if group.has("input_activations"):
            group.section("input_activations").choice("type", ["float"], "int")
        if kind == "int":
            is_grouped = weights.choice("strategy", ["group", "channel"]) == "group"
            size = weights.integer("group_size") if is_grouped else 0
            integer_schemes.append((bits_of(weights, "num_bits"), size))
        else:
            require("num_bits", weights.integer("num_bits", 8), [8], weights.place)
            if weights.choice("strategy", ["tensor", "channel", "block"], "tensor") == "block":
                blocks.append(block_of(weights, "block_structure"))

    def read(layer: StoredLayer) -> Matrix | None:
        if layer.has("weight_packed"):
            return pack_quantized(layer, integer_schemes)
        return scaled_fp8(layer, blocks)

    return read
