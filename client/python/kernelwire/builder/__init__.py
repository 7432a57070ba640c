"""The graph builder."""

from kernelwire.builder.attention import AttentionOps
from kernelwire.builder.dynamic_quantization import DynamicQuantizationOps
from kernelwire.builder.layers import LayerOps
from kernelwire.builder.pointwise import PointwiseOps
from kernelwire.builder.tensor import Tensor
from kernelwire.builder.views import ViewOps

__all__ = ["Graph", "Tensor"]


class Graph(DynamicQuantizationOps, PointwiseOps, ViewOps, LayerOps, AttentionOps):
    """Builds a graph by applying ops to its tensors.

        g = Graph("float16")
        x = g.input("x", [g.dim("tokens", 512), 768])
        w = g.input("w", [768, 3072])
        g.output("y", g.gelu(x @ w))

    It tracks shapes and types, but leaves it to the server to say whether the graph is valid.
    """
