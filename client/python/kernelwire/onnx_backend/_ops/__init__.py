"""The converters, by family. Importing a module enters its converters into the table."""

from kernelwire.onnx_backend._ops import (
    attention,
    constants,
    indexing,
    layers,
    pointwise,
    quantization,
    reductions,
    shapes,
)

__all__ = [
    "attention",
    "constants",
    "indexing",
    "layers",
    "pointwise",
    "quantization",
    "reductions",
    "shapes",
]
