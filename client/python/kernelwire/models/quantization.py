"""The quantized formats that a model's layer weights can be rounded to as they load."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

from kernelwire._saving.saved_model import LazyWeight
from kernelwire._tensors.dtypes import Array, DType
from kernelwire.models.matrix import Matrix

Quantization: TypeAlias = Literal["int4", "fp8", "mxfp4"]

_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


@dataclasses.dataclass(frozen=True)
class QuantizedFormat:
    """Each row of an [outputs, inputs] matrix is cut into groups, and a group shares a scale."""

    dtype: DType
    fixed_scale_dtype: DType | None  # None is the type of the weights before quantization.
    group_size: int  # 0 is a whole row.
    reach: float  # What a group's largest magnitude is scaled to. A negative one fixes the sign.

    def scale_dtype(self, unquantized: DType) -> DType:
        return unquantized if self.fixed_scale_dtype is None else self.fixed_scale_dtype

    def groups(self, inputs: int) -> int:
        """In a row. Where the group size does not divide it, their common divisor takes over."""
        return inputs // math.gcd(inputs, self.group_size)

    def round(self, matrix: Matrix) -> Matrix:
        source = matrix.values
        found: list[Array] = []  # The scales, from when one part is loaded until the other is.

        def scales(weights: Callable[[], Array]) -> Array:
            if found:
                return found.pop()
            found.append(self.scales(weights()))
            return found[0]

        def values() -> Array:
            weights = source.load()
            return self.values(weights, scales(lambda: weights))

        shape = (matrix.outputs, self.groups(source.shape[1]))
        return Matrix(
            matrix.name,
            LazyWeight(source.shape, self.dtype, values),
            LazyWeight(shape, self.scale_dtype(source.dtype), lambda: scales(source.load)),
        )

    def scales(self, weights: Array) -> Array:
        """[outputs, groups]. None is 0."""
        dtype = self.scale_dtype(weights.dtype)
        groups = self._grouped(weights)
        highest, lowest = groups.max(axis=-1), groups.min(axis=-1)
        tiny = np.finfo(np.float16 if dtype == np.float16 else np.float32).tiny
        scales = np.maximum(np.maximum(highest, -lowest) / abs(self.reach), tiny)
        if self.reach < 0:
            scales = np.where(highest > -lowest, -scales, scales)
        if dtype == _E8M0:
            scales = np.exp2(np.ceil(np.log2(scales)))
        return np.asarray(scales.astype(dtype))

    def values(self, weights: Array, scales: Array) -> Array:
        """The nearest that the format has to each weight over its scale."""
        values = self._grouped(weights) / scales.astype(np.float32)[..., None]
        if self.dtype == ml_dtypes.int4:
            values = np.rint(values).clip(-8, 7).astype(np.int8)
        return np.asarray(values.astype(self.dtype).reshape(weights.shape))

    def _grouped(self, weights: Array) -> Array:
        outputs, inputs = weights.shape
        return weights.astype(np.float32).reshape(outputs, self.groups(inputs), -1)


# Both 4-bit formats reach half a step past their largest magnitude, which leaves that weight no
# further off than others. On SmolLM2, a search for each group's least squared error was no better.
FORMATS: dict[Quantization, QuantizedFormat] = {
    "int4": QuantizedFormat(np.dtype(ml_dtypes.int4), None, 128, -8.5),
    "fp8": QuantizedFormat(np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(np.float32), 0, 448),
    "mxfp4": QuantizedFormat(np.dtype(ml_dtypes.float4_e2m1fn), _E8M0, 32, 7),
}
