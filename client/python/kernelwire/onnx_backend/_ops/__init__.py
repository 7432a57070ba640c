"""The converters, by family. Importing a module enters its converters into the table."""

from kernelwire.onnx_backend._ops import (
    attention,
    channel_norms,
    constants,
    convolution,
    indexing,
    layers,
    pointwise,
    quantization,
    reductions,
    resize,
    scatter,
    shapes,
)

__all__ = [
    "attention",
    "channel_norms",
    "constants",
    "convolution",
    "indexing",
    "layers",
    "pointwise",
    "quantization",
    "reductions",
    "resize",
    "scatter",
    "shapes",
]
