"""The formats of quantized checkpoints. A layer's own tensors say whether it is quantized."""

from __future__ import annotations

from kernelwire.models.config import Config
from kernelwire.models.formats.compressed_tensors import compressed_tensors
from kernelwire.models.formats.floats import fp8, mxfp4
from kernelwire.models.formats.integers import awq, gptq
from kernelwire.models.formats.stored_layer import Reader

# By quant_method.
_METHODS = {
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "fbgemm_fp8": fp8,
    "fp8": fp8,
    "gptq": gptq,
    "mxfp4": mxfp4,
}
# These formats store scales for rounding activations, which never take them here.
_ROUND_ACTIVATIONS = ("compressed-tensors", "fbgemm_fp8", "fp8")


def reader_of(config: Config) -> Reader | None:
    """None for a checkpoint that is not quantized."""
    if settings := config.section("quantization_config"):
        return _METHODS[settings.choice("quant_method", _METHODS)](settings)
    return None


def unused_scales(config: Config) -> list[str]:
    """Patterns of the tensors that the checkpoint's format may hold to no effect."""
    method = config.section("quantization_config").get("quant_method")
    return [r".*[._](activation|input)_scale"] if method in _ROUND_ACTIVATIONS else []
