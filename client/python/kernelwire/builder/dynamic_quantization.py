"""Quantization with scales that the graph finds itself."""

from __future__ import annotations

import ml_dtypes

from kernelwire._error import invalid
from kernelwire._tensors.dtypes import FLOAT32, DTypeLike, as_dtype
from kernelwire.builder.layers import LayerOps
from kernelwire.builder.pointwise import PointwiseOps
from kernelwire.builder.tensor import Tensor

# The scale of a block of zeros. Its product with any usual scale is still a normal float32.
_LEAST_SCALE = 2.0**-64
_TYPES = (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)


class DynamicQuantizationOps(PointwiseOps, LayerOps):
    def quantize_dynamic(
        self, x: Tensor, *, block_size: int = 0, dtype: DTypeLike = "fp8_e4m3", name: str = ""
    ) -> tuple[Tensor, Tensor]:
        """x in FP8, and the float32 scales that restore it, as `matmul` takes them for `a_scale`.

        Each row has a scale, or each `block_size` elements of a row. It brings their largest
        magnitude to the type's largest number. The scales have x's shape, with one for each block
        in the last dimension.
        """
        dtype, length = as_dtype(dtype), x.shape[-1]
        if dtype not in _TYPES:
            raise invalid(f"quantize_dynamic gives fp8_e4m3 or fp8_e5m2, not {dtype}")
        if not isinstance(length, int):
            raise invalid(f"quantize_dynamic needs rows of a fixed length, not {length}")
        block_size = block_size or length
        if block_size <= 0 or length % block_size:
            raise invalid(f"block_size is {block_size}; expected 0 or a divisor of {length}")

        # The server runs just these nodes as one kernel.
        magnitudes = self.pointwise("abs", x, dtype=x.dtype)
        blocks = magnitudes.reshape(*[0] * (x.ndim - 1), length // block_size, block_size)
        largest = self.reduce("max", blocks, -1, dtype=FLOAT32)
        limit = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        scale = self.pointwise("div", largest, limit, dtype=FLOAT32)
        scale = self.maximum(scale, _LEAST_SCALE, dtype=FLOAT32)
        return self.quantize(x, scale, block_size=block_size, dtype=dtype, name=name), scale
